// Counter, Waiter and Mailbox.

#include "harness.h"
#include "mailbox.h"

namespace unicomm {
struct Inspector {
  static auto& ring(const Mailbox& mailbox, int from, int to) { return mailbox.ring(from, to); }
  static uint32_t capacity(const Mailbox& mailbox) { return mailbox.capacity_; }
};
}  // namespace unicomm

// Only the counters order the accesses to `ball`.
void ping_pong(bool on_one_core, uint32_t start) {
  Counter counters[2]{{start, 0}, {start, 0}};
  uint32_t ball = 0;
  cpu_set_t one_core{};
  CPU_SET(sched_getcpu(), &one_core);
  on_ranks(2, [&](int rank) {
    if (on_one_core) CHECK(sched_setaffinity(0, sizeof one_core, &one_core) == 0);
    const Waiter waiter(patient);
    for (uint32_t turn = 0; turn < 200; ++turn) {
      waiter.await(counters[rank], 1 - rank, 2 - rank, start + turn + rank,
                   [&](int peer) -> Counter& { return counters[peer]; });
      CHECK(ball++ == 2 * turn + rank);
      counters[rank].publish(start + turn + 1);
    }
  });
  CHECK(!on_one_core || counters[0].is_crowded || counters[1].is_crowded);
}

void sleepers_wake(uint32_t target) {
  Counter counter{target - 1, 0};
  int value = 0;
  on_ranks(4, [&](int rank) {
    if (rank == 0) {
      wait_until([&] { return counter.sleepers == 3; });
      value = 7;
      return counter.publish(target);
    }
    Counter own{};
    Waiter(patient).await(own, 0, 1, target, [&](int) -> Counter& { return counter; });
    CHECK(value == 7);
  });
  CHECK(counter.sleepers == 0);
}

void the_watch_ends_a_wait(uint32_t target) {
  Counter counters[4]{{target, 0}, {target - 1, 0}, {target + 1, 0}, {target - 5, 0}};
  const Waiter waiter([](const Ranks& missing, double, const Ranks& before) {
    CHECK((missing == Ranks{1, 3}));
    if (before == missing) throw std::runtime_error("lost");
    return missing;
  });
  CHECK(throws<std::runtime_error>("lost", [&] {
    waiter.await(counters[0], 0, 4, target, [&](int rank) -> Counter& { return counters[rank]; });
  }));
}

void place_ring(const Mailbox& mailbox, int from, int to, uint32_t position) {
  auto& ring = Inspector::ring(mailbox, from, to);
  ring.written.value = ring.consumed.value = position;
}

// Rings advance apart, so each starts elsewhere: an idle one may be any distance from a busy one.
void messages(int size, uint32_t start) {
  const Memory memory(Mailbox::bytes(size));
  const Mailbox outsider(memory.data(), 0, size, patient);
  const size_t capacity = Inspector::capacity(outsider);
  for (int from = 0; from < size; ++from)
    for (int to = 0; to < size; ++to)
      place_ring(outsider, from, to, start + (uint32_t(from) << 31));
  const size_t lengths[] = {0, 1, 127, 5000, capacity, 3, 2 * capacity + 77, capacity / 4 - 1};
  on_ranks(size, [&](int rank) {
    Mailbox mailbox(memory.data(), rank, size, patient);
    for (int pair = 0; pair < size * size; ++pair) {
      const int from = pair / size, to = pair % size;
      if (from == to || (rank != from && rank != to)) continue;
      if (rank == (pair % 2 ? from : to)) pause_for(5);  // the ring runs empty, or full
      for (size_t length : lengths) {
        const Bytes message = noise(pair + length, length);
        Bytes found(length);
        if (rank == from) mailbox.write(to, message.data(), length);
        if (rank == to) mailbox.read(from, found.data(), length);
        CHECK(rank == from || found == message);
      }
    }
  });
}

void impossible_places_are_refused(uint32_t start) {
  const Memory memory(Mailbox::bytes(2));
  Mailbox mailbox(memory.data(), 0, 2, patient);
  char byte = 7;
  place_ring(mailbox, 1, 0, start);
  Inspector::ring(mailbox, 1, 0).written.value = start + Inspector::capacity(mailbox) + 1;
  CHECK(throws<CorruptMemory>("rank 1", [&] { mailbox.read(1, &byte, 1); }) && byte == 7);
  place_ring(mailbox, 0, 1, start);
  Inspector::ring(mailbox, 0, 1).consumed.value = start + 1;
  CHECK(throws<CorruptMemory>("rank 1", [&] { mailbox.write(1, &byte, 1); }));
}

int main() {
  for (uint32_t edge : kEdges) {
    RUN(ping_pong(false, edge - 100));
    RUN(ping_pong(true, edge - 100));
    RUN(sleepers_wake(edge));
    RUN(the_watch_ends_a_wait(edge));
    RUN(messages(2, edge - 3001));
    RUN(messages(3, edge - 700001));
    RUN(impossible_places_are_refused(edge - 1));
  }
}
