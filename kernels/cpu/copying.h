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
    for (to += head, from += head, bytes -= head; bytes >= 64; to += 64, from += 64, bytes -= 64) {
      if (bytes > 2048) __builtin_prefetch(from + 2048);
      for (int i = 0; i < 4; ++i)
        _mm_stream_si128((__m128i*)to + i, _mm_loadu_si128((const __m128i*)from + i));
    }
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
// and changes no result, so ranks need not agree on it. But a rank's time depends on its peers' way
// too, so all try the same way in the same call.
class PathChoice {
 public:
  class Trial {
   public:
    // Fewer bytes than the `least` always go through the cache.
    Trial(PathChoice& choice, size_t bytes, size_t least)
        : choice_(choice),
          bytes_(bytes),
          turn_(bytes < least ? kTimed : choice.next_turn()),
          bypass_(turn_ < kTimed ? turn_ >= kTimed / 2
                                 : bytes >= least && choice.gain_ > kLeastGain) {
      if (turn_ < kTimed) start_ = Clock::now();
    }

    bool bypass() const { return bypass_; }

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
      if (turn_ + 1 < kTimed) return;
      const double gain = 1 - std::min(costs[2], costs[3]) / std::min(costs[0], costs[1]);
      choice_.gain_ = (choice_.gain_ + std::clamp(gain, -kMostGain, kMostGain)) / 2;
    }

   private:
    using Clock = std::chrono::steady_clock;
    PathChoice& choice_;
    size_t bytes_;
    uint32_t turn_;
    bool bypass_, waited_ = false;
    Clock::time_point start_;
  };

 private:
  static constexpr uint32_t kTimed = 4, kFirstPeriod = 32, kPeriod = 256;
  // The second keeps one disturbed trial from outweighing many.
  static constexpr double kLeastGain = 0.02, kMostGain = 0.3;

  // The calls since the latest trial began. The slower way costs, so trials soon become rare.
  uint32_t next_turn() {
    const uint32_t period = calls_ < 4 * kFirstPeriod ? kFirstPeriod : kPeriod;
    return calls_++ % period;
  }

  uint32_t calls_ = 0;
  double gain_ = 0;  // the share of the time that bypassing has saved in recent trials
  double costs_[kTimed] = {};
};

}  // namespace unicomm
