// A cross-entropy's passes over a row of logits. Like lanes.h, it is compiled once per instruction
// set.
#pragma once

#include <limits>

#include "functions.h"

namespace unicomm {
namespace {

constexpr int32_t kElsewhere = -1, kIgnored = -2;  // in `columns`

// The lanes beyond `count` are -inf, which adds nothing to a peak or a total.
template <class E>
INLINE Value<E> load_logits(const char* logits, size_t at, size_t count) {
  Value<E> x = load<E>(logits, at, count);
  for (size_t lane = count; lane < kLanes<E>; ++lane) x[lane] = -__builtin_inff();
  return x;
}

// `total` is the sum of exp(x - peak) over some logits x.
template <class E>
struct Exponentials {
  // Finite, so that a row of -inf has a total of 0 and not NaN.
  typename E::Wide peak = std::numeric_limits<typename E::Wide>::lowest(), total = 0;

  // In runs that stay in the first cache between the two looks, and are short enough to add well.
  void include(const char* logits, size_t first, size_t last) {
    constexpr size_t kRun = 4096;
    for (; first < last; first += kRun)
      include_run(logits, first, first + kRun < last ? first + kRun : last);
  }

  INLINE void include_run(const char* logits, size_t first, size_t last) {
    Value<E> peaks = Value<E>{} + peak, sums{};
    for_vectors<E>(first, last, [&](size_t at, size_t count) INLINE_LAMBDA {
      const Value<E> x = load_logits<E>(logits, at, count);
      peaks = x > peaks ? x : peaks;
    });
    auto highest = peak;
    for (size_t lane = 0; lane < kLanes<E>; ++lane)
      if (peaks[lane] > highest) highest = peaks[lane];
    const size_t ahead = (last - first) * sizeof(typename E::Stored);
    for_vectors<E>(first, last, [&](size_t at, size_t count) INLINE_LAMBDA {
      __builtin_prefetch(logits + at * sizeof(typename E::Stored) + ahead);
      sums += exponential(load_logits<E>(logits, at, count) - highest);
    });
    total = total * __builtin_exp(double(peak) - highest) + lane_sum<E>(sums);
    peak = highest;
  }
};

template <class E>
void write_slopes(const char* logits, size_t first, size_t width, typename E::Wide peak,
                  typename E::Wide total, int32_t column, typename E::Wide grad, char* out) {
  constexpr size_t kItem = sizeof(typename E::Stored);
  if (column == kIgnored) return void(std::memset(out + first * kItem, 0, width * kItem));
  const auto scale = grad / total;
  auto slopes = [&](size_t at, size_t count) INLINE_LAMBDA {
    return exponential(load<E>(logits, at, count) - peak) * scale;
  };
  for_vectors<E>(first, first + width, [&](size_t at, size_t count) INLINE_LAMBDA {
    store<E>(out, at, count, slopes(at, count));
  });
  if (column != kElsewhere) store<E>(out, first + column, 1, slopes(first + column, 1) - grad);
}

}  // namespace
}  // namespace unicomm
