// Shares a rank's copying and arithmetic among the framework's own OpenMP threads.
//
// Those keep spinning after a GEMM, so a pool of ours would fight them for the cores. Only the
// calling thread waits for peers, so ranks need not agree on how many threads they use.
#pragma once

#include <pthread.h>

#include <cstddef>

namespace unicomm {

class Seat;

class Threads {
 public:
  // GOMP_parallel and the omp_get_* functions, which GNU's, Intel's and LLVM's runtimes all have.
  struct OpenMp {
    void (*parallel)(void (*run)(void*), void* data, unsigned threads, unsigned flags);
    int (*max_threads)();
    int (*num_threads)();
    int (*thread_num)();
  };

  Threads() = default;  // the caller alone
  // Unless it `may_grow` the pool, it takes no more threads than the framework's ops do. Callers
  // other than the pool's `owner` work alone, as each would get a further pool.
  Threads(const OpenMp& runtime, int most, bool may_grow, pthread_t owner)
      : runtime_(runtime), most_(most), may_grow_(may_grow), owner_(owner) {}

  // Calls body(first, last) for ranges that cover [0, count) and begin at multiples of `unit`.
  // Together they touch about `bytes`. The body must not throw.
  template <class Body>
  [[gnu::always_inline]] void split(size_t count, size_t unit, size_t bytes, Body body) const {
    if (most_ < 2 || bytes < kMinBytes) return body(size_t{0}, count);
    const Range erased = [](void* body, size_t first, size_t last, Seat&) {
      (*static_cast<Body*>(body))(first, last);
    };
    share(count, unit, bytes, erased, &body);
  }

  // Like `split`, for body(first, last, seat). A meeting costs less than ending and starting again.
  // The body should capture by value: behind each reference is a line of the caller's cache.
  template <class Body>
  void split_with_meetings(size_t count, size_t unit, size_t bytes, Body body) const {
    const Range erased = [](void* body, size_t first, size_t last, Seat& seat) {
      const Body own = *static_cast<Body*>(body);
      own(first, last, seat);
    };
    share(count, unit, bytes < kMinMeetingBytes ? 0 : bytes, erased, &body);
  }

 private:
  using Range = void (*)(void* body, size_t first, size_t last, Seat& seat);
  // Less takes one thread no longer than starting the others.
  static constexpr size_t kMinBytes = 32 << 10, kMinMeetingBytes = 56 << 10, kThreadBytes = 8 << 10;

  // Not inline, as split's callers are built for several instruction sets.
  void share(size_t count, size_t unit, size_t bytes, Range run, void* body) const;

  OpenMp runtime_{};
  int most_ = 1;
  bool may_grow_ = false;
  pthread_t owner_{};
};

}  // namespace unicomm
