// What the MoE kernels share. docs/reference/steps.md describes their operands.
//
// A dispatch and a combine have two kernels each. For few bytes, the `decode` ones push them into
// inboxes with no barrier (moe_inbox.cuh). The others write and read rows where they lie, in a flow
// of steps (moe_flow.cuh). Each rank may launch any number of blocks, and all must be resident.
#pragma once

#include "copying.cuh"
#include "peers.cuh"

constexpr u32 kWarps = kThreads / 32;

enum Layout { kByRank, kByExpert, kPadded };

// A kernel's Shape is what a model never changes. At decode sizes the time goes into running each
// instruction once, so for a model's rows it is compiled in, as the constant SHAPE.
#ifdef SHAPE
#define DEFINE_SHAPE_OF_ARGS               \
  __device__ const Shape kShape = {SHAPE}; \
  INLINE const Shape& shape_of(const Args&) { return kShape; }
#else
#define DEFINE_SHAPE_OF_ARGS \
  INLINE const Shape& shape_of(const Args& args) { return args.shape; }
#endif

INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE u32 log2_up(u32 n) { return n <= 1 ? 0 : 32 - __clz(n - 1); }

// What a dispatch has found out, for the calls that follow it.
struct Route {
  int* words;
  u64 room, tokens, top_k;  // `room` is for each rank's tokens, and `tokens` are this rank's

  // The index here of a slot's id and weight among the dispatched ones, or a negative number.
  // For this rank's own slots, that number tells their row on another rank.
  INLINE int& place(u32 rank, u32 token, u32 k) const {
    return words[(rank * room + token) * top_k + k];
  }
  INLINE int* own_ids() const { return words + RANKS * room * top_k; }
  INLINE int& tokens_of(u32 rank) const { return own_ids()[tokens * top_k + rank]; }

  // Both keep -1, which is no row.
  static INLINE int place_elsewhere(int row) { return -2 - row; }
  INLINE int row_at(int place, bool by_rank) const {
    return place < 0 ? -2 - place : by_rank ? u32(place) / u32(top_k) : place;
  }
};

// Slots spread over lanes, with each token's rounded up to a power of two.
struct Slot {
  u32 shift, token, k;

  INLINE Slot(u32 index, u32 top_k)
      : shift(log2_up(top_k)), token(index >> shift), k(index & ((1 << shift) - 1)) {}
  INLINE u32 token_lanes() const { return (~0u >> (32 - (1 << shift))) << (lane_id() - k); }
};

// The bytes or elements [begin, end) of a row.
struct Columns {
  u32 begin, end;

  INLINE Columns(u32 part, u32 each, u32 all)
      : begin(min(u64(part) * each, u64(all))), end(begin + min(each, all - begin)) {}
  INLINE u32 length() const { return end - begin; }
};

// A tensor that peers may have mapped. _lending.py fills its entry as they do.
struct Lent {
  const u64* entry;  // in host memory: where each rank sees the allocation, or 0. May be null.
  u64* copy;         // of the entry, in the arena, where it is quicker to read
  u64 offset;

  INLINE u64 seen_by(u32 rank) const {
    if (!entry) return 0;
    u64 base = load_shared(copy + rank);
    if (!base) copy[rank] = base = load_shared(entry + rank);
    return base ? base + offset : 0;
  }
};

// The ranks' launches of one call. They greet each other in cells of 32 bits, each of which carries
// the launch's number as its proof of arrival.
//
// Every launch hears from every rank, which has then ended its previous one. So two sets of cells
// are enough: nobody still reads launch n when a peer writes n + 2.
class Meeting {
 public:
  INLINE explicit Meeting(const Peers& peers)
      : peers(peers), number(counts()[blockIdx.x] + 1), awaited_(blamed()) {}

  // If any launch of any rank has given up before, this one has failed from its start.
  INLINE bool has_failed() const { return awaited_; }

  INLINE u64 tagged(u32 value) const { return u64(number) << 32 | value; }
  INLINE bool is_fresh(u64 word) const { return word >> 32 == number; }

  INLINE void say(u32 to, u32 column, u32 value) const {
    if (!has_failed()) store_shared(cell(to, peers.rank, column), tagged(value));
  }
  // An even column, and the next.
  INLINE void say(u32 to, u32 column, u32 first, u32 second) const {
    if (has_failed()) return;
    store_shared(reinterpret_cast<Vec*>(cell(to, peers.rank, column)),
                 {tagged(first), tagged(second)});
  }
  template <class... Value>
  INLINE void say_to_all(u32 column, Value... values) const {
#pragma unroll
    for (u32 to = 0; to < RANKS; ++to) say(to, column, values...);
  }

  // One column of every rank. These waits leave `has_failed` set if they are given up.
  INLINE void hear_all(u32 column, u32 (&values)[RANKS]) {
    for (Patience patience;;) {
      u64 words[RANKS];
#pragma unroll
      for (u32 p = 0; p < RANKS; ++p) words[p] = load_shared(cell(peers.rank, p, column));
      int missing = -1;
#pragma unroll
      for (u32 p = 0; p < RANKS; ++p) {
        values[p] = words[p];
        if (!is_fresh(words[p]) && (missing < 0 || p != peers.rank)) missing = p;
      }
      if (missing < 0 || gives_up(patience, missing)) return;
    }
  }
  INLINE uint2 hear_pair(u32 from, u32 column) {
    Patience patience;
    return hear_pair(from, column, patience);
  }
  // The first pair of every rank, on that rank's lane of one warp. This wait is the one that
  // counts.
  INLINE uint2 hear_first() {
    Patience patience;
    const uint2 pair = hear_pair(lane_id(), 0, patience);
    if (blockIdx.x == 0) count_longest_wait(peers, patience.waited());
    return pair;
  }

  // On each rank's lane, before the launch itself: until that rank has got here too, or further.
  INLINE void await_arrival() {
    const u32 peer = lane_id();
    say(peer, kArrivalColumn, 0);
    Patience patience;
    while (!is_fresh(load_shared(cell(peers.rank, peer, kArrivalColumn))) &&
           !is_fresh(load_shared(cell(peers.rank, peer, 0))) && !gives_up(patience, peer)) {
    }
    count_longest_wait(peers, patience.waited());
  }

  INLINE bool gives_up(Patience& patience, u32 awaited) {
    if (!has_failed() && !patience.exhausted(peers, awaited)) return false;
    if (!has_failed()) awaited_ = awaited + 1;
    return true;
  }
  // Notices that another launch has given up.
  INLINE void look_for_failure() { awaited_ = blamed(); }

  // Call it once, after a barrier of the block. Blocks that this grid lacks are counted for too.
  INLINE void count_launch() const {
    if (const u32 block = blockIdx.x + threadIdx.x * gridDim.x; block < MOE_BLOCKS)
      counts()[block] = number;
  }

  // For the whole block: whether any of its threads has failed. If so it stops all ranks' launches,
  // and returns when this rank's host can know, or the results would pass for good.
  INLINE bool ends_in_failure() const {
    if (__builtin_expect(!__syncthreads_or(has_failed()), 1)) return false;
    if (has_failed()) {
#pragma unroll 1
      for (u32 p = 0; p < RANKS; ++p) store_shared(blame(p), awaited_);
      for (Patience patience; !peers.status->late && !patience.exhausted(peers, awaited_ - 1);)
        if (peers.status->abort) break;
    }
    __syncthreads();
    return true;
  }

  const Peers& peers;
  const u32 number;

 private:
  static constexpr u32 kArrivalColumn = 4;  // which no flow uses

  INLINE uint2 hear_pair(u32 from, u32 column, Patience& patience) {
    for (;;) {
      const Vec words = load_shared(reinterpret_cast<Vec*>(cell(peers.rank, from, column)));
      if ((is_fresh(words.low) && is_fresh(words.high)) || gives_up(patience, from))
        return {u32(words.low), u32(words.high)};
    }
  }
  INLINE u32* counts() const {
    return reinterpret_cast<u32*>(peers.arenas[peers.rank] + MOE_COUNTS_AT);
  }
  INLINE u64* blame(u32 rank) const {
    return reinterpret_cast<u64*>(peers.arenas[rank] + MOE_BLAME_AT);
  }
  INLINE u32 blamed() const { return load_shared(blame(peers.rank)); }
  INLINE u64* cell(u32 to, u32 from, u32 column) const {
    return reinterpret_cast<u64*>(peers.arenas[to] + GREETINGS_AT) +
           (number % 2 * RANKS + from) * GREETING_COLUMNS + column;
  }

  u32 awaited_;  // one more than the rank at fault
};
