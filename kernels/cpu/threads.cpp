#include "threads.h"

#include <algorithm>

#include "copying.h"
#include "seat.h"

namespace unicomm {

bool Seat::arrive() {
  // These waits need no watch: the caller's own wait for its peers is bounded.
  static const Waiter waiter([](const Ranks&, double, const Ranks&) { return Ranks{}; });
  auto of = [&](int thread) -> Counter& { return team_->meetings[thread]; };
  finish_streaming();
  if (++meetings_; thread_ == 0) {
    waiter.await(of(0), 1, threads_, meetings_, of);
    return true;
  }
  of(thread_).publish(meetings_);
  waiter.await(of(thread_), 0, 1, meetings_, of);
  return false;
}

void Threads::share(size_t count, size_t unit, size_t bytes, Range run, void* body) const {
  Seat alone;
  if (most_ < 2 || bytes < kMinBytes) return run(body, 0, count, alone);
  const int pool = runtime_.max_threads();
  const size_t units = (count + unit - 1) / unit,
               allowed = may_grow_ ? most_ : std::min(most_, pool);
  const size_t wanted = std::min({allowed, units, bytes / kThreadBytes});
  if (wanted < 2 || !pthread_equal(pthread_self(), owner_)) return run(body, 0, count, alone);

  Seat::Team seats{std::vector<Counter>(wanted), nullptr};
  auto work = [=, &seats, runtime = runtime_] {
    const size_t threads = std::min<size_t>(wanted, runtime.num_threads());
    const size_t thread = runtime.thread_num();
    if (thread >= threads) return;
    const size_t first = units * thread / threads * unit,
                 last = units * (thread + 1) / threads * unit;
    Seat seat(seats, thread, threads);
    run(body, first, std::min(last, count), seat);
    finish_streaming();  // the caller's fence would not cover this core's stores
  };
  // Never a smaller team than the framework's: GNU's runtime would end the spare threads, and the
  // next GEMM would have to start them again.
  const unsigned team = std::max<size_t>(pool, allowed);
  runtime_.parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, team, 0);
  if (seats.error) std::rethrow_exception(seats.error);
}

}  // namespace unicomm
