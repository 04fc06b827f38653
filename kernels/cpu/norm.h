// RMSNorm and its gradients, a row at a time. Like lanes.h, it is compiled once per instruction
// set.
#pragma once

#include "functions.h"

namespace unicomm {
namespace {

// An array of the element type, or of its widened type.
template <class E>
struct MaybeWide {
  const char* array;
  bool is_wide;

  INLINE Value<E> operator()(size_t at, size_t count) const {
    return is_wide ? load<Plain<typename E::Wide>>(array, at, count) : load<E>(array, at, count);
  }
};

template <class E>
INLINE double mean_of_lanes(Value<E> sums, size_t width) {
  double total = 0;
  for (size_t lane = 0; lane < kLanes<E>; ++lane) total += sums[lane];
  return total / width;
}

template <class E>
void add_rmsnorm_row(const char* sum, MaybeWide<E> residual, MaybeWide<E> weight, size_t row,
                     size_t width, double eps, char* normed, char* h) {
  using Wide = typename E::Wide;
  const size_t first = row * width;
  auto added = [&](size_t at, size_t count) INLINE_LAMBDA {
    return load<Plain<Wide>>(sum, at, count) + residual(at, count);
  };
  Value<E> squares{};
  for_vectors<E>(first, first + width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> value = added(at, count);
    squares += value * value;
    store<E>(h, at, count, value);
  });
  const Wide scale = 1 / __builtin_sqrt(mean_of_lanes<E>(squares, width) + eps);
  for_vectors<E>(first, first + width, [&](size_t at, size_t count) INLINE_LAMBDA {
    store<E>(normed, at, count, added(at, count) * scale * weight(at - first, count));
  });
}

// It adds the row's term to `grad_weight`, which has the widened type.
template <class E>
void rmsnorm_row_backward(const char* h, const char* grad_normed, const char* grad_h,
                          MaybeWide<E> weight, typename E::Wide offset, size_t row, size_t width,
                          double eps, char* grad, char* grad_weight) {
  using Wide = typename E::Wide;
  const size_t first = row * width;
  Value<E> squares{}, products{};
  for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> value = load<E>(h, first + at, count);
    squares += value * value;
    products += load<E>(grad_normed, first + at, count) * (weight(at, count) + offset) * value;
  });
  const Wide scale = 1 / __builtin_sqrt(mean_of_lanes<E>(squares, width) + eps);
  const Wide along_unit = mean_of_lanes<E>(products, width) * scale;
  for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> unit = load<E>(h, first + at, count) * scale;
    const Value<E> given = load<E>(grad_normed, first + at, count);
    const Value<E> across = given * (weight(at, count) + offset) - unit * along_unit;
    const Value<E> direct = grad_h ? load<E>(grad_h, first + at, count) : Value<E>{};
    store<E>(grad, first + at, count, direct + scale * across);
    const Value<E> so_far = load<Plain<Wide>>(grad_weight, at, count);
    store<Plain<Wide>>(grad_weight, at, count, so_far + given * unit);
  });
}

}  // namespace
}  // namespace unicomm
