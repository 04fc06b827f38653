// Counters in shared memory, and bounded waits for them.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace unicomm {

// A value in shared memory that no working peer would have written.
struct CorruptMemory : std::runtime_error {
  CorruptMemory(int peer, const char* what, uint64_t value)
      : std::runtime_error("the group's shared memory is corrupt: rank " + std::to_string(peer) +
                           " gives " + std::to_string(value) + " as its " + what) {}
};

// One writer, many readers. Two cache lines, because CPUs prefetch lines in pairs.
struct alignas(128) Counter {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;
  // At its writer's latest long wait: one more than its core, and whether a peer had that too.
  std::atomic<uint32_t> core = 0;
  std::atomic<bool> is_crowded = false;

  // Sequentially consistent, so that either the writer sees a sleeper or the sleeper the value.
  void publish(uint32_t next) {
    value.store(next);
    if (sleepers.load() != 0) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Compares by signed distance, which survives wrapping. A target must therefore come from this
  // counter's own sequence: one shared with busier counters could get 2^31 ahead of it.
  bool reached(uint32_t target) const {
    return static_cast<int32_t>(value.load(std::memory_order_acquire) - target) >= 0;
  }

  void sleep_unless_reached(uint32_t target, long nanoseconds) {
    sleepers.fetch_add(1);
    const uint32_t seen = value.load();
    const timespec limit{0, nanoseconds};
    if (static_cast<int32_t>(seen - target) < 0)
      syscall(SYS_futex, &value, FUTEX_WAIT, seen, &limit, nullptr, 0);
    sleepers.fetch_sub(1);
  }
};

using Ranks = std::vector<int>;

// Called on every tick of a long wait with the missing ranks, the seconds waited and its own
// previous result. It ends the wait by throwing. See Monitor.watch.
using Watch = std::function<Ranks(const Ranks&, double, const Ranks&)>;

class Waiter {
 public:
  explicit Waiter(Watch watch) : watch_(std::move(watch)) {}

  // From now on, a wait's nanoseconds are added to the entry of the last rank to arrive.
  void count_in(std::atomic<uint64_t>* nanoseconds) { waited_ = nanoseconds; }

  // Returns once counter_of(rank) has reached the target for every rank in [first, last).
  // `own` is the counter at which they wait for this rank.
  template <class CounterOf>
  void await(Counter& own, int first, int last, uint32_t target, CounterOf counter_of) const {
    const int lowest = first;
    int awaited = first;
    auto all_arrived = [&] {
      while (first < last && counter_of(first).reached(target)) ++first;
      if (first < last) awaited = first;
      return first == last;
    };
    auto arrive_within = [&](int spins) {
      for (int spin = 0; spin <= spins; ++spin) {
        if (all_arrived()) return true;
        relax();
      }
      return false;
    };
    if (arrive_within(own.is_crowded ? 0 : kUntimedSpins)) return;
    const auto start = Clock::now();
    const Stopwatch stopwatch{waited_, awaited, start};
    // Spinning only pays while no other rank needs this core. Affinity would not tell: ranks may be
    // pinned to a core each, and the scheduler may put two on one core though there are more.
    const uint32_t core = sched_getcpu() + 1;
    bool is_crowded = false;
    for (int rank = lowest; rank < last; ++rank)
      is_crowded |= &counter_of(rank) != &own && counter_of(rank).core == core;
    if (own.core != core) own.core = core;  // a write takes the line from those who poll it
    if (own.is_crowded != is_crowded) own.is_crowded = is_crowded;
    if (!is_crowded && arrive_within(kSpins)) return;
    while (Clock::now() - start < kYieldTime) {
      sched_yield();
      if (all_arrived()) return;
    }
    Ranks gone;
    auto next_tick = start + kTick;
    while (!all_arrived()) {
      if (const auto now = Clock::now(); now >= next_tick) {
        Ranks missing;
        for (int rank = first; rank < last; ++rank)
          if (!counter_of(rank).reached(target)) missing.push_back(rank);
        if (missing.empty()) return;
        gone = watch_(missing, std::chrono::duration<double>(now - start).count(), gone);
        next_tick = now + kTick;
      }
      counter_of(first).sleep_unless_reached(target, std::chrono::nanoseconds(kTick).count());
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kYieldTime{2000};
  static constexpr std::chrono::milliseconds kTick{20};

  // A few microseconds, so that a call whose ranks arrive together never reads the clock.
  static constexpr int kUntimedSpins = 100;
  static constexpr int kSpins = 2000;

  // It also counts a wait that the watch ends.
  struct Stopwatch {
    std::atomic<uint64_t>* waited;
    const int& rank;
    Clock::time_point start;
    ~Stopwatch() {
      if (waited == nullptr) return;
      const std::chrono::nanoseconds time = Clock::now() - start;
      waited[rank].fetch_add(time.count(), std::memory_order_relaxed);
    }
  };

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Watch watch_;
  std::atomic<uint64_t>* waited_ = nullptr;
};

}  // namespace unicomm
