// Kernels of one warp that only wait.

#include "peers.cuh"

// Orders the copy engines' use of the staging areas: what each stream did before it has ended.
extern "C" __global__ void barrier(const __grid_constant__ Peers peers) {
  BlockTeam block_team(peers);
  if (block_team.sync(true)) block_team.close();
}

// Goes before a kernel that begins with a sync, so that waiting for a late rank holds one SM.
// Each rank may launch it or not.
extern "C" __global__ void await_peers(const __grid_constant__ Peers peers) {
  BlockTeam(peers).await_peers();
}
