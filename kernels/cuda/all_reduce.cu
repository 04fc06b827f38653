// All-reduce over peer memory. Each algorithm has a `plain` kernel, for sums of aligned whole
// vectors, and a general one. Both speak the same protocol, so each rank picks its own.

#include "peers.cuh"

// Where each rank maps x and out. Zeros for a tensor that peers have not mapped.
struct Places {
  u64 x_at[8], out_at[8];
};

struct Args {
  Stored *x, *out;
  const Places* registered;  // for a captured launch, in the place of `places`; see _graphs.py
  Places places;
  u64 elements, op, block_vectors, round_vectors, streaming;
  Peers peers;
};

// Divides a round's vectors among the ranks that reduce them. In one-shot each rank takes all.
template <bool kTwoShot>
struct Shares {
  u32 length, each, first, own;

  INLINE Shares(u32 length, u32 rank)
      : length(length),
        each((length + RANKS * 8 - 1) / (RANKS * 8) * 8),
        first(kTwoShot ? min(rank * each, length) : 0),
        own(kTwoShot ? min(each, length - first) : length) {}

  // The vectors that other ranks reduce. They start after this rank's, which spreads the load.
  INLINE u32 others() const { return kTwoShot ? length - own : length; }
  INLINE u32 other(u32 i) const {
    if (!kTwoShot) return i;
    i += first + own;
    return i < length ? i : i - length;
  }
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

  // A large message is read and written once, so it gives way in L2 to what is staged.
  INLINE Vec read(const Vectors<kPlain>& in, u32 v) const {
    if (!kPlain || !args.streaming) return in.load(v);
    return bit_cast<Vec>(__ldcs(reinterpret_cast<const uint4*>(in.data) + v));
  }
  INLINE void write(const Vectors<kPlain>& to, u32 v, const Vec& value) const {
    if (!kPlain || !args.streaming) return to.store(v, value);
    __stcs(reinterpret_cast<uint4*>(to.data) + v, bit_cast<uint4>(value));
  }

  // Every rank writes its input to every peer: one hop, the lowest latency.
  INLINE void push() const {
    constexpr u32 kStride = BLOCKS * kThreads;
    const u32 warp = threadIdx.x / 32 * u32(args.peers.blocks) + args.peers.block();
    const u32 first = warp * 32 + threadIdx.x % 32;
    await_previous_kernel();
    if (warp * 32 >= vectors) return;
    Vec mine = first < vectors ? x.load(first) : Vec{};
    const Inbox inbox(args.peers, warp);
    if (first >= vectors) return;
    inbox.send_to_all(0, mine);
    for (u32 cell = 1, v = first + kStride; v < vectors; ++cell, v += kStride)
      inbox.send_to_all(cell, x.load(v));
    for (u32 cell = 0, v = first; v < vectors; ++cell, v += kStride) {
      if (cell > 0) mine = x.load(v);
      Vec parts[RANKS];
#pragma unroll
      for (int p = 0; p < RANKS; ++p) parts[p] = mine;
      inbox.receive(cell, parts);
      admit_next_kernel();
      out.store(v, reduce(parts));
    }
  }

  // Every rank writes a share of its input to the share's owner, who writes the sum to everyone:
  // two hops, with a ring's bytes and still no barrier. A thread has one vector of every share.
  INLINE void push_twice() const {
    constexpr u32 kStride = BLOCKS * kThreads;
    const u32 warp = threadIdx.x / 32 * u32(args.peers.blocks) + args.peers.block();
    const u32 first = warp * 32 + threadIdx.x % 32;
    const u32 total = vectors, share = (total + 32 * RANKS - 1) / (32 * RANKS) * 32;
    await_previous_kernel();
    if (first >= share) return;
    auto load_shares = [&](u32 v, Vec(&parts)[RANKS]) {
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        parts[p] = p * share + v < total ? x.load(p * share + v) : Vec{};
    };
    Vec parts[RANKS], mine;
    load_shares(first, parts);
    const Inbox inbox(args.peers, warp);
    // Even cells carry inputs, and odd ones sums.
    for (u32 cell = 0, v = first; v < share; cell += 2, v += kStride) {
      if (cell > 0) load_shares(v, parts);
#pragma unroll
      for (int p = 0; p < RANKS; ++p) {
        if (p != rank) inbox.send(p, cell, parts[p]);
        if (p == rank && cell == 0) mine = parts[p];
      }
    }
    for (u32 cell = 0, v = first; v < share; cell += 2, v += kStride) {
      const u32 own = rank * share + v;
      if (cell > 0) mine = own < total ? x.load(own) : Vec{};
#pragma unroll
      for (int p = 0; p < RANKS; ++p) parts[p] = mine;
      inbox.receive(cell, parts);
      admit_next_kernel();
      const Vec sum = reduce(parts);
      inbox.send_to_all(cell + 1, sum);
      if (own < total) out.store(own, sum);
    }
    for (u32 cell = 1, v = first; v < share; cell += 2, v += kStride) {
      inbox.receive(cell, parts);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank && p * share + v < total) out.store(p * share + v, parts[p]);
    }
  }

  INLINE void spoil_out() const { spoil(args.out, args.elements * sizeof(Stored)); }

  // Where a rank maps x, and out. The table does not change under a launch.
  INLINE Vec places_on(u32 peer) const {
    if (!args.registered) return {args.places.x_at[peer], args.places.out_at[peer]};
    return {__ldg(&args.registered->x_at[peer]), __ldg(&args.registered->out_at[peer])};
  }

  // Calls put(i, get(i)) for i below `count`, with several loads in flight for each thread.
  template <int kUnroll, class Get, class Put>
  static INLINE void stream(u32 count, Get get, Put put) {
    for (u32 first = threadIdx.x; first < count; first += kUnroll * blockDim.x) {
      decltype(get(0)) values[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (u == 0 || first + u * blockDim.x < count) values[u] = get(first + u * blockDim.x);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (u == 0 || first + u * blockDim.x < count) put(first + u * blockDim.x, values[u]);
    }
  }

  // Every rank reads its peers' inputs where they lie, or where they staged them. One-shot reduces
  // everything on every rank. Two-shot reduces a share on each and passes the results round.
  template <bool kTwoShot>
  INLINE void pull() const {
    constexpr int kCopies = kPlain ? 8 : 2;
    constexpr int kSums = kPlain ? 8 / RANKS : 1;
    const u64 per_block = args.block_vectors,
              end = min(vectors, (args.peers.block() + 1) * per_block);
    const u32 peer = threadIdx.x % RANKS;
    const Vec on_peer = places_on(peer);  // all ranks map a tensor, or none
    const bool stages = on_peer.low == 0, fetches = on_peer.high == 0;
    await_previous_kernel();
    BlockTeam block_team(args.peers);
    bool release = stages;
    for (u64 first = args.peers.block() * per_block; first < end; release = true) {
      const Vectors<kPlain> in = x.from(first), to = out.from(first);
      Shares<kTwoShot> shares(min(end - first, args.round_vectors), rank);
      Vec* const stage = block_team.stage(rank);
      if (stages)
        stream<kCopies>(
            shares.others(), [&](u32 i) { return read(in, shares.other(i)); },
            [&](u32 i, const Vec& v) { stage[shares.other(i)] = v; });

      Vec words{on_peer.low / 16, on_peer.high / 16};
      __shared__ const Vec* inputs[RANKS];
      __shared__ Vec* outputs[RANKS];
      __shared__ u32 staging, pulling;  // masks of ranks
      const bool arrived = block_team.sync(release, words, [&] {
        inputs[peer] = words.low ? (Vec*)(words.low * 16) + first : block_team.stage(peer);
        if (kPlain && peer == rank) inputs[peer] = (Vec*)in.data;
        outputs[peer] = (Vec*)(words.high * 16) + first;
        staging = __ballot_sync(kRankLanes, words.low == 0);
        pulling = __ballot_sync(kRankLanes, words.high == 0);
      });
      if (!arrived) {
        // A late peer must not write to `out`, whose memory may by then hold something else.
        if (!fetches) block_team.retract();
        return spoil_out();
      }
      admit_next_kernel();
      if (staging == 0)  // nothing has been cut to the round's length yet
        shares = Shares<kTwoShot>(min(end - first, u64(STAGE_BYTES / sizeof(Vec))), rank);
      const bool keeps = pulling & ~(1 << rank), all_staged = staging == kRankLanes;
      const u32 pushes = ~pulling & kRankLanes & ~(1 << rank);

      stream<kSums>(
          shares.own,
          [&](u32 i) {
            Array<Vec, RANKS> parts;
#pragma unroll
            for (int p = 0; p < RANKS; ++p)
              parts.at[p] = !kPlain && p == rank ? in.load(shares.first + i)
                                                 : load_shared(inputs[p] + shares.first + i);
            return parts;
          },
          [&](u32 i, const Array<Vec, RANKS>& parts) {
            const Vec total = reduce(parts.at);
            i += shares.first;
            write(to, i, total);
            if (!kTwoShot) return;
            if (keeps) stage[i] = total;
            for (u32 rest = pushes; rest != 0; rest &= rest - 1)
              outputs[__ffs(rest) - 1][i] = total;
          });

      // A shared input must stay as it is until every rank has read it.
      if ((kTwoShot || !all_staged) && !block_team.sync(kTwoShot)) return spoil_out();
      if (kTwoShot && fetches)
        stream<kCopies>(
            shares.others(),
            [&](u32 i) {
              i = shares.other(i);
              return load_shared(block_team.stage(i / shares.each) + i);
            },
            [&](u32 i, const Vec& v) { write(to, shares.other(i), v); });
      block_team.end_round();
      first += shares.length;
    }
    block_team.close();
  }
};

#define KERNEL(name, plain, method) \
  PEER_KERNEL(name, Args) { AllReduce<plain>{args}.method(); }

KERNEL(one_shot_plain, true, pull<false>)
KERNEL(one_shot, false, pull<false>)
KERNEL(two_shot_plain, true, pull<true>)
KERNEL(two_shot, false, pull<true>)
#if IS_FLOAT
KERNEL(push_plain, true, push)
KERNEL(push, false, push)
KERNEL(two_shot_push_plain, true, push_twice)
KERNEL(two_shot_push, false, push_twice)
#endif
