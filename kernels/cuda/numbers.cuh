// Element types and 16-byte accesses. The macro ELEMENT names the type that a module serves.
// The arithmetic mirrors kernels/cpu bit for bit, so modules are compiled without fused
// multiply-add. No CUDA header is needed, so NVRTC alone can build them.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

struct alignas(16) Vec {
  u64 low, high;
};

template <class S, class W = S>
struct Exact {
  using Stored = S;
  using Wide = W;
  static INLINE W widen(S v) { return v; }
  static INLINE S narrow(W v) { return v; }
};
using int8 = Exact<signed char>;
using uint8 = Exact<u8>;
using int16 = Exact<short>;
using uint16 = Exact<u16>;
using int32 = Exact<int>;
using uint32 = Exact<u32>;
using int64 = Exact<i64>;
using uint64 = Exact<u64>;

// Every NaN result has the same bits: all ones but the sign.
struct float32 : Exact<float> {
  static INLINE float narrow(float v) { return v == v ? v : __uint_as_float(0x7FFFFFFF); }
};
struct float64 : Exact<double> {
  static INLINE double narrow(double v) { return v == v ? v : __longlong_as_double(~0ull >> 1); }
};
struct bfloat16 : Exact<u16, float> {
  static INLINE float widen(u16 v) { return __uint_as_float(u32(v) << 16); }
  static INLINE u16 narrow(float v) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(v));
    return bits;
  }
  static INLINE u32 narrow_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};
struct float16 : Exact<u16, float> {
  static INLINE float widen(u16 v) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(v));
    return value;
  }
  static INLINE u16 narrow(float v) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(v));
    return bits;
  }
  static INLINE u32 narrow_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};
struct e4m3 : Exact<u8, float> {
  static INLINE float widen(u8 v) {
    const u32 code = v & 0x7F;
    const u32 finite = code < 8 ? __float_as_uint(code * 0x1p-9f) : (code + (120 << 3)) << 20;
    return __uint_as_float((code == 0x7F ? 0x7FFFFFFF : finite) | u32(v & 0x80) << 24);
  }
  // Clamps to 448.
  static INLINE u8 narrow(float v) {
    if (v != v) return 0x7F;
    const u32 magnitude = min(__float_as_uint(v) & 0x7FFFFFFF, 0x43E00000u);
    const u32 normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (120 << 3);
    const u32 subnormal = __float_as_uint(__uint_as_float(magnitude) + 0x1p14f) - 0x46800000;
    return (magnitude < (121 << 23) ? subnormal : normal) | (__float_as_uint(v) >> 24 & 0x80);
  }
};

using Element = ELEMENT;
using Stored = Element::Stored;
using Wide = Element::Wide;
constexpr int kLanes = sizeof(Vec) / sizeof(Stored);
constexpr bool kIsFloat = Wide(0.5) != 0;

// By value, as memcpy would read memory a byte at a time.
template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Array {
  T at[N];
};
template <int N = kLanes>
using Values = Array<Wide, N>;

// The first `count` of N elements at any element-aligned address. The others read as zero.
template <class T, int N>
INLINE Array<T, N> load_some(const T* from, i64 count) {
  if (count >= N && u64(from) % alignof(Array<T, N>) == 0)
    return *reinterpret_cast<const Array<T, N>*>(from);
  Array<T, N> some;
#pragma unroll
  for (int i = 0; i < N; ++i) some.at[i] = i < count ? from[i] : T(0);
  return some;
}

template <class T, int N>
INLINE void store_some(T* to, i64 count, const Array<T, N>& some) {
  if (count >= N && u64(to) % alignof(Array<T, N>) == 0) {
    *reinterpret_cast<Array<T, N>*>(to) = some;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (i < count) to[i] = some.at[i];
}

template <class E = Element, int N>
INLINE Array<typename E::Wide, N> widen(const Array<typename E::Stored, N>& stored) {
  Array<typename E::Wide, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide.at[i] = E::widen(stored.at[i]);
  return wide;
}

template <class E = Element, int N>
INLINE Array<typename E::Stored, N> narrow(const Array<typename E::Wide, N>& wide) {
  Array<typename E::Stored, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored.at[i] = E::narrow(wide.at[i]);
  return stored;
}

INLINE Values<> unpack(const Vec& v) { return widen(bit_cast<Array<Stored, kLanes>>(v)); }
template <class E = Element>
INLINE Vec pack(const Values<>& values) {
  if constexpr (kIsFloat && sizeof(typename E::Stored) == 2) {
    // Packing single values would take five times the instructions.
    Array<u32, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.at[i] = E::narrow_pair(values.at[2 * i], values.at[2 * i + 1]);
    return bit_cast<Vec>(pairs);
  } else {
    return bit_cast<Vec>(narrow(values));
  }
}

// A tensor as vectors. A `kPlain` one is aligned and has no partial vector at its end.
template <bool kPlain>
struct Vectors {
  Stored* data;
  u64 elements;

  INLINE Vectors from(u64 v) const { return {data + v * kLanes, elements - v * kLanes}; }
  INLINE Vec load(u64 v) const {
    if (kPlain) return reinterpret_cast<const Vec*>(data)[v];
    return bit_cast<Vec>(load_some<Stored, kLanes>(data + v * kLanes, elements - v * kLanes));
  }
  INLINE void store(u64 v, const Vec& value) const {
    if (kPlain)
      reinterpret_cast<Vec*>(data)[v] = value;
    else
      store_some(data + v * kLanes, elements - v * kLanes, bit_cast<Array<Stored, kLanes>>(value));
  }
};

enum ReduceOp { kSum, kAvg, kMax, kMin, kProd };

INLINE void accumulate(u32 op, Values<>& total, const Values<>& next) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const Wide a = total.at[i], b = next.at[i];
    if (op <= kAvg)
      total.at[i] = kIsFloat ? a + b : Wide(u64(a) + u64(b));
    else if (op == kProd)
      total.at[i] = kIsFloat ? a * b : Wide(u64(a) * u64(b));
    else
      total.at[i] = (op == kMax ? b > a : b < a) || b != b ? b : a;
  }
}

// Reduces part(0), part(1), ... in that order and rounds once.
template <class Part>
INLINE Vec reduce_parts(u32 op, int parts, Part part) {
  Values<> total = unpack(part(0));
#pragma unroll
  for (int p = 1; p < parts; ++p) accumulate(op, total, unpack(part(p)));
  if (kIsFloat && op == kAvg) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) total.at[i] /= Wide(parts);
  }
  return pack(total);
}

INLINE u64 ceil_div(u64 a, u64 b) { return (a + b - 1) / b; }
