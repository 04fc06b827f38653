// Collectives: results, wrapping steps, impossible manifests and a sender that leaves.

#include "collectives.h"

#include <set>

#include "harness.h"

namespace unicomm {
struct Inspector {
  static Counter& counter(const Collectives& group, int rank) { return group.counter(rank); }
  static uint32_t step(const Collectives& group) { return group.step_; }
  static int threads(const Collectives& group) { return group.threads_; }
  static bool reads_directly(const Collectives& group) { return !group.processes_.empty(); }
  static Manifest& manifest(const Collectives& group, int rank, uint32_t step) {
    return *reinterpret_cast<Manifest*>(group.slot(rank, step));
  }
};
}  // namespace unicomm

constexpr size_t kLarge = 160 << 10;  // large enough for PathChoice to try both ways
constexpr int kBothWays = 3;          // its third call bypasses the cache

// OpenMP's own runtime hides its synchronisation from ThreadSanitizer.
thread_local int team_size = 1, team_member = 0;
std::atomic<int> teams_started = 0;
constexpr Threads::OpenMp kPlainThreads{
    [](void (*run)(void*), void* data, unsigned threads, unsigned) {
      ++teams_started;
      auto work = [&](int member) {
        team_size = threads, team_member = member;
        run(data);
      };
      std::vector<std::thread> others;
      for (unsigned member = 1; member < threads; ++member) others.emplace_back(work, member);
      work(0);  // as in OpenMP, the caller is the first member
      for (std::thread& other : others) other.join();
    },
    [] { return 3; }, [] { return team_size; }, [] { return team_member; }};

struct Rank {
  Collectives group;
  int rank, size;
  uint64_t calls = 0;
  std::set<Manifest::Mode> modes = {};
  Threads threads = {};

  const char* input_of(int owner) const { return noise_at(calls * size + owner); }
  Bytes input(size_t bytes) const { return noise(calls * size + rank, bytes); }

  // Whether `found` is the sum of that part of all inputs. Unchecked, as it is the slowest part.
  __attribute__((no_sanitize("thread", "address", "undefined"))) bool is_total(const char* found,
                                                                               size_t first,
                                                                               size_t bytes) const {
    const char* inputs[kMaxRanks];
    for (int owner = 0; owner < size; ++owner) inputs[owner] = input_of(owner) + first;
    for (size_t at = 0; at < bytes; at += 4) {
      uint32_t total = 0;
      for (int owner = 0; owner < size; ++owner) total += *(const uint32_t*)(inputs[owner] + at);
      if (total != *(const uint32_t*)(found + at)) return false;
    }
    return true;
  }

  void begin() {
    if (++calls % 7 == uint64_t(rank)) pause_for(3);  // sends the others to sleep
  }

  void all_reduce(bool one_shot, size_t bytes) {
    begin();
    Bytes x = input(bytes), apart(bytes), &out = calls % 3 ? apart : x;
    const auto run =
        one_shot ? &Collectives::all_reduce_one_shot : &Collectives::all_reduce_two_shot;
    (group.*run)(threads, x.data(), out.data(), bytes, DType::uint32, ReduceOp::sum);
    CHECK(is_total(out.data(), 0, bytes));
  }

  // Rank r gets r units of each row, so rank 0 gets nothing.
  void reduce_scatter(size_t rows, size_t unit) {
    begin();
    const size_t pitch = unit * size * (size - 1) / 2;
    std::vector<Region> regions;
    for (size_t r = 0, offset = 0; r < size_t(size); offset += r++ * unit)
      regions.push_back({offset, rows, r * unit, pitch});
    Bytes x = input(rows * pitch), out(regions[rank].bytes());
    group.reduce_scatter(threads, {{x.data(), regions.data(), nullptr}}, out.data(), DType::uint32,
                         ReduceOp::sum);
    for (size_t row = 0, width = rank * unit; row < rows; ++row)
      CHECK(is_total(out.data() + row * width, row * pitch + regions[rank].offset, width));
  }

  void send(const std::vector<Operand>& sent, const std::vector<Operand>& received) {
    const uint32_t first_step = Inspector::step(group) + 1;
    group.exchange(threads, sent, received);
    modes.insert(Inspector::manifest(group, rank, first_step).mode);
  }

  // The input has `rows` rows of a block for each peer, or of one block that all get. The output
  // has `out_rows` rows of a block from each.
  void exchange(size_t bytes, size_t rows, size_t out_rows, bool gather) {
    begin();
    const size_t width = bytes / rows, out_width = bytes / out_rows, blocks = gather ? 1 : size;
    std::vector<Region> from, to;
    for (int peer = 0; peer < size; ++peer) {
      from.push_back({peer % blocks * width, rows, width, blocks * width});
      to.push_back({peer * out_width, out_rows, out_width, size * out_width});
    }
    Bytes x = input(blocks * bytes), out(size * bytes);
    send({{x.data(), from.data(), nullptr}}, {{out.data(), to.data(), nullptr}});
    for (int peer = 0; peer < size; ++peer) {
      const char* theirs = input_of(peer);
      Bytes expected, found;
      for (size_t row = 0; row < rows; ++row)
        append(expected, theirs, (row * blocks + rank % blocks) * width, width);
      for (size_t row = 0; row < out_rows; ++row)
        append(found, out.data(), (row * size + peer) * out_width, out_width);
      CHECK(found == expected);
    }
  }

  // As in MoE: picked rows, whose number differs between pairs, then a second tensor.
  void exchange_picks(size_t unit, size_t width) {
    begin();
    constexpr size_t kRows = 16, kNote = 12;
    auto count = [&](int sender, int receiver) { return (sender + 2 * receiver) % 3 * unit; };
    auto pick = [&](int receiver, size_t row) {
      return int((row * 5 + receiver) % (kRows + 1)) - 1;
    };
    std::vector<int32_t> picks;
    std::vector<Region> from, to, notes;
    size_t bytes = 0;
    for (int peer = 0; peer < size; bytes += to[peer++].bytes()) {
      from.push_back({picks.size(), count(rank, peer), width, width});
      for (size_t row = 0; row < count(rank, peer); ++row) picks.push_back(pick(peer, row));
      to.push_back({bytes, count(peer, rank), width, width});
      notes.push_back({peer * kNote, 1, kNote, kNote});
    }
    picks.push_back(0);  // an empty table would be none
    Bytes x = input(kRows * width), out(bytes), out_notes(size * kNote);
    send({{x.data(), from.data(), picks.data()}, {x.data(), notes.data(), nullptr}},
         {{out.data(), to.data(), nullptr}, {out_notes.data(), notes.data(), nullptr}});
    for (int peer = 0; peer < size; ++peer) {
      const char* theirs = input_of(peer);
      CHECK(!std::memcmp(&out_notes[peer * kNote], &theirs[rank * kNote], kNote));
      for (size_t row = 0; row < count(peer, rank); ++row)
        if (const int index = pick(rank, row); index >= 0)
          CHECK(!std::memcmp(&out[to[peer].offset + row * width], &theirs[index * width], width));
    }
  }

  static void append(Bytes& to, const char* from, size_t first, size_t length) {
    to.insert(to.end(), from + first, from + first + length);
  }
};

template <class Body>
void with_group(int size, uint32_t start, Body body) {
  const Memory memory(Collectives::bytes(size));
  const Collectives outsider(memory.data(), 0, size, patient);
  for (int rank = 0; rank < size; ++rank) Inspector::counter(outsider, rank).value = start;
  on_ranks(size, [&](int rank) {
    Rank me{{memory.data(), rank, size, patient}, rank, size};
    body(me);
  });
}

void small_calls(Rank& me) {
  for (size_t words : {0, 1, 17, 1000}) {
    me.all_reduce(true, 4 * words);
    me.all_reduce(false, 4 * words);
    me.reduce_scatter(1 + words % 3, 4 * words);
    me.exchange(6 * words, 3, 2, false);
    me.exchange(words, 1, 1, true);
    me.exchange_picks(words % 7, 24);
  }
}

void every_op(int size, bool direct) {
  with_group(size, 0, [&](Rank& me) {
    if (direct) me.group.enable_direct_reads();
    CHECK(Inspector::reads_directly(me.group) == direct);
    // The last rank has three threads, the one before it two, and any others one.
    me.threads = {kPlainThreads, me.rank + 4 - size, false, pthread_self()};
    for (int turn = 0; turn < kBothWays; ++turn) {
      small_calls(me);
      me.all_reduce(true, 4 * kLarge + 4);
      me.all_reduce(false, 4 * kLarge + 4);
      me.reduce_scatter(1, kLarge);
      me.reduce_scatter(300, 1028);
      me.exchange(kLarge, 1, 2048, false);  // more pieces than one direct read takes
      me.exchange(2 * kLarge, 1, 1, true);
      me.exchange(4 * kLarge, 160, 1, false);
      me.exchange_picks(330, 2052);
    }
    CHECK(me.modes.count(Manifest::kOneCopy));
    CHECK(me.modes.count(Manifest::kShares) == (size > 2));
    CHECK(me.modes.count(Manifest::kDirect) == (direct && size > 1));
  });
}

// The ranks' threads change between calls, and with them the length of a step.
void steps_follow_the_fewest_threads() {
  with_group(2, 0, [](Rank& me) {
    for (int most : {3, 2, 1, 3}) {
      me.threads = {kPlainThreads, me.rank ? most : 3, false, pthread_self()};
      me.all_reduce(false, 5 * kLarge + 4);
      CHECK(Inspector::threads(me.group) == most);
    }
  });
}

void a_result_that_bypasses_the_cache() {
  with_group(2, 0, [](Rank& me) { me.exchange((4 << 20) + 24, 1, 1, true); });
}

// The edge falls on each step of each op in turn.
void steps_wrap(uint32_t edge) {
  const std::function<void(Rank&)> ops[] = {
      [](Rank& me) { me.all_reduce(true, 2 * kLarge); },
      [](Rank& me) { me.all_reduce(false, 4000); },
      [](Rank& me) { me.reduce_scatter(1, kLarge / 2); },
      [](Rank& me) { me.exchange(kLarge, 1, 1, false); },
      [](Rank& me) { me.group.enable_direct_reads(); },
  };
  for (const auto& op : ops)
    for (uint32_t before : {1, 2})
      with_group(3, edge - before, [&](Rank& me) {
        op(me);
        me.exchange(600, 3, 2, false);
      });
}

void interrupt() { throw std::runtime_error("interrupted"); }

// Two ranks, of which the test can hold rank 0 back while rank 1 waits in an all-gather.
struct Pair {
  Memory memory{Collectives::bytes(2)};
  std::function<void()> on_tick[2];
  Collectives groups[2] = {{memory.data(), 0, 2, watch(0)}, {memory.data(), 1, 2, watch(1)}};
  Bytes inputs[2] = {noise(0, 2 * kLarge), noise(1, 2 * kLarge)};
  Bytes outputs[2] = {Bytes(4 * kLarge), Bytes(4 * kLarge)};

  // With `direct`, the next gather of each rank is a direct one.
  explicit Pair(bool direct) {
    if (!direct) return;
    on_ranks(2, [&](int rank) {
      groups[rank].enable_direct_reads();
      for (int turn = 1; turn < kBothWays; ++turn) gather(rank);
    });
  }

  Watch watch(int rank) {
    return [this, rank](const Ranks& missing, double waited, const Ranks& before) {
      if (on_tick[rank]) on_tick[rank]();
      return patient(missing, waited, before);
    };
  }

  void gather(int rank) {
    constexpr size_t n = 2 * kLarge;
    const Region from[] = {{0, 1, n, n}, {0, 1, n, n}}, to[] = {{0, 1, n, n}, {n, 1, n, n}};
    std::fill(outputs[rank].begin(), outputs[rank].end(), 0);
    groups[rank].exchange({}, {{inputs[rank].data(), from, nullptr}},
                          {{outputs[rank].data(), to, nullptr}});
  }

  Counter& counter(int rank) { return Inspector::counter(groups[0], rank); }

  Manifest& await_manifest() {
    const uint32_t step = Inspector::step(groups[0]) + 1;
    wait_until([&] { return counter(1).reached(step); });
    return Inspector::manifest(groups[0], 1, step);
  }
};

template <class Error, class Spoil>
void refused(const char* part, bool direct, Spoil spoil) {
  Pair pair(direct);
  std::atomic<bool> done = false;
  pair.on_tick[1] = [&] {
    if (done) interrupt();
  };
  on_ranks(2, [&](int rank) {
    if (rank == 1) {
      CHECK(throws<std::runtime_error>("interrupted", [&] { pair.gather(1); }));
      return;
    }
    spoil(pair.await_manifest());
    CHECK(throws<Error>(part, [&] { pair.gather(0); }));
    done = true;
  });
}

void impossible_manifests_are_refused() {
  for (bool direct : {false, true}) {
    for (uint64_t length : {uint64_t{0}, 2 * kLarge + 1, UINT64_MAX})
      refused<LengthMismatch>("", direct, [&](Manifest& m) { m.to[0].length = length; });
    for (uint64_t steps : {uint64_t{0}, uint64_t{direct ? 2u : 1u}, uint64_t{3}, UINT64_MAX})
      refused<CorruptMemory>("steps", direct, [&](Manifest& m) { m.steps = steps; });
    for (uint64_t mode : {uint64_t{direct ? 3u : 2u}, UINT64_MAX})
      refused<CorruptMemory>("mode", direct, [&](Manifest& m) { m.mode = Manifest::Mode(mode); });
  }
}

void an_unreadable_address_falls_back_to_the_slots() {
  Pair pair(true);
  on_ranks(2, [&](int rank) {
    if (rank == 0) {
      Manifest& manifest = pair.await_manifest();
      CHECK(manifest.mode == Manifest::kDirect);
      manifest.to[0].address = 8;
    }
    pair.gather(rank);
    Bytes expected = pair.inputs[0];
    Rank::append(expected, pair.inputs[1].data(), 0, 2 * kLarge);
    CHECK(pair.outputs[rank] == expected);
  });
}

// The words of an offer are a process, an address, and the secret that lies there.
void a_wrong_offer_turns_direct_reads_off(int word, uint64_t value) {
  Pair pair(false);
  on_ranks(2, [&](int rank) {
    if (rank == 0) reinterpret_cast<uint64_t*>(&pair.await_manifest())[word] = value;
    pair.groups[rank].enable_direct_reads();
    CHECK(!Inspector::reads_directly(pair.groups[rank]));
  });
}

// Rank 0 stalls between publishing its manifest and reading. Meanwhile rank 1 does its whole part,
// gives up waiting and reuses its input.
void a_sender_that_leaves_fails_its_reader() {
  Pair pair(true);
  const uint32_t step = Inspector::step(pair.groups[0]) + 1;
  std::atomic<bool> stalled = false, left = false;
  pair.on_tick[0] = [&] {
    if (left) throw std::runtime_error("root cause");
    stalled = true;
    wait_until([&] { return left.load(); });
  };
  pair.on_tick[1] = interrupt;
  on_ranks(2, [&](int rank) {
    if (rank == 0) {
      CHECK(throws<std::runtime_error>("root cause", [&] { pair.gather(0); }));
      return;
    }
    wait_until([&] { return stalled.load(); });
    CHECK(throws<std::runtime_error>("interrupted", [&] { pair.gather(1); }));
    CHECK(pair.counter(1).value == step + 1);
    pair.inputs[1].assign(2 * kLarge, 0);
    left = true;
  });
}

int main() {
  for (int size : {1, 2, 3}) RUN(every_op(size, true));
  RUN(every_op(4, false));
  CHECK(teams_started > 0);
  RUN(steps_follow_the_fewest_threads());
  RUN(a_result_that_bypasses_the_cache());
  for (uint32_t edge : kEdges) RUN(steps_wrap(edge));
  RUN(impossible_manifests_are_refused());
  RUN(an_unreadable_address_falls_back_to_the_slots());
  for (int word : {0, 1, 2}) RUN(a_wrong_offer_turns_direct_reads_off(word, 0));
  RUN(a_sender_that_leaves_fails_its_reader());
}
