// Ordinary and cache-bypassing copies, and the choice between them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace unicomm {

// With `streaming`, call finish_streaming before publishing: release ordering does not cover it.
inline void copy_bytes(char* to, const char* from, size_t bytes, [[maybe_unused]] bool streaming) {
#if defined(__x86_64__)
  if (streaming && bytes >= 1024) {
    const size_t head = -uintptr_t(to) % 64;
    std::memcpy(to, from, head);
    for (to += head, from += head, bytes -= head; bytes >= 64; to += 64, from += 64, bytes -= 64)
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128((__m128i*)to + i, _mm_loadu_si128((const __m128i*)from + i));
  }
#endif
  if (bytes != 0) std::memcpy(to, from, bytes);
}

inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Cores that share a cache pass data fastest through it; others, through memory. A virtual machine
// hides which is the case, and the scheduler changes it. So each kind of call times both ways now
// and then. The choice changes neither the protocol nor a result, so ranks need not agree on it.
class StoreChoice {
 public:
  // Times one call, from the first barrier, which excludes waiting for latecomers.
  class Trial {
   public:
    Trial(StoreChoice& choice, size_t bytes)
        : choice_(choice),
          bytes_(bytes),
          turn_(bytes < kMinBytes ? -1 : choice.calls_++ % kPeriod) {}

    // Of every period, calls 0 and 1 go the preferred way and calls 2 and 3 the other.
    bool streaming() const { return turn_ >= 0 && choice_.streams_ != (turn_ == 2 || turn_ == 3); }

    void all_arrived() {
      if (turn_ >= 0 && turn_ < 4 && start_ == Clock::time_point()) start_ = Clock::now();
    }

    void finish() const {
      if (start_ == Clock::time_point()) return;
      double* costs = choice_.costs_;
      costs[turn_] = std::chrono::duration<double>(Clock::now() - start_).count() / bytes_;
      if (turn_ == 3 && std::min(costs[2], costs[3]) < 0.9 * std::min(costs[0], costs[1]))
        choice_.streams_ = !choice_.streams_;
    }

   private:
    using Clock = std::chrono::steady_clock;
    StoreChoice& choice_;
    size_t bytes_;
    int turn_;
    Clock::time_point start_;
  };

 private:
  static constexpr size_t kMinBytes = 512 << 10;
  static constexpr uint32_t kPeriod = 32;

  uint32_t calls_ = 0;
  bool streams_ = false;
  double costs_[4] = {};
};

}  // namespace unicomm
