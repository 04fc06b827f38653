// The arithmetic around the experts' GEMMs, a row at a time. Like lanes.h, it is compiled once per
// instruction set.
#pragma once

#include "arithmetic.h"
#include "functions.h"

namespace unicomm {
namespace {

// Every activation is `g * share`, and `slope` is the derivative of the share.
template <class E>
struct Gate {
  using Wide = typename E::Wide;
  Value<E> share, slope;

  INLINE Gate(Activation activation, Value<E> g) {
    constexpr Wide kLinear = 1.5957691216057308, kCubic = kLinear * Wide(0.044715);
    if (activation == Activation::gelu) {
      share = Wide(0.5) * complementary_error(g * Wide(-0.7071067811865476));
      slope = Wide(0.3989422804014327) * exponential(Wide(-0.5) * g * g);
      return;
    }
    const bool is_silu = activation == Activation::silu;
    share = 1 / (1 + exponential(is_silu ? -g : -g * (kLinear + kCubic * g * g)));
    slope = share * (1 - share);
    if (!is_silu) slope *= kLinear + 3 * kCubic * g * g;
  }
};

template <class E>
void activate_row(Activation activation, const char* hidden, typename E::Wide weight, size_t row,
                  size_t width, char* out) {
  const size_t gates = 2 * row * width, ups = gates + width;
  for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> g = load<E>(hidden, gates + at, count), u = load<E>(hidden, ups + at, count);
    store<E>(out, row * width + at, count, g * Gate<E>(activation, g).share * u * weight);
  });
}

// Returns the weight's gradient.
template <class E>
typename E::Wide activate_row_backward(Activation activation, const char* hidden,
                                       typename E::Wide weight, size_t row, size_t width,
                                       char* grad, char* grad_hidden) {
  const size_t gates = 2 * row * width, ups = gates + width;
  Value<E> dot{};
  for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> g = load<E>(hidden, gates + at, count), u = load<E>(hidden, ups + at, count);
    const Gate<E> gate(activation, g);
    const Value<E> d = load<E>(grad, row * width + at, count), weighted = d * weight;
    const Value<E> active = g * gate.share, product = active * u;
    dot += d * product;
    store<E>(grad, row * width + at, count, product * weight);
    store<E>(grad_hidden, gates + at, count, weighted * u * (gate.share + g * gate.slope));
    store<E>(grad_hidden, ups + at, count, weighted * active);
  });
  return lane_sum<E>(dot);
}

// Returns the weight's gradient, or 0 without `y`.
template <class E>
typename E::Wide weigh_row_backward(char* grad, const char* y, typename E::Wide weight, size_t row,
                                    size_t width) {
  Value<E> dot{};
  for_vectors<E>(row * width, (row + 1) * width, [&](size_t at, size_t count) INLINE_LAMBDA {
    const Value<E> d = load<E>(grad, at, count);
    if (y) dot += d == 0 ? 0 : d * load<E>(y, at, count);
    store<E>(grad, at, count, d == 0 ? 0 : d * weight);
  });
  return lane_sum<E>(dot);
}

}  // namespace
}  // namespace unicomm
