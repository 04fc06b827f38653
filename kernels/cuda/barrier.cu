// Orders the copy engines' use of the staging areas: what each stream did before it has ended.

#include "peers.cuh"

extern "C" __global__ void barrier(const __grid_constant__ Peers peers) {
  Channel channel(peers);
  if (channel.sync(true)) channel.close();
}
