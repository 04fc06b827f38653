// Reductions that travel in the block format FORMAT, in one launch and with the bits of
// unicomm/_ops/quantized_reductions.py. Rank p sums slice p of every rank's x. With GATHERS the
// sums are quantised again and given to all, which is an all-reduce. They are divided by DIVISOR.
//
// A warp works on a tile: 32 * N consecutive values of a slice whose rows are padded to whole
// blocks. A lane has N / 8 runs of 8, placed so that a block's lanes touch adjacent memory.
// The `plain` kernels are for aligned rows of whole runs. Each rank picks its own.

#include "formats.cuh"
#include "peers.cuh"
#include "rows.cuh"

using Format = FORMAT;
using Scale = Format::Scale;

// `rows` of `width` elements from element `first` of x on, in groups of `group_rows` adjacent ones.
struct Slice {
  u64 first, rows, width, group_rows;
};

struct Args {
  const Stored* x;
  Stored* out;
  Slice slices[RANKS];
  u64 group_pitch, round_up;
  u64 tiles, block_tiles, round_tiles;  // of the longest slice
  Peers peers;
};

template <int N>
using Runs = Array<Vec, N / kLanes>;

template <bool kPlain>
struct Counting {
  using Index = u64;
};
template <>
struct Counting<true> {
  using Index = u32;
};

// Where a lane's values of a tile lie. A plain one counts in runs, and so in 32 bits.
template <int N, bool kPlain>
class Place {
 public:
  INLINE Place(const Args& args, u32 owner, u32 tile) {
    const Slice& slice = args.slices[owner];
    const u32 lane = threadIdx.x % 32, rows = GATHERS ? 1 : slice.rows;
    u32 block = tile * (32 / kLanesOfBlock) + lane / kLanesOfBlock, row = 0;
    width_ = slice.width / kUnit, row_in_x_ = slice.first / kUnit;
    row_in_out_ = GATHERS ? row_in_x_ : 0;
    if (rows > 1) {
      const u32 row_blocks = ceil_div(slice.width, Format::kBlock), group = slice.group_rows;
      row = min(block / row_blocks, rows - 1), block -= row * row_blocks;
      row_in_x_ += row / group * Index(args.group_pitch / kUnit) + row % group * width_;
      row_in_out_ = row * width_;
    }
    column_ = Index(block) * (Format::kBlock / kUnit) + lane % kLanesOfBlock * kRun;
  }

  // Beyond the row's end it gives the last run again, which changes no scale, nor that of a sum.
  INLINE Runs<N> load(const Stored* x) const {
    Runs<N> runs;
#pragma unroll
    for (int r = 0; r < N / 8; ++r) {
      const Index at = min(column(r), (max(width_, Index(1)) - 1) / kRun * kRun);
      if constexpr (kPlain) {
#pragma unroll
        for (int v = 0; v < kVectors; ++v)
          runs.at[r * kVectors + v] =
              load_once(reinterpret_cast<const Vec*>(x) + u64(row_in_x_ + at) * kVectors + v);
      } else {
        const auto run = bit_cast<Runs<8>>(load_some<Stored, 8>(x + row_in_x_ + at, width_ - at));
#pragma unroll
        for (int v = 0; v < kVectors; ++v) runs.at[r * kVectors + v] = run.at[v];
      }
    }
    return runs;
  }

  INLINE void store(Stored* out, const Values<N>& values) const {
    const auto vectors = bit_cast<Array<Values<>, N / kLanes>>(values);
#pragma unroll
    for (int i = 0; i < N / kLanes; ++i) {
      const Index at = column(i / kVectors);
      const u32 v = i % kVectors;
      if (!kPlain)
        store_values(out + row_in_out_, at + v * kLanes, width_, vectors.at[i]);
      else if (at < width_)
        store_once(reinterpret_cast<Vec*>(out) + u64(row_in_out_ + at) * kVectors + v,
                   pack(vectors.at[i]));
    }
  }

 private:
  using Index = typename Counting<kPlain>::Index;
  static constexpr u32 kLanesOfBlock = Format::kBlock / N, kVectors = 8 / kLanes;
  static constexpr u32 kUnit = kPlain ? 8 : 1, kRun = 8 / kUnit;

  INLINE Index column(int run) const { return column_ + run * kLanesOfBlock * kRun; }

  Index row_in_x_, row_in_out_, column_, width_;
};

template <int N>
using Part = Quantized<Format, N>;
template <int N>
struct Parts {
  Part<N> of[RANKS];
};

template <int N>
INLINE Part<N> quantize(const Args& args, const Runs<N>& runs) {
  Array<Values<>, N / kLanes> values;
#pragma unroll
  for (int v = 0; v < N / kLanes; ++v) values.at[v] = unpack(runs.at[v]);
  return quantized<Format>(bit_cast<Values<N>>(values), args.round_up);
}
template <int N>
INLINE Values<N> dequantize(const Part<N>& part) {
  return dequantized_sum<Format, Element>(1, 1, [&](int) { return part; });
}
template <class Result, int N>
INLINE Values<N> sum_of(const Parts<N>& parts) {
  return dequantized_sum<Format, Result>(RANKS, DIVISOR, [&](int p) { return parts.of[p]; });
}
template <int N>
INLINE Part<N> quantized_sum_of(const Args& args, const Parts<N>& parts) {
  return quantized<Format>(sum_of<float32>(parts), args.round_up);
}

// No barrier: a cell of the inbox holds 8 values and their scale. It cannot look empty, as
// quantising never gives the byte 0xFF.
template <bool kPlain>
struct Pushed {
  using Scales = Array<Scale, 8 / sizeof(Scale)>;

  const Args& args;
  const u32 rank = args.peers.rank, blocks = args.peers.blocks;
  const u32 warp = threadIdx.x / 32 * blocks + args.peers.block();

  static INLINE Vec to_cell(const Part<8>& part) {
    return {bit_cast<u64>(part.codes), bit_cast<u64>(Scales{part.scale})};
  }
  static INLINE Part<8> from_cell(const Vec& cell) {
    return {bit_cast<Codes<8>>(cell.low), bit_cast<Scales>(cell.high).at[0]};
  }
  static INLINE Parts<8> receive(const Inbox& inbox, u32 cell, const Vec& mine) {
    Vec cells[RANKS];
#pragma unroll
    for (int p = 0; p < RANKS; ++p) cells[p] = mine;
    inbox.receive(cell, cells);
    admit_next_kernel();
    Parts<8> parts;
#pragma unroll
    for (int p = 0; p < RANKS; ++p) parts.of[p] = from_cell(cells[p]);
    return parts;
  }

  // One hop. A warp sends its tile to all, even if only the owner sums it, since the inbox requires
  // that.
  INLINE void to_all() const {
    const Place<8, kPlain> place(args, warp % RANKS, warp / RANKS);
    await_previous_kernel();
    if (warp >= u32(args.tiles) * RANKS) return;
    const Runs<8> runs = place.load(args.x);
    const Inbox inbox(args.peers, warp);
    const Vec mine = to_cell(quantize<8>(args, runs));
    inbox.send_to_all(0, mine);
    const Parts<8> parts = receive(inbox, 0, mine);
    if (GATHERS)
      place.store(args.out, dequantize(quantized_sum_of(args, parts)));
    else if (warp % RANKS == rank)
      place.store(args.out, sum_of<Element>(parts));
  }

  // A hop to the owners, and another back. A warp has one tile of each slice.
  INLINE void to_owners() const {
    auto place = [&](u32 owner) { return Place<8, kPlain>(args, owner, warp); };
    await_previous_kernel();
    if (warp >= args.tiles) return;
    Runs<8> runs[RANKS];
#pragma unroll
    for (u32 p = 0; p < RANKS; ++p) runs[p] = place(p).load(args.x);
    const Inbox inbox(args.peers, warp);
    Vec mine;
#pragma unroll
    for (u32 p = 0; p < RANKS; ++p) {
      const Vec cell = to_cell(quantize<8>(args, runs[p]));
      if (p == rank) mine = cell;
      if (p != rank) inbox.send(p, 0, cell);
    }
    const Parts<8> parts = receive(inbox, 0, mine);
    if (!GATHERS) return place(rank).store(args.out, sum_of<Element>(parts));
    const Vec sum = to_cell(quantized_sum_of(args, parts));
    inbox.send_to_all(1, sum);
    const Parts<8> sums = receive(inbox, 1, sum);
#pragma unroll
    for (u32 p = 0; p < RANKS; ++p) place(p).store(args.out, dequantize(sums.of[p]));
  }
};

// In rounds, each rank writes its tiles to their owner's stage, which sums them, and then fetches
// the sums. Successive rounds overlap, so that each adds only one barrier: a step writes to one
// half of the stages, and reads what the step before wrote to the other.
// A stage has a window of `round_tiles` for each sender and one for the sums, and then the scales
// of all those, in a vector for each tile.
template <bool kPlain>
struct Staged {
  static constexpr u32 kSums = RANKS, kLanesOfBlock = Format::kBlock / 16, kBatch = kPlain ? 4 : 1;

  const Args& args;
  const u32 rank = args.peers.rank, lane = threadIdx.x % 32, warps = blockDim.x / 32;

  INLINE Place<16, kPlain> place(u32 owner, u32 tile) const { return {args, owner, tile}; }

  INLINE Vec* data_at(Vec* stage, u32 window, u32 tile) const {
    return stage + ((window * u32(args.round_tiles) + tile) * 32 + lane);
  }
  INLINE Scale* scale_at(Vec* stage, u32 window, u32 tile) const {
    const u32 vector = ((kSums + 1) * 32 + window) * u32(args.round_tiles) + tile;
    return reinterpret_cast<Scale*>(stage + vector) + lane / kLanesOfBlock;
  }
  INLINE void put(Vec* stage, u32 window, u32 tile, const Part<16>& part) const {
    *data_at(stage, window, tile) = bit_cast<Vec>(part.codes);
    if (lane % kLanesOfBlock == 0) *scale_at(stage, window, tile) = part.scale;
  }
  INLINE Part<16> get(Vec* stage, u32 window, u32 tile) const {
    return {bit_cast<Codes<16>>(__ldcg(reinterpret_cast<uint4*>(data_at(stage, window, tile)))),
            __ldcg(scale_at(stage, window, tile))};
  }

  // Or L2 would write what has been summed back to memory.
  INLINE void discard(Vec* stage, u32 tile) const {
    constexpr u32 kLines = 32 * sizeof(Vec) / kLineBytes;
    __syncwarp();
    const char* const start = reinterpret_cast<char*>(data_at(stage, lane / kLines, tile) - lane);
    if (lane < kLines * RANKS) discard_line(start + lane % kLines * kLineBytes);
  }

  // Calls use(i, fetch(i)) for i below `count`, with several fetches in flight for each warp.
  template <u32 kCount, class Fetch, class Use>
  INLINE void stream(u32 count, Fetch fetch, Use use) const {
    for (u32 first = threadIdx.x / 32; first < count; first += kCount * warps) {
      decltype(fetch(0)) fetched[kCount];
#pragma unroll
      for (u32 b = 0; b < kCount; ++b)
        fetched[b] = fetch(first + b * warps < count ? first + b * warps : first);
#pragma unroll
      for (u32 b = 0; b < kCount; ++b)
        if (b == 0 || first + b * warps < count) use(first + b * warps, fetched[b]);
    }
  }

  // Each rank starts with another owner, which spreads the load over the links.
  INLINE u32 owner(u32 i) const { return (i + rank) % RANKS; }

  INLINE void scatter(const BlockTeam& team, u32 first, u32 tiles) const {
    stream<kBatch>(
        tiles * RANKS, [&](u32 i) { return place(owner(i), first + i / RANKS).load(args.x); },
        [&](u32 i, const Runs<16>& runs) {
          put(team.stage(owner(i)), rank, i / RANKS, quantize<16>(args, runs));
        });
  }

  INLINE void sum(Vec* arrived, Vec* stage, u32 first, u32 tiles) const {
    stream<1>(
        tiles,
        [&](u32 tile) {
          Parts<16> parts;
#pragma unroll
          for (int p = 0; p < RANKS; ++p) parts.of[p] = get(arrived, p, tile);
          return parts;
        },
        [&](u32 tile, const Parts<16>& parts) {
          if (GATHERS)
            put(stage, kSums, tile, quantized_sum_of(args, parts));
          else
            place(rank, first + tile).store(args.out, sum_of<Element>(parts));
          discard(arrived, tile);
        });
  }

  INLINE void gather(const BlockTeam& team, int to_other_half, u32 first, u32 tiles) const {
    stream<kBatch>(
        tiles * RANKS,
        [&](u32 i) { return get(team.stage(owner(i)) + to_other_half, kSums, i / RANKS); },
        [&](u32 i, const Part<16>& sum) {
          place(owner(i), first + i / RANKS).store(args.out, dequantize(sum));
        });
  }

  INLINE void run() const {
    const int length = args.round_tiles, start = args.peers.block() * u32(args.block_tiles);
    const int count = min(u32(args.tiles) - start, u32(args.block_tiles));
    auto tiles_from = [&](int first) { return first < 0 ? 0 : max(min(count - first, length), 0); };
    await_previous_kernel();
    BlockTeam team(args.peers);
    int to_other_half = 0;
    for (int sent = 0;; sent += length) {
      const int summed = sent - length, gathered = summed - length;
      Vec* const stage = team.stage(rank);
      if (const u32 tiles = tiles_from(summed))
        sum(stage + to_other_half, stage, start + summed, tiles);
      if (const u32 tiles = tiles_from(sent)) scatter(team, start + sent, tiles);
      if (GATHERS && gathered >= 0)
        gather(team, to_other_half, start + gathered, tiles_from(gathered));
      if ((GATHERS ? summed : sent) >= count) return team.close();
      if (!team.sync(true)) return spoil_out();
      admit_next_kernel();
      team.end_round();
      to_other_half = stage - team.stage(rank);
    }
  }

  INLINE void spoil_out() const {
    u64 elements = 0;
    for (u32 p = 0; p < RANKS; ++p)
      if (GATHERS || p == rank) elements += args.slices[p].rows * args.slices[p].width;
    spoil(args.out, elements * sizeof(Stored));
  }
};

PEER_KERNEL(to_all_plain, Args) { Pushed<true>{args}.to_all(); }
PEER_KERNEL(to_all, Args) { Pushed<false>{args}.to_all(); }
PEER_KERNEL(to_owners_plain, Args) { Pushed<true>{args}.to_owners(); }
PEER_KERNEL(to_owners, Args) { Pushed<false>{args}.to_owners(); }
PEER_KERNEL(staged_plain, Args) { Staged<true>{args}.run(); }
PEER_KERNEL(staged, Args) { Staged<false>{args}.run(); }
