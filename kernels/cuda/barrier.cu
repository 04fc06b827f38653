// A kernel of one warp that only waits.

#include "peers.cuh"

// Orders the copy engines' use of the staging areas: what each stream did before it has ended.
extern "C" __global__ void barrier(const __grid_constant__ Peers peers) {
  BlockTeam block_team(peers);
  if (block_team.sync(true)) return block_team.close();
  for (u32 rank = 0; rank < RANKS; ++rank)  // the copies go on, and must then carry NaN
    spoil(peers.arenas[rank] + STAGE_AT, 2ull * BLOCKS * STAGE_BYTES);
}
