// What the two MoE kernels share. docs/plugins.md describes their operands.
//
// In a round, block b of every rank handles the same window of token numbers, for all ranks'
// tokens.
#pragma once

#include "peers.cuh"

constexpr u32 kWarps = kThreads / 32;

struct Tokens {
  const int* places;
  // Rank p has counts[p] tokens, whose `slots` places each begin at token starts[p].
  u64 counts[8], starts[8], most, own, slots;

  INLINE int place(u32 rank, u64 token, u32 slot) const {
    return token < counts[rank] && slot < slots ? places[(starts[rank] + token) * slots + slot]
                                                : -1;
  }
};

INLINE u32 padded(u32 bytes) { return (bytes + 15) / 16 * 16; }

template <class Unit, bool kStreaming>
INLINE void copy_units(const char* from, u32 units, char* to, u64 pitch, int row, u32 lanes) {
  constexpr u32 kUnroll = sizeof(Unit) == 16 ? 14 : 4;
  for (u32 base = 0; base < units; base += 32 * kUnroll) {
    const u32 first = base + threadIdx.x % 32;
    Unit values[kUnroll] = {};
#pragma unroll
    for (u32 u = 0; u < kUnroll; ++u)
      if (from && first + 32 * u < units) values[u] = __ldcg((const Unit*)from + first + 32 * u);
    for (u32 rest = lanes; rest != 0; rest &= rest - 1) {
      Unit* const target = (Unit*)(to + __shfl_sync(~0u, row, __ffs(rest) - 1) * pitch) + first;
#pragma unroll
      for (u32 u = 0; u < kUnroll; ++u)
        if (first + 32 * u < units)
          kStreaming ? __stcs(target + 32 * u, values[u]) : void(target[32 * u] = values[u]);
    }
  }
}

// A warp reads a row once, or takes zeros for a null one, and writes it to each given lane's row.
template <bool kStreaming>
INLINE void copy_row(const char* from, u32 bytes, char* to, u64 pitch = 0, int row = 0,
                     u32 lanes = 1) {
  const u32 misalignment = u64(from) | u64(to) | pitch | bytes;
  if (misalignment % 16 == 0)
    copy_units<uint4, kStreaming>(from, bytes / 16, to, pitch, row, lanes);
  else if (misalignment % 4 == 0)
    copy_units<u32, kStreaming>(from, bytes / 4, to, pitch, row, lanes);
  else
    copy_units<u8, kStreaming>(from, bytes, to, pitch, row, lanes);
}

// Hands out a block's tasks to its warps as they become free. Reset it before a barrier.
struct Tasks {
  u32 taken;
  INLINE u32 next() { return __shfl_sync(~0u, threadIdx.x % 32 ? 0 : atomicAdd(&taken, 1), 0); }
};
