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
  // A grid that may not hold so many SMs at once is launched in waves, in the order of its blocks.
  // Ranks may cut it differently, so kernels use these in place of blockIdx and gridDim.
  u64 first_block, blocks;

  INLINE u32 block() const { return u32(first_block) + blockIdx.x; }
};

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

// Bounds a spin, and times it.
class Patience {
 public:
  INLINE bool exhausted(const Peers& peers, u32 awaited) {
    if (++spins_ == kUntimedSpins) start_ = nanoseconds();
    if (spins_ % 2048 != 0) return false;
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
  if (waited == 0) return;
  u64* const sum = reinterpret_cast<u64*>(peers.arenas[peers.rank] + WAITED_AT) + last;
  peers.status->waited_ns[last] = atomicAdd(sum, waited) + waited;
}
// Lane p has waited so long for rank p.
INLINE void count_longest_wait(const Peers& peers, u64 waited) {
  const u32 lane = threadIdx.x % 32, key = u32(min(waited >> 8, u64(~0u >> 3))) << 3 | lane;
  if (__reduce_max_sync(kRankLanes, key) == key) count_wait(peers, lane, waited);
}

// Joins block b of every rank. Blocks never wait for other blocks of their own rank.
//
// Data moves in rounds of at least one sync, through alternating halves of a staging area. A rank
// that starts round n + 2 has heard everyone in round n + 1, so nobody still reads round n.
class BlockTeam {
 public:
  INLINE explicit BlockTeam(const Peers& peers) : peers_(peers), counts_(*home()) {}

  INLINE Vec* stage(u32 rank) const {
    const u64 half = 2 * peers_.block() + counts_.y % 2;
    return reinterpret_cast<Vec*>(peers_.arenas[rank] + STAGE_AT + half * STAGE_BYTES);
  }
  INLINE void end_round() { counts_.y ^= 1; }

  // A barrier in which thread p hands rank p two 48-bit words, and gets p's back in `words`.
  // It then runs `on_hearing`, whose writes to shared memory the whole block sees on return.
  // With `release`, peers then see what this block has written. False if the wait was given up.
  template <class OnHearing>
  INLINE bool sync(bool release, Vec& words, OnHearing on_hearing) {
    __syncthreads();
    announce(release, words);
    return hear(words, on_hearing);
  }
  INLINE bool sync(bool release) {
    Vec nothing{};
    return sync(release, nothing, [] {});
  }

  // The two halves of `sync`. The first must follow a __syncthreads.
  INLINE void announce(bool release, const Vec& words) {
    ++counts_.x;
    if (const u32 peer = threadIdx.x; peer < RANKS && !has_failed()) {
      if (release) fence_for_peers();
      store_shared(flag(peer, peers_.rank), {tag() | words.low, tag() | words.high});
    }
  }
  template <class OnHearing>
  INLINE bool hear(Vec& words, OnHearing on_hearing) {
    bool gave_up = has_failed();
    if (const u32 peer = threadIdx.x; peer < RANKS) {
      const Vec* mine = flag(peers_.rank, peer);
      Patience patience;
      for (; !gave_up; gave_up = patience.exhausted(peers_, peer)) {
        asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(words.high) : "l"(&mine->high));
        words.low = load_acquire(&mine->low);
        words = {words.low ^ tag(), words.high ^ tag()};
        if ((words.low | words.high) >> 48 == 0) break;
      }
      if (peers_.block() == 0) count_longest_wait(peers_, patience.waited());
      on_hearing();
    }
    if (!__syncthreads_or(gave_up)) return true;
    // Later launches stage in the other half, as a late peer may yet read this one.
    if (!has_failed()) counts_.y ^= 1 | kFailed;
    close();
    return false;
  }

  // Takes the last announcement back, after the wait for the peers' has been given up.
  INLINE void retract() const {
    if (const u32 peer = threadIdx.x; peer < RANKS)
      store_shared(flag(peer, peers_.rank), {~tag(), ~tag()});
  }

  INLINE void close() {
    if (threadIdx.x == 0) *home() = counts_;
  }

 private:
  static constexpr u32 kFailed = 2;

  INLINE bool has_failed() const { return counts_.y & kFailed; }
  INLINE u64 tag() const { return u64(counts_.x & 0xFFFF) << 48; }
  INLINE uint2* home() const {
    return reinterpret_cast<uint2*>(peers_.arenas[peers_.rank] + TEAM_COUNTS_AT) + peers_.block();
  }
  INLINE Vec* flag(u32 to, u32 from) const {
    return reinterpret_cast<Vec*>(peers_.arenas[to] + FLAGS_AT) +
           (2 * peers_.block() + counts_.x % 2) * 8 + from;
  }

  const Peers& peers_;
  uint2 counts_;  // the syncs so far; the half that is in use, and kFailed
};

// Joins one warp of every rank, for floats only, with no flag and no fence: an empty cell holds
// all ones, and each 8 bytes that differ have arrived. All ones is a NaN in every float type, and
// is sent as another NaN. No result can change, as all NaN results have the same bits.
//
// The reader empties a cell, and launches alternate between two sets of cells. A peer refills one
// only after hearing from this rank's next launch, which follows the emptying. So every launch
// that opens an inbox must send something to every peer.
class Inbox {
 public:
  INLINE Inbox(const Peers& peers, u32 warp) : peers_(peers) {
    const u32 state = *home(warp);
    has_failed_ = state & kFailed;
    first_ = state % 2 * RANKS * kSenderCells + warp * 32 + threadIdx.x % 32;
    __syncwarp();
    if (threadIdx.x % 32 == 0) *home(warp) = state ^ 1;
  }

  INLINE void send(u32 peer, u32 cell, Vec v) const {
    if (v.low == kEmpty) v.low = kOtherNaN;
    if (v.high == kEmpty) v.high = kOtherNaN;
    if (!has_failed_) store_shared(address(peer, peers_.rank, cell), v);
  }
  INLINE void send_to_all(u32 cell, const Vec& v) const {
#pragma unroll
    for (u32 step = 1; step < RANKS; ++step) send((peers_.rank + step) % RANKS, cell, v);
  }

  // Fills parts[p] for every peer p. If the wait was given up, with NaN, and returns false.
  INLINE bool receive(u32 cell, Vec (&parts)[RANKS]) const {
    const u32 rank = peers_.rank;
    Vec* const cells = address(rank, 0, cell);
    Patience patience;
    u32 last = 0;
    while (!has_failed_) {
      int missing = -1;
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank) parts[p] = load_shared(cells + p * kSenderCells);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank && (parts[p].low == kEmpty || parts[p].high == kEmpty)) missing = p;
      if (missing < 0) break;
      last = missing;
      has_failed_ = patience.exhausted(peers_, last);
    }
    if (first_ % kSenderCells == 0) count_wait(peers_, last, patience.waited());
    if (has_failed_) {
      *home(first_ % kSenderCells / 32) = kFailed;
#pragma unroll
      for (int p = 0; p < RANKS; ++p) parts[p] = {kEmpty, kEmpty};
      return false;
    }
#pragma unroll
    for (int p = 0; p < RANKS; ++p)
      if (p != rank) cells[p * kSenderCells] = {kEmpty, kEmpty};
    return true;
  }

 private:
  static constexpr u64 kEmpty = ~0ull, kOtherNaN = 0x7FFF7FFF7FFF7FFF;
  static constexpr u32 kSenderCells = INBOX_BYTES / sizeof(Vec), kFailed = 2;

  // The set of cells that is in use, and kFailed.
  INLINE u32* home(u32 warp) const {
    return reinterpret_cast<u32*>(peers_.arenas[peers_.rank] + INBOX_COUNTS_AT) + warp;
  }
  INLINE Vec* address(u32 to, u32 from, u32 cell) const {
    return reinterpret_cast<Vec*>(peers_.arenas[to] + INBOX_AT) +
           (first_ + from * kSenderCells + cell * BLOCKS * kThreads);
  }

  const Peers& peers_;
  u32 first_;
  mutable bool has_failed_;
};
