// All-reduce over peer memory. Each algorithm has a `plain` kernel, for sums of aligned whole
// vectors, and a general one. Both speak the same protocol, so each rank picks its own.

#include "peers.cuh"

struct Args {
  Stored *x, *out;
  // Where each peer maps x and out, if they are in shared memory; else 0.
  u64 x_at[8], out_at[8];
  u64 elements, op, round_vectors, early;
  Peers peers;
};

template <bool kPlain>
struct AllReduce {
  const Args& args;
  const Vectors<kPlain> x{args.x, args.elements}, out{args.out, args.elements};
  const u64 vectors = ceil_div(args.elements, kLanes);
  const u32 rank = args.peers.rank, op = kPlain ? kSum : args.op;

  INLINE Vec reduce(const Vec (&parts)[RANKS]) const {
    return reduce_parts(op, RANKS, [&](int p) { return parts[p]; });
  }

  INLINE bool receive_and_reduce(const Inbox& inbox, u32 cell, Vec& mine) const {
    Vec parts[RANKS];
#pragma unroll
    for (int p = 0; p < RANKS; ++p) parts[p] = mine;
    if (!inbox.receive(cell, parts)) return false;
    mine = reduce(parts);
    return true;
  }

  // Every rank writes its input to every peer: one hop, the lowest latency.
  INLINE void push() const {
    constexpr u32 kStride = Inbox::kWarps * 32;
    const u32 warp = threadIdx.x / 32 * gridDim.x + blockIdx.x,
              first = warp * 32 + threadIdx.x % 32;
    if (warp * 32 >= vectors) return;
    Vec mine = first < vectors ? x.load(first) : Vec{};
    const Inbox inbox(args.peers, warp);
    if (first >= vectors) return;
    inbox.send_to_all(0, mine);
    for (u32 cell = 1, v = first + kStride; v < vectors; ++cell, v += kStride)
      inbox.send_to_all(cell, x.load(v));
    for (u32 cell = 0, v = first; v < vectors; ++cell, v += kStride) {
      if (cell > 0) mine = x.load(v);
      if (!receive_and_reduce(inbox, cell, mine)) return;
      admit_next_kernel();
      out.store(v, mine);
    }
  }

  // Every rank writes each share to its owner, who writes the result to all: two hops.
  INLINE void push_two_shot() const {
    constexpr u32 kStride = Inbox::kWarps * 32, kResults = Inbox::kCellsPerThread / 2;
    const u32 share = ceil_div(vectors, RANKS);
    const u32 warp = threadIdx.x / 32 * gridDim.x + blockIdx.x,
              first = warp * 32 + threadIdx.x % 32;
    if (warp * 32 >= share) return;
    auto load = [&](u32 v) { return v < vectors ? x.load(v) : Vec{}; };
    Vec parts[RANKS];
    auto load_parts = [&](u32 v) {
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank) parts[p] = load(p * share + v);
    };
    load_parts(first);
    const Inbox inbox(args.peers, warp);
    for (u32 cell = 0, v = first; v < share; ++cell, v += kStride) {
      if (cell > 0) load_parts(v);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank) inbox.send(p, cell, parts[p]);
    }
    for (u32 cell = 0, v = first; v < share; ++cell, v += kStride) {
      Vec mine = load(rank * share + v);
      if (!receive_and_reduce(inbox, cell, mine)) return;
      admit_next_kernel();
      inbox.send_to_all(kResults + cell, mine);
      if (rank * share + v < vectors) out.store(rank * share + v, mine);
    }
    for (u32 cell = 0, v = first; v < share; ++cell, v += kStride) {
      if (!inbox.receive(kResults + cell, parts)) return;
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank && p * share + v < vectors) out.store(p * share + v, parts[p]);
    }
  }

  // Calls put(i, get(i)) for i below `count`, with several loads in flight for each thread.
  template <class Get, class Put>
  static INLINE void copy(u32 count, Get get, Put put) {
    constexpr int kUnroll = kPlain ? 4 : 1;
    for (u32 first = threadIdx.x; first < count; first += kUnroll * blockDim.x) {
      Vec values[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (first + u * blockDim.x < count) values[u] = get(first + u * blockDim.x);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (first + u * blockDim.x < count) put(first + u * blockDim.x, values[u]);
    }
  }

  // Every rank reads its peers' inputs where they lie, or where they staged them. One-shot reduces
  // everything on every rank. Two-shot reduces a share on each and passes the results round.
  template <bool kTwoShot>
  INLINE void pull() const {
    __shared__ const Vec* inputs[RANKS];
    __shared__ Vec* outputs[RANKS];
    const u64 per_block = ceil_div(vectors, gridDim.x * 8) * 8;
    const u64 end = min(vectors, (blockIdx.x + 1) * per_block);
    const bool stages = args.x_at[rank] == 0;
    Channel channel(args.peers);
    bool release = stages;
    for (u64 first = blockIdx.x * per_block; first < end; release = true) {
      u32 length = min(end - first, args.round_vectors), share, own_first, own_length;
      auto divide = [&] {
        share = kTwoShot ? ceil_div(length, RANKS * 8) * 8 : length;
        own_first = kTwoShot ? min(rank * share, length) : 0;
        own_length = min(share, length - own_first);
      };
      // The i-th vector of the other ranks' shares, starting after this rank's to spread the load.
      auto other = [&](u32 i) {
        if (!kTwoShot) return i;
        i += own_first + own_length;
        return i < length ? i : i - length;
      };
      divide();
      Vec* const stage = channel.stage(rank);
      if (stages)
        copy(
            length - kTwoShot * own_length, [&](u32 i) { return x.load(first + other(i)); },
            [&](u32 i, const Vec& v) { stage[other(i)] = v; });

      const u32 peer = threadIdx.x % RANKS;
      Vec words{args.x_at[peer] / 16, args.out_at[peer] / 16};
      if (!channel.sync(release, words)) return;
      admit_next_kernel();
      const bool is_peer = threadIdx.x < RANKS;
      if (is_peer) {
        inputs[peer] =
            words.low ? reinterpret_cast<Vec*>(words.low * 16) + first : channel.stage(peer);
        outputs[peer] = words.high ? reinterpret_cast<Vec*>(words.high * 16) + first : nullptr;
      }
      const int staging_ranks = __syncthreads_count(is_peer && words.low == 0);
      if (staging_ranks == 0) {  // nothing has been cut to the round's length yet
        length = min(end - first, u64(STAGE_BYTES / sizeof(Vec)));
        divide();
      }
      bool someone_pulls = false;
#pragma unroll
      for (int p = 0; p < RANKS; ++p) someone_pulls |= p != rank && outputs[p] == nullptr;

      constexpr int kUnroll = kPlain && RANKS <= 4 ? 2 : 1;
      for (u32 at = threadIdx.x; at < own_length; at += kUnroll * blockDim.x) {
        Vec parts[kUnroll][RANKS];
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const u32 i = own_first + at + u * blockDim.x;
          if (i >= own_first + own_length) continue;
#pragma unroll
          for (int p = 0; p < RANKS; ++p)
            parts[u][p] = p == rank ? x.load(first + i) : load_shared(inputs[p] + i);
        }
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          const u32 i = own_first + at + u * blockDim.x;
          if (i >= own_first + own_length) continue;
          const Vec total = reduce(parts[u]);
          out.store(first + i, total);
          if (!kTwoShot) continue;
          if (someone_pulls) stage[i] = total;
#pragma unroll
          for (int p = 0; p < RANKS; ++p)
            if (p != rank && outputs[p] != nullptr) outputs[p][i] = total;
        }
      }

      // A shared input must stay as it is until every rank has read it.
      if ((kTwoShot || staging_ranks < RANKS) && !channel.sync(kTwoShot)) return;
      if (kTwoShot && args.out_at[rank] == 0)
        copy(
            length - own_length,
            [&](u32 i) { return load_shared(channel.stage(other(i) / share) + other(i)); },
            [&](u32 i, const Vec& v) { out.store(first + other(i), v); });
      channel.end_round();
      first += length;
    }
    channel.close();
  }
};

#define KERNEL(name, plain, method)                                                                \
  extern "C" __global__ __launch_bounds__(kThreads) void name(const __grid_constant__ Args args) { \
    await_previous_kernel();                                                                       \
    if (args.early) admit_next_kernel();                                                           \
    AllReduce<plain>{args}.method();                                                               \
  }

KERNEL(one_shot_plain, true, pull<false>)
KERNEL(one_shot, false, pull<false>)
KERNEL(two_shot_plain, true, pull<true>)
KERNEL(two_shot, false, pull<true>)
#if IS_FLOAT
KERNEL(push_plain, true, push)
KERNEL(push, false, push)
KERNEL(push_two_shot_plain, true, push_two_shot)
KERNEL(push_two_shot, false, push_two_shot)
#endif
