// The strided, uneven exchange, and reduce-scatter, which adds up what arrives.
//
// The bytes between two ranks form a stream: each route's region, padded to 16 bytes. Every block
// carries one slice of every stream, a window at a time, through the receiver's staging area.
// That depends on lengths alone, so strides and alignment may differ between the two ends.

#include "peers.cuh"

// For the step exchange_entries: `picks` holds its choices.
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
  u64 routes, window, op;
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
INLINE void copy_units(const End& from, const End& to, u64 first, u32 units) {
  for (u32 at = threadIdx.x % kTeam; at < units; at += kUnroll * kTeam) {
    Unit values[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const u32 i = at + u * kTeam; i < units)
        if (const char* source = from.at(first + i * sizeof(Unit)))
          values[u] = __ldcg(reinterpret_cast<const Unit*>(source));
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      if (const u32 i = at + u * kTeam; i < units)
        *reinterpret_cast<Unit*>(to.at(first + i * sizeof(Unit))) = values[u];
  }
}

// `first` is a multiple of 16.
INLINE void copy(const End& from, const End& to, u64 first, u32 bytes) {
  const u32 misalignment = from.misalignment() | to.misalignment();
  const u32 unit = misalignment % 16 == 0 ? 16 : misalignment % 4 == 0 ? 4 : 1;
  if (unit == 16) copy_units<uint4, 4>(from, to, first, bytes / 16);
  if (unit == 4) copy_units<u32, 4>(from, to, first, bytes / 4);
  const u32 done = unit == 1 ? 0 : bytes / unit * unit;
  copy_units<u8, 2>(from, to, first + done, bytes - done);
}

// This block's slice of one stream.
struct Slice {
  u64 stream_bytes = 0, first, end;

  INLINE Slice(const Args& args, int side, u32 peer) {
    u64 padded = 0;
    for (u32 route = 0; route < args.routes; ++route) {
      stream_bytes += args.region(route, side, peer).bytes();
      padded += ceil_div(args.region(route, side, peer).bytes(), 16) * 16;
    }
    const u64 per_block = ceil_div(padded, BULK_BLOCKS * 512) * 512;
    first = min(padded, args.peers.block() * per_block);
    end = min(padded, first + per_block);
  }

  // Calls visit(route, position in its region, bytes, offset in the window) for a round's window.
  template <class Visit>
  INLINE void walk(const Args& args, int side, u32 peer, u64 round, Visit visit) const {
    const u64 from = first + round * args.window, to = min(end, from + args.window);
    u64 start = 0;
    for (u32 route = 0; route < args.routes; ++route) {
      const u64 bytes = args.region(route, side, peer).bytes();
      const u64 low = max(from, start), high = min(to, start + bytes);
      if (low < high) visit(route, low - start, u32(high - low), low - from);
      start += ceil_div(bytes, 16) * 16;
    }
  }
};

INLINE void spoil_arrivals(const Args& args) {
  for (u32 route = 0; route < args.routes; ++route)
    for (u32 peer = 0; peer < RANKS; ++peer) {
      const Region& region = args.regions[route][1][peer];
      for (u64 row = 0; peer != args.peers.rank && row < region.rows; ++row)
        spoil(args.tensors[route].target + region.offset + row * region.pitch, region.row_bytes);
    }
}

template <bool kReduce>
INLINE void exchange_rounds(const Args& args) {
  await_previous_kernel();
  const u32 rank = args.peers.rank, team = threadIdx.x / kTeam, peer = team % RANKS;
  BlockTeam block_team(args.peers);
  const Slice sent(args, 0, peer), received(args, 1, peer);
  auto end_of = [&](u32 route, int side) {
    const auto& tensors = args.tensors[route];
    const Region region = args.region(route, side, peer);
    return side ? End(tensors.target, region, nullptr)
                : End(tensors.source, region, CHOSEN ? nullptr : tensors.picks);
  };
  auto window = [&](u32 to, u32 from) {
    return reinterpret_cast<char*>(block_team.stage(to)) + from * args.window;
  };

  // In the first sync each rank tells the others how many rounds it needs and what it sends them.
  Vec words{};
  u64 expected = 0, rounds = 1;
  if (threadIdx.x < 32) {
    const Slice to_peer(args, 0, threadIdx.x % RANKS);
    const u32 needed = ceil_div(to_peer.end - to_peer.first, args.window);
    words = {__reduce_max_sync(~0u, needed), to_peer.stream_bytes};
    expected = Slice(args, 1, threadIdx.x % RANKS).stream_bytes;
  }

  for (u64 round = 0; round < rounds; ++round) {
    if (team < RANKS)
      sent.walk(args, 0, peer, round, [&](u32 route, u64 position, u32 bytes, u64 offset) {
        const bool direct = peer == rank && !kReduce;
        copy(end_of(route, 0),
             direct ? end_of(route, 1) : End(window(peer, rank) + offset - position), position,
             bytes);
      });
    __shared__ u32 most_rounds;
    const bool arrived = block_team.sync(true, words, [&] {
      if (round > 0) return;
      if (words.high != expected) args.peers.status->missized = threadIdx.x + 1;
      most_rounds = __reduce_max_sync(kRankLanes, u32(words.low));
    });
    if (!arrived) return spoil_arrivals(args);
    admit_next_kernel();
    rounds = max(most_rounds, 1u);
    if (kReduce) {
      const Vectors<false> out{reinterpret_cast<Stored*>(args.tensors[0].target),
                               received.stream_bytes / sizeof(Stored)};
      received.walk(args, 1, peer, round, [&](u32, u64 position, u32 bytes, u64) {
        for (u32 i = threadIdx.x; i * 16 < bytes; i += kThreads) {
          Vec parts[RANKS];
#pragma unroll
          for (int p = 0; p < RANKS; ++p)
            parts[p] = load_shared(reinterpret_cast<Vec*>(window(rank, p)) + i);
          out.store(position / 16 + i,
                    reduce_parts(args.op, RANKS, [&](int p) { return parts[p]; }));
        }
      });
    } else if (team < RANKS && peer != rank) {
      received.walk(args, 1, peer, round, [&](u32 route, u64 position, u32 bytes, u64 offset) {
        copy(End(window(rank, peer) + offset - position), end_of(route, 1), position, bytes);
      });
    }
    block_team.end_round();
  }
  block_team.close();
}

PEER_KERNEL(exchange, Args) { exchange_rounds<REDUCES>(args); }
