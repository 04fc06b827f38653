// Runs of a row's bytes in a warp's registers.
#pragma once

#include "copying.cuh"

constexpr u32 kMostVectors = TASK_VECTORS;
using TaskVectors = Vec[kMostVectors];

#define FOR_VECTORS(i, exists) _Pragma("unroll") for (u32 i = 0; i < kMostVectors; ++i) if (exists)

// One of the runs of a row, in which each lane has so many vectors.
class Run {
 public:
  static INLINE u32 in_row(u32 row_bytes, u32 vectors) {
    return (row_bytes + vectors * kWarpBytes - 1) / (vectors * kWarpBytes);
  }
  INLINE Run(u32 row_bytes, u32 vectors, u32 number)
      : row_bytes_(row_bytes),
        vectors_(vectors),
        first_(number * vectors * kWarpBytes + lane_id() * sizeof(Vec)) {}

  INLINE u32 offset(u32 i) const { return first_ + i * kWarpBytes; }
  INLINE bool has(u32 i) const {
    return i < vectors_ && (row_bytes_ % (vectors_ * kWarpBytes) == 0 || offset(i) < row_bytes_);
  }

  INLINE void load(const char* row, TaskVectors& vectors) const {
    FOR_VECTORS(i, has(i)) {
      vectors[i] = is_aligned(row, row_bytes_)
                       ? *reinterpret_cast<const Vec*>(row + first_ + i * kWarpBytes)
                       : load_ragged(row + offset(i), row_bytes_ - offset(i));
    }
  }
  INLINE void store(char* row, const TaskVectors& vectors) const {
    FOR_VECTORS(i, has(i)) {
      if (is_aligned(row, row_bytes_))
        *reinterpret_cast<Vec*>(row + first_ + i * kWarpBytes) = vectors[i];
      else
        store_ragged(row + offset(i), row_bytes_ - offset(i), vectors[i]);
    }
  }

 private:
  static __device__ __noinline__ Vec load_ragged(const char* from, u32 left) {
    return bit_cast<Vec>(load_some<char, sizeof(Vec)>(from, left));
  }
  static __device__ __noinline__ void store_ragged(char* to, u32 left, Vec v) {
    store_some(to, left, bit_cast<Array<char, sizeof(Vec)>>(v));
  }

  const u32 row_bytes_, vectors_, first_;
};
