// The kernels around the copy engines' transfers in the fused matmuls.

#include "local.cuh"
#include "peers.cuh"

struct BarrierArgs {
  char* areas[8];
  u64 used_bytes;
  Peers peers;
};

// One warp. What each rank's stream did to the areas before it has ended.
extern "C" __global__ void barrier(const __grid_constant__ BarrierArgs args) {
  BlockTeam block_team(args.peers);
  if (block_team.sync(true)) return block_team.close();
  for (u32 rank = 0; rank < RANKS; ++rank)  // the copies go on, and must then carry NaN
    spoil(args.areas[rank], args.used_bytes);
}

template <bool kPlain>
INLINE void add_in_order(Stored* const (&terms)[8], Stored* out, u64 elements) {
  FOR_ITEMS(v, ceil_div(elements, kLanes)) {
    Vec loaded[TERMS];
#pragma unroll
    for (int t = 0; t < TERMS; ++t) loaded[t] = Vectors<kPlain>{terms[t], elements}.load(v);
    const Vec sum = reduce_parts(kSum, TERMS, [&](int t) { return loaded[t]; });
    Vectors<kPlain>{out, elements}.store(v, sum);
  }
}

KERNEL(add_terms, Stored* terms[8], *out; u64 elements;) {
  u64 misalignment = u64(args.out) | args.elements * sizeof(Stored);
#pragma unroll
  for (int t = 0; t < TERMS; ++t) misalignment |= u64(args.terms[t]);
  if (misalignment % sizeof(Vec) == 0)
    return add_in_order<true>(args.terms, args.out, args.elements);
  add_in_order<false>(args.terms, args.out, args.elements);
}
