// Block formats: E4M3 values that share a scale. They mirror the CPU kernels bit for bit.
#pragma once

#include "numbers.cuh"

constexpr u32 kNaNBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;

// `scale_down` gets the bits of a block's largest magnitude. Its results count if that is finite.
struct mxfp8 {
  static constexpr u32 kBlock = 32;
  using Scale = u8;
  static INLINE Scale nan_scale() { return 0xFF; }
  static INLINE float widen(Scale scale) {
    return __uint_as_float(scale == 0xFF ? kNaNBits : scale ? u32(scale) << 23 : 0x400000);
  }
  template <int N>
  static INLINE Scale scale_down(Array<float, N>& values, u32 largest, bool round_up) {
    const bool would_clip = (largest & 0x7FFFFF) > 0x600000;
    const int scale = max(int(largest >> 23) - 8 + (round_up && would_clip), 0);
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] *= __uint_as_float((254 - scale) << 23);
    return scale;
  }
};

// __frcp_rn without its branch for the ends of the range, which no scale reaches.
INLINE float reciprocal_of(float value) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-value, guess, 1), guess);
}

// Corrected by its remainder, a product with the reciprocal is the rounded quotient, unless the
// remainder underflows. The signs are placed so that a zero keeps its own.
INLINE float quotient(float value, float divisor, float reciprocal) {
  const float guess = value * reciprocal;
  return fmaf(-fmaf(guess, divisor, -value), reciprocal, guess);
}

template <bool kKeepsTiny>
struct float_scaled {
  static constexpr u32 kBlock = 128;
  using Scale = float;
  static INLINE Scale nan_scale() { return __uint_as_float(kNaNBits); }
  static INLINE float widen(Scale scale) { return scale; }
  template <int N>
  static INLINE Scale scale_down(Array<float, N>& values, u32 largest, bool round_up) {
    const float least = kKeepsTiny ? 0x1.Cp-118f : 1e-4f;
    float scale = quotient(max(__uint_as_float(largest), least), 448.0f, 1 / 448.0f);
    if (round_up) scale = __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & kInfinityBits);
    // With a divisor that is not tiny, E4M3 makes 0 of the values whose remainder underflows.
    float divisor = scale;
    if (kKeepsTiny && scale < 0x1p-40f) {
      divisor *= 0x1p64f;
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] *= 0x1p64f;
    }
    const float reciprocal = reciprocal_of(divisor);
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = quotient(values.at[i], divisor, reciprocal);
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
template <class Result>
INLINE float saturated(float total, float shrunk) {
  constexpr float kBound = kLargest<Result> * kShrink;
  if (fabsf(total) <= kLargest<Result>) return total;
  const bool is_lifted = fabsf(shrunk) > kBound && fabsf(shrunk) <= kBound * 1.125f;
  return (is_lifted ? copysignf(kBound, shrunk) : shrunk) / kShrink;
}

// N bytes of E4M3. As an array of bytes, the compiler would give each its own register.
template <int N>
using Codes = Array<u32, N / 4>;

// A NaN gives any code.
template <int N>
INLINE Codes<N> to_e4m3(const Array<float, N>& values) {
#if __CUDA_ARCH__ >= 890
  Codes<N> codes;
#pragma unroll
  for (int i = 0; i < N; i += 4)
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(codes.at[i / 4])
        : "f"(values.at[i]), "f"(values.at[i + 1]), "f"(values.at[i + 2]), "f"(values.at[i + 3]));
  return codes;
#else
  return bit_cast<Codes<N>>(narrow<e4m3>(values));
#endif
}

template <int N>
INLINE Array<float, N> from_e4m3(const Codes<N>& codes) {
#if __CUDA_ARCH__ >= 890
  Array<float, N> values;
#pragma unroll
  for (int i = 0; i < N; i += 2)
    asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2;"
        "mov.b32 {low, high}, both; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.at[i]), "=f"(values.at[i + 1])
        : "h"(u16(codes.at[i / 4] >> i % 4 * 8)));
  return values;
#else
  return widen<e4m3>(bit_cast<Array<u8, N>>(codes));
#endif
}

// A thread's N values of a block, and the block's scale.
template <class Format, int N>
struct Quantized {
  Codes<N> codes;
  typename Format::Scale scale;
};

// A block's kBlock / N threads are neighbours. They call this together, as do all of `lanes`.
// A block that holds a NaN or an infinity becomes all NaN.
template <class Format, int N>
INLINE Quantized<Format, N> quantized(Array<float, N> values, bool round_up, u32 lanes = ~0u) {
  float magnitude = 0;
#pragma unroll
  for (int i = 0; i < N; ++i)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(magnitude) : "f"(fabsf(values.at[i])));
  u32 largest = __float_as_uint(magnitude);  // ordered like the values, with NaN on top
#pragma unroll
  for (u32 step = 1; step < Format::kBlock / N; step *= 2)
    largest = max(largest, __shfl_xor_sync(lanes, largest, step));
  const auto scale = Format::scale_down(values, largest, round_up);
  const bool is_finite = largest < kInfinityBits;
  Codes<N> codes = to_e4m3(values);
#pragma unroll
  for (int i = 0; i < N / 4; ++i) codes.at[i] = is_finite ? codes.at[i] : 0x7F7F7F7F;
  return {codes, is_finite ? scale : Format::nan_scale()};
}

// For a block's threads alone, with 8 values each. Returns the block's scale.
template <class Format>
INLINE typename Format::Scale quantize_eight(const Array<float, 8>& values, bool round_up,
                                             Array<u8, 8>& data) {
  constexpr u32 kThreadsOfBlock = Format::kBlock / 8;
  const u32 lanes = ((1u << kThreadsOfBlock) - 1) << (threadIdx.x % 32 & ~(kThreadsOfBlock - 1));
  const auto result = quantized<Format>(values, round_up, lanes);
  data = bit_cast<Array<u8, 8>>(result.codes);
  return result.scale;
}

// Adds the Quantized part(0), part(1), ... in that order, for rounding to the type Result.
template <class Format, class Result, class Part>
INLINE auto dequantized_sum(int parts, int divisor, Part part) {
  constexpr int N = sizeof(part(0).codes);
  using Floats = Array<float, N>;
  auto add = [&](Floats& total, int p, float factor) {
    const auto term = part(p);
    const float scale = Format::widen(term.scale) * factor;
    const Floats values = from_e4m3<N>(term.codes);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      total.at[i] = p == 0 ? values.at[i] * scale : total.at[i] + values.at[i] * scale;
      if (p == parts - 1 && divisor != 1) total.at[i] /= float(divisor);
    }
  };
  float scales = 0;
#pragma unroll
  for (int p = 0; p < parts; ++p) scales += fabsf(Format::widen(part(p).scale));
  Floats total, shrunk;
  if (__builtin_expect(scales <= kLargest<Result> / 512, 1)) {  // E4M3 ends at 448
#pragma unroll
    for (int p = 0; p < parts; ++p) add(total, p, 1);
    return total;
  }
#pragma unroll
  for (int p = 0; p < parts; ++p) add(shrunk, p, kShrink), add(total, p, 1);
#pragma unroll
  for (int i = 0; i < N; ++i) total.at[i] = saturated<Result>(total.at[i], shrunk.at[i]);
  return total;
}
