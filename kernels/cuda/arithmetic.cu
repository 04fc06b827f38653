// Local arithmetic. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"

KERNEL(reduce, Stored* parts, *out; u64 count, elements, op;) {
  FOR_ITEMS(v, ceil_div(args.elements, kLanes)) {
    auto part = [&](int p) {
      return Vectors<false>{args.parts + p * args.elements, args.elements}.load(v);
    };
    Vectors<false>{args.out, args.elements}.store(v, reduce_parts(args.op, args.count, part));
  }
}

#if IS_FLOAT
#include "rows.cuh"

// A block for each token.
KERNEL(sum_rows, const Stored* rows; const int* index, *keys; const float* weights; Stored * out;
       u64 slots, width;) {
  __shared__ int rows[256];
  __shared__ float weights[256];
  const u64 first = blockIdx.x * args.slots;
  int used = 0;
  // A token has at most 256 rows, but may have a slot for each rank of a larger group.
  for (u32 base = 0; base < args.slots; base += blockDim.x) {
    const u32 slot = base + threadIdx.x;
    const int row = slot < args.slots ? args.index[first + slot] : -1;
    if (row >= 0) {
      int place = 0;
      for (u32 other = 0; other < args.slots; ++other) {
        const int order = args.keys ? args.keys[first + other] - args.keys[first + slot] : 0;
        place += args.index[first + other] >= 0 && (order < 0 || (order == 0 && other < slot));
      }
      rows[place] = row;
      weights[place] = args.weights ? args.weights[row] : 1.0f;
    }
    used += __syncthreads_count(row >= 0);
  }
  for (u64 column = threadIdx.x * kLanes; column < args.width; column += blockDim.x * kLanes) {
    Values<> total{};
#pragma unroll 4
    for (int term = 0; term < used; ++term)
      add_weighted(total, load_values(args.rows + rows[term] * args.width, column, args.width),
                   weights[term]);
    store_values(args.out + blockIdx.x * args.width, column, args.width, total);
  }
}

KERNEL(merge_attention, const Stored* partial; const float* stats; Stored * out;
       u64 rows, shards, width;) {
  const u64 per_row = ceil_div(args.width, kLanes);
  FOR_ITEMS(item, args.rows * per_row) {
    const u64 row = item / per_row, column = item % per_row * kLanes;
    const float* stats = args.stats + row * args.shards * 2;
    const ShardWeights weight(args.shards,
                              [&](int s) { return float2{stats[2 * s], stats[2 * s + 1]}; });
    Values<> total{};
    for (u32 s = 0; s < args.shards; ++s) {
      const Stored* shard = args.partial + (row * args.shards + s) * args.width;
      if (weight.used(s)) add_weighted(total, load_values(shard, column, args.width), weight(s));
    }
    store_values(args.out + row * args.width, column, args.width, total);
  }
}

// A block for each row.
KERNEL(add_rmsnorm, const Wide* total; const void* residual, *weight; Stored * normed, *h;
       u64 wide_residual, wide_weight, width; double eps;) {
  __shared__ Wide lane_squares[32];
  const u64 first = blockIdx.x * args.width;
  auto added = [&](u64 column) {
    Values<> h = load_either(args.total, true, first, column, args.width);
    accumulate(kSum, h, load_either(args.residual, args.wide_residual, first, column, args.width));
    return h;
  };
  // The warps divide 32, so each entry of lane_squares belongs to one of them.
  if (threadIdx.x < 32) lane_squares[threadIdx.x] = 0;
  __syncthreads();
  for (u64 run = threadIdx.x / 32; run * 32 * kLanes < args.width; run += blockDim.x / 32) {
    Wide squares = 0;
    if (const u64 column = (run * 32 + threadIdx.x % 32) * kLanes; column < args.width) {
      const Values<> h = added(column);
      squares = sum_of_squares(h);
      store_values(args.h + first, column, args.width, h);
    }
    squares = warp_sum(squares);
    if (threadIdx.x % 32 == 0) lane_squares[run % 32] += squares;
  }
  __syncthreads();
  const Wide scale = norm_scale(lane_squares[threadIdx.x % 32], args.width, args.eps);
  for (u64 column = threadIdx.x * kLanes; column < args.width; column += blockDim.x * kLanes) {
    Values<> h = added(column);
    const Values<> weight = load_either(args.weight, args.wide_weight, 0, column, args.width);
    for (int i = 0; i < kLanes; ++i) h.at[i] = h.at[i] * scale * weight.at[i];
    store_values(args.normed + first, column, args.width, h);
  }
}

struct NormGradients {
  Stored *h, *grad_normed, *grad_h;
  const Wide* weight;
  Stored* grad;
  Values<>* weight_parts;
  u64 rows, width;
  double eps;
};

// A block takes every gridDim.x-th row, and leaves their terms of the weight's gradient as one row
// of `weight_parts`. That is padded to whole vectors.
template <bool kPlain>
INLINE void norm_gradients(const NormGradients& args, Wide (&warps)[2][32]) {
  const u32 width = args.width, vectors = ceil_div(width, kLanes);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Values<>* const parts = args.weight_parts + u64(blockIdx.x) * vectors;
  auto weight_at = [&](u32 v) {
    if (kPlain) return reinterpret_cast<const Values<>*>(args.weight)[v];
    return load_either(args.weight, true, 0, v * kLanes, width);
  };
  for (u32 v = threadIdx.x; v < vectors; v += blockDim.x) parts[v] = {};
  for (u64 row = blockIdx.x; row < args.rows; row += gridDim.x) {
    auto row_of = [&](Stored* tensor) { return Vectors<kPlain>{tensor + row * width, width}; };
    Wide squares = 0, dot = 0;
    for (u32 v = threadIdx.x; v < vectors; v += blockDim.x) {
      const Values<> h = unpack(row_of(args.h).load(v)), weight = weight_at(v);
      const Values<> grad = unpack(row_of(args.grad_normed).load(v));
      squares += sum_of_squares(h);
      for (int i = 0; i < kLanes; ++i) dot += grad.at[i] * weight.at[i] * h.at[i];
    }
    squares = warp_sum(squares), dot = warp_sum(dot);
    __syncthreads();  // the last row's entries have been read
    if (lane == 0) warps[0][warp] = squares, warps[1][warp] = dot;
    __syncthreads();
    const bool has_warp = lane < blockDim.x / 32;
    const Wide scale = norm_scale(has_warp ? warps[0][lane] : 0, width, args.eps);
    const Wide mean = warp_sum(has_warp ? warps[1][lane] : 0) * scale / Wide(width);
    for (u32 v = threadIdx.x; v < vectors; v += blockDim.x) {
      const Values<> h = unpack(row_of(args.h).load(v)), weight = weight_at(v);
      const Values<> grad = unpack(row_of(args.grad_normed).load(v));
      Values<> total = unpack(row_of(args.grad_h).load(v)), part = parts[v];
      for (int i = 0; i < kLanes; ++i) {
        const Wide unit = h.at[i] * scale;
        total.at[i] += scale * (grad.at[i] * weight.at[i] - unit * mean);
        part.at[i] += grad.at[i] * unit;
      }
      row_of(args.grad).store(v, pack(total));
      parts[v] = part;
    }
  }
}

extern "C" __global__ __launch_bounds__(256, 4) void rmsnorm_backward(const NormGradients args) {
  __shared__ Wide warps[2][32];
  const u64 addresses =
      u64(args.h) | u64(args.grad_normed) | u64(args.grad_h) | u64(args.weight) | u64(args.grad);
  if (args.width % kLanes || addresses % sizeof(Vec))
    norm_gradients<false>(args, warps);
  else
    norm_gradients<true>(args, warps);
}
#endif

#if IS_FLOAT && ELEMENT_BYTES <= 4
#include "formats.cuh"

// The 8 elements that a thread has of a block.
template <class Format>
struct Eighth {
  static constexpr u32 kThreadsOfBlock = Format::kBlock / 8;
  u64 block, element;
  i64 count;

  INLINE Eighth(u64 item, u64 width) : block(item / kThreadsOfBlock) {
    const u64 per_row = ceil_div(width, Format::kBlock) * kThreadsOfBlock;
    const u64 row = item / per_row, column = item % per_row * 8;
    element = row * width + column;
    count = width - column;
  }
};

struct Quantizing {
  const Stored* x;
  u8* data;
  void* scales;
  u64 blocks, width, round_up;
};

template <class Format>
INLINE void quantize(const Quantizing& args) {
  FOR_ITEMS(item, args.blocks * Eighth<Format>::kThreadsOfBlock) {
    const Eighth<Format> at(item, args.width);
    Array<u8, 8> data;
    const auto scale = quantize_eight<Format>(
        widen(load_some<Stored, 8>(args.x + at.element, at.count)), args.round_up, data);
    store_some(args.data + at.element, at.count, data);
    if (item % at.kThreadsOfBlock == 0)
      static_cast<typename Format::Scale*>(args.scales)[at.block] = scale;
  }
}

struct Dequantizing {
  const u8* data;
  const void* scales;
  Stored* out;
  u64 blocks, width, elements, parts, divisor;
};

// With every scale multiplied by `factor`.
template <class Format>
INLINE Values<8> sum_parts(const Dequantizing& args, const Eighth<Format>& at, float factor) {
  const auto* const scales = static_cast<const typename Format::Scale*>(args.scales);
  Values<8> total;
  for (u64 part = 0; part < args.parts; ++part) {
    const float scale = Format::widen(scales[part * args.blocks + at.block]) * factor;
    const Values<8> values =
        widen<e4m3>(load_some<u8, 8>(args.data + part * args.elements + at.element, at.count));
    for (int i = 0; i < 8; ++i)
      total.at[i] = part == 0 ? values.at[i] * scale : total.at[i] + values.at[i] * scale;
  }
  if (args.divisor != 1)
    for (int i = 0; i < 8; ++i) total.at[i] /= float(args.divisor);
  return total;
}

template <class Format>
INLINE void dequantize(const Dequantizing& args) {
  FOR_ITEMS(item, args.blocks * Eighth<Format>::kThreadsOfBlock) {
    const Eighth<Format> at(item, args.width);
    Values<8> total = sum_parts(args, at, 1.0f);
    bool all_fit = true;
    for (int i = 0; i < 8; ++i) all_fit &= fabsf(total.at[i]) <= kLargest<Element>;
    if (!all_fit) {
      const Values<8> shrunk = sum_parts(args, at, kShrink);
      for (int i = 0; i < 8; ++i) total.at[i] = saturated(total.at[i], shrunk.at[i]);
    }
    store_some(args.out + at.element, at.count, narrow(total));
  }
}

extern "C" __global__ void quantize_mxfp8(const Quantizing args) { quantize<mxfp8>(args); }
extern "C" __global__ void quantize_fp8(const Quantizing args) { quantize<fp8>(args); }
extern "C" __global__ void quantize_fp8_summand(const Quantizing args) {
  quantize<fp8_summand>(args);
}
extern "C" __global__ void dequantize_mxfp8(const Dequantizing args) { dequantize<mxfp8>(args); }
extern "C" __global__ void dequantize_fp8(const Dequantizing args) { dequantize<fp8>(args); }
#endif
