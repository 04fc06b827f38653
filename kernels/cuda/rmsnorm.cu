// All-reduce, residual add and RMSNorm in one launch. Each thread keeps VECTORS vectors of a row in
// registers. A row belongs to a team of warps. A block has several teams if rows are short and
// many. If they are few, a CLUSTER of blocks has only one row, and a team in each block.
//
// If FORMAT is defined, the elements have 16 bits, and the normalised rows are quantised.
// The `plain` kernels are for aligned rows of whole vectors, with a residual of the same type.
// Each rank picks its own.

#include "formats.cuh"
#include "peers.cuh"
#include "rows.cuh"

constexpr int kMaxRuns = CLUSTER * VECTORS * kThreads / 32;  // of 32 vectors, in a row

struct Args {
  const Stored* x;
  const void *residual, *weight;
#ifdef FORMAT
  u8* data;
  FORMAT::Scale* scales;
#else
  Stored* normed;
#endif
  Stored* h;
  u64 rows, width, wide_residual, wide_weight, team, round_rows, round_up;
  double eps, weight_offset;
  Peers peers;
};

INLINE Values<> values_of(const Vec& vector) { return unpack(vector); }
INLINE Values<> values_of(const Values<>& values) { return values; }

INLINE Values<> sum_of(const Vec (&parts)[RANKS]) {
  Values<> total = unpack(parts[0]);
#pragma unroll
  for (int p = 1; p < RANKS; ++p) accumulate(kSum, total, unpack(parts[p]));
  return total;
}

#if CLUSTER > 1
// Gives a table in shared memory to all blocks of a cluster, once. A cluster's barrier would do,
// but first waits for all stores to global memory.
class SharedTable {
 public:
  static INLINE void expect(u32 entries) {
    if (threadIdx.x == 0)
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(barrier()),
          "r"(entries * u32(sizeof(Wide)))
          : "memory");
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  static INLINE void await_members() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
  static INLINE void write(u32 member, Wide* entry, Wide value) {
    const u32 to = in_member(member, __cvta_generic_to_shared(entry));
#if ELEMENT_BYTES == 8
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" ::"r"(to),
        "d"(value), "r"(in_member(member, barrier()))
        : "memory");
#else
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
        "f"(value), "r"(in_member(member, barrier()))
        : "memory");
#endif
  }
  // Every member writes its entries, even after giving up a wait for a peer.
  static INLINE void await_entries() {
    for (u32 done = 0; !done;)
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], 0;"
          "selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(barrier())
          : "memory");
  }

 private:
  static INLINE u32 barrier() {
    __shared__ u64 word;
    return __cvta_generic_to_shared(&word);
  }
  static INLINE u32 in_member(u32 member, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(member));
    return address;
  }
};
#endif

template <bool kPlain>
struct RmsNorm {
  const Args& args;
  const u32 rank = args.peers.rank, width = args.width;
  const u32 team_size = args.team, team = CLUSTER > 1 ? 0 : threadIdx.x / team_size;
  const u32 in_team = threadIdx.x - team * team_size, member = args.peers.block() % CLUSTER;
  const u32 first_of_block = args.peers.block() / CLUSTER;
  const u32 rows_to_team = team * u32(args.peers.blocks);
  const u32 row_stride = CLUSTER > 1 ? 1 : blockDim.x / team_size * u32(args.peers.blocks);

  INLINE u32 column(int v) const { return ((v * CLUSTER + member) * team_size + in_team) * kLanes; }
  INLINE u32 runs_of_row() const { return CLUSTER * VECTORS * team_size / 32; }
  static INLINE u32 staged_at(u32 turn, int v) {
    return (turn * VECTORS + v) * blockDim.x + threadIdx.x;
  }

  // A thread beyond the row's end loads its last vector, as a branch would delay the next load.
  INLINE u32 loaded_column(int v) const { return min(column(v), (width - 1) / kLanes * kLanes); }

  INLINE Vec load(const Stored* rows, u32 row, int v) const {
    const Stored* const from = rows + u64(row) * width + loaded_column(v);
    if (kPlain) return load_once(reinterpret_cast<const Vec*>(from));
    return bit_cast<Vec>(load_some<Stored, kLanes>(from, width - loaded_column(v)));
  }
  INLINE auto load_residual(u32 row, int v) const {
    if constexpr (kPlain)
      return load(static_cast<const Stored*>(args.residual), row, v);
    else
      return load_either(args.residual, args.wide_residual, u64(row) * width, loaded_column(v),
                         width);
  }
  INLINE void store(Stored* rows, u32 row, int v, const Values<>& values) const {
    if (column(v) >= width) return;
    if (!kPlain) return store_values(rows + u64(row) * width, column(v), width, values);
    store_once(reinterpret_cast<Vec*>(rows + u64(row) * width + column(v)), pack(values));
  }

  // Calls visit(vector of x, its number among this thread's) for the rows' vectors that exist.
  template <u32 kBatch, class Visit>
  INLINE void for_own_vectors(u32 row, u32 rows, Visit visit) const {
    for (u32 turn = 0; turn < rows; turn += kBatch) {
      Vec loaded[kBatch * VECTORS];
#pragma unroll
      for (u32 i = 0; i < kBatch * VECTORS; ++i)
        loaded[i] = load(args.x, row + min(turn + i / VECTORS, rows - 1) * row_stride, i % VECTORS);
#pragma unroll
      for (u32 i = 0; i < kBatch * VECTORS; ++i)
        if (turn + i / VECTORS < rows && column(i % VECTORS) < width)
          visit(loaded[i], turn * VECTORS + i);
    }
  }

  INLINE u32 rows_from(u32 row) const {
    return row < args.rows ? u32(args.rows - row + row_stride - 1) / row_stride : 0;
  }

  // This lane's part of a row's squares, in the order that rows.cuh gives. Turns alternate between
  // two tables, so one barrier is enough.
  INLINE Wide lane_squares(const Wide (&squares)[VECTORS], u32 turn) const {
    __shared__ Wide tables[2][kMaxRuns];
    Wide* const table = tables[turn % 2] + team * runs_of_row();
    const u32 lane = threadIdx.x % 32;
#if CLUSTER > 1
    SharedTable::await_members();
#endif
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Wide run_squares = warp_sum(squares[v]);
#if CLUSTER > 1
      if (lane < CLUSTER) SharedTable::write(lane, table + column(v) / kLanes / 32, run_squares);
#else
      if (lane == 0) table[column(v) / kLanes / 32] = run_squares;
#endif
    }
#if CLUSTER > 1
    SharedTable::await_entries();
#else
    asm volatile("barrier.sync %0, %1;" ::"r"(1 + team), "r"(team_size) : "memory");
#endif
    Wide total = 0;
#pragma unroll
    for (u32 first = 0; first < kMaxRuns; first += 32)
      if (first + lane < runs_of_row()) total += table[first + lane];
    return total;
  }

#ifdef FORMAT
  // For whole warps, as the threads of a block of the format share its scale.
  INLINE void store_normed(u32 row, int v, const Values<>& normed) const {
    const u32 column = this->column(v);
    Values<> rounded = unpack(pack(normed));
    // Beyond the row's end, an infinite scale has made NaNs of the zeros.
    for (int i = 0; i < kLanes; ++i)
      rounded.at[i] = column + (kPlain ? 0 : i) < width ? rounded.at[i] : 0;
    const auto [codes, scale] = quantized<FORMAT>(rounded, args.round_up);
    if (column >= width) return;
    u8* const to = args.data + u64(row) * width + column;
    if (kPlain)
      *reinterpret_cast<Codes<8>*>(to) = codes;
    else
      store_some(to, width - column, bit_cast<Array<u8, 8>>(codes));
    if (column % FORMAT::kBlock == 0)
      args.scales[u64(row) * ceil_div(width, FORMAT::kBlock) + column / FORMAT::kBlock] = scale;
  }
#else
  INLINE void store_normed(u32 row, int v, const Values<>& normed) const {
    store(args.normed, row, v, normed);
  }
#endif

  // The sum over the ranks of a thread's vector is total(fetch(turn, v), turn, v). A row's fetches
  // are under way while the row before it is finished.
  template <class Fetch, class Total>
  INLINE void finish_rows(u32 row, u32 rows, Fetch fetch, Total total) const {
    if (rows == 0) return;
    decltype(fetch(0, 0)) fetched[VECTORS];
    decltype(load_residual(0, 0)) residual[VECTORS];
    auto start_row = [&](u32 turn) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        residual[v] = load_residual(row + turn * row_stride, v);
        fetched[v] = fetch(turn, v);
      }
    };
    start_row(0);
    Values<> weight[VECTORS];
    load_weight(weight);
#pragma unroll 1
    for (u32 turn = 0; turn < rows; ++turn) {
      Values<> h[VECTORS] = {};
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        if (column(v) >= width) continue;
        h[v] = total(fetched[v], turn, v);
        accumulate(kSum, h[v], values_of(residual[v]));
      }
      if (turn + 1 < rows) start_row(turn + 1);
      store_row(row + turn * row_stride, turn, h, weight);
    }
  }

  INLINE void load_weight(Values<> (&weight)[VECTORS]) const {
    if (kPlain && !args.wide_weight) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        weight[v] = unpack(static_cast<const Vec*>(args.weight)[loaded_column(v) / kLanes]);
    } else {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        weight[v] = load_either(args.weight, args.wide_weight, 0, loaded_column(v), width);
    }
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      for (Wide& value : weight[v].at) value += Wide(args.weight_offset);
  }

  // `h` holds zeros beyond the row's end.
  INLINE void store_row(u32 row, u32 turn, Values<> (&h)[VECTORS],
                        const Values<> (&weight)[VECTORS]) const {
    Wide squares[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      squares[v] = sum_of_squares(h[v]);
      store(args.h, row, v, h[v]);
    }
    const Wide scale = norm_scale(lane_squares(squares, turn), width, args.eps);
    admit_next_kernel();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      for (int i = 0; i < kLanes; ++i) h[v].at[i] = h[v].at[i] * scale * weight[v].at[i];
      store_normed(row, v, h[v]);
    }
  }

  INLINE void spoil_results() const {
    spoil(args.h, args.rows * width * sizeof(Stored));
#ifdef FORMAT
    spoil(args.data, args.rows * width);
#else
    spoil(args.normed, args.rows * width * sizeof(Stored));
#endif
  }

  INLINE void push() const {
#if CLUSTER > 1
    SharedTable::expect(runs_of_row());
#endif
    const u32 first_row = first_of_block + rows_to_team;
    const u32 rows = CLUSTER > 1 ? 1 : rows_from(first_row);
    await_previous_kernel();
    if (rows == 0) return;
    Vec first[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) first[v] = load(args.x, first_row, v);
    const Inbox inbox(args.peers, threadIdx.x / 32 * BLOCKS + args.peers.block());
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (column(v) < width) inbox.send_to_all(v, first[v]);
    for_own_vectors<VECTORS == 1 ? 2 : 1>(
        first_row + row_stride, rows - 1,
        [&](const Vec& vector, u32 cell) { inbox.send_to_all(VECTORS + cell, vector); });
    finish_rows(
        first_row, rows,
        [&](u32 turn, int v) {
          return turn == 0 ? first[v] : load(args.x, first_row + turn * row_stride, v);
        },
        [&](const Vec& mine, u32 turn, int v) {
          Vec parts[RANKS];
#pragma unroll
          for (int p = 0; p < RANKS; ++p) parts[p] = mine;
          inbox.receive(turn * VECTORS + v, parts);
          return sum_of(parts);
        });
  }

  // Stages the rows in rounds, and then calls finish(block team, first row, rows, turns) for each.
  // The rows are this team's, and `turns` is the most that a team of the block has.
  template <class Finish>
  INLINE void in_rounds(Finish finish) const {
    await_previous_kernel();
    BlockTeam block_team(args.peers);
    const u32 most = args.round_rows;
    for (u32 first = first_of_block; first < args.rows; first += most * row_stride) {
      const u32 row = first + rows_to_team, rows = min(rows_from(row), most);
      Vec* const stage = block_team.stage(rank) + threadIdx.x;
      for_own_vectors<kPlain ? 8 / VECTORS : 1>(
          row, rows, [&](const Vec& vector, u32 cell) { stage[cell * blockDim.x] = vector; });
      if (!block_team.sync(true) || !finish(block_team, row, rows, min(rows_from(first), most)))
        return spoil_results();
      block_team.end_round();
    }
    block_team.close();
  }

  static INLINE Array<Vec, RANKS> staged_parts(const BlockTeam& block_team, u32 at) {
    Array<Vec, RANKS> parts;
#pragma unroll
    for (int p = 0; p < RANKS; ++p) parts.at[p] = load_shared(block_team.stage(p) + at);
    return parts;
  }

  INLINE void pull() const {
    in_rounds([&](BlockTeam& block_team, u32 row, u32 rows, u32) {
      auto parts = [&](u32 turn, int v) { return staged_parts(block_team, staged_at(turn, v)); };
      if constexpr (RANKS * VECTORS <= 8)  // more would not fit the registers
        finish_rows(row, rows, parts,
                    [](const Array<Vec, RANKS>& parts, u32, int) { return sum_of(parts.at); });
      else
        finish_rows(
            row, rows, [](u32, int) { return 0; },
            [&](int, u32 turn, int v) { return sum_of(parts(turn, v).at); });
      return true;
    });
  }

  // The ranks take turns to sum runs of 32 staged vectors, and leave the sums behind them,
  // unrounded.
  INLINE void two_shot() const {
    constexpr u32 kPieces = sizeof(Values<>) / sizeof(Vec), kBatch = RANKS > 4 ? 1 : 2;
    using Sum = Array<Vec, kPieces>;
    const u32 lane = threadIdx.x % 32, step = blockDim.x / 32 * RANKS;
    in_rounds([&](BlockTeam& block_team, u32 row, u32 rows, u32 turns) {
      const u32 runs = turns * VECTORS * blockDim.x / 32;
      auto sum_at = [&](u32 owner, u32 run) {
        return block_team.stage(owner) + ((runs + run / RANKS * kPieces) * 32 + lane);
      };
      for (u32 first = threadIdx.x / 32 * RANKS + rank; first < runs; first += kBatch * step) {
        Array<Vec, RANKS> parts[kBatch];
#pragma unroll
        for (u32 b = 0; b < kBatch; ++b)
          parts[b] = staged_parts(block_team, min(first + b * step, runs - 1) * 32 + lane);
#pragma unroll
        for (u32 b = 0; b < kBatch; ++b) {
          const Sum sum = bit_cast<Sum>(sum_of(parts[b].at));
#pragma unroll
          for (u32 piece = 0; piece < kPieces; ++piece)
            if (first + b * step < runs) sum_at(rank, first + b * step)[piece * 32] = sum.at[piece];
        }
      }
      if (!block_team.sync(true)) return false;
      // Or L2 would write what has been summed back to memory.
      for (u32 line = threadIdx.x; line < runs * 32 * sizeof(Vec) / kLineBytes; line += blockDim.x)
        discard_line(reinterpret_cast<char*>(block_team.stage(rank)) + line * kLineBytes);
      finish_rows(
          row, rows,
          [&](u32 turn, int v) {
            const u32 run = staged_at(turn, v) / 32;
            Sum sum;
#pragma unroll
            for (u32 piece = 0; piece < kPieces; ++piece)
              sum.at[piece] = load_shared(sum_at(run % RANKS, run) + piece * 32);
            return sum;
          },
          [](const Sum& sum, u32, int) { return bit_cast<Values<>>(sum); });
      return true;
    });
  }
};

#define KERNELS(method)                                               \
  PEER_KERNEL(method##_plain, Args) { RmsNorm<true>{args}.method(); } \
  PEER_KERNEL(method, Args) { RmsNorm<false>{args}.method(); }

KERNELS(push)
#if CLUSTER == 1
KERNELS(pull)
KERNELS(two_shot)
#endif
