// One warp that goes before a flow, so that waiting for a late rank holds one SM and not the
// flow's. Each rank may launch it or not.

#include "moe.cuh"

extern "C" __global__ void gate(const __grid_constant__ Peers peers) {
  Meeting meeting(peers);
  if (lane_id() < RANKS) meeting.await_arrival();
}
