// Preloaded. torch_npu's release thread sleeps in `select` for a microsecond at a time, as long as
// the process lives. That takes a quarter of a core for each rank, even for an idle one.
#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/select.h>

#include <cstring>

extern "C" int select(int count, fd_set* reads, fd_set* writes, fd_set* errors, timeval* limit) {
  static const auto original = reinterpret_cast<decltype(&select)>(dlsym(RTLD_NEXT, "select"));
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  timeval longer{0, 4000};
  const bool is_release_thread = std::strcmp(thread, "release_thread") == 0;
  return original(count, reads, writes, errors, is_release_thread ? &longer : limit);
}
