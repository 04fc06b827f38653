// A cross-entropy's passes over its logits. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"
#include "rows.cuh"

constexpr int kElsewhere = -1, kIgnored = -2;  // in `columns`

// `total` is the sum of exp(x - peak) over some logits x.
struct Exponentials {
  // Finite, so that a row of -inf has a total of 0 and not NaN.
  Wide peak = sizeof(Wide) == 4 ? Wide(-3.4028234663852886e38) : Wide(-1.7976931348623157e308);
  Wide total = 0;

  INLINE void raise_peak(Wide other) {
    if (other > peak) {
      total *= exp(peak - other);
      peak = other;
    }
  }
  template <int N>
  INLINE void operator()(u32, const Values<N>& x) {
    Wide highest = peak;
#pragma unroll
    for (const Wide value : x.at) highest = max(highest, value);
    raise_peak(highest);
#pragma unroll
    for (const Wide value : x.at) total += exp(value - peak);
  }
  INLINE void join_warp() {
    Wide highest = peak;
    for (int step = 16; step > 0; step /= 2)
      highest = max(highest, __shfl_xor_sync(~0u, highest, step));
    raise_peak(highest);
    total = warp_sum(total);
  }
};

// A row in units of vectors, or else of single elements. Either way a warp's units are adjacent,
// and the order of a row's sum does not depend on where the row starts.
struct ByVectors {
  using Unit = Vec;
  static constexpr int kValues = kLanes, kInFlight = 4;
  static INLINE Values<> values(const Vec& unit) { return unpack(unit); }
  static INLINE Vec unit(const Values<>& values) { return pack(values); }
};
struct ByElements {
  using Unit = Stored;
  static constexpr int kValues = 1, kInFlight = 16;
  static INLINE Values<1> values(Stored unit) { return {Element::widen(unit)}; }
  static INLINE Stored unit(const Values<1>& values) { return Element::narrow(values.at[0]); }
};

// The block calls visit(the first unit's number, the values of units that are blockDim.x apart).
template <class By, class Visit>
INLINE void walk(const Stored* row, u32 width, Visit& visit) {
  const auto* const units = reinterpret_cast<const typename By::Unit*>(row);
  const u32 count = width / By::kValues;
  u32 first = threadIdx.x;
  for (; first + (By::kInFlight - 1) * blockDim.x < count; first += By::kInFlight * blockDim.x) {
    Array<Values<By::kValues>, By::kInFlight> batch;
#pragma unroll
    for (int u = 0; u < By::kInFlight; ++u) batch.at[u] = By::values(units[first + u * blockDim.x]);
    visit(first, bit_cast<Values<By::kValues * By::kInFlight>>(batch));
  }
  if (first >= count) return;
  typename By::Unit rest[By::kInFlight];
#pragma unroll
  for (int u = 0; u < By::kInFlight; ++u) rest[u] = units[min(first + u * blockDim.x, count - 1)];
#pragma unroll
  for (int u = 0; u < By::kInFlight; ++u)
    if (const u32 at = first + u * blockDim.x; at < count) visit(at, By::values(rest[u]));
}

template <class By>
struct Slopes {
  typename By::Unit* out;
  Wide peak, scale;

  template <int N>
  INLINE void operator()(u32 first, const Values<N>& x) const {
#pragma unroll
    for (int u = 0; u < N / By::kValues; ++u) {
      Values<By::kValues> slopes;
#pragma unroll
      for (int i = 0; i < By::kValues; ++i)
        slopes.at[i] = exp(x.at[u * By::kValues + i] - peak) * scale;
      out[first + u * blockDim.x] = By::unit(slopes);
    }
  }
};

template <class By>
INLINE void write_slopes(const Stored* row, Stored* out, u32 width, Wide peak, Wide scale,
                         bool is_ignored) {
  const Slopes<By> slopes{reinterpret_cast<typename By::Unit*>(out), peak, scale};
  if (!is_ignored) return walk<By>(row, width, slopes);
  for (u32 u = threadIdx.x; u < width / By::kValues; u += blockDim.x) slopes.out[u] = {};
}

// A block for each row.
KERNEL(softmax_terms, const Stored* logits; const i64* target, *widths; Wide * terms; int* columns;
       u64 width, rank, ranks; i64 ignored;) {
  __shared__ Wide peaks[32], totals[32];
  const u32 width = args.width;
  const Stored* const row = args.logits + u64(blockIdx.x) * width;
  const i64 id = args.target[blockIdx.x];
  Exponentials own;
  if (id != args.ignored) {
    if ((width * sizeof(Stored) | u64(args.logits)) % sizeof(Vec))
      walk<ByElements>(row, width, own);
    else
      walk<ByVectors>(row, width, own);
  }
  own.join_warp();
  if (threadIdx.x % 32 == 0) {
    peaks[threadIdx.x / 32] = own.peak;
    totals[threadIdx.x / 32] = own.total;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  Exponentials all;
  if (threadIdx.x < blockDim.x / 32) all = {peaks[threadIdx.x], totals[threadIdx.x]};
  all.join_warp();
  if (threadIdx.x > 0) return;

  i64 own_id = id, vocabulary = 0;
  bool has_failed = false;  // then a gather gives -1, and the loss will be NaN
  for (u32 p = 0; p < args.ranks; ++p) {
    has_failed |= args.widths[p] < 0;
    vocabulary += args.widths[p];
    if (p < args.rank) own_id -= args.widths[p];
  }
  const bool target_is_in_the_vocabulary = id == args.ignored || (0 <= id && id < vocabulary);
  assert(target_is_in_the_vocabulary || has_failed);
  const int column = id == args.ignored ? kIgnored : u64(own_id) < width ? own_id : kElsewhere;
  args.columns[blockIdx.x] = column;
  args.terms[blockIdx.x] = all.peak;
  args.terms[gridDim.x + u64(blockIdx.x)] = all.total;
  args.terms[2ull * gridDim.x + blockIdx.x] = column < 0 ? 0 : Element::widen(row[column]);
}

KERNEL(merge_softmax_terms, const Wide* terms; const int* columns; Wide * loss, *peaks, *totals;
       u64 ranks, rows;) {
  FOR_ITEMS(row, args.rows) {
    auto term = [&](u32 rank, u32 which) {
      return args.terms[(3 * rank + which) * args.rows + row];
    };
    Wide peak = term(0, 0), total = 0, chosen = 0;
    for (u32 p = 1; p < args.ranks; ++p) peak = max(peak, term(p, 0));
    for (u32 p = 0; p < args.ranks; ++p) {
      total += term(p, 1) * exp(term(p, 0) - peak);
      chosen += term(p, 2);
    }
    args.loss[row] = args.columns[row] == kIgnored ? 0 : log(total) - (chosen - peak);
    args.peaks[row] = peak;
    args.totals[row] = total;
  }
}

// A block for each row.
KERNEL(cross_entropy_backward, const Stored* logits; const Wide* peaks, *totals; const int* columns;
       const Wide* grad; Stored * out; u64 width;) {
  const Stored* const row = args.logits + blockIdx.x * args.width;
  Stored* const out = args.out + blockIdx.x * args.width;
  const int column = args.columns[blockIdx.x];
  const Wide peak = args.peaks[blockIdx.x], grad = args.grad[blockIdx.x];
  const Wide scale = grad / args.totals[blockIdx.x];
  if ((args.width * sizeof(Stored) | u64(row) | u64(out)) % sizeof(Vec))
    write_slopes<ByElements>(row, out, args.width, peak, scale, column == kIgnored);
  else
    write_slopes<ByVectors>(row, out, args.width, peak, scale, column == kIgnored);
  __syncthreads();
  if (threadIdx.x == 0 && column >= 0)
    out[column] = Element::narrow(exp(Element::widen(row[column]) - peak) * scale - grad);
}
