// Combine: the experts' ranks tell each token's rank where its rows are and what they weigh. A row
// in shared memory is read where it lies; any other is first copied to the reader's staging area.

#include "moe.cuh"
#include "rows.cuh"

struct Args {
  const char* y;
  Stored* out;
  const int* ids;
  const float* weights;
  u64 y_at[8];  // where each rank can read y, or 0
  u64 shared;   // all can
  u64 width, pitch, top_k, local, by_expert, window, shared_window;
  Tokens tokens;
  Peers peers;
};

struct Note {
  int row;
  float weight;
};

struct Term {
  const Vec* row;
  float weight;
};

PEER_KERNEL(collect, Args) {
  __shared__ const char* sources[RANKS];
  __shared__ u32 all_shared, any_shared, moves;
  __shared__ struct {
    const char* from;
    char* to;
  } pending[kThreads];
  __shared__ Term terms[kWarps][32];
  __shared__ Tasks tasks;
  await_previous_kernel();
  const u32 rank = args.peers.rank, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  BlockTeam block_team(args.peers);
  Vec words{args.y_at[threadIdx.x % RANKS] / 16, args.shared};
  const bool arrived = block_team.sync(false, words, [&] {
    sources[threadIdx.x] = reinterpret_cast<const char*>(words.low * 16);
    all_shared = __all_sync(kRankLanes, words.high);
    any_shared = __any_sync(kRankLanes, words.high);
    moves = 0;
  });
  if (!arrived) return;
  admit_next_kernel();

  // A token has a term for each slot, or for each rank.
  const u32 width = args.width, bytes = width * sizeof(Stored), slots = args.tokens.slots;
  const u32 per_token = args.by_expert ? args.top_k : RANKS;
  const u32 window = all_shared ? args.shared_window : args.window;
  auto notes = [&](u32 reader) { return reinterpret_cast<Note*>(block_team.stage(reader)); };
  auto staged = [&](u32 reader, u32 term) {
    return reinterpret_cast<char*>(block_team.stage(reader)) +
           padded(window * per_token * sizeof(Note)) + term * padded(bytes);
  };

  for (u64 first = u64(blockIdx.x) * window; first < args.tokens.most; first += BLOCKS * window) {
    for (u32 base = 0; base < RANKS * window * slots; base += kThreads) {
      const u32 item = base + threadIdx.x, slot = item % slots, token = item / slots / RANKS;
      const u32 reader = item / slots % RANKS;
      if (const int row = token < window ? args.tokens.place(reader, first + token, slot) : -1;
          row >= 0) {
        const u32 term = token * per_token + (args.by_expert ? slot : rank);
        notes(reader)[term] = {row, args.weights ? args.weights[row] : 1.0f};
        if (args.y_at[reader] == 0)
          pending[atomicAdd(&moves, 1)] = {args.y + row * args.pitch * sizeof(Stored),
                                           staged(reader, term)};
      }
      if (args.shared) continue;
      __syncthreads();
      const u32 count = moves;
      for (u32 move = warp; move < count; move += kWarps)
        copy_row<false>(pending[move].from, bytes, pending[move].to);
      __syncthreads();
      if (threadIdx.x == 0) moves = 0;
      __syncthreads();
    }
    Vec nothing{};
    if (!block_team.sync(true, nothing, [&] { tasks.taken = 0; })) return;

    // A task is a piece of one token's row. Few tokens are cut finer, to keep all warps busy.
    const u32 own = first < args.tokens.own ? min(args.tokens.own - first, u64(window)) : 0;
    const u32 vectors = (width + kLanes - 1) / kLanes, piece = own >= 4 * kWarps ? 480 : 96;
    const u32 pieces = (vectors + piece - 1) / piece;
    for (u32 task; (task = tasks.next()) < own * pieces;) {
      const u32 token = task / pieces, term = token * per_token + lane;
      const int id = lane < args.top_k ? args.ids[(first + token) * args.top_k + lane] : -1;
      u32 owner = u32(id) / u32(args.local), key = id;
      bool is_used = id >= 0;
      if (!args.by_expert) {
        is_used = __reduce_or_sync(~0u, is_used ? 1 << owner : 0) >> lane & 1;
        owner = key = lane;
      }
      const u32 used = __ballot_sync(~0u, is_used), count = __popc(used);
      u32 place = 0;
      for (u32 rest = used; rest != 0; rest &= rest - 1) {
        const u32 other = __ffs(rest) - 1, other_key = __shfl_sync(~0u, key, other);
        place += other_key < key || (other_key == key && other < lane);
      }
      if (is_used) {
        const Note note = bit_cast<Note>(__ldcg(reinterpret_cast<const u64*>(notes(rank) + term)));
        const char* row = sources[owner] ? sources[owner] + note.row * args.pitch * sizeof(Stored)
                                         : staged(rank, term);
        terms[warp][place] = {reinterpret_cast<const Vec*>(row), note.weight};
      }
      __syncwarp();

      constexpr u32 kBatch = 4, kSpan = 3;  // terms, and vectors of each, in flight
      const u32 end = min(vectors, (task % pieces + 1) * piece);
      for (u32 v = task % pieces * piece + lane; v < end; v += 32 * kSpan) {
        Values<> totals[kSpan] = {};
        for (u32 batch = 0; batch < count; batch += kBatch) {
          Vec parts[kBatch][kSpan];
#pragma unroll
          for (u32 i = 0; i < kBatch * kSpan; ++i)
            if (batch + i / kSpan < count && v + i % kSpan * 32 < end)
              parts[i / kSpan][i % kSpan] =
                  load_shared(terms[warp][batch + i / kSpan].row + v + i % kSpan * 32);
#pragma unroll
          for (u32 i = 0; i < kBatch * kSpan; ++i)
            if (batch + i / kSpan < count)
              add_weighted(totals[i % kSpan], unpack(parts[i / kSpan][i % kSpan]),
                           terms[warp][batch + i / kSpan].weight);
        }
#pragma unroll
        for (u32 i = 0; i < kSpan; ++i)
          if (v + 32 * i < end)
            store_values(args.out + (first + token) * args.pitch, (v + 32 * i) * kLanes, width,
                         totals[i]);
      }
      __syncwarp();
    }
    block_team.end_round();
  }
  // A shared y must stay as it is until every rank has read it.
  if (any_shared && !block_team.sync(false)) return;
  block_team.close();
}
