// Block formats: E4M3 values that share a scale. They mirror the CPU kernels bit for bit.
#pragma once

#include "numbers.cuh"

constexpr u32 kNaNBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;

// `scale_down` gets the bits of a block's largest magnitude, which is finite.
struct mxfp8 {
  static constexpr u32 kBlock = 32;
  using Scale = u8;
  static INLINE Scale nan_scale() { return 0xFF; }
  static INLINE float widen(Scale scale) {
    return __uint_as_float(scale == 0xFF ? kNaNBits : scale ? u32(scale) << 23 : 0x400000);
  }
  static INLINE Scale scale_down(Array<float, 8>& values, u32 largest, bool round_up) {
    const bool would_clip = (largest & 0x7FFFFF) > 0x600000;
    const int scale = max(int(largest >> 23) - 8 + (round_up && would_clip), 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= __uint_as_float((254 - scale) << 23);
    return scale;
  }
};

template <bool kKeepsTiny>
struct float_scaled {
  static constexpr u32 kBlock = 128;
  using Scale = float;
  static INLINE Scale nan_scale() { return __uint_as_float(kNaNBits); }
  static INLINE float widen(Scale scale) { return scale; }
  static INLINE Scale scale_down(Array<float, 8>& values, u32 largest, bool round_up) {
    float scale = max(__uint_as_float(largest), kKeepsTiny ? 0x1.Cp-118f : 1e-4f) / 448.0f;
    if (round_up) scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & kInfinityBits);
    if (scale < 0x1p-40f || scale > 0x1p40f) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] /= scale;
      return scale;
    }
    // Corrected by its remainder, a product with the reciprocal is the rounded quotient. That fails
    // only where the remainder underflows, and in this range of scales E4M3 makes those values 0.
    const float reciprocal = __frcp_rn(scale);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = values.at[i], guess = value * reciprocal;
      values.at[i] = copysignf(fmaf(fmaf(-guess, scale, value), reciprocal, guess), value);
    }
    return scale;
  }
};
using fp8 = float_scaled<false>;
using fp8_summand = float_scaled<true>;

template <class E>
constexpr float kLargest = 0x1.FFFFFEp127f;
template <>
constexpr float kLargest<bfloat16> = 0x1.FEp127f;
template <>
constexpr float kLargest<float16> = 65504.0f;

// Rounding to E4M3 can lift a finite value above its type's largest, by less than an eighth. Such
// a result becomes the largest. `shrunk` is `total` times kShrink, and so has not overflowed.
constexpr float kShrink = 0x1p-16f;
INLINE float saturated(float total, float shrunk) {
  constexpr float kBound = kLargest<Element> * kShrink;
  if (fabsf(total) <= kLargest<Element>) return total;
  const bool is_lifted = fabsf(shrunk) > kBound && fabsf(shrunk) <= kBound * 1.125f;
  return (is_lifted ? copysignf(kBound, shrunk) : shrunk) / kShrink;
}

// None of the values is NaN.
INLINE Array<u8, 8> to_e4m3(const Array<float, 8>& values) {
#if __CUDA_ARCH__ >= 890
  Array<u16, 4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs.at[i])
        : "f"(values.at[2 * i + 1]), "f"(values.at[2 * i]));
  return bit_cast<Array<u8, 8>>(pairs);
#else
  return narrow<e4m3>(values);
#endif
}

// A block's kBlock / 8 threads are neighbours, and call this together with 8 values each.
// Returns the block's scale. A block that holds a NaN or an infinity becomes all NaN.
template <class Format>
INLINE typename Format::Scale quantize_eight(Array<float, 8> values, bool round_up,
                                             Array<u8, 8>& data) {
  constexpr u32 kThreadsOfBlock = Format::kBlock / 8;
  const u32 lanes = ((1u << kThreadsOfBlock) - 1) << (threadIdx.x % 32 & ~(kThreadsOfBlock - 1));
  u32 largest = 0;  // magnitudes order like their bits, with infinity and NaN on top
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = max(largest, __float_as_uint(values.at[i]) & 0x7FFFFFFF);
#pragma unroll
  for (u32 step = 1; step < kThreadsOfBlock; step *= 2)
    largest = max(largest, __shfl_xor_sync(lanes, largest, step));
  if (largest >= kInfinityBits) {
    data = bit_cast<Array<u8, 8>>(0x7F7F7F7F7F7F7F7Full);
    return Format::nan_scale();
  }
  const auto scale = Format::scale_down(values, largest, round_up);
  data = to_e4m3(values);
  return scale;
}
