// The call log: agreement, entries read while they are overwritten, reports and wrapping.

#include "call_log.h"

#include <deque>

#include "harness.h"

constexpr uint64_t kLapEdge = kLaps * kEntries;  // the first call after the last lap

struct Group {
  Memory memory;
  Header& header = *reinterpret_cast<Header*>(memory.data());
  Page* pages = reinterpret_cast<Page*>(&header + 1);
  std::deque<CallLog> ranks;

  explicit Group(int size, uint64_t calls = 0, uint32_t arrivals = 0)
      : memory(CallLog::bytes(size)) {
    for (int rank = 0; rank < size; ++rank) {
      pages[rank].calls = calls;
      pages[rank].arrivals.value = arrivals;
      ranks.emplace_back(memory.data(), rank, size);
    }
  }
};

std::string text_of(uint64_t call) { return std::string(call * 7 % kTextBytes, 'a' + call % 23); }

// Ranks drift apart by more than the ring, while a further thread reads what they overwrite next.
void agreeing_calls(uint64_t start) {
  constexpr int kSize = 3;
  const uint64_t last = start + 6 * kEntries;
  Group group(kSize, start);
  auto check_entry = [&](int rank, uint64_t call) {
    const auto entry = group.ranks[0].entry(rank, call);
    CHECK(!entry || (entry->text == text_of(call) && entry->subject == call + 1 &&
                     entry->origin == call + 2));
    return entry.has_value();
  };
  on_ranks(kSize + 1, [&](int rank) {
    if (rank == kSize) {
      for (int peer = 0; peer < kSize; ++peer)
        for (uint64_t call = 0; call != last;) {
          call = group.ranks[0].calls(peer);
          for (uint64_t age : {kEntries - 1, kEntries - 2, uint64_t{0}})
            check_entry(peer, call - age);
        }
      return;
    }
    for (uint64_t call = start + 1; call <= last; ++call) {
      group.ranks[rank].origin = call + 2;
      CHECK(group.ranks[rank].enter(call, text_of(call), call + 1));
    }
  });
  CHECK(group.ranks[1].chain() == group.ranks[2].chain());
  CHECK(check_entry(1, last) && check_entry(1, last - kEntries + 1));
  for (uint64_t absent : {last - kEntries, last + 1, last + kLaps * kEntries})
    CHECK(!check_entry(1, absent));
}

// Of two ranks that race to make different calls, at least one is told.
void disagreeing_calls(uint64_t start) {
  Group group(2, start);
  bool taken[2];
  on_ranks(2, [&](int rank) {
    CallLog& call_log = group.ranks[rank];
    for (uint64_t call = start + 1; call < start + 200; ++call) {
      taken[rank] = call_log.enter(rank, text_of(rank + 1), 0);
      if (!taken[rank]) CHECK(call_log.entry(1 - rank, call)->text == text_of(2 - rank));
      call_log.barrier(patient);
      CHECK(!(taken[0] && taken[1]) && call_log.dissenter() == 1 - rank);
      call_log.barrier(patient);
    }
  });
}

void a_disagreement_outlives_its_entry(uint64_t start) {
  Group group(2, start);
  for (uint64_t call = 0; call <= kEntries; ++call) CHECK(group.ranks[0].enter(call, "", 0));
  CHECK(group.ranks[1].enter(99, "", 0));
  CHECK(!group.ranks[1].enter(1, "", 0));
}

void a_stamp_from_all_laps_ago_is_no_dissent() {
  Group group(2);
  CHECK(group.ranks[1].enter(1, "", 0));
  group.pages[0].calls = kLaps * kEntries;
  CHECK(CallLog(group.memory.data(), 0, 2).enter(2, "", 0));
}

void a_blank_stamp_is_no_dissent() {
  Group group(2, kLapEdge - 1);
  group.pages[1].calls = kLapEdge;  // rank 1 is about to write its stamp
  CHECK(group.ranks[0].enter(1, "", 0));
}

void every_bit_of_a_call_number_counts() {
  for (int bit = 0; bit < 48; ++bit) {
    Group origins(2), subjects(2);
    origins.ranks[1].origin = uint64_t{1} << bit;
    CHECK(origins.ranks[0].enter(1, "", 0) && !origins.ranks[1].enter(1, "", 0));
    CHECK(subjects.ranks[0].enter(1, "", 0) && !subjects.ranks[1].enter(1, "", uint64_t{1} << bit));
  }
}

// Only the barriers order the accesses to `values`. Barriers are rare, so calls are far ahead.
void barriers(uint32_t start) {
  constexpr int kSize = 3;
  Group group(kSize, start + kEdges[0], start);
  int values[kSize];
  on_ranks(kSize, [&](int rank) {
    for (int turn = 0; turn < 20; ++turn) {
      if (turn % kSize == rank) pause_for(3);
      values[rank] = turn;
      group.ranks[rank].barrier(patient);
      for (int value : values) CHECK(value == turn);
      group.ranks[rank].barrier(patient);
    }
    group.ranks[rank].leave();
    wait_until([&] { return group.ranks[rank].closed((rank + 1) % kSize); });
  });
}

// Each rank has two threads, as it has with a watchdog.
void racing_reports(int size) {
  auto report_of = [](int thread) { return std::string(kReportBytes - 1 - thread, 'a' + thread); };
  for (int turn = 0; turn < 50; ++turn) {
    Group group(size);
    std::vector<std::string> causes(2 * size);
    std::atomic<int> ready = 0;
    on_ranks(2 * size, [&](int thread) {
      const std::string text = report_of(thread);
      for (++ready; ready < 2 * size;) std::this_thread::yield();
      group.ranks[thread / 2].report(text);
      causes[thread] = group.ranks[thread / 2].failure().value();
    });
    for (const std::string& cause : causes) CHECK(cause == report_of(causes[0][0] - 'a'));
    CHECK(!group.ranks[0].enter(1, "", 0));
  }
}

void long_texts_keep_both_ends() {
  Group group(1);
  auto kept = [&](const std::string& text) {
    group.ranks[0].enter(1, text, 0);
    return group.ranks[0].entry(0, group.ranks[0].calls(0))->text;
  };
  auto times = [](int count, const std::string& part) {
    std::string text;
    while (count--) text += part;
    return text;
  };
  CHECK(kept(times(239, "x")) == times(239, "x"));
  CHECK(kept(times(120, "a") + times(120, "z")) == times(118, "a") + "..." + times(118, "z"));
  CHECK(kept(times(500, "\u20ac")) == times(39, "\u20ac") + "..." + times(39, "\u20ac"));
  CHECK(kept("short") == "short");
}

void impossible_values_are_refused() {
  Group group(2);
  const CallLog& call_log = group.ranks[0];
  CHECK(!call_log.entry(1, 0) && !call_log.failure());
  for (uint32_t reporter : {3u, 1u << 31, UINT32_MAX}) {
    group.header.reporter = reporter;
    CHECK(throws<std::runtime_error>("corrupt", [&] { call_log.failure(); }));
  }
  std::memset(static_cast<void*>(&group.pages[1]), 'x', sizeof(Page));  // no text has an end
  group.pages[1].closed = false;
  group.header.reporter = 2;
  CHECK(call_log.failure() == std::string(kReportBytes, 'x'));
  CHECK(call_log.entry(1, call_log.calls(1))->text == std::string(kTextBytes, 'x'));
  for (int rank : {-1, 2}) {
    CHECK(throws<std::out_of_range>("rank", [&] { call_log.entry(rank, 1); }));
    CHECK(throws<std::out_of_range>("rank", [&] { CallLog(group.memory.data(), rank, 2); }));
  }
}

int main() {
  for (uint64_t edge : {kEntries, kLapEdge, kLapEdge + kEntries, kEdges[0], kEdges[1]}) {
    RUN(agreeing_calls(edge - 100));
    RUN(disagreeing_calls(edge - 100));
    RUN(a_disagreement_outlives_its_entry(edge - 2));
  }
  RUN(a_stamp_from_all_laps_ago_is_no_dissent());
  RUN(a_blank_stamp_is_no_dissent());
  RUN(every_bit_of_a_call_number_counts());
  for (uint32_t edge : kEdges) RUN(barriers(edge - 7));
  for (int size : {1, 3}) RUN(racing_reports(size));
  RUN(long_texts_keep_both_ends());
  RUN(impossible_values_are_refused());
}
