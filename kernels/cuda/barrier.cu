// Orders the copy engines' use of the staging areas: what each stream did before it has ended.

#include "peers.cuh"

extern "C" __global__ void barrier(const __grid_constant__ Peers peers) {
  BlockTeam block_team(peers);
  if (block_team.sync(true)) block_team.close();
}
