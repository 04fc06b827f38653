// Dispatch: each rank stages a window of its tokens, quantising them if QUANTIZES. Every rank then
// reads the ones that it has experts for, once each, and writes them to all their rows.

#include "moe.cuh"
#if QUANTIZES
#include "rows.cuh"
#endif

struct Args {
  const char* x;
  char *out, *scales;
  const int* order;
  u64 rows, row_bytes, x_pitch, out_pitch, window;
  Tokens tokens;
  Peers peers;
};

PEER_KERNEL(spread, Args) {
  __shared__ Tasks tasks;
  await_previous_kernel();
  const u32 rank = args.peers.rank, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 bytes = args.row_bytes, scale_bytes = QUANTIZES ? (bytes + 31) / 32 : 0;
  const u32 stride = padded(bytes) + padded(scale_bytes), window = args.window;
  auto write_rows = [&](const char* from, int row) {
    const u32 lanes = __ballot_sync(~0u, row >= 0);
    if (lanes == 0) return;
    copy_row<true>(from, bytes, args.out, args.out_pitch, row, lanes);
    if (QUANTIZES)
      copy_row<true>(from ? from + padded(bytes) : from, scale_bytes, args.scales, scale_bytes, row,
                     lanes);
  };

  BlockTeam block_team(args.peers);
  for (u64 first = blockIdx.x * window; first < args.tokens.most; first += BLOCKS * window) {
    char* const stage = reinterpret_cast<char*>(block_team.stage(rank));
    const u32 own = first < args.tokens.own ? min(args.tokens.own - first, u64(window)) : 0;
#if QUANTIZES
    for (u32 item = threadIdx.x; item < own * scale_bytes * 4; item += kThreads) {
      const u32 token = item / (scale_bytes * 4), column = item % (scale_bytes * 4) * 8;
      const Stored* x = reinterpret_cast<const Stored*>(args.x + (first + token) * args.x_pitch);
      u8* const row = reinterpret_cast<u8*>(stage) + token * stride;
      const u8 scale = quantize_quarter(x + column, i64(bytes) - column, false, row + column);
      if (item % 4 == 0) row[padded(bytes) + column / 32] = scale;
    }
#else
    for (u32 token = warp; token < own; token += kWarps)
      copy_row<false>(args.x + (first + token) * args.x_pitch, bytes, stage + token * stride);
#endif
    Vec nothing{};
    if (!block_team.sync(true, nothing, [&] { tasks.taken = 0; })) return;
    admit_next_kernel();
    for (u32 task; (task = tasks.next()) < window * RANKS;) {
      const u32 source = (task + rank) % RANKS, token = task / RANKS;
      write_rows(reinterpret_cast<char*>(block_team.stage(source)) + token * stride,
                 args.tokens.place(source, first + token, lane));
    }
    block_team.end_round();
  }
  block_team.close();

  // Unused rows come last, so a warp stops at its first used one.
  const i64 step = BLOCKS * kWarps;
  for (i64 last = args.rows - 1 - (blockIdx.x * kWarps + warp); last >= 0; last -= 32 * step) {
    const i64 row = last - lane * step;
    const bool unused = row >= 0 && args.order[row] < 0;
    write_rows(nullptr, unused ? row : -1);
    if (!__all_sync(~0u, unused)) break;
  }
}
