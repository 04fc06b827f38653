// A cross-entropy's two passes over its logits. unicomm.plugin.Kernels documents the operands.
// Each block takes one row.

#include "local.cuh"
#include "rows.cuh"

#define FOR_COLUMNS_OF_THREAD(column, width) \
  for (u64 column = threadIdx.x * kLanes; column < (width); column += blockDim.x * kLanes)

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
  INLINE void join_warp() {
    Wide highest = peak;
    for (int step = 16; step > 0; step /= 2)
      highest = max(highest, __shfl_xor_sync(~0u, highest, step));
    raise_peak(highest);
    total = warp_sum(total);
  }
};

KERNEL(sum_exponentials, const Stored* logits; Wide * peaks, *totals; u64 width;) {
  __shared__ Wide peaks[32], totals[32];
  Exponentials own;
  FOR_COLUMNS_OF_THREAD(column, args.width) {
    const Values<> x = load_values(args.logits + blockIdx.x * args.width, column, args.width);
    const int count = min(args.width - column, u64(kLanes));
    Wide highest = own.peak;
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      if (i < count) highest = max(highest, x.at[i]);
    own.raise_peak(highest);
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      if (i < count) own.total += exp(x.at[i] - own.peak);
  }
  own.join_warp();
  if (threadIdx.x % 32 == 0) {
    peaks[threadIdx.x / 32] = own.peak;
    totals[threadIdx.x / 32] = own.total;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  Exponentials all;
  if (threadIdx.x < blockDim.x / 32) {
    all.peak = peaks[threadIdx.x];
    all.total = totals[threadIdx.x];
  }
  all.join_warp();
  if (threadIdx.x == 0) {
    args.peaks[blockIdx.x] = all.peak;
    args.totals[blockIdx.x] = all.total;
  }
}

KERNEL(sum_exponentials_backward, const Stored* logits; const Wide* peaks, *scales;
       const int* columns; const Wide* addends; Stored * out; u64 width;) {
  const u64 first = blockIdx.x * args.width, chosen = args.columns[blockIdx.x];
  const Wide peak = args.peaks[blockIdx.x], scale = args.scales[blockIdx.x];
  const Wide addend = args.addends[blockIdx.x];
  FOR_COLUMNS_OF_THREAD(column, args.width) {
    Values<> x = load_values(args.logits + first, column, args.width);
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      x.at[i] = exp(x.at[i] - peak) * scale + (column + i == chosen ? addend : 0);
    store_values(args.out + first, column, args.width, x);
  }
}
