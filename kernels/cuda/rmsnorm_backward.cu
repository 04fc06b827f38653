// The gradients of a residual add and RMSNorm. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"
#include "rows.cuh"

struct Args {
  Stored *h, *grad_normed, *grad_h;
  const void* weight;
  Stored* grad;
  Values<>* weight_parts;
  u64 rows, width, wide_weight;
  double eps, weight_offset;
};

// Or the compiler would keep the earlier results, in twice the registers.
INLINE Values<> unpack_again(Vec vector) {
  asm volatile("" : "+l"(vector.low), "+l"(vector.high));
  return unpack(vector);
}

// A thread keeps VECTORS vectors of a row in registers. A block takes every gridDim.x-th row, and
// leaves their terms of the weight's gradient as a row of `weight_parts`, padded to whole vectors.
template <bool kPlain>
INLINE void norm_gradients(const Args& args, Wide (&tables)[2][2][32]) {
  const u32 width = args.width, vectors = ceil_div(width, kLanes);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto exists = [&](int v) { return v * blockDim.x + threadIdx.x < vectors; };
  // A thread beyond the row's end loads its last vector, as a branch would delay the next load.
  auto place = [&](int v) { return min(v * blockDim.x + threadIdx.x, vectors - 1); };
  Values<> weight[VECTORS], parts[VECTORS] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    weight[v] = load_either(args.weight, args.wide_weight, 0, place(v) * kLanes, width);
    for (Wide& value : weight[v].at) value += Wide(args.weight_offset);
  }
  for (u64 row = blockIdx.x, turn = 0; row < args.rows; row += gridDim.x, turn ^= 1) {
    auto row_of = [&](Stored* tensor) { return Vectors<kPlain>{tensor + row * width, width}; };
    Vec h[VECTORS], grad_normed[VECTORS], grad_h[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      h[v] = row_of(args.h).load(place(v));
      grad_normed[v] = row_of(args.grad_normed).load(place(v));
      grad_h[v] = args.grad_h ? row_of(args.grad_h).load(place(v)) : Vec{};
    }
    Wide squares = 0, dot = 0;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Values<> x = unpack(h[v]), grad = unpack(grad_normed[v]);
      Wide products = 0;
      for (int i = 0; i < kLanes; ++i) products += grad.at[i] * weight[v].at[i] * x.at[i];
      squares += exists(v) ? sum_of_squares(x) : 0;
      dot += exists(v) ? products : 0;
    }
    squares = warp_sum(squares), dot = warp_sum(dot);
    auto& table = tables[turn];  // turns alternate between two, so one barrier is enough
    if (lane == 0) table[0][warp] = squares, table[1][warp] = dot;
    __syncthreads();
    const bool has_warp = lane < blockDim.x / 32;
    const Wide scale = norm_scale(has_warp ? table[0][lane] : 0, width, args.eps);
    const Wide mean = warp_sum(has_warp ? table[1][lane] : 0) * scale / Wide(width);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const Values<> x = unpack_again(h[v]), grad = unpack_again(grad_normed[v]);
      Values<> total = unpack(grad_h[v]);
      for (int i = 0; i < kLanes; ++i) {
        const Wide unit = x.at[i] * scale;
        total.at[i] += scale * (grad.at[i] * weight[v].at[i] - unit * mean);
        parts[v].at[i] += grad.at[i] * unit;
      }
      if (exists(v)) row_of(args.grad).store(place(v), pack(total));
    }
  }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (exists(v)) args.weight_parts[u64(blockIdx.x) * vectors + place(v)] = parts[v];
}

extern "C" __global__ __launch_bounds__(THREADS, VECTORS == 1
                                                     ? 2
                                                     : 1) void rmsnorm_backward(const Args args) {
  __shared__ Wide tables[2][2][32];
  const u64 addresses = u64(args.h) | u64(args.grad_normed) | u64(args.grad_h) | u64(args.grad);
  if (args.width % kLanes || addresses % sizeof(Vec))
    norm_gradients<false>(args, tables);
  else
    norm_gradients<true>(args, tables);
}

// A block for each 32 columns.
KERNEL(sum_weight_parts, const Wide* parts; void* out; u64 rows, width, wide_weight;) {
  __shared__ Wide sums[32][32];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const u32 column = blockIdx.x * 32 + lane, pitch = ceil_div(args.width, kLanes) * kLanes;
  Wide total = 0;
#pragma unroll 8
  for (u32 row = warp; row < args.rows; row += warps)
    total += args.parts[row * pitch + min(column, pitch - 1)];
  sums[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || column >= args.width) return;
  for (u32 other = 1; other < warps; ++other) total += sums[other][lane];
  if (args.wide_weight)
    static_cast<Wide*>(args.out)[column] = total;
  else
    static_cast<Stored*>(args.out)[column] = Element::narrow(total);
}
