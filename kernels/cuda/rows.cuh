// Arithmetic on rows of floats, shared by the local kernels and the fused ones.
#pragma once

#include "numbers.cuh"

INLINE Values<> load_values(const Stored* row, u64 column, u64 width) {
  return widen(load_some<Stored, kLanes>(row + column, width - column));
}
INLINE void store_values(Stored* row, u64 column, u64 width, const Values<>& values) {
  store_some(row + column, width - column, narrow(values));
}
// For data that is used once, and so should give way in L2.
INLINE Vec load_once(const Vec* from) {
  return bit_cast<Vec>(__ldcs(reinterpret_cast<const ulonglong2*>(from)));
}
INLINE void store_once(Vec* to, const Vec& vector) {
  __stcs(reinterpret_cast<ulonglong2*>(to), bit_cast<ulonglong2>(vector));
}

INLINE void add_weighted(Values<>& total, const Values<>& values, float weight) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) total.at[i] += values.at[i] * Wide(weight);
}

// A weighted combine's backward pass: `grad` becomes that of y, and `dot` that of the weight. A
// zero gradient stays zero, whatever y and the weight hold.
INLINE void weigh(Values<>& grad, const Values<>& y, Wide weight, Wide& dot) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (grad.at[i] != 0) dot += grad.at[i] * y.at[i];
    grad.at[i] = grad.at[i] == 0 ? 0 : grad.at[i] * weight;
  }
}

// From a row of the element type or, if `wide`, of its widened type.
INLINE Values<> load_either(const void* array, bool wide, u64 row_start, u64 column, u64 width) {
  if (!wide) return load_values(static_cast<const Stored*>(array) + row_start, column, width);
  return load_some<Wide, kLanes>(static_cast<const Wide*>(array) + row_start + column,
                                 width - column);
}

INLINE Wide warp_sum(Wide value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

// A row's bits must not depend on the rows beside it, though those choose the kernel and its grid.
// So every kernel adds a row's squares in one order: within a vector, then with warp_sum within
// each run of 32 vectors, then run r into lane r % 32, and then with warp_sum again.
INLINE Wide sum_of_squares(const Values<>& values) {
  Wide squares = 0;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) squares += values.at[i] * values.at[i];
  return squares;
}
INLINE Wide norm_scale(Wide lane_squares, u64 width, double eps) {
  return rsqrt(warp_sum(lane_squares) / Wide(width) + Wide(eps));
}

// The weight of each attention shard, from stats(shard) = (largest logit, sum of exponentials).
template <class Stats>
struct ShardWeights {
  const Stats stats;
  float largest = __uint_as_float(0xFF800000), sum = 0;

  INLINE ShardWeights(int shards, Stats stats) : stats(stats) {
#pragma unroll
    for (int s = 0; s < shards; ++s)
      if (used(s) && stats(s).x > largest) largest = stats(s).x;
#pragma unroll
    for (int s = 0; s < shards; ++s)
      if (used(s)) sum += stats(s).y * expf(stats(s).x - largest);
  }
  INLINE bool used(int s) const {
    return stats(s).y != 0 && __float_as_uint(stats(s).x) != 0xFF800000;
  }
  INLINE float operator()(int s) const { return stats(s).y * expf(stats(s).x - largest) / sum; }
};
