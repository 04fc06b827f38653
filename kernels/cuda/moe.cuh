// What the two MoE kernels share. docs/plugins.md describes their operands.
//
// Each rank divides its own tokens among the blocks. Block b of every rank then serves share b of
// every rank's tokens, a window of them in each round, so blocks of one rank never wait for each
// other. Within a round, each thread looks after one slot of one rank.
#pragma once

#include "peers.cuh"

constexpr u32 kWarps = kThreads / 32, kBlocks = MOE_BLOCKS;
static_assert((kBlocks & (kBlocks - 1)) == 0, "a power of two");
// The slots of one rank in one round, with each token's rounded up to a power of two.
constexpr u32 kSlots = ROUND_SLOTS;
static_assert(RANKS * kSlots <= kThreads && kSlots % 32 == 0, "a thread for each slot");
// Rows are cut between blocks at multiples of this many bytes.
constexpr u32 kCutBytes = 512;

enum Layout { kByRank, kByExpert, kPadded };

// A kernel's Shape is what a model never changes. At decode sizes the time goes into running each
// instruction once, so there it is compiled in, as the constant SHAPE.
#ifdef SHAPE
#define DEFINE_SHAPE_OF_ARGS               \
  __device__ const Shape kShape = {SHAPE}; \
  INLINE const Shape& shape_of(const Args&) { return kShape; }
#else
#define DEFINE_SHAPE_OF_ARGS \
  INLINE const Shape& shape_of(const Args& args) { return args.shape; }
#endif

// What a dispatch has found out, for the calls that follow it.
struct Route {
  int* words;
  u64 room, tokens, top_k;  // `room` is for each rank's tokens, and `tokens` are this rank's

  // The index here of a slot's id and weight among the dispatched ones, or -1.
  INLINE int& place(u32 rank, u32 token, u32 k) const {
    return words[(rank * room + token) * top_k + k];
  }
  INLINE int* own_ids() const { return words + RANKS * room * top_k; }
  INLINE int& tokens_of(u32 rank) const { return own_ids()[tokens * top_k + rank]; }
};

INLINE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE u32 log2_up(u32 n) { return n <= 1 ? 0 : 32 - __clz(n - 1); }

// The bytes [begin, end) of a row.
struct Columns {
  u32 begin, end;
};

// One block's share of a rank's tokens. Where they are few, several blocks share each one's row.
struct Share {
  u32 first, count, part, parts_log2;

  Share() = default;
  INLINE Share(u32 tokens, const Peers& peers) {
    const u32 block = peers.block(), each = divide_up(tokens, kBlocks);
    parts_log2 = log2_up(kBlocks) - log2_up(min(tokens, kBlocks));
    part = block & ((1 << parts_log2) - 1);
    first = min((block >> parts_log2) * each, tokens);
    count = min(each, tokens - first);
  }

  // Of a window that begins `done` tokens into the share.
  INLINE u32 in_window(u32 done, u32 window) const {
    return done < count ? min(count - done, window) : 0;
  }
  INLINE u32 widest(u32 bytes, u32 cut = kCutBytes) const {
    return ((divide_up(bytes, cut) + (1 << parts_log2) - 1) >> parts_log2) * cut;
  }
  INLINE Columns columns(u32 bytes, u32 cut = kCutBytes) const {
    const u32 each = widest(bytes, cut);
    return {min(part * each, bytes), min((part + 1) * each, bytes)};
  }
};

// The slot that a thread looks after. Each rank starts with another peer, to use all links at once.
struct Slot {
  u32 rank, index, token, k;
  bool exists;

  INLINE Slot(u32 own_rank, u32 top_k) {
    const u32 shift = log2_up(top_k);
    rank = (own_rank + 1 + threadIdx.x / kSlots) % RANKS;
    index = threadIdx.x % kSlots;
    token = index >> shift;
    k = index - (token << shift);
    exists = threadIdx.x < RANKS * kSlots && k < top_k;
  }
};

// Where each lane has a slot: the lanes of this one's token.
INLINE u32 token_lanes(u32 top_k) {
  const u32 slots = 1 << log2_up(top_k);
  return (~0u >> (32 - slots)) << (threadIdx.x % 32 & ~(slots - 1));
}

// For a whole warp: whether no earlier slot of this lane's token goes to the same rank.
INLINE bool is_first_for_owner(bool is_used, u32 owner, u32 top_k) {
  const u32 alike = __match_any_sync(~0u, is_used ? owner : ~0u) & token_lanes(top_k);
  return is_used && __ffs(alike) - 1 == threadIdx.x % 32;
}

// A warp copies up to this many bytes at once, with all its loads in flight together.
constexpr u32 kChunkVectors = 7, kChunkBytes = kChunkVectors * 32 * sizeof(Vec);

enum class Cache { kKeep, kStream };  // kStream is for bytes that this kernel will not use again
// Few tokens stay in L2 for the next kernel. Many would only push the staged ones out.
constexpr bool kFitsCache = FITS_CACHE;
constexpr Cache kTensorCache = kFitsCache ? Cache::kKeep : Cache::kStream;

template <class Unit, Cache kReading, Cache kWriting>
INLINE void copy_units(const char* from, u32 units, char* to, u64 pitch, int row, u32 lanes) {
  constexpr u32 kUnroll = sizeof(Unit) == 16 ? kChunkVectors : 4;
  for (u32 base = 0; base < units; base += 32 * kUnroll) {
    const u32 first = base + threadIdx.x % 32;
    Unit values[kUnroll] = {};
#pragma unroll
    for (u32 u = 0; u < kUnroll; ++u) {
      const Unit* const source = (const Unit*)from + first + 32 * u;
      if (from && first + 32 * u < units)
        values[u] = kReading == Cache::kStream ? __ldcs(source) : __ldcg(source);
    }
    for (u32 rest = lanes; rest != 0; rest &= rest - 1) {
      Unit* const target = (Unit*)(to + __shfl_sync(~0u, row, __ffs(rest) - 1) * pitch) + first;
#pragma unroll
      for (u32 u = 0; u < kUnroll; ++u)
        if (first + 32 * u < units)
          kWriting == Cache::kStream ? __stcs(target + 32 * u, values[u])
                                     : void(target[32 * u] = values[u]);
    }
  }
}

// A warp reads bytes once, or takes zeros for a null `from`, and writes them to each given lane's
// row. A peer's bytes must be read with Cache::kKeep, which bypasses L1.
template <Cache kReading, Cache kWriting>
INLINE void copy_bytes(const char* from, u32 bytes, char* to, u64 pitch = 0, int row = 0,
                       u32 lanes = 1) {
  const u32 misalignment = u64(from) | u64(to) | pitch | bytes;
  if (misalignment % 16 == 0)
    copy_units<uint4, kReading, kWriting>(from, bytes / 16, to, pitch, row, lanes);
  else if (misalignment % 4 == 0)
    copy_units<u32, kReading, kWriting>(from, bytes / 4, to, pitch, row, lanes);
  else
    copy_units<u8, kReading, kWriting>(from, bytes, to, pitch, row, lanes);
}
