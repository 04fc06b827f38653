// The quantised formats: E4M3 elements, and a scale for each block of a row.
//
// Like lanes.h, this is compiled once per instruction set, and so has internal linkage.
#pragma once

#include "lanes.h"

namespace unicomm {
namespace {

// A format's `scale_for` gets the bits of a block's largest magnitude, which is finite.
struct MXFP8 {
  using Scale = uint8_t;
  static constexpr size_t kBlock = 32;
  static constexpr Scale kNan = 0xFF;

  static INLINE Scale scale_for(int32_t largest, bool round_up) {
    const bool would_clip = (largest & 0x7FFFFF) > 0x600000;  // the significand of 448 is 1.75
    const int32_t exponent = (largest >> 23) - 8 + (round_up && would_clip);
    return exponent < 0 ? 0 : exponent;
  }
  static INLINE Floats divide(Floats v, Scale scale) {
    return v * bits<float>((254 - scale) << 23);
  }
  static INLINE float value(Scale scale) {
    return bits<float>(scale == kNan ? 0x7FFFFFFF : scale == 0 ? 0x00400000 : scale << 23);
  }
};

// A block of smaller values is scaled as if its largest were 1e-4, as DeepEP does. With kKeepsTiny
// that bound is only what keeps the scale a normal float.
template <bool kKeepsTiny = false>
struct FP8 {
  using Scale = uint32_t;  // a float's bits
  static constexpr size_t kBlock = 128;
  static constexpr Scale kNan = 0x7FFFFFFF;

  static INLINE Scale scale_for(int32_t largest, bool round_up) {
    const float magnitude = bits<float>(largest);
    constexpr float kLeast = kKeepsTiny ? 0x1.Cp-118f : 1e-4f;
    const Scale scale = bits<Scale>((magnitude > kLeast ? magnitude : kLeast) / 448.0f);
    return round_up ? (scale + 0x7FFFFF) & 0x7F800000 : scale;
  }
  // Multiplying by the reciprocal would round twice, and give other bits than a GPU.
  static INLINE Floats divide(Floats v, Scale scale) { return v / value(scale); }
  static INLINE float value(Scale scale) { return bits<float>(scale); }
};

template <class Format, class E>
INLINE typename Format::Scale quantize_block(const char* x, size_t first, size_t length,
                                             bool round_up, uint8_t* data) {
  // Magnitudes order like their bits, with infinity and NaN on top.
  Ints lanes{};
  for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Ints magnitude = Ints(load<E>(x, first + at, count)) & 0x7FFFFFFF;
    lanes = magnitude > lanes ? magnitude : lanes;
  });
  int32_t largest = 0;
  for (size_t lane = 0; lane < kFloatLanes; ++lane)
    largest = lanes[lane] > largest ? lanes[lane] : largest;
  if (largest >= 0x7F800000) {
    std::memset(data + first, 0x7F, length);
    return Format::kNan;
  }
  const auto scale = Format::scale_for(largest, round_up);
  for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
    store<E4M3>(data, first + at, count, Format::divide(load<E>(x, first + at, count), scale));
  });
  return scale;
}

// Here and below, `scales` may have any alignment.
template <class Format, class E>
void quantize_rows(const char* x, size_t first_row, size_t last_row, size_t width, bool round_up,
                   uint8_t* data, char* scales) {
  scales +=
      first_row * ((width + Format::kBlock - 1) / Format::kBlock) * sizeof(typename Format::Scale);
  auto block = [&](size_t first, size_t length) INLINE_LAMBDA {
    const auto scale = quantize_block<Format, E>(x, first, length, round_up, data);
    std::memcpy(scales, &scale, sizeof scale);
    scales += sizeof scale;
  };
  for (size_t row = first_row; row < last_row; ++row) {
    size_t first = row * width;
    const size_t last = first + width;
    for (; first + Format::kBlock <= last; first += Format::kBlock) block(first, Format::kBlock);
    if (first < last) block(first, last - first);
  }
}

template <class E>
constexpr float kLargest = std::is_same_v<E, Float16>    ? 65504.0f
                           : std::is_same_v<E, BFloat16> ? 0x1.FEp127f
                                                         : 0x1.FFFFFEp127f;

// Rounding to E4M3 can lift a finite value above its type's largest, by less than an eighth. Such
// a result becomes the largest. `shrunk` is `total` times kShrink, and so has not overflowed.
constexpr float kShrink = 0x1p-16f;
template <class E>
INLINE Floats saturated(Floats total, Floats shrunk) {
  constexpr float kBound = kLargest<E> * kShrink;
  auto magnitude = [](Floats v) INLINE_LAMBDA { return Floats(Words(v) & 0x7FFFFFFF); };
  const Floats bound = Floats((Words(shrunk) & 0x80000000) | bits<uint32_t>(kBound));
  const Ints is_lifted = (magnitude(shrunk) > kBound) & (magnitude(shrunk) <= kBound * 1.125f);
  return magnitude(total) <= kLargest<E> ? total : (is_lifted ? bound : shrunk) / kShrink;
}

template <class Format, class E>
void dequantize_rows(const uint8_t* data, const char* scales, int parts, size_t rows,
                     size_t first_row, size_t last_row, size_t width, float divisor, char* out) {
  const size_t blocks = (width + Format::kBlock - 1) / Format::kBlock;
  for (size_t row = first_row; row < last_row; ++row) {
    auto sum = [&](size_t at, size_t count, float factor) INLINE_LAMBDA {
      auto part = [&](size_t p) INLINE_LAMBDA {
        const size_t block = (p * rows + row) * blocks + at / Format::kBlock;
        typename Format::Scale scale;
        std::memcpy(&scale, scales + block * sizeof scale, sizeof scale);
        const float value = Format::value(scale) * factor;
        return load<E4M3>(data, (p * rows + row) * width + at, count) * value;
      };
      Floats total = part(0);
      for (int p = 1; p < parts; ++p) total += part(p);
      return divisor == 1 ? total : total / divisor;
    };
    Ints fits = Ints{} - 1;
    for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
      const Floats total = sum(at, count, 1);
      fits &= Floats(Words(total) & 0x7FFFFFFF) <= kLargest<E>;
      store<E>(out, row * width + at, count, total);
    });
    int32_t all_fit = -1;
    for (size_t lane = 0; lane < kFloatLanes; ++lane) all_fit &= fits[lane];
    if (all_fit) continue;
    for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
      store<E>(out, row * width + at, count,
               saturated<E>(sum(at, count, 1), sum(at, count, kShrink)));
    });
  }
}

}  // namespace
}  // namespace unicomm
