// The arithmetic of the step spread_weighted_rows.
#pragma once

#include "moe_results.cuh"
#include "rows.cuh"
#include "runs.cuh"

// Writes some columns of a token's gradient, weighted, to the `row` of each of the `lanes`. Each
// of those gets the product of the columns with its row of y.
INLINE Wide weigh_rows(const Args& args, const char* from, Columns columns, u32 lanes, int row,
                       Wide weight) {
  Wide own = 0;
  for (u32 number = 0; number < Run::in_row(columns.length(), kMostVectors); ++number) {
    const Run run(columns.length(), kMostVectors, number);
    auto offset_of = [&](u32 lane) {
      return __shfl_sync(~0u, row, lane) * shape_of(args).row_bytes[0] + columns.begin;
    };
    TaskVectors grad, vectors = {};
    run.load(from, grad);
    for (u32 rest = lanes; rest; rest &= rest - 1) {
      const u64 offset = offset_of(lowest(rest));
      if (args.weights_gradient) {
        run.load(args.y + offset, vectors);
        if (const u32 later = rest & (rest - 1)) run.prefetch(args.y + offset_of(lowest(later)));
      }
      const Wide factor = __shfl_sync(~0u, weight, lowest(rest));
      Wide dot = 0;
      FOR_VECTORS(i, run.has(i)) {
        Values<> values = unpack(grad[i]);
        weigh(values, unpack(vectors[i]), factor, dot);
        vectors[i] = pack(values);
      }
      run.store(args.to[0] + offset, vectors);
      dot = warp_sum(dot);
      if (lane_id() == lowest(rest)) own += dot;
    }
  }
  return own;
}
