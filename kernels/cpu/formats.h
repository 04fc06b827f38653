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

template <class Format>
constexpr size_t blocks_in(size_t width) {
  return (width + Format::kBlock - 1) / Format::kBlock;
}

// Calls body(block, first element, length) for the run [block, last), in rows that lie end to
// end. For whole blocks `length` is a constant.
template <class Format, class Body>
INLINE void for_blocks(size_t block, size_t last, size_t width, Body body) {
  size_t row = block / blocks_in<Format>(width);
  size_t column = block % blocks_in<Format>(width) * Format::kBlock;
  for (; block < last; ++row, column = 0) {
    for (; block < last && column + Format::kBlock <= width; column += Format::kBlock)
      body(block++, row * width + column, Format::kBlock);
    if (block < last && column < width) body(block++, row * width + column, width - column);
  }
}

// Calls body(first, last) for runs of the blocks, each of which fits the first cache.
template <class Format, class Body>
INLINE void for_runs(size_t first, size_t last, Body body) {
  constexpr size_t kRun = 2048 / Format::kBlock;
  for (; first < last; first += kRun) body(first, first + kRun < last ? first + kRun : last);
}

template <size_t N>
INLINE int32_t largest_lane(Vector<int32_t, N> lanes) {
  if constexpr (N == 4) {
    const Vector<int32_t, 4> swapped{lanes[2], lanes[3], lanes[0], lanes[1]};
    lanes = swapped > lanes ? swapped : lanes;
    return lanes[0] > lanes[1] ? lanes[0] : lanes[1];
  } else {
    struct Both {
      Vector<int32_t, N / 2> low, high;
    };
    const auto [low, high] = bits<Both>(lanes);
    return largest_lane<N / 2>(low > high ? low : high);
  }
}

// Magnitudes order like their bits, with infinity and NaN on top.
INLINE Ints with_magnitude(Ints largest, Floats v) {
  const Ints magnitude = Ints(v) & 0x7FFFFFFF;
  return magnitude > largest ? magnitude : largest;
}

// Here and below, `scales` may have any alignment.
template <class Format, class E>
void quantize_blocks(const char* x, size_t first_block, size_t last_block, size_t width,
                     bool round_up, uint8_t* data, char* scales) {
  auto measure = [&](size_t block, size_t first, size_t length) INLINE_LAMBDA {
    Ints lanes{};
    for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
      lanes = with_magnitude(lanes, load<E>(x, first + at, count));
    });
    const int32_t largest = largest_lane<kFloatLanes>(lanes);
    const auto scale = largest < 0x7F800000 ? Format::scale_for(largest, round_up) : Format::kNan;
    std::memcpy(scales + block * sizeof scale, &scale, sizeof scale);
  };
  auto encode = [&](size_t block, size_t first, size_t length) INLINE_LAMBDA {
    const auto scale = read<typename Format::Scale>(scales, block);
    if (scale == Format::kNan) return void(std::memset(data + first, 0x7F, length));
    for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
      store<E4M3>(data, first + at, count, Format::divide(load<E>(x, first + at, count), scale));
    });
  };
  // Block by block, the CPU would wait for each scale.
  for_runs<Format>(first_block, last_block, [&](size_t first, size_t last) INLINE_LAMBDA {
    for_blocks<Format>(first, last, width, measure);
    for_blocks<Format>(first, last, width, encode);
  });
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
void dequantize_blocks(const uint8_t* data, const char* scales, int parts, size_t rows,
                       size_t first_block, size_t last_block, size_t width, float divisor,
                       char* out) {
  using Totals = Floats[Format::kBlock / kFloatLanes];
  const size_t blocks = rows * blocks_in<Format>(width);
  auto sum = [&](size_t block, size_t first, size_t length, float factor,
                 Totals& totals) INLINE_LAMBDA {
    auto take = [&](size_t part, bool is_first) INLINE_LAMBDA {
      const auto scale = read<typename Format::Scale>(scales, part * blocks + block);
      const float value = Format::value(scale) * factor;
      for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
        const Floats term = load<E4M3>(data, part * rows * width + first + at, count) * value;
        totals[at / kFloatLanes] = is_first ? term : totals[at / kFloatLanes] + term;
      });
    };
    take(0, true);
    for (int part = 1; part < parts; ++part) take(part, false);
    if (divisor != 1)
      for_vectors<E>(0, length,
                     [&](size_t at, size_t) INLINE_LAMBDA { totals[at / kFloatLanes] /= divisor; });
  };
  Ints lanes{};
  auto plainly = [&](size_t block, size_t first, size_t length) INLINE_LAMBDA {
    Totals totals;
    sum(block, first, length, 1, totals);
    for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
      lanes = with_magnitude(lanes, totals[at / kFloatLanes]);
      store<E>(out, first + at, count, totals[at / kFloatLanes]);
    });
  };
  auto saturating = [&](size_t block, size_t first, size_t length) {
    Totals totals, shrunk;
    sum(block, first, length, 1, totals);
    sum(block, first, length, kShrink, shrunk);
    for_vectors<E>(0, length, [&](size_t at, size_t count) INLINE_LAMBDA {
      const size_t vector = at / kFloatLanes;
      store<E>(out, first + at, count, saturated<E>(totals[vector], shrunk[vector]));
    });
  };
  for_runs<Format>(first_block, last_block, [&](size_t first, size_t last) INLINE_LAMBDA {
    lanes = Ints{};
    for_blocks<Format>(first, last, width, plainly);
    if (largest_lane<kFloatLanes>(lanes) > bits<int32_t>(kLargest<E>))
      for_blocks<Format>(first, last, width, saturating);
  });
}

}  // namespace
}  // namespace unicomm
