// Mathematical functions of vectors. Like lanes.h, it is compiled once per instruction set.
#pragma once

#include <initializer_list>

#include "lanes.h"

namespace unicomm {
namespace {

using Doubles = Vector<double>;

INLINE Floats polynomial(Floats x, std::initializer_list<float> from_highest) {
  Floats total = Floats{} + *from_highest.begin();
  for (auto* next = from_highest.begin() + 1; next != from_highest.end(); ++next)
    total = total * x + *next;
  return total;
}

// 2^n * e^r with |r| <= ln(2) / 2. It is 0 below -87, and infinite above 88.
INLINE Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
  const Floats series =
      polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1});
  const Floats finite = series * Floats((Words(shifted) + 127) << 23);
  return x < -87 ? 0 : x > 88 ? __builtin_inff() : finite;
}

// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
INLINE Floats complementary_error(Floats x) {
  const Floats t = 1 / (1 + 0.3275911f * (x < 0 ? -x : x));
  const Floats series =
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0});
  const Floats tail = series * exponential(-x * x);
  return x < 0 ? 2 - tail : tail;
}

INLINE Doubles exponential(Doubles x) {
  for (size_t lane = 0; lane < kLanes<Plain<double>>; ++lane) x[lane] = __builtin_exp(x[lane]);
  return x;
}

INLINE Doubles complementary_error(Doubles x) {
  for (size_t lane = 0; lane < kLanes<Plain<double>>; ++lane) x[lane] = __builtin_erfc(x[lane]);
  return x;
}

template <class E>
INLINE typename E::Wide lane_sum(Value<E> values) {
  typename E::Wide total = 0;
  for (size_t lane = 0; lane < kLanes<E>; ++lane) total += values[lane];
  return total;
}

}  // namespace
}  // namespace unicomm
