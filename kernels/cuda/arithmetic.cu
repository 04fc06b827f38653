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

template <class Format>
INLINE void dequantize(const Dequantizing& args) {
  const auto* const scales = static_cast<const typename Format::Scale*>(args.scales);
  FOR_ITEMS(item, args.blocks * Eighth<Format>::kThreadsOfBlock) {
    const Eighth<Format> at(item, args.width);
    const auto total = dequantized_sum<Format, Element>(args.parts, args.divisor, [&](int part) {
      const u8* const data = args.data + part * args.elements + at.element;
      return Quantized<Format, 8>{bit_cast<Codes<8>>(load_some<u8, 8>(data, at.count)),
                                  scales[part * args.blocks + at.block]};
    });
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
