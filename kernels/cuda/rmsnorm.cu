// All-reduce, residual add and RMSNorm in one launch. Each thread keeps VECTORS vectors of a row in
// registers. A row belongs to one block or, when rows are few, to a cluster of them.
// If FORMAT is defined, the elements have 16 bits, and the normalised rows are quantised.

#include "formats.cuh"
#include "peers.cuh"
#include "rows.cuh"

constexpr int kMaxRuns = 4 * kThreads / 32;  // of 32 vectors, in a row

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
  u64 rows, width, wide_residual, wide_weight, cluster, round_rows, round_up;
  double eps, weight_offset;
  Peers peers;
};

struct RmsNorm {
  const Args& args;
  const u32 rank = args.peers.rank, cluster = args.cluster, width = args.width;
  const u32 member = args.peers.block() % cluster, first_row = args.peers.block() / cluster;
  const u32 row_stride = u32(args.peers.blocks) / cluster;

  INLINE u32 column(int v) const {
    return ((v * cluster + member) * blockDim.x + threadIdx.x) * kLanes;
  }

  static INLINE u32 staged_at(u32 turn, int v) {
    return (turn * VECTORS + v) * blockDim.x + threadIdx.x;
  }

  INLINE Vec load_x(u64 row, int v) const {
    return bit_cast<Vec>(
        load_some<Stored, kLanes>(args.x + row * width + column(v), width - column(v)));
  }

  // Calls visit(vector, its number among this thread's) for the rows' vectors that exist.
  template <class Visit>
  INLINE void for_own_vectors(u64 row, u32 rows, Visit visit) const {
#pragma unroll 4
    for (u32 turn = 0; turn < rows; ++turn) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v)
        if (column(v) < width) visit(load_x(row + turn * row_stride, v), turn * VECTORS + v);
    }
  }

  INLINE u32 rows_from(u64 row) const {
    return row < args.rows ? u32(args.rows - row + row_stride - 1) / row_stride : 0;
  }

  // This lane's part of a row's squares, in the order that rows.cuh gives. Turns alternate between
  // two tables, so one barrier is enough.
  INLINE Wide lane_squares(const Wide (&squares)[VECTORS], u32 turn) const {
    __shared__ Wide tables[2][kMaxRuns];
    Wide* const table = tables[turn % 2];
    const u32 lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
    if (cluster > 1 && turn == 0)
      asm volatile("barrier.cluster.wait;" ::: "memory");  // all members have started
#endif
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Wide run_squares = warp_sum(squares[v]);
      Wide* entry = table + column(v) / kLanes / 32;
#if __CUDA_ARCH__ >= 900
      if (cluster > 1 && lane < cluster)
        asm("mapa.u64 %0, %0, %1;" : "+l"(entry) : "r"(lane));  // in member `lane`'s table
#endif
      if (lane < cluster) *entry = run_squares;
    }
    if (cluster == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (cluster > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
    Wide total = 0;
    for (u32 run = lane; run < VECTORS * cluster * blockDim.x / 32; run += 32) total += table[run];
    return total;
  }

#ifdef FORMAT
  // For whole warps, as the threads of a block of the format share its scale.
  INLINE void store_normed(u64 row, u32 column, const Values<>& normed) const {
    Values<> rounded = widen(narrow(normed));
    // Beyond the row's end, an infinite scale has made NaNs of the zeros.
    for (int i = 0; i < kLanes; ++i) rounded.at[i] = column + i < width ? rounded.at[i] : 0;
    Array<u8, 8> bytes;
    const auto scale = quantize_eight<FORMAT>(rounded, args.round_up, bytes);
    if (column >= width) return;
    store_some(args.data + row * width + column, width - column, bytes);
    if (column % FORMAT::kBlock == 0)
      args.scales[row * ceil_div(width, FORMAT::kBlock) + column / FORMAT::kBlock] = scale;
  }
#else
  INLINE void store_normed(u64 row, u32 column, const Values<>& normed) const {
    if (column < width) store_values(args.normed + row * width, column, width, normed);
  }
#endif

  static INLINE Values<> sum_of(const Vec (&parts)[RANKS]) {
    Values<> total = unpack(parts[0]);
#pragma unroll
    for (int p = 1; p < RANKS; ++p) accumulate(kSum, total, unpack(parts[p]));
    return total;
  }

  // fetch(v, parts) fills in the peers' vectors.
  template <class Fetch>
  INLINE void sum_and_finish_row(u64 row, u32 turn, Fetch fetch) const {
    finish_row(row, turn, [&](int v) {
      Vec parts[RANKS];
      const Vec mine = load_x(row, v);
#pragma unroll
      for (int p = 0; p < RANKS; ++p) parts[p] = mine;
      fetch(v, parts);
      return sum_of(parts);
    });
  }

  // total(v) gives the sum over the ranks.
  template <class Total>
  INLINE void finish_row(u64 row, u32 turn, Total total) const {
    Values<> h[VECTORS] = {}, weight[VECTORS] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      if (column(v) >= width) continue;
      const Values<> residual =
          load_either(args.residual, args.wide_residual, row * width, column(v), width);
      weight[v] = load_either(args.weight, args.wide_weight, 0, column(v), width);
      h[v] = total(v);
      accumulate(kSum, h[v], residual);
    }
    store_row(row, turn, h, [&](int v) { return weight[v]; });
  }

  // The careful loads wait for each other, which is most of a long call's time. So these two skip
  // the checks. A thread beyond the row's end loads its last vector.
  INLINE bool is_plain() const {
    const u64 addresses = u64(args.x) | u64(args.residual) | u64(args.weight);
    return !(width % kLanes || addresses % sizeof(Vec) || args.wide_residual || args.wide_weight);
  }
  INLINE Vec load_plain(const void* array, u64 row, int v) const {
    const u32 at = min(column(v), width - kLanes);
    return *reinterpret_cast<const Vec*>(static_cast<const Stored*>(array) + row * width + at);
  }

  INLINE void stage_plain_rows(Vec* stage, u64 row, u32 rows) const {
    constexpr u32 kBatch = 8 / VECTORS;
    for (u32 turn = 0; turn < rows; turn += kBatch) {
      Vec loaded[kBatch * VECTORS];
#pragma unroll
      for (u32 i = 0; i < kBatch * VECTORS; ++i)
        loaded[i] =
            load_plain(args.x, row + min(turn + i / VECTORS, rows - 1) * row_stride, i % VECTORS);
#pragma unroll
      for (u32 i = 0; i < kBatch * VECTORS; ++i)
        if (turn + i / VECTORS < rows) stage[(turn * VECTORS + i) * blockDim.x] = loaded[i];
    }
  }

  // The sum of staged vector `at` is sum(pieces), of those at address(at, piece). A row's loads are
  // under way while the row before it is finished.
  template <u32 kPieces, class Address, class Sum>
  INLINE void finish_plain_rows(u64 row, u32 rows, Address address, Sum sum) const {
    Vec weight[VECTORS], residual[VECTORS];
    Array<Vec, kPieces> pieces[VECTORS];
    auto load = [&](u32 turn) {
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        residual[v] = load_plain(args.residual, row + turn * row_stride, v);
#pragma unroll
        for (u32 piece = 0; piece < kPieces; ++piece)
          pieces[v].at[piece] = load_shared(address(staged_at(turn, v), piece));
      }
    };
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) weight[v] = load_plain(args.weight, 0, v);
    load(0);
    for (u32 turn = 0; turn < rows; ++turn) {
      Values<> h[VECTORS] = {};
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        if (column(v) >= width) continue;
        h[v] = sum(pieces[v]);
        accumulate(kSum, h[v], unpack(residual[v]));
      }
      if (turn + 1 < rows) load(turn + 1);
      store_row(row + turn * row_stride, turn, h, [&](int v) { return unpack(weight[v]); });
    }
  }

  // `h` holds zeros beyond the row's end.
  template <class Weight>
  INLINE void store_row(u64 row, u32 turn, Values<> (&h)[VECTORS], Weight weight_of) const {
    Wide squares[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      squares[v] = sum_of_squares(h[v]);
      if (column(v) < width) store_values(args.h + row * width, column(v), width, h[v]);
    }
    const Wide scale = norm_scale(lane_squares(squares, turn), width, args.eps);
    admit_next_kernel();
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Values<> weight = weight_of(v);
      for (int i = 0; i < kLanes; ++i)
        h[v].at[i] = h[v].at[i] * scale * (weight.at[i] + Wide(args.weight_offset));
      store_normed(row, column(v), h[v]);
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
#if __CUDA_ARCH__ >= 900
    if (cluster > 1) asm volatile("barrier.cluster.arrive.relaxed;");
#endif
    await_previous_kernel();
    const Inbox inbox(args.peers, threadIdx.x / 32 * BLOCKS + args.peers.block());
    const u32 rows = rows_from(first_row);
    for_own_vectors(first_row, rows, [&](const Vec& v, u32 cell) { inbox.send_to_all(cell, v); });
    for (u32 turn = 0; turn < rows; ++turn)
      sum_and_finish_row(first_row + turn * row_stride, turn, [&](int v, Vec(&parts)[RANKS]) {
        inbox.receive(turn * VECTORS + v, parts);
      });
  }

  // Stages the rows in rounds, and then calls finish(team, first row, rows) for each.
  template <class Finish>
  INLINE void in_rounds(Finish finish) const {
    await_previous_kernel();
    BlockTeam block_team(args.peers);
    for (u64 row = first_row; row < args.rows; row += args.round_rows * row_stride) {
      const u32 rows = min(rows_from(row), u32(args.round_rows));
      Vec* const stage = block_team.stage(rank) + threadIdx.x;
      if (is_plain())
        stage_plain_rows(stage, row, rows);
      else
        for_own_vectors(row, rows, [&](const Vec& v, u32 cell) { stage[cell * blockDim.x] = v; });
      if (!block_team.sync(true) || !finish(block_team, row, rows)) return spoil_results();
      block_team.end_round();
    }
    block_team.close();
  }

  INLINE void pull() const {
    in_rounds([&](BlockTeam& block_team, u64 row, u32 rows) {
      if (RANKS < 4 && is_plain()) {  // more ranks' vectors would not fit the registers
        finish_plain_rows<RANKS>(
            row, rows, [&](u32 at, u32 peer) { return block_team.stage(peer) + at; },
            [](const Array<Vec, RANKS>& parts) { return sum_of(parts.at); });
        return true;
      }
      for (u32 turn = 0; turn < rows; ++turn)
        sum_and_finish_row(row + turn * row_stride, turn, [&](int v, Vec(&parts)[RANKS]) {
#pragma unroll
          for (int p = 0; p < RANKS; ++p)
            if (p != rank) parts[p] = load_shared(block_team.stage(p) + staged_at(turn, v));
        });
      return true;
    });
  }

  // Each rank sums a share of the staged vectors, and leaves the sums behind them, unrounded.
  INLINE void two_shot() const {
    constexpr u32 kPieces = sizeof(Values<>) / sizeof(Vec);
    using Sum = Array<Vec, kPieces>;
    in_rounds([&](BlockTeam& block_team, u64 row, u32 rows) {
      const u32 staged = rows * VECTORS * blockDim.x, share = (staged + RANKS - 1) / RANKS;
      for (u32 i = threadIdx.x; i < share && rank * share + i < staged; i += blockDim.x) {
        Vec parts[RANKS];
#pragma unroll
        for (int p = 0; p < RANKS; ++p)
          parts[p] = load_shared(block_team.stage(p) + rank * share + i);
        const Sum sum = bit_cast<Sum>(sum_of(parts));
#pragma unroll
        for (u32 piece = 0; piece < kPieces; ++piece)
          block_team.stage(rank)[staged + piece * share + i] = sum.at[piece];
      }
      if (!block_team.sync(true)) return false;
      auto address = [&](u32 at, u32 piece) {
        return block_team.stage(at / share) + staged + piece * share + at % share;
      };
      if (is_plain()) {
        finish_plain_rows<kPieces>(row, rows, address,
                                   [](const Sum& sum) { return bit_cast<Values<>>(sum); });
        return true;
      }
      for (u32 turn = 0; turn < rows; ++turn)
        finish_row(row + turn * row_stride, turn, [&](int v) {
          Sum sum;
#pragma unroll
          for (u32 piece = 0; piece < kPieces; ++piece)
            sum.at[piece] = load_shared(address(staged_at(turn, v), piece));
          return bit_cast<Values<>>(sum);
        });
      return true;
    });
  }
};

PEER_KERNEL(push, Args) { RmsNorm{args}.push(); }
PEER_KERNEL(pull, Args) { RmsNorm{args}.pull(); }
PEER_KERNEL(two_shot, Args) { RmsNorm{args}.two_shot(); }
