// How kernels of different ranks talk. Each rank has an arena that all ranks map; _layout.py lays
// it out and defines RANKS, BLOCKS and the *_AT offsets. All ordering is at system scope, because
// a peer may be another GPU.
//
// The counters that pair one launch with its peers' live in the arena and not in the arguments,
// so a captured launch can be replayed.
#pragma once

#include "numbers.cuh"

constexpr int kThreads = THREADS;
constexpr u32 kRankLanes = (1 << RANKS) - 1;

// In host memory, where the watchdog reads and writes it while kernels spin.
struct Status {
  u64 abort, timeout_ns;
  u64 late, missized;  // one more than the rank at fault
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

// Drops a line from L2. Like a write, it leaves the line's bytes undefined.
constexpr u32 kLineBytes = 128;
INLINE void discard_line(const char* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Bounds a spin.
class Patience {
 public:
  INLINE bool exhausted(const Peers& peers, u32 awaited) {
    if (++spins_ % 2048 != 0) return false;
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    const u32 ticks = now >> 20;  // about milliseconds
    if (spins_ == 2048) start_ = ticks;
    if (spins_ == 0) spins_ = 2048;
    if (peers.status->abort) return true;
    if (ticks - start_ <= peers.status->timeout_ns >> 20) return false;
    peers.status->late = awaited + 1;
    return true;
  }

 private:
  u32 spins_ = 0, start_ = 0;
};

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
  // Like `stage`, but all zeros between rounds.
  INLINE char* notes(u32 rank) const {
    return peers_.arenas[rank] + NOTES_AT + (2 * peers_.block() + counts_.y % 2) * NOTE_BYTES;
  }
  INLINE void end_round() { ++counts_.y; }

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
    if (const u32 peer = threadIdx.x; peer < RANKS) {
      if (release) asm volatile("fence.acq_rel.sys;" ::: "memory");
      store_shared(flag(peer, peers_.rank), {tag() | words.low, tag() | words.high});
    }
  }
  template <class OnHearing>
  INLINE bool hear(Vec& words, OnHearing on_hearing) {
    bool gave_up = false;
    if (const u32 peer = threadIdx.x; peer < RANKS) {
      const Vec* mine = flag(peers_.rank, peer);
      for (Patience patience; !gave_up; gave_up = patience.exhausted(peers_, peer)) {
        asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(words.high) : "l"(&mine->high));
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                     : "=l"(words.low)
                     : "l"(&mine->low)
                     : "memory");
        words = {words.low ^ tag(), words.high ^ tag()};
        if ((words.low | words.high) >> 48 == 0) break;
      }
      on_hearing();
    }
    return !__syncthreads_or(gave_up);
  }

  // Takes the last announcement back, after the wait for the peers' has been given up.
  INLINE void retract() const {
    if (const u32 peer = threadIdx.x; peer < RANKS)
      store_shared(flag(peer, peers_.rank), {~tag(), ~tag()});
  }

  // Waits, without taking a sync, until every peer has reached this same wait or the next sync.
  INLINE void await_peers() const {
    const u32 peer = threadIdx.x;
    if (peer >= RANKS) return;
    BlockTeam next = *this;
    ++next.counts_.x;
    auto waiting = [&](u32 to, u32 from) {
      return reinterpret_cast<u64*>(peers_.arenas[to] + WAITING_AT) + from;
    };
    const u64 mark = next.counts_.x + (1ull << 32);
    store_shared(waiting(peer, peers_.rank), mark);
    const u64* const announced = &next.flag(peers_.rank, peer)->low;
    for (Patience patience; !patience.exhausted(peers_, peer);)
      if (load_shared(waiting(peers_.rank, peer)) == mark ||
          (load_shared(announced) ^ next.tag()) >> 48 == 0)
        break;
  }

  INLINE void close() {
    if (threadIdx.x == 0) *home() = counts_;
  }

 private:
  INLINE u64 tag() const { return u64(counts_.x & 0xFFFF) << 48; }
  INLINE uint2* home() const {
    return reinterpret_cast<uint2*>(peers_.arenas[peers_.rank] + TEAM_COUNTS_AT) + peers_.block();
  }
  INLINE Vec* flag(u32 to, u32 from) const {
    return reinterpret_cast<Vec*>(peers_.arenas[to] + FLAGS_AT) +
           (2 * peers_.block() + counts_.x % 2) * 8 + from;
  }

  const Peers& peers_;
  uint2 counts_;  // syncs and rounds so far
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
    u32* launches = reinterpret_cast<u32*>(peers.arenas[peers.rank] + INBOX_COUNTS_AT) + warp;
    const u32 count = *launches;
    first_ = count % 2 * RANKS * kSenderCells + warp * 32 + threadIdx.x % 32;
    __syncwarp();
    if (threadIdx.x % 32 == 0) *launches = count + 1;
  }

  INLINE void send(u32 peer, u32 cell, Vec v) const {
    if (v.low == kEmpty) v.low = kOtherNaN;
    if (v.high == kEmpty) v.high = kOtherNaN;
    store_shared(address(peer, peers_.rank, cell), v);
  }
  INLINE void send_to_all(u32 cell, const Vec& v) const {
#pragma unroll
    for (u32 step = 1; step < RANKS; ++step) send((peers_.rank + step) % RANKS, cell, v);
  }

  // Fills parts[p] for every peer p. False if the wait was given up.
  INLINE bool receive(u32 cell, Vec (&parts)[RANKS]) const {
    const u32 rank = peers_.rank;
    Vec* const cells = address(rank, 0, cell);
    for (Patience patience;;) {
      int missing = -1;
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank) parts[p] = load_shared(cells + p * kSenderCells);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank && (parts[p].low == kEmpty || parts[p].high == kEmpty)) missing = p;
      if (missing < 0) break;
      if (patience.exhausted(peers_, missing)) return false;
    }
#pragma unroll
    for (int p = 0; p < RANKS; ++p)
      if (p != rank) cells[p * kSenderCells] = {kEmpty, kEmpty};
    return true;
  }

 private:
  static constexpr u64 kEmpty = ~0ull, kOtherNaN = 0x7FFF7FFF7FFF7FFF;
  static constexpr u32 kSenderCells = INBOX_BYTES / sizeof(Vec);

  INLINE Vec* address(u32 to, u32 from, u32 cell) const {
    return reinterpret_cast<Vec*>(peers_.arenas[to] + INBOX_AT) +
           (first_ + from * kSenderCells + cell * BLOCKS * kThreads);
  }

  const Peers& peers_;
  u32 first_;
};
