// Ordinary and cache-bypassing copies, and the choice between them.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <utility>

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

// Cores that share a cache pass data fastest through it. Others do better to bypass it, with
// streaming stores or direct reads. A virtual machine hides which is the case, and the scheduler
// changes it, so each kind of call times both ways now and then. The choice is the sender's alone
// and changes no result, so ranks need not agree on it.
class PathChoice {
 public:
  class Trial {
   public:
    Trial(PathChoice& choice, size_t bytes)
        : choice_(choice),
          bytes_(bytes),
          turn_(bytes < kMinBytes ? kUntried : choice.calls_++ % choice.period_) {
      if (turn_ < kTimed) start_ = Clock::now();
    }

    // Of every period, calls 0 and 1 go the preferred way and calls 2 and 3 the other.
    bool bypass() const {
      return turn_ != kUntried && choice_.bypass_ != (turn_ == 2 || turn_ == 3);
    }

    // The first wait is for latecomers, so it is left out of the time.
    template <class Wait>
    void during(Wait wait) {
      if (turn_ >= kTimed || std::exchange(waited_, true)) return wait();
      const auto before = Clock::now();
      wait();
      start_ += Clock::now() - before;
    }

    void finish() const {
      if (turn_ >= kTimed) return;
      double* costs = choice_.costs_;
      costs[turn_] = std::chrono::duration<double>(Clock::now() - start_).count() / bytes_;
      if (turn_ != 3) return;
      const double other = std::min(costs[2], costs[3]) / std::min(costs[0], costs[1]);
      if (other < 0.95) choice_.bypass_ = !choice_.bypass_;
      // Trying a much slower way costs much, so that is done ever more rarely.
      choice_.period_ = other < 1.15 ? kMinPeriod : std::min(2 * choice_.period_, kMaxPeriod);
    }

   private:
    using Clock = std::chrono::steady_clock;
    PathChoice& choice_;
    size_t bytes_;
    uint32_t turn_;
    bool waited_ = false;
    Clock::time_point start_;
  };

 private:
  static constexpr size_t kMinBytes = 128 << 10;
  static constexpr uint32_t kTimed = 4, kUntried = UINT32_MAX;
  // Powers of two, so that ranks with different periods still try the other way together.
  static constexpr uint32_t kMinPeriod = 32, kMaxPeriod = 512;

  uint32_t calls_ = 0, period_ = kMinPeriod;
  bool bypass_ = false;
  double costs_[kTimed] = {};
};

}  // namespace unicomm
