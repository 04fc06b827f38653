// All-reduce over peer memory. Each algorithm has a `plain` kernel, for sums of aligned tensors,
// and a general one. A plain push takes only whole vectors, and has a `ragged` twin for the rest.
// All speak the same protocol, so each rank picks its own.

#include "peers.cuh"

struct Args {
  Stored *x, *out;
  const Places* registered;  // for a captured launch, in the place of `places`; see _graphs.py
  u64 whole, elements;       // whole vectors, and all elements
  u64 pullers;               // the blocks that pull; one more pushes a ragged end
  u64 op, block_vectors, round_vectors, streaming;
  Places places;
  Peers peers;
};

INLINE void store_global(Vec* to, const uint4& v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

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

// A short aligned tensor whose last vector is partial. That one moves in pieces of 8, 4, 2 and 1
// bytes, which take far fewer instructions than its elements would.
struct RaggedVectors {
  Stored* data;
  u64 elements;

  // Without a branch, after which some lanes would load only once the others have their data.
  INLINE Vec load(u32 v) const {
    const char* const at = reinterpret_cast<const char*>(data) + u64(v) * sizeof(Vec);
    const u32 bytes = v == u32(elements) / kLanes ? tail_bytes() : 0;
    const Vec whole = bytes == 0 ? *(const Vec*)at : Vec{};
    const u64 eight = bytes & 8 ? *(const u64*)at : 0;
    const u64 four = bytes & 4 ? *(const u32*)(at + (bytes & 8)) : 0;
    const u64 two = bytes & 2 ? *(const u16*)(at + (bytes & 12)) : 0;
    const u64 one = bytes & 1 ? *(const u8*)(at + (bytes & 14)) : 0;
    const u64 rest = four | two << (bytes & 4) * 8 | one << (bytes & 6) * 8;
    return {whole.low | eight | (bytes & 8 ? 0 : rest), whole.high | (bytes & 8 ? rest : 0)};
  }
  INLINE void store(u32 v, const Vec& value) const {
    char* const at = reinterpret_cast<char*>(data) + u64(v) * sizeof(Vec);
    if (!RARELY(v == u32(elements) / kLanes)) return void(*(Vec*)at = value);
    const u32 bytes = tail_bytes();
    const u64 rest = bytes & 8 ? value.high : value.low;
    if (bytes & 8) *(u64*)at = value.low;
    if (bytes & 4) *(u32*)(at + (bytes & 8)) = rest;
    if (bytes & 2) *(u16*)(at + (bytes & 12)) = rest >> (bytes & 4) * 8;
    if (bytes & 1) *(u8*)(at + (bytes & 14)) = rest >> (bytes & 6) * 8;
  }
  INLINE u32 tail_bytes() const { return u32(elements) % kLanes * sizeof(Stored); }
};

template <bool kPlain, int N>
INLINE void load_all(const Vectors<kPlain>& from, const u32 (&at)[N], Vec (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = from.load(at[i]);
}
// It puts the tail together only once.
template <int N>
INLINE void load_all(const RaggedVectors& from, const u32 (&at)[N], Vec (&values)[N]) {
  const u32 last = u32(from.elements) / kLanes;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = at[i] != last ? ((const Vec*)from.data)[at[i]] : Vec{};
  const Vec tail = from.load(last);
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (at[i] == last) values[i] = tail;
}

template <bool kPlain, class Tensor = Vectors<kPlain>>
struct AllReduce {
  const Args& args;
  const Tensor x{args.x, args.elements}, out{args.out, args.elements};
  const u32 rank = args.peers.rank, op = kPlain ? kSum : args.op;

  // For a push, which is short.
  INLINE u32 vectors() const { return (u32(args.elements) + kLanes - 1) / kLanes; }

  INLINE Vec reduce(const Vec (&parts)[RANKS]) const { return reduce_ranks(op, parts); }

  INLINE Vec reduce_with_peers(const Inbox& inbox, u32 cell, const Vec& mine) const {
    Vec parts[RANKS];
#pragma unroll
    for (int p = 0; p < RANKS; ++p) parts[p] = mine;
    inbox.receive(cell, parts);
    admit_next_kernel();
    return reduce(parts);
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
    const u32 total = vectors();
    if (warp * 32 >= total) return;
    Vec mine;
    const Inbox inbox(args.peers, warp, [&] {
      if (first < total) mine = x.load(first);
      __syncwarp();
    });
    if (first >= total) return;
    inbox.send_to_all(0, mine);
    if (RARELY(first + kStride < total)) {
#pragma unroll 1
      for (u32 cell = 1, v = first + kStride; v < total; ++cell, v += kStride)
        inbox.send_to_all(cell, x.load(v));
#pragma unroll 1
      for (u32 cell = 1, v = first + kStride; v < total; ++cell, v += kStride)
        out.store(v, reduce_with_peers(inbox, cell, x.load(v)));
    }
    out.store(first, reduce_with_peers(inbox, 0, mine));
  }

  // Every rank writes a share of its input to the share's owner, who writes the sum to everyone:
  // two hops, with a ring's bytes and still no barrier. A thread has one vector of every share,
  // and past the end of the tensor its last one.
  INLINE void push_twice() const {
    constexpr u32 kStride = BLOCKS * kThreads;
    const u32 warp = threadIdx.x / 32 * u32(args.peers.blocks) + args.peers.block();
    const u32 first = warp * 32 + threadIdx.x % 32;
    const u32 total = vectors(), share = (total + 32 * RANKS - 1) / (32 * RANKS) * 32;
    if (first >= share) return;
    Vec parts[RANKS + 1];  // the last is this rank's own again
    auto load_shares = [&](u32 v) {
      u32 at[RANKS + 1];
#pragma unroll
      for (int p = 0; p <= RANKS; ++p) at[p] = min((p < RANKS ? p : rank) * share + v, total - 1);
      load_all(x, at, parts);
    };
    const Inbox inbox(args.peers, warp, [&] { load_shares(first), __syncwarp(); });
    Vec mine = parts[RANKS];
    // Even cells carry inputs, and odd ones sums.
    for (u32 cell = 0, v = first; v < share; cell += 2, v += kStride) {
      if (cell > 0) load_shares(v);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank) inbox.send(p, cell, parts[p]);
    }
    for (u32 cell = 0, v = first; v < share; cell += 2, v += kStride) {
      const u32 own = rank * share + v;
      if (cell > 0) mine = x.load(min(own, total - 1));
      const Vec sum = reduce_with_peers(inbox, cell, mine);
      inbox.send_to_all(cell + 1, sum);
      if (own < total) out.store(own, sum);
    }
    for (u32 cell = 1, v = first; v < share; cell += 2, v += kStride) {
      Vec sums[RANKS] = {};
      inbox.receive(cell, sums);
#pragma unroll
      for (int p = 0; p < RANKS; ++p)
        if (p != rank && p * share + v < total) out.store(p * share + v, sums[p]);
    }
  }

  INLINE void spoil_out() const { spoil(args.out, args.elements * sizeof(Stored)); }

  // Where a rank maps x, and out. The table does not change under a launch.
  INLINE Vec places_on(u32 peer) const {
    if (!args.registered) return {args.places.x_at[peer], args.places.out_at[peer]};
    return {__ldg(&args.registered->x_at[peer]), __ldg(&args.registered->out_at[peer])};
  }

  // Pulls take whole vectors. A block of its own pushes the rest meanwhile.
  template <class Tail>
  INLINE void push_tail() const {
    if (threadIdx.x != 0) return;
    const u64 done = args.whole * kLanes;
    const Tail in{args.x + done, args.elements - done}, to{args.out + done, in.elements};
    Vec mine;
    // Not the first warp, which would count the wait a second time.
    const Inbox inbox(args.peers, 1, [&] { mine = in.load(0); });
    inbox.send_to_all(0, mine);
    to.store(0, reduce_with_peers(inbox, 0, mine));
  }

  enum Outcome { kDone, kNotTried, kUnheard, kUnfinished };

  // If every rank's tensors are mapped, nothing needs rounds. Else this leaves no trace: the
  // first sync of the rounds repeats its own.
  //
  // Warps take turns, and in two-shot so do ranks. They start at the end of the tensor, which the
  // kernel before has most likely left in L2.
  template <bool kTwoShot>
  INLINE Outcome pull_in_one_pass(BlockTeam& block_team) const {
    constexpr int kOwners = kTwoShot ? RANKS : 1, kUnroll = RANKS <= 4 ? 2 : 1;
    __shared__ Vec places[RANKS];
    Vec words = places_on(threadIdx.x % RANKS);
    const bool pulls = words.low != 0 & words.high != 0 & args.peers.block() < u32(args.pullers);
    words = {words.low / 16, words.high / 16};
    block_team.announce(false, words, pulls);
    if (RARELY(!pulls)) return kNotTried;

    const u32 whole = args.whole, blocks = args.pullers;
    const u32 turn = (threadIdx.x / 32 * blocks + args.peers.block()) * kOwners + rank % kOwners;
    const u32 back = turn * 32 + 32 - threadIdx.x % 32, stride = blocks * blockDim.x * kOwners;
    auto keep = [&] { places[threadIdx.x] = {words.low * 16, words.high * 16}; };
    if (RARELY(!block_team.hear<false>(words, keep))) return kUnheard;
    words = places[threadIdx.x % RANKS];
    if (RARELY(__any_sync(~0u, words.low == 0 || words.high == 0))) return kNotTried;
    admit_next_kernel();

    Vec at[RANKS];
#pragma unroll
    for (int p = 0; p < RANKS; ++p) at[p] = places[p];
    int end = (whole + 31) / 32 * 32;
#pragma unroll 1
    do {
      Vec parts[kUnroll][RANKS];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (const u32 v = end - back - u * stride; v < whole) {
#pragma unroll
          for (int p = 0; p < RANKS; ++p) parts[u][p] = load_shared((Vec*)at[p].low + v);
        }
      if (!kTwoShot && end <= int(kUnroll * stride)) {
        // The peers' inputs are free as soon as they are read, so the sums overlap the last sync.
        u32 seen = 0;
#pragma unroll
        for (int i = 0; i < kUnroll * RANKS; ++i)
          if (end - back - i / RANKS * stride < whole) seen ^= parts[i / RANKS][i % RANKS].low;
        __syncthreads_or(seen);
        block_team.announce(false, {});
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u)
        if (const u32 v = end - back - u * stride; v < whole) {
          const uint4 total = bit_cast<uint4>(reduce(parts[u]));
#pragma unroll
          for (int p = 0; p < kOwners; ++p)
            store_global((kTwoShot ? (Vec*)at[p].high : (Vec*)args.out) + v, total);
        }
    } while ((end -= kUnroll * stride) > 0);
    if (kTwoShot) __syncthreads(), block_team.announce(true, {});
    block_team.close();  // a store after the wait would delay the kernel's end
    if (RARELY(!block_team.hear<false>(words, [] {}))) return kUnfinished;
    return kDone;
  }

  // A late peer must not write to `out`, whose memory may by then hold something else.
  INLINE void give_up(const BlockTeam& block_team) const {
    block_team.retract();
    spoil_out();
  }

  // Every rank reads its peers' inputs where they lie, or where they staged them. One-shot reduces
  // everything on every rank. Two-shot reduces a share on each and passes the results round.
  template <bool kTwoShot>
  INLINE void pull() const {
    // Only an aligned tensor is mapped, so if all are, all ranks run the same kernel.
    BlockTeam block_team(args.peers);
    const Outcome outcome = kPlain ? pull_in_one_pass<kTwoShot>(block_team) : kNotTried;
    if (!RARELY(outcome != kDone)) return;
    if (args.peers.block() == args.pullers)
      return kPlain ? push_tail<RaggedVectors>() : push_tail<Vectors<false>>();
    if (outcome == kNotTried) return pull_in_rounds<kTwoShot>();
    outcome == kUnheard ? give_up(block_team) : spoil_out();
  }

  template <bool kTwoShot>
  INLINE void pull_in_rounds() const {
    constexpr int kCopies = kPlain ? 8 : 2;
    constexpr int kSums = kPlain ? 8 / RANKS : 1;
    const u64 per_block = args.block_vectors;
    const u64 end = min(args.whole, (args.peers.block() + 1) * per_block);
    const u32 peer = threadIdx.x % RANKS;
    const Vec on_peer = places_on(peer);  // all ranks map a tensor, or none
    const bool stages = on_peer.low == 0, fetches = on_peer.high == 0;
    BlockTeam block_team(args.peers);
    bool release = stages;
    u64 first = min(end, args.peers.block() * per_block);
    do {  // even a block without work, as a peer's may be waiting in its one pass
      const Vectors<kPlain> in = x.from(first), to = out.from(first);
      Shares<kTwoShot> shares(min(end - first, args.round_vectors), rank);
      Vec* const stage = block_team.stage(rank);
      if (stages)
        move_in_batches<kCopies>(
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
      if (!arrived) return fetches ? spoil_out() : give_up(block_team);
      admit_next_kernel();
      if (staging == 0)  // nothing has been cut to the round's length yet
        shares = Shares<kTwoShot>(min(end - first, u64(STAGE_BYTES / sizeof(Vec))), rank);
      const bool keeps = pulling & ~(1 << rank), all_staged = staging == kRankLanes;
      const u32 pushes = ~pulling & kRankLanes & ~(1 << rank);

      move_in_batches<kSums>(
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
        move_in_batches<kCopies>(
            shares.others(),
            [&](u32 i) {
              i = shares.other(i);
              return load_shared(block_team.stage(i / shares.each) + i);
            },
            [&](u32 i, const Vec& v) { write(to, shares.other(i), v); });
      block_team.end_round();
      first += shares.length, release = true;
    } while (first < end);
    block_team.close();
  }
};

using Plain = AllReduce<true>;
using Ragged = AllReduce<true, RaggedVectors>;
using General = AllReduce<false>;

#define KERNEL(name, Kind, method) \
  PEER_KERNEL(name, Args) {        \
    await_previous_kernel();       \
    Kind{args}.method();           \
  }

KERNEL(one_shot_plain, Plain, pull<false>)
KERNEL(one_shot, General, pull<false>)
KERNEL(two_shot_plain, Plain, pull<true>)
KERNEL(two_shot, General, pull<true>)
KERNEL(push_plain, Plain, push)
KERNEL(push_ragged, Ragged, push)
KERNEL(push, General, push)
KERNEL(two_shot_push_plain, Plain, push_twice)
KERNEL(two_shot_push_ragged, Ragged, push_twice)
KERNEL(two_shot_push, General, push_twice)
