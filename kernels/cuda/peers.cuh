// How kernels of different ranks talk. Each rank has an arena that all ranks map; _layout.py lays
// it out and defines RANKS, BLOCKS and the *_AT offsets. All ordering is at system scope, because
// a peer may be another GPU.
//
// The counters that pair one launch with its peers' live in the arena and not in the arguments,
// so a captured launch can be replayed. A replay raises nothing, so a kernel that gives up a wait
// must leave NaN in its results. Its counters then no longer pair with the peers', so whatever has
// given up once stays silent, and gives up at once in every later launch.
#pragma once

#include "numbers.cuh"

constexpr int kThreads = THREADS;
constexpr u32 kRankLanes = (1 << RANKS) - 1;

// Where each rank maps a call's input and output. Zeros for a tensor that peers have not mapped.
struct Places {
  u64 x_at[8], out_at[8];
};

// In host memory, where the watchdog reads and writes it while kernels spin.
struct Status {
  u64 abort, timeout_ns;
  u64 late, missized;  // one more than the rank at fault
  u64 awaited;         // one more than a rank that a long wait is for; the host clears it
  u64 waited_ns[8];    // by the last rank to arrive
};

struct Peers {
  char* arenas[8];
  volatile Status* status;
  u64 rank;
  char* own;  // arenas[rank], without a second load
  // A grid that may not hold so many SMs at once is launched in waves, in the order of its blocks.
  // Ranks may cut it differently, so kernels use these in place of blockIdx and gridDim.
  u64 first_block, blocks;

  INLINE u32 block() const { return u32(first_block) + blockIdx.x; }
};

// What a wait needs of Peers. Passing those by reference would cost every launch a cache miss.
struct Waiter {
  volatile Status* status;
  char* own;

  INLINE Waiter(const Peers& peers) : status(peers.status), own(peers.own) {}
  INLINE Peers peers() const { return {{}, status, 0, own}; }
};

#define RARELY(condition) __builtin_expect(bool(condition), false)

// A small call's time is mostly that of its instructions, so rare ones are kept out of its way.
#define OUT_OF_LINE __device__ __noinline__

#define PEER_KERNEL(name, Args) \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void name(const __grid_constant__ Args args)

// With programmatic dependent launch a kernel starts before its predecessor has ended.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Where ranks share a GPU, an early successor could take the SMs that a late peer needs. So call
// this only after hearing from every peer.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// These bypass L1, which knows nothing of a peer's writes.
INLINE Vec load_shared(const Vec* from) {
  Vec v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(v.low), "=l"(v.high)
               : "l"(from)
               : "memory");
  return v;
}
INLINE void store_shared(Vec* to, const Vec& v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(v.low), "l"(v.high)
               : "memory");
}

// With branches, the compiler would copy registers, and find each address only as it is needed.
INLINE void load_shared_if(u32 condition, const Vec* from, Vec& v) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];}"
      : "+l"(v.low), "+l"(v.high)
      : "l"(from), "r"(condition)
      : "memory");
}
INLINE void store_shared_if(u32 condition, Vec* to, const Vec& v) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.u64 [%0], {%1, %2};}" ::"l"(
          to),
      "l"(v.low), "l"(v.high), "r"(condition)
      : "memory");
}
// Unlike a fence and a store, this does not flush L1.
INLINE void store_release_if(u32 condition, Vec* to, const Vec& v) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.release.sys.global.v2.u64 [%0], {%1, %2};}" ::"l"(
          to),
      "l"(v.low), "l"(v.high), "r"(condition)
      : "memory");
}

INLINE u64 load_shared(const u64* from) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}
INLINE void store_shared(u64* to, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

INLINE u64 load_acquire(const u64* from) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}
INLINE void fence_for_peers() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Drops a line from L2. Like a write, it leaves the line's bytes undefined.
constexpr u32 kLineBytes = 128;
INLINE void discard_line(const char* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// The calling block fills the bytes with ones, which are a NaN of every float type.
INLINE void spoil(void* at, u64 bytes) {
  if (!at) return;
  const u64 vectors = u64(at) % sizeof(Vec) ? 0 : bytes / sizeof(Vec);
#pragma unroll 1
  for (u64 v = threadIdx.x; v < vectors; v += blockDim.x) static_cast<Vec*>(at)[v] = {~0ull, ~0ull};
#pragma unroll 1
  for (u64 i = vectors * sizeof(Vec) + threadIdx.x; i < bytes; i += blockDim.x)
    static_cast<u8*>(at)[i] = 0xFF;
}

INLINE Vec reduce_ranks(u32 op, const Vec (&parts)[RANKS]) {
  return reduce_parts(op, RANKS, [&](int p) { return parts[p]; });
}

// Calls put(i, get(i)) for i below `count`, with several loads in flight for each thread. By
// default the block shares the work. Else this is number `thread` of so many `threads`.
template <int kUnroll, class Get, class Put>
INLINE void move_in_batches(u32 count, Get get, Put put, u32 thread = threadIdx.x,
                            u32 threads = blockDim.x) {
  for (u32 first = thread; first < count; first += kUnroll * threads) {
    decltype(get(0)) values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (u == 0 || first + u * threads < count) values[u] = get(first + u * threads);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (u == 0 || first + u * threads < count) put(first + u * threads, values[u]);
  }
}

// Bounds a spin, and times it.
class Patience {
 public:
  INLINE bool exhausted(const Peers& peers, u32 awaited) {
    if (RARELY(++spins_ == kUntimedSpins)) start_ = nanoseconds();
    if (!RARELY(spins_ % 2048 == 0)) return false;
    spins_ = 2048;
    if (peers.status->abort) return true;
    if (threadIdx.x < 32) peers.status->awaited = awaited + 1;
    if (waited() <= peers.status->timeout_ns) return false;
    peers.status->late = awaited + 1;
    return true;
  }

  // In nanoseconds.
  INLINE u64 waited() const { return spins_ < kUntimedSpins ? 0 : nanoseconds() - start_; }

 private:
  static constexpr u32 kUntimedSpins = 16;  // a few microseconds, which ranks in step never reach

  u32 spins_ = 0;
  u64 start_ = 0;
};

// For Group.stats. One thread of a launch calls it for each wait. The sum is kept in the arena, as
// atomics on host memory are not portable.
INLINE void count_wait(const Peers& peers, u32 last, u64 waited) {
  if (!RARELY(waited)) return;
  u64* const sum = reinterpret_cast<u64*>(peers.own + WAITED_AT) + last;
  peers.status->waited_ns[last] = atomicAdd(sum, waited) + waited;
}
// Lane p has waited so long for rank p.
INLINE void count_longest_wait(const Peers& peers, u64 waited) {
  const u32 lane = threadIdx.x % 32, key = u32(min(waited >> 8, u64(~0u >> 3))) << 3 | lane;
  if (__reduce_max_sync(kRankLanes, key) == key) count_wait(peers, lane, waited);
}

// Ranks in step answer within so many polls. Only a longer wait needs Patience.
constexpr u32 kQuickPolls = 16;

// Joins block b of every rank. Blocks never wait for other blocks of their own rank.
//
// Data moves in rounds of at least one sync, through alternating halves of a staging area. A rank
// that starts round n + 2 has heard everyone in round n + 1, so nobody still reads round n.
class BlockTeam {
 public:
  INLINE explicit BlockTeam(const Peers& peers) : BlockTeam(peers, peers.block()) {}
  INLINE BlockTeam(const Peers& peers, u32 block)
      : peers_(peers), block_(block), counts_(*home()) {}

  INLINE Vec* stage(u32 rank) const {
    const u64 half = 2 * block_ + counts_.y % 2;
    return reinterpret_cast<Vec*>(peers_.arenas[rank] + STAGE_AT + half * STAGE_BYTES);
  }
  INLINE void end_round() { counts_.y ^= 1; }

  // A barrier in which thread p hands rank p two 48-bit words, and gets p's back in `words`.
  // It then runs `on_hearing`, whose writes to shared memory the whole block sees on return. That
  // may also run earlier, on wrong words.
  // With `release`, peers then see what this block has written. False if the wait was given up.
  //
  // `kAcquire` costs a flush of L1. Without it, read what peers wrote only with `load_shared`.
  template <bool kAcquire = true, class OnHearing>
  INLINE bool sync(bool release, Vec& words, OnHearing on_hearing) {
    __syncthreads();
    announce(release, words);
    return hear<kAcquire>(words, on_hearing);
  }
  template <bool kAcquire = true>
  INLINE bool sync(bool release) {
    Vec nothing{};
    return sync<kAcquire>(release, nothing, [] {});
  }

  // The two halves of `sync`. The first must follow a __syncthreads, unless nothing came before.
  INLINE void announce(bool release, const Vec& words, bool speaks = true) {
    ++counts_.x;
    speaks &= threadIdx.x < RANKS & !has_failed();
    Vec* const theirs = flag(peers_.arenas[threadIdx.x % RANKS], peers_.rank);
    const Vec tagged{tag() | words.low, tag() | words.high};
    release ? store_release_if(speaks, theirs, tagged) : store_shared_if(speaks, theirs, tagged);
  }
  template <bool kAcquire = true, class OnHearing>
  INLINE bool hear(Vec& words, OnHearing on_hearing) {
    const Vec* mine = flag(peers_.own, threadIdx.x);
    while (!RARELY(has_failed())) {
      bool has_heard = true;
      if (threadIdx.x < RANKS) {
        u32 polls = 0;
#pragma unroll 1
        do has_heard = poll<kAcquire>(mine, tag(), words);
        while (!has_heard && ++polls < kQuickPolls);
        on_hearing();
      }
      if (!RARELY(__syncthreads_or(!has_heard))) return true;
      if (!wait_long(peers_, mine, tag(), block_ == 0)) break;
    }
    // Later launches stage in the other half, as a late peer may yet read this one.
    if (!has_failed()) {
      counts_.y ^= 1 | kFailed;
      close();
    }
    return false;
  }

  // Takes the last announcement back, after the wait for the peers' has been given up.
  INLINE void retract() const {
    if (const u32 peer = threadIdx.x; peer < RANKS)
      store_shared(flag(peers_.arenas[peer], peers_.rank), {~tag(), ~tag()});
  }

  INLINE void close() {
    if (threadIdx.x == 0) *home() = counts_;
  }

 private:
  static constexpr u32 kFailed = 2;

  INLINE bool has_failed() const { return counts_.y & kFailed; }
  INLINE u64 tag() const { return u64(counts_.x & 0xFFFF) << 48; }
  INLINE uint2* home() const {
    return reinterpret_cast<uint2*>(peers_.own + TEAM_COUNTS_AT) + block_;
  }
  INLINE Vec* flag(char* arena, u32 from) const {
    return reinterpret_cast<Vec*>(arena + FLAGS_AT) + ((2 * block_ + counts_.x % 2) * 8 + from);
  }

  template <bool kAcquire>
  static INLINE bool poll(const Vec* at, u64 tag, Vec& words) {
    words = kAcquire ? Vec{load_shared(&at->low), load_acquire(&at->high)} : load_shared(at);
    words = {words.low ^ tag, words.high ^ tag};
    return (words.low | words.high) >> 48 == 0;
  }
  // By the whole block. False if the wait was given up.
  static OUT_OF_LINE bool wait_long(Waiter waiter, const Vec* at, u64 tag, bool counts) {
    const Peers peers = waiter.peers();
    bool gave_up = false;
    if (threadIdx.x < RANKS) {
      Patience patience;
      for (Vec words; !gave_up && !poll<false>(at, tag, words);)
        gave_up = patience.exhausted(peers, threadIdx.x);
      if (counts) count_longest_wait(peers, patience.waited());
    }
    return !__syncthreads_or(gave_up);
  }

  const Peers& peers_;
  const u32 block_;
  uint2 counts_;  // the syncs so far; the half that is in use, and kFailed
};

// Joins one warp of every rank, with no flag and no fence: an empty cell holds all ones, and each
// 8 bytes have arrived once their upper half differs. A half of all ones is NaN in every float
// type, and is sent as another NaN. No result can change, as all NaN results have the same bits.
//
// `kExact` keeps every bit, and has half as many cells. There the two highest halves are both sent
// as the lower one, and a note in a second cell tells which it was.
//
// The reader empties a cell, and launches alternate between two sets of cells. A peer refills one
// only after hearing from this rank's next launch, which follows the emptying. So every launch
// that opens an inbox must send something to every peer.
template <bool kExact>
class InboxOf {
 public:
  INLINE InboxOf(const Peers& peers, u32 warp) : InboxOf(peers, warp, [] { __syncwarp(); }) {}
  // `join` ends with a barrier among the threads that act as the warp: several warps can, each
  // towards other ranks. Loads before that barrier overlap the one of the inbox's state.
  template <class Join>
  INLINE InboxOf(const Peers& peers, u32 warp, Join join) : peers_(peers) {
    const u32 word = *reinterpret_cast<const u32*>(home(peers, warp));
    join();
    const State state = bit_cast<State>(word);
    has_failed_ = state.has_failed;
    first_ = state.set * RANKS * kSenderCells + warp * 32 + threadIdx.x % 32;
    if (threadIdx.x % 32 == 0) home(peers, warp)->set = state.set ^ 1;
  }

  INLINE void send(u32 peer, u32 cell, const Vec& v) const {
    encode(v, [&](u32 shift, const Vec& words) {
      store_shared_if(!has_failed_, address(peers_.arenas[peer], peers_.rank, cell) + shift, words);
    });
  }
  INLINE void send_to_all(u32 cell, const Vec& v) const {
    encode(v, [&](u32 shift, const Vec& words) {
      const u32 receivers = has_failed_ ? 0 : others();
#pragma unroll
      for (u32 p = 0; p < RANKS; ++p)
        store_shared_if(receivers & 1 << p, address(peers_.arenas[p], peers_.rank, cell) + shift,
                        words);
    });
  }

  // Fills parts[p] for every peer p. If the wait was given up, with NaN, and returns false.
  INLINE bool receive(u32 cell, Vec (&parts)[RANKS]) const {
    Wait wait{};
    gather(cell, 0, others(), parts, wait);
    return !has_failed_;
  }
  // The same from one peer. The caller counts the wait.
  INLINE Vec receive_from(u32 peer, u32 cell, u64& waited) const {
    Vec part[1] = {};
    Wait wait{};
    gather(cell, peer, 1, part, wait);
    waited = wait.nanoseconds;
    return part[0];
  }

 private:
  struct alignas(4) State {
    u16 set, has_failed;
  };
  struct Wait {
    u64 nanoseconds;
    u32 gave_up;
  };

  static constexpr u32 kEmpty = ~0u, kNoted = kEmpty - 1, kOtherNaN = 0x7FFF7FFF;
  static constexpr u64 kMask = 0x9E3779B97F4A7C15;
  static constexpr u32 kSenderCells = INBOX_BYTES / sizeof(Vec), kNotes = kSenderCells / 2;

  // Makes the values that need a note rare ones, which -1 is not.
  static INLINE Vec scrambled(const Vec& v) { return {v.low ^ kMask, v.high ^ kMask}; }
  static INLINE u32 higher_half(const Vec& v) { return max(u32(v.low >> 32), u32(v.high >> 32)); }

  INLINE u32 others() const { return kRankLanes ^ 1 << u32(peers_.rank); }

  // Calls put(distance from the cell, words) for what must be sent.
  template <class Put>
  static INLINE void encode(const Vec& v, Put put) {
    uint4 words = bit_cast<uint4>(kExact ? scrambled(v) : v);
    if constexpr (kExact) {
      if (RARELY(max(words.y, words.w) >= kNoted))
        put(kNotes, Vec{u64(words.y == kEmpty) << 32, u64(words.w == kEmpty) << 32});
      words.y = min(words.y, kNoted), words.w = min(words.w, kNoted);
    } else {
      if (words.y == kEmpty) words.y = kOtherNaN;
      if (words.w == kEmpty) words.w = kOtherNaN;
    }
    put(0, bit_cast<Vec>(words));
  }

  // Fills parts[i] from rank `from + i`, for each bit i of `senders`.
  template <int N>
  INLINE void gather(u32 cell, u32 from, u32 senders, Vec (&parts)[N], Wait& wait) const {
    Vec* const cells = address(peers_.own, from, cell);
    const u32 highest = take(cells, from, senders, parts, wait);
    if constexpr (kExact) {
      if (RARELY(highest == kNoted)) {
        u32 noted = 0;
#pragma unroll
        for (int i = 0; i < N; ++i) noted |= (higher_half(parts[i]) == kNoted) << i;
        Vec notes[N] = {};
        take(cells + kNotes, from, senders & noted, notes, wait);
#pragma unroll
        for (int i = 0; i < N; ++i)
          parts[i] = {parts[i].low | notes[i].low, parts[i].high | notes[i].high};
      }
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (senders & 1 << i) parts[i] = scrambled(parts[i]);
    }
    if (RARELY(has_failed_)) {
#pragma unroll
      for (int i = 0; i < N; ++i) parts[i] = {~0ull, ~0ull};
    }
  }

  // Waits for the cells, and empties them. Returns the highest of their upper halves.
  template <int N>
  INLINE u32 take(Vec* cells, u32 from, u32 senders, Vec (&parts)[N], Wait& wait) const {
    u32 highest;
#pragma unroll 1
    for (u32 polls = 0;; ++polls) {
      highest = 0;
#pragma unroll
      for (int i = 0; i < N; ++i)
        load_shared_if(senders & 1 << i, cells + i * kSenderCells, parts[i]);
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (senders & 1 << i) highest = max(highest, higher_half(parts[i]));
      if (highest != kEmpty || has_failed_) break;
      if (RARELY(polls == kQuickPolls)) {
        wait = wait_long(peers_, cells, from, senders, first_ % kSenderCells, N == RANKS);
        has_failed_ = wait.gave_up;
      }
    }
    const u64 ones = ~(peers_.rank >> 32);  // a constant would be made anew for each store
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (senders & 1 << i) cells[i * kSenderCells] = {ones, ones};
    return highest;
  }

  static OUT_OF_LINE Wait wait_long(Waiter waiter, const Vec* cells, u32 from, u32 senders,
                                    u32 thread, bool counts) {
    const Peers peers = waiter.peers();
    Patience patience;
    u32 last = from, gave_up = false;
    for (; senders != 0 && !gave_up; senders &= senders - 1)
      while (!gave_up &&
             higher_half(load_shared(cells + (__ffs(senders) - 1) * kSenderCells)) == kEmpty)
        gave_up = patience.exhausted(peers, last = from + __ffs(senders) - 1);
    if (gave_up) home(peers, thread / 32)->has_failed = true;
    if (counts && thread == 0) count_wait(peers, last, patience.waited());
    return {patience.waited(), gave_up};
  }

  static INLINE State* home(const Peers& peers, u32 warp) {
    return reinterpret_cast<State*>(peers.own + INBOX_COUNTS_AT) + warp;
  }
  INLINE Vec* address(char* arena, u32 from, u32 cell) const {
    return reinterpret_cast<Vec*>(arena + INBOX_AT) +
           (first_ + from * kSenderCells + cell * BLOCKS * kThreads);
  }

  const Peers& peers_;
  u32 first_;
  mutable u32 has_failed_;
};
using Inbox = InboxOf<!kIsFloat>;
