// The arithmetic of the step spread_weighted_rows. Every function is for a whole warp.
#pragma once

#include "moe_results.cuh"
#include "rows.cuh"
#include "runs.cuh"

// Turns `vectors` from y into its gradient, and returns the weight's. Unless `kCareful`, that is
// right only if the weight is finite and not 0, and the result is no NaN. It is three times as
// fast.
template <bool kCareful>
INLINE Wide weigh_run(const Run& run, const TaskVectors& grad, Wide weight, TaskVectors& vectors) {
  Wide dot = 0;
  FOR_VECTORS(i, run.has(i)) {
    Values<> values = unpack(grad[i]);
    const Values<> y = unpack(vectors[i]);
    if (kCareful) weigh(values, y, weight, dot);
#pragma unroll
    for (int j = 0; j < kLanes && !kCareful; ++j) {
      dot = fma(values.at[j], y.at[j], dot);
      values.at[j] = fma(values.at[j], weight, Wide(0));
    }
    vectors[i] = pack(values);
  }
  return warp_sum(dot);
}

// Writes some columns of a token's gradient, weighted, to the `row` of each of the `lanes`. Each
// of those gets the product of the columns with its row of y.
INLINE Wide weigh_rows(const Args& args, const char* from, Columns columns, u32 lanes, int row,
                       Wide weight) {
  constexpr u32 kRunBytes = kMostVectors * kWarpBytes;
  const u64 row_bytes = shape_of(args).row_bytes[0];
  Wide own = 0;
  for (u32 begin = 0; begin < columns.length(); begin += kRunBytes) {
    const Run run(columns.length(), kMostVectors, begin / kRunBytes);
    const u32 next_line =
        min(columns.begin + begin + kRunBytes, columns.end) + lane_id() * kLineBytes;
    TaskVectors grad;
    run.load(from, grad);
    for (u32 rest = lanes; rest; rest &= rest - 1) {
      const u64 start = __shfl_sync(~0u, row, lowest(rest)) * row_bytes;
      const Wide factor = __shfl_sync(~0u, weight, lowest(rest));
      const char* const y = args.weights_gradient ? args.y + start : nullptr;
      TaskVectors vectors = {};
      if (y) run.load(y + columns.begin, vectors);
      if (y && next_line < row_bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(y + next_line));
      Wide dot = weigh_run<false>(run, grad, factor, vectors);
      if (__builtin_expect(dot != dot || factor == 0 || !isfinite(factor), 0)) {
        if (y) run.load(y + columns.begin, vectors);
        dot = weigh_run<true>(run, grad, factor, vectors);
      }
      run.store(args.to[0] + start + columns.begin, vectors);
      if (lane_id() == lowest(rest)) own += dot;
    }
  }
  return own;
}
