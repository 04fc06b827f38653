// Vector loads and stores for every element type, as wide as the compiler's flags allow.
//
// This header is compiled once per instruction set. Everything in it has internal linkage, or the
// linker could hand an AVX-512 copy of a function to a CPU that lacks AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace unicomm {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
constexpr const char* kInstructionSet = "avx512";
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
constexpr const char* kInstructionSet = "avx2";
#else
constexpr size_t kVectorBytes = 16;
constexpr const char* kInstructionSet = "portable";
#endif

template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, size_t N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::type;

constexpr size_t kFloatLanes = kVectorBytes / sizeof(float);
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Ints = Vector<int32_t>;
using Halves = Vector<uint16_t, kFloatLanes>;
using Bytes = Vector<uint8_t, kFloatLanes>;

template <class To, class From>
INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

#if defined(__AVX512F__)
INLINE Words extend(Halves v) { return Words(_mm512_cvtepu16_epi32(__m256i(v))); }
INLINE Halves extend_sign(Bytes v) { return Halves(_mm256_cvtepi8_epi16(__m128i(v))); }
INLINE Halves to_halves(Words v) { return __builtin_convertvector(v, Halves); }
INLINE Bytes to_bytes(Words v) { return __builtin_convertvector(v, Bytes); }
INLINE Floats from_float16(Halves v) { return _mm512_cvtph_ps(__m256i(v)); }
INLINE Halves to_float16(Floats v) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
INLINE Words extend(Halves v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
INLINE Halves extend_sign(Bytes v) {
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(bits<int64_t>(v))));
}
INLINE Halves to_halves(Words v) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                 _mm256_extracti128_si256(__m256i(v), 1)));
}
INLINE Bytes to_bytes(Words v) {
  const __m128i halves = __m128i(to_halves(v));
  return bits<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
INLINE Floats from_float16(Halves v) { return _mm256_cvtph_ps(__m128i(v)); }
INLINE Halves to_float16(Floats v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Words extend(Halves v) { return __builtin_convertvector(v, Words); }
INLINE Halves extend_sign(Bytes v) {
  return __builtin_convertvector(Vector<int8_t, kFloatLanes>(v), Halves);
}
INLINE Halves to_halves(Words v) { return __builtin_convertvector(v, Halves); }
INLINE Bytes to_bytes(Words v) { return __builtin_convertvector(to_halves(v), Bytes); }
INLINE Floats from_float16(Halves v) {
  const Words word = extend(v), shifted = (word & 0x7FFF) << 13;
  const Words finite = Words(Floats(shifted) * 0x1p112f);
  return Floats((word & 0x8000) << 16 | (shifted >= 0x0F800000 ? shifted | 0x7F800000 : finite));
}
INLINE Halves to_float16(Floats v) {
  const Words magnitude = Words(v) & 0x7FFFFFFF;
  const Words normal = (magnitude + 0xFFF + (magnitude >> 13 & 1) - (112 << 23)) >> 13;
  // Adding 0.5 leaves the multiples of 2^-24 in the low bits, rounded by the hardware.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3F000000;
  Words half = magnitude < (113 << 23) ? subnormal : normal;
  half = magnitude >= 0x47800000 ? 0x7C00 : half;
  half = magnitude > 0x7F800000 ? 0x7FFF : half;
  return to_halves(half | (Words(v) >> 16 & 0x8000));
}
#endif

// Which NaN an operation returns varies with the compiler and the chip. Results use only this one.
INLINE Floats one_nan(Floats v) { return v == v ? v : Floats(Words{} + 0x7FFFFFFF); }
INLINE Vector<double> one_nan(Vector<double> v) {
  return v == v ? v : Vector<double>(Vector<int64_t>{} + INT64_MAX);
}

// An element type: how it is stored, and the type that its arithmetic uses.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static INLINE Vector<T> widen(Vector<T> v) { return v; }
  static INLINE Vector<T> narrow(Vector<T> v) {
    if constexpr (std::is_floating_point_v<T>) return one_nan(v);
    return v;
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static INLINE Floats widen(Halves v) { return Floats(extend(v) << 16); }
  static INLINE Halves narrow(Floats v) { return to_halves(in_upper_half(v) >> 16); }
  static INLINE Words in_upper_half(Floats v) {
    const Words word = Words(v);
    return v == v ? word + 0x7FFF + (word >> 16 & 1) : 0x7FFFFFFF;
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static INLINE Floats widen(Halves v) { return from_float16(v); }
  static INLINE Halves narrow(Floats v) { return to_float16(one_nan(v)); }
};

struct E4M3 {
  using Stored = uint8_t;
  using Wide = float;
  // Shifted by 7, a code is a float16 of 2^-8 times its value, subnormals included. Bit 14 then
  // holds a copy of the sign, and must be set only for NaN, the one code that carries into it.
  static INLINE Floats widen(Bytes v) {
    const Halves shifted = extend_sign(v) << 7;
    return from_float16(shifted ^ ((shifted + 0x80) & 0x4000)) * 0x1p8f;
  }
  // For finite values. Clamps to 448. The hardware rounds, in a sum with a float whose last bit is
  // worth one step of the code, and whose low byte already holds the code's exponent.
  static INLINE Bytes narrow(Floats v) {
    Ints magnitude = Ints(v) & 0x7FFFFFFF;
    magnitude = magnitude < 0x43E00000 ? magnitude : 0x43E00000;
    Ints power = magnitude & 0x7F800000;
    power = power > (121 << 23) ? power : 121 << 23;
    const Ints rounder = power + (power >> 20) + ((20 << 23) - (121 << 3));
    const Words code = Words(Floats(magnitude) + Floats(rounder)) & 0x7F;
    return to_bytes(code | (Words(v) >> 24 & 0x80));
  }
};

template <class E>
constexpr size_t kLanes = kVectorBytes / sizeof(typename E::Wide);
template <class E>
using Value = Vector<typename E::Wide>;

// Element `at` of an array with any alignment.
template <class T>
INLINE T read(const char* array, size_t at) {
  T value;
  std::memcpy(&value, array + at * sizeof value, sizeof value);
  return value;
}

// Elements [at, at + count) of an array with any alignment; the other lanes are zero.
template <class E>
INLINE Value<E> load(const void* array, size_t at, size_t count) {
  using Stored = typename E::Stored;
  Vector<Stored, kLanes<E>> stored{};
  std::memcpy(&stored, static_cast<const char*>(array) + at * sizeof(Stored),
              count * sizeof(Stored));
  return E::widen(stored);
}

template <class E>
INLINE void store(void* array, size_t at, size_t count, Value<E> value) {
  using Stored = typename E::Stored;
  const auto stored = E::narrow(value);
  std::memcpy(static_cast<char*>(array) + at * sizeof(Stored), &stored, count * sizeof(Stored));
}

// Two vectors of elements, in an order that suits arithmetic in which no lane meets another.
template <class E>
struct Pair {
  static constexpr size_t kBytes = 2 * kLanes<E> * sizeof(typename E::Stored);
  Value<E> first, second;

  static INLINE Pair from(const char* at) {
    return {load<E>(at, 0, kLanes<E>), load<E>(at, kLanes<E>, kLanes<E>)};
  }
  INLINE auto narrowed() const {
    using Stored = decltype(E::narrow(first));
    const struct {
      Stored first, second;
    } both{E::narrow(first), E::narrow(second)};
    return both;
  }
};

// The even elements and the odd ones, which takes no shuffle.
template <>
struct Pair<BFloat16> {
  static constexpr size_t kBytes = kVectorBytes;
  Floats first, second;

  static INLINE Pair from(const char* at) {
    Words words;
    std::memcpy(&words, at, sizeof words);
    return {Floats(words << 16), Floats(words & 0xFFFF0000)};
  }
  INLINE Words narrowed() const {
    return BFloat16::in_upper_half(first) >> 16 | (BFloat16::in_upper_half(second) & 0xFFFF0000);
  }
};

// Calls body(at, count) over [first, last). In the main loop `count` is a constant.
template <class E, class Body>
INLINE void for_vectors(size_t first, size_t last, Body body) {
  for (; first + kLanes<E> <= last; first += kLanes<E>) body(first, kLanes<E>);
  if (first < last) body(first, last - first);
}

}  // namespace
}  // namespace unicomm
