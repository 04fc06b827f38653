// The arithmetic around the experts' GEMMs. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"
#include "rows.cuh"

#define FOR_ROWS_OF_WARP(row, count)                                               \
  for (u64 row = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; row < (count); \
       row += u64(gridDim.x) * blockDim.x / 32)
#define FOR_COLUMNS_OF_LANE(column, width) \
  for (u64 column = threadIdx.x % 32 * kLanes; column < (width); column += 32 * kLanes)

enum Activation { kSilu, kGelu, kGeluTanh };

// 16-bit results cannot show the error of the hardware's approximations.
INLINE Wide exponential(Wide x) { return sizeof(Stored) == 2 ? __expf(x) : exp(x); }
INLINE Wide sigmoid(Wide x) {
  const Wide divisor = 1 + exponential(-x);
  return sizeof(Stored) == 2 ? __fdividef(1, divisor) : 1 / divisor;
}

// Every activation is `g * share`, and `slope` is the derivative of the share.
struct Gate {
  Wide share, slope;

  INLINE Gate(u32 activation, Wide g) {
    constexpr Wide kLinear = 1.5957691216057308, kCubic = kLinear * Wide(0.044715);
    if (activation == kSilu) {
      share = sigmoid(g);
      slope = share * (1 - share);
    } else if (activation == kGelu) {
      share = Wide(0.5) * erfc(g * Wide(-0.7071067811865476));
      slope = Wide(0.3989422804014327) * exponential(Wide(-0.5) * g * g);
    } else {
      share = sigmoid(g * (kLinear + kCubic * g * g));
      slope = share * (1 - share) * (kLinear + 3 * kCubic * g * g);
    }
  }
};

INLINE u64 rows_in_use(const int* used, u64 rows) { return min(u64(max(*used, 0)), rows); }

KERNEL(activate, const Stored* hidden; const float* weights; const int* used; Stored * out;
       u64 rows, width, activation;) {
  const u64 per_row = ceil_div(args.width, kLanes),
            items = rows_in_use(args.used, args.rows) * per_row;
  FOR_ITEMS(item, items) {
    const u64 row = item / per_row, column = (item - row * per_row) * kLanes;
    const Stored* const gates = args.hidden + 2 * row * args.width;
    const Values<> g = load_values(gates, column, args.width);
    Values<> u = load_values(gates + args.width, column, args.width);
    const Wide weight = args.weights[row];
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      u.at[i] = g.at[i] * Gate(args.activation, g.at[i]).share * u.at[i] * weight;
    store_values(args.out + row * args.width, column, args.width, u);
  }
}

KERNEL(activate_backward, const Stored* hidden; const float* weights; const int* used;
       Stored * grad, *grad_hidden; float* grad_weights; u64 rows, width, activation;) {
  const u64 used = rows_in_use(args.used, args.rows), width = args.width;
  FOR_ROWS_OF_WARP(row, used) {
    const Wide weight = args.weights[row];
    Wide dot = 0;
    FOR_COLUMNS_OF_LANE(column, width) {
      Values<> g = load_values(args.hidden + 2 * row * width, column, width);
      Values<> u = load_values(args.hidden + (2 * row + 1) * width, column, width);
      Values<> d = load_values(args.grad + row * width, column, width);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const Gate gate(args.activation, g.at[i]);
        const Wide active = g.at[i] * gate.share, product = active * u.at[i];
        const Wide weighted = d.at[i] * weight;
        dot += d.at[i] * product;
        d.at[i] = product * weight;
        g.at[i] = weighted * u.at[i] * (gate.share + g.at[i] * gate.slope);
        u.at[i] = weighted * active;
      }
      store_values(args.grad + row * width, column, width, d);
      store_values(args.grad_hidden + 2 * row * width, column, width, g);
      store_values(args.grad_hidden + (2 * row + 1) * width, column, width, u);
    }
    dot = warp_sum(dot);
    if (threadIdx.x % 32 == 0) args.grad_weights[row] = dot;
  }
}

KERNEL(weigh_backward, Stored* grad; const Stored* y; const Wide* weights; Wide * grad_weights;
       u64 rows, width;) {
  FOR_ROWS_OF_WARP(row, args.rows) {
    const Wide weight = args.weights[row];
    Wide dot = 0;
    FOR_COLUMNS_OF_LANE(column, args.width) {
      Values<> d = load_values(args.grad + row * args.width, column, args.width), y{};
      if (args.grad_weights) y = load_values(args.y + row * args.width, column, args.width);
      weigh(d, y, weight, dot);
      store_values(args.grad + row * args.width, column, args.width, d);
    }
    dot = warp_sum(dot);
    if (args.grad_weights && threadIdx.x % 32 == 0) args.grad_weights[row] = dot;
  }
}

KERNEL(copy_span, Stored* whole; const int* first, *end; Stored * part; u64 rows, width, to_part;) {
  const u64 elements = min(u64(max(*args.end - *args.first, 0)), args.rows) * args.width;
  const Vectors<false> span{args.whole + *args.first * args.width, elements};
  const Vectors<false> part{args.part, elements};
  const Vectors<false> from = args.to_part ? span : part, to = args.to_part ? part : span;
  FOR_ITEMS(v, ceil_div(elements, kLanes)) to.store(v, from.load(v));
}

// A thread keeps its columns, so the rows for one target are added in order.
KERNEL(add_rows, const Stored* rows; const int* index; Stored * out; u64 count, width;) {
  for (u64 row = 0; row < args.count; ++row) {
    if (args.index[row] < 0) continue;
    Stored* const target = args.out + args.index[row] * args.width;
    FOR_ITEMS(v, ceil_div(args.width, kLanes)) {
      Values<> total = load_values(target, v * kLanes, args.width);
      accumulate(kSum, total, load_values(args.rows + row * args.width, v * kLanes, args.width));
      store_values(target, v * kLanes, args.width, total);
    }
  }
}

KERNEL(zero_idle, const int* ends; Stored * out; u64 experts, width;) {
  for (u64 expert = 0; expert < args.experts; ++expert) {
    if (args.ends[expert] > (expert ? args.ends[expert - 1] : 0)) continue;
    const Vectors<false> target{args.out + expert * args.width, args.width};
    FOR_ITEMS(v, ceil_div(args.width, kLanes)) target.store(v, Vec{});
  }
}
