// The strided, uneven exchange, and reduce-scatter, which adds up what arrives.
//
// The bytes between two ranks form a stream: each route's region, padded to 16 bytes. Every block
// carries one slice of every stream, a window at a time, through the receiver's staging area.
// That depends on lengths alone, so strides and alignment may differ between the two ends.
// A stream that the receiver has mapped is read where it lies. Short ones go through the inbox.
//
// Ranks may launch different numbers of blocks. Each takes its slices, or its warps of the inbox,
// in rising order, so the lowest that is unfinished runs on every rank.
//
// REDUCES makes it reduce-scatter. CHOSEN makes it exchange_entries, whose choices are in `picks`.

#include "peers.cuh"

#ifndef CHOSEN
#define CHOSEN 0
#endif

constexpr int kMaxRoutes = 4;

// See unicomm.plugin.Region and Route.
struct Region {
  u64 offset, rows, row_bytes, pitch;
  INLINE u64 bytes() const { return rows * row_bytes; }
};

struct Args {
  struct {
    char *source, *target;
    const int* picks;
  } tensors[kMaxRoutes];
  u64 is_plain;  // one route of aligned runs of whole vectors, and no reduction but the sum
  u64 routes, window, op;
  u64 runs, longest[kMaxRoutes];  // for a push
  const Places* registered;       // for a captured launch, in the place of `source_at`
  u64 source_at[8];               // where each rank maps the source of the only route, or zeros
  Region regions[kMaxRoutes][2][RANKS];  // what is sent, then what is received
  Peers peers;

  INLINE Region region(u32 route, int side, u32 peer) const {
    Region region = regions[route][side][peer];
    if (CHOSEN) {
      const int entry = tensors[route].picks[side * RANKS + peer];
      if (entry < 0) region.rows = 0;
      if (entry >= 0 && side == 0) region.offset = entry * region.row_bytes;
    }
    return region;
  }
};

// One end of a copy: maps a position in a region to an address.
struct End {
  char* base;
  u64 row_bytes, pitch;  // no pitch: contiguous
  const int* picks;

  INLINE End(char* contiguous) : base(contiguous), row_bytes(0), pitch(0), picks(nullptr) {}
  INLINE End(char* tensor, const Region& region, const int* table)
      : base(table ? tensor : tensor + region.offset),
        row_bytes(region.row_bytes),
        pitch(table || region.rows > 1 ? region.pitch : 0),
        picks(table ? table + region.offset : nullptr) {}

  INLINE u32 misalignment() const { return u64(base) | (pitch ? pitch | row_bytes : 0); }

  // Null for a row that is not picked.
  INLINE char* at(u64 position) const {
    if (pitch == 0) return base + position;
    const u64 row = position / row_bytes, column = position - row * row_bytes;
    const i64 picked = picks ? picks[row] : i64(row);
    return picked < 0 ? nullptr : base + picked * pitch + column;
  }
};

// The threads that serve one peer.
constexpr u32 kTeam = kThreads / 32 / RANKS * 32;

template <class Unit, int kUnroll>
INLINE void copy_units(const End& from, const End& to, u64 first, u64 units) {
  for (u64 at = threadIdx.x % kTeam; at < units; at += kUnroll * kTeam) {
    Unit values[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const u64 i = at + u * kTeam; i < units)
        if (const char* source = from.at(first + i * sizeof(Unit)))
          values[u] = __ldcg(reinterpret_cast<const Unit*>(source));
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const u64 i = at + u * kTeam; i < units)
        *reinterpret_cast<Unit*>(to.at(first + i * sizeof(Unit))) = values[u];
  }
}

// `first` is a multiple of 16.
INLINE void copy(const End& from, const End& to, u64 first, u64 bytes) {
  const u32 misalignment = from.misalignment() | to.misalignment();
  const u32 unit = misalignment % 16 == 0 ? 16 : misalignment % 4 == 0 ? 4 : 1;
  if (unit == 16) copy_units<uint4, 4>(from, to, first, bytes / 16);
  if (unit == 4) copy_units<u32, 4>(from, to, first, bytes / 4);
  const u64 done = unit == 1 ? 0 : bytes / unit * unit;
  copy_units<u8, 2>(from, to, first + done, bytes - done);
}

// This block's slice of one stream.
struct Slice {
  u64 stream_bytes = 0, first, end;

  INLINE Slice(const Args& args, u32 block, int side, u32 peer) {
    u64 padded = 0;
    for (u32 route = 0; route < args.routes; ++route) {
      stream_bytes += args.region(route, side, peer).bytes();
      padded += ceil_div(args.region(route, side, peer).bytes(), 16) * 16;
    }
    const u64 per_block = ceil_div(padded, BULK_BLOCKS * 512) * 512;
    first = min(padded, block * per_block);
    end = min(padded, first + per_block);
  }

  // Calls visit(route, position in its region, bytes, offset in the window) for a round's window.
  template <class Visit>
  INLINE void walk(const Args& args, int side, u32 peer, u64 window, u64 round, Visit visit) const {
    const u64 from = first + round * window, to = min(end, from + window);
    u64 start = 0;
    for (u32 route = 0; route < args.routes; ++route) {
      const u64 bytes = args.region(route, side, peer).bytes();
      const u64 low = max(from, start), high = min(to, start + bytes);
      if (low < high) visit(route, low - start, high - low, low - from);
      start += ceil_div(bytes, 16) * 16;
    }
  }
};

// It spares a rank's own part if that lies in place, and so is its input.
INLINE void spoil_arrivals(const Args& args) {
  for (u32 route = 0; route < args.routes; ++route)
    for (u32 peer = 0; peer < RANKS; ++peer) {
      const Region& region = args.regions[route][1][peer];
      char* const at = args.tensors[route].target + region.offset;
      const char* const sent = args.tensors[route].source + args.regions[route][0][peer].offset;
      if (peer == args.peers.rank && (CHOSEN || at == sent)) continue;
      for (u64 row = 0; row < region.rows; ++row) spoil(at + row * region.pitch, region.row_bytes);
    }
}

// `source_at` is where rank `threadIdx.x % RANKS` maps this rank's source. False after a failure.
template <bool kReduce>
INLINE bool exchange_slice(const Args& args, u32 block, u64 source_at) {
  const u32 rank = args.peers.rank, team = threadIdx.x / kTeam, peer = team % RANKS;
  const bool lends = source_at != 0;  // all ranks map a tensor, or none
  BlockTeam block_team(args.peers, block);
  const Slice sent(args, block, 0, peer), received(args, block, 1, peer);
  auto end_of = [&](u32 route, int side) {
    const auto& tensors = args.tensors[route];
    const Region region = args.region(route, side, peer);
    return side ? End(tensors.target, region, nullptr)
                : End(tensors.source, region, CHOSEN ? nullptr : tensors.picks);
  };
  auto window = [&](u32 to, u32 from) {
    return reinterpret_cast<char*>(block_team.stage(to)) + from * args.window;
  };

  // In the first sync each rank tells the others where their streams lie, or else how many rounds
  // it needs. The second word has the length of the stream, and which of those two it is.
  Vec words{};
  u64 expected = 0;
  if (threadIdx.x < 32) {
    const u32 to = threadIdx.x % RANKS;
    const Slice slice(args, block, 0, to);
    const u32 needed = __reduce_max_sync(~0u, u32(ceil_div(slice.end - slice.first, args.window)));
    words.low = lends ? (source_at + args.regions[0][0][to].offset) / 16 : needed;
    words.high = 2 * slice.stream_bytes + lends;
    expected = Slice(args, block, 1, to).stream_bytes;
  }

  __shared__ char* lent[RANKS];
  __shared__ u32 rounds, lenders, missized;  // the last two are masks of ranks
  u32 round = 0;
  do {
    if (team < RANKS && !lends)
      sent.walk(args, 0, peer, args.window, round, [&](u32 route, u64 position, u64 bytes, u64 at) {
        const bool direct = peer == rank && !kReduce;
        copy(end_of(route, 0), direct ? end_of(route, 1) : End(window(peer, rank) + at - position),
             position, bytes);
      });
    const bool arrived = block_team.sync(!lends, words, [&] {
      if (round > 0) return;
      const bool is_lent = words.high % 2, is_missized = words.high / 2 != expected;
      lent[threadIdx.x] = reinterpret_cast<char*>(words.low * 16);
      rounds = __reduce_max_sync(kRankLanes, is_lent ? 0 : u32(words.low));
      lenders = __ballot_sync(kRankLanes, is_lent);
      missized = __ballot_sync(kRankLanes, is_missized);
    });
    if (!arrived) return false;
    admit_next_kernel();
    if (missized) {
      // Nothing is read, as a lent stream may be shorter. The peers still need the syncs.
      if (threadIdx.x == 0) args.peers.status->missized = __ffs(missized);
    } else if (kReduce) {
      const Vectors<false> out{reinterpret_cast<Stored*>(args.tensors[0].target),
                               received.stream_bytes / sizeof(Stored)};
      const u64 length = lenders == kRankLanes ? received.end : args.window;
      received.walk(args, 1, peer, length, round, [&](u32, u64 position, u64 bytes, u64) {
        const Vec* inputs[RANKS];
#pragma unroll
        for (int p = 0; p < RANKS; ++p)
          inputs[p] = (Vec*)(lenders >> p & 1 ? lent[p] + position : window(rank, p));
        for (u64 i = threadIdx.x; i * 16 < bytes; i += kThreads) {
          Vec parts[RANKS];
#pragma unroll
          for (int p = 0; p < RANKS; ++p) parts[p] = load_shared(inputs[p] + i);
          // Choosing the op for each element is slow.
          out.store(position / 16 + i,
                    args.op == kSum ? reduce_ranks(kSum, parts) : reduce_ranks(args.op, parts));
        }
      });
    } else if (const bool is_lent = lenders >> peer & 1;
               team < RANKS && (is_lent || peer != rank)) {
      const u64 length = is_lent ? received.end : args.window;
      received.walk(args, 1, peer, length, round, [&](u32 route, u64 position, u64 bytes, u64 at) {
        const End from(is_lent ? lent[peer] : window(rank, peer) + at - position);
        copy(from, end_of(route, 1), position, bytes);
      });
    }
    block_team.end_round();
  } while (++round < rounds);
  const bool is_right = !missized;
  // A lent source must stay as it is until every rank has read it.
  if (lenders && !block_team.sync<false>(false)) return false;
  block_team.close();
  return is_right;
}

enum Outcome { kDone, kNotTried, kGivenUp };

// What exchange_slice does if every rank lends its source, in a fraction of the instructions. Else
// this leaves no trace, as the first sync there repeats its own.
INLINE Outcome read_in_one_pass(const Args& args, u64 source_at) {
  __shared__ const Vec* lent[RANKS];
  BlockTeam block_team(args.peers, blockIdx.x);
  const Region *const sends = args.regions[0][0], *const receives = args.regions[0][1];
  const u32 partner = threadIdx.x % RANKS;
  Vec words{(source_at + sends[partner].offset) / 16, 2 * sends[partner].row_bytes + 1};
  const bool tries = source_at != 0 & args.is_plain != 0 & gridDim.x == BULK_BLOCKS;
  block_team.announce(false, words, tries);
  if (RARELY(!tries)) return kNotTried;
  const u64 expected = 2 * receives[partner].row_bytes + 1;
  auto keep = [&] { lent[partner] = words.high == expected ? (Vec*)(words.low * 16) : nullptr; };
  if (RARELY(!block_team.hear<false>(words, keep))) return kGivenUp;
  if (RARELY(__any_sync(~0u, !lent[partner]))) return kNotTried;
  admit_next_kernel();

  const u32 team = REDUCES ? 0 : threadIdx.x / kTeam, peer = team % RANKS;
  const u32 warp = (REDUCES ? threadIdx.x : threadIdx.x % kTeam) / 32 * BULK_BLOCKS + blockIdx.x;
  const u32 thread = warp * 32 + threadIdx.x % 32, vectors = receives[peer].row_bytes / 16;
  Vec* const to = reinterpret_cast<Vec*>(args.tensors[0].target + receives[peer].offset);
  if constexpr (REDUCES) {
    auto get = [&](u32 v) {
      Array<Vec, RANKS> parts;
#pragma unroll
      for (int p = 0; p < RANKS; ++p) parts.at[p] = load_shared(lent[p] + v);
      return parts;
    };
    auto put = [&](u32 v, const Array<Vec, RANKS>& parts) { to[v] = reduce_ranks(kSum, parts.at); };
    move_in_batches<8 / RANKS>(vectors, get, put, thread, BULK_BLOCKS * kThreads);
  } else if (team < RANKS) {
    const Vec* const from = lent[peer];
    auto get = [&](u32 v) { return load_shared(from + v); };
    auto put = [&](u32 v, const Vec& value) { to[v] = value; };
    move_in_batches<8>(vectors, get, put, thread, BULK_BLOCKS * kTeam);
  }
  block_team.end_round();
  if (RARELY(!block_team.sync<false>(false))) return kGivenUp;
  block_team.close();
  return kDone;
}

PEER_KERNEL(exchange, Args) {
  await_previous_kernel();
  const u32 peer = threadIdx.x % RANKS;
  const u64 source_at =
      args.registered ? __ldg(&args.registered->x_at[peer]) : args.source_at[peer];
  const Outcome outcome = CHOSEN ? kNotTried : read_in_one_pass(args, source_at);
  if (!RARELY(outcome != kDone)) return;
  bool is_right = outcome == kNotTried;
  for (u32 block = blockIdx.x; outcome == kNotTried && block < BULK_BLOCKS; block += gridDim.x)
    is_right &= exchange_slice<REDUCES>(args, block, source_at);
  if (is_right) return;
  __syncthreads();
  spoil_arrivals(args);
}

// The 16 bytes at one position of a short region, or those of them that it has.
class Piece {
 public:
  INLINE Piece(char* tensor, const Region& region, u32 position)
      : region_(region), bytes_(min(u32(region.bytes()) - min(position, u32(region.bytes())), 16)) {
    const u32 row_bytes = region.row_bytes;
    const u32 row = region.rows > 1 && bytes_ > 0 ? position / row_bytes : 0;
    column_ = position - row * row_bytes;
    at_ = tensor + region.offset + row * region.pitch + column_;
    is_vector_ = bytes_ == 16 && column_ + 16 <= row_bytes && u64(at_) % 16 == 0;
  }

  INLINE Vec load() const {
    if (is_vector_) return *reinterpret_cast<const Vec*>(at_);
    Array<u8, 16> bytes{};
    for_bytes([&](char* byte, int i) { bytes.at[i] = *byte; });
    return bit_cast<Vec>(bytes);
  }
  INLINE void store(const Vec& v) const {
    if (is_vector_)
      *reinterpret_cast<Vec*>(at_) = v;
    else
      for_bytes([&](char* byte, int i) { *byte = (i < 8 ? v.low : v.high) >> i % 8 * 8; });
  }

 private:
  template <class Visit>
  INLINE void for_bytes(Visit visit) const {
    if (bytes_ == 0) return;
    char* byte = at_;
    u32 column = column_;
#pragma unroll
    for (int i = 0; i < 16; ++i, ++byte) {
      if (i < bytes_) visit(byte, i);
      if (++column == u32(region_.row_bytes)) column = 0, byte += region_.pitch - region_.row_bytes;
    }
  }

  const Region& region_;
  char* at_;
  const u32 bytes_;
  u32 column_;
  bool is_vector_;
};

// The same, if the region is one aligned run of whole vectors.
class PlainPiece {
 public:
  INLINE PlainPiece(char* tensor, const Region& region, u32 position)
      : at_(reinterpret_cast<Vec*>(tensor + region.offset + position)),
        exists_(position < u32(region.row_bytes)) {}

  INLINE Vec load() const { return exists_ ? *at_ : Vec{}; }
  INLINE void store(const Vec& v) const {
    if (exists_) *at_ = v;
  }

 private:
  Vec* const at_;
  const bool exists_;
};

OUT_OF_LINE void count_teams_wait(Waiter waiter, u64 waited) {
  __shared__ u64 by_peer[RANKS];
  if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < RANKS) by_peer[threadIdx.x / 32] = waited;
  __syncthreads();
  if (threadIdx.x < RANKS) count_longest_wait(waiter.peers(), by_peer[threadIdx.x]);
}

// A team has a warp for each rank, and carries a run of every region of one route. Short regions
// are padded to the longest, as the inbox needs every rank to hear from every other.
template <bool kPlain, class Pieces>
INLINE void push_runs(const Args& args) {
  constexpr u32 kRunBytes = 32 * sizeof(Vec);
  const u32 rank = args.peers.rank, lane = threadIdx.x % 32, peer = threadIdx.x / 32 % RANKS;
  const u32 teams = blockDim.x / (32 * RANKS);
  await_previous_kernel();
  u32 first = blockIdx.x * teams;
#pragma unroll 1
  do {
    const u32 run = first + threadIdx.x / (32 * RANKS);
    u32 route = 0, start = run * kRunBytes;
    for (; !kPlain && route + 1 < args.routes && start >= args.longest[route]; ++route)
      start -= (u32(args.longest[route]) + kRunBytes - 1) / kRunBytes * kRunBytes;
    const u32 position = start + lane * sizeof(Vec);
    const Pieces from(args.tensors[route].source, args.regions[route][0][peer], position);
    const Pieces to(args.tensors[route].target, args.regions[route][1][peer], position);
    // Past the last run, a team that fills the block up has one lane, which keeps the inbox's rule.
    const bool is_busy = lane == 0 || position < u32(args.longest[route]);
    Vec mine;
    const Inbox inbox(args.peers, run, [&] { mine = from.load(), __syncthreads(); });
    if constexpr (REDUCES) {
      if (is_busy && peer != rank) inbox.send(peer, 0, mine);
      if (is_busy && peer == rank) {
        Vec parts[RANKS];
#pragma unroll
        for (int p = 0; p < RANKS; ++p) parts[p] = mine;
        inbox.receive(0, parts);
        admit_next_kernel();
        to.store(reduce_ranks(kPlain ? kSum : args.op, parts));
      }
    } else {
      u64 waited = 0;
      Vec arrival = mine;
      if (is_busy && peer != rank) {
        inbox.send(peer, 0, mine);
        arrival = inbox.receive_from(peer, 0, waited);
      }
      to.store(arrival);
      const bool was_long = __syncthreads_or(waited != 0);
      admit_next_kernel();
      if (RARELY(was_long && first == 0)) count_teams_wait(args.peers, waited);
    }
  } while (RARELY((first += gridDim.x * teams) < u32(args.runs)));
}

#if !CHOSEN
PEER_KERNEL(push_plain, Args) { push_runs<true, PlainPiece>(args); }
PEER_KERNEL(push, Args) { push_runs<false, Piece>(args); }
#endif
