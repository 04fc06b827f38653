// The Helix exchange and merge in one launch, through the inbox. Each row has a thread for each of
// its vectors, and one more for its statistics.

#include "peers.cuh"
#include "rows.cuh"

struct Args {
  const Stored* partial;
  const float* stats;
  Stored* out;
  u64 rows, width, block_rows, turns;
  Peers peers;
};

PEER_KERNEL(helix_merge, Args) {
  __shared__ float weights[kThreads / 2][RANKS];
  __shared__ u32 used[kThreads / 2];
  const u32 width = args.width, rank = args.peers.rank, team = (width + kLanes - 1) / kLanes + 1;
  const u32 local_row = threadIdx.x / team, column = threadIdx.x % team * kLanes;
  const bool takes_stats = column >= width;
  auto row_of = [&](u32 turn) {
    return (turn * u32(args.peers.blocks) + args.peers.block()) * u32(args.block_rows) + local_row;
  };
  auto is_busy = [&](u32 turn) { return local_row < args.block_rows && row_of(turn) < args.rows; };
  auto load = [&](u32 turn, u32 peer) {
    const u64 shard = u64(row_of(turn)) * RANKS + peer;
    if (takes_stats) return Vec{bit_cast<u64>(load_some<float, 2>(args.stats + 2 * shard, 2)), 0};
    return bit_cast<Vec>(
        load_some<Stored, kLanes>(args.partial + shard * width + column, width - column));
  };

  await_previous_kernel();
  Vec parts[RANKS], mine;
  auto load_all = [&](u32 turn) {
#pragma unroll
    for (int p = 0; p < RANKS; ++p) parts[p] = load(turn, p);
  };
  if (is_busy(0)) load_all(0);
  const Inbox inbox(args.peers, threadIdx.x / 32 * BLOCKS + args.peers.block());
  for (u32 turn = 0; turn < args.turns && is_busy(turn); ++turn) {
    if (turn > 0) load_all(turn);
#pragma unroll
    for (int p = 0; p < RANKS; ++p)
      if (p != rank) inbox.send(p, turn, parts[p]);
  }

  for (u32 turn = 0; turn < args.turns; ++turn) {
    if (turn > 0) __syncthreads();
    if (is_busy(turn)) {
      if (args.turns > 1) {
        mine = load(turn, rank);
#pragma unroll
        for (int p = 0; p < RANKS; ++p) parts[p] = mine;
      }
      inbox.receive(turn, parts);
      if (takes_stats) {
        const ShardWeights weight(RANKS, [&](int s) { return bit_cast<float2>(parts[s].low); });
        u32 mask = 0;
#pragma unroll
        for (int s = 0; s < RANKS; ++s) {
          mask |= weight.used(s) << s;
          weights[local_row][s] = weight(s);
        }
        used[local_row] = mask;
      }
    }
    __syncthreads();
    admit_next_kernel();
    if (is_busy(turn) && !takes_stats) {
      Values<> total{};
#pragma unroll
      for (int s = 0; s < RANKS; ++s)
        if (used[local_row] >> s & 1) add_weighted(total, unpack(parts[s]), weights[local_row][s]);
      store_values(args.out + u64(row_of(turn)) * width, column, width, total);
    }
  }
}
