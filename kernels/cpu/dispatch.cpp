#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "arithmetic.h"

namespace unicomm {
namespace {

const Math& choose() {
  std::vector<const Math*> usable{&portable_math};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"))
    usable.push_back(&avx2_math);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq"))
    usable.push_back(&avx512_math);
#endif
  const char* wanted = std::getenv("UNICOMM_SIMD");
  if (wanted == nullptr || *wanted == 0) return *usable.back();
  std::string names;
  for (const Math* table : usable) {
    if (std::string(wanted) == table->name) return *table;
    names += std::string(" ") + table->name;
  }
  throw std::invalid_argument("UNICOMM_SIMD=" + std::string(wanted) +
                              " is not one that this CPU runs:" + names);
}

}  // namespace

const Math& math() {
  static const Math& chosen = choose();
  return chosen;
}

}  // namespace unicomm
