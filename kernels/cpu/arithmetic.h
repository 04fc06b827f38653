// The arithmetic kernels. Each instruction set fills one Math table from arithmetic.cpp.
// unicomm.plugin.Kernels documents the operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "threads.h"

namespace unicomm {

// clang-format off
enum class DType {
  float16, bfloat16, float32, float64, int8, uint8, int16, uint16, int32, uint32, int64, uint64
};
// clang-format on
enum class ReduceOp { sum, avg, max, min, prod };
enum class Activation { silu, gelu, gelu_tanh };

constexpr int kMaxRanks = 256;    // on one host
constexpr int kMaxShards = 4096;  // a rank each, on any host
constexpr int kMaxRowsPerToken = 256;

struct Math {
  const char* name;
  // A copy of what another core has written, into memory that is in this one's cache.
  void (*fetch)(const char* from, size_t bytes, char* to);
  // The result goes to each of the `outs`, which may be among the sources.
  void (*reduce)(DType, ReduceOp, const char* const* sources, int parts, size_t bytes,
                 char* const* outs, int copies);
  void (*sum_rows)(const Threads&, DType, const char* rows, size_t width, const int32_t* index,
                   const int32_t* keys, const float* weights, size_t tokens, int slots, char* out);
  void (*quantize)(const Threads&, DType, const char* x, size_t rows, size_t width, bool round_up,
                   uint8_t* data, char* scales);
  void (*dequantize)(const Threads&, DType, const uint8_t* data, const char* scales, int parts,
                     size_t rows, size_t width, float divisor, char* out);
  void (*quantize_fp8)(const Threads&, DType, const char* x, size_t rows, size_t width,
                       bool round_up, bool keeps_tiny, uint8_t* data, char* scales);
  void (*dequantize_fp8)(const Threads&, DType, const uint8_t* data, const char* scales, int parts,
                         size_t rows, size_t width, float divisor, char* out);
  void (*add_rmsnorm)(const Threads&, DType, const char* sum, const char* residual,
                      bool wide_residual, const char* weight, bool wide_weight, size_t rows,
                      size_t width, double eps, char* normed, char* h);
  // The rows are summed in `parts` runs for the weight's gradient, whatever the number of threads.
  void (*rmsnorm_backward)(const Threads&, DType, const char* h, const char* grad_normed,
                           const char* grad_h, const char* weight, bool wide_weight, double offset,
                           size_t rows, size_t width, double eps, size_t parts, char* grad,
                           char* weight_parts);
  // `first_id` is that of this rank's first column.
  void (*softmax_terms)(const Threads&, DType, const char* logits, const char* target,
                        int64_t first_id, int64_t ignored, size_t rows, size_t width, char* terms,
                        int32_t* columns);
  void (*merge_softmax_terms)(DType, const char* terms, const int32_t* columns, size_t ranks,
                              size_t rows, char* loss, char* peaks, char* totals);
  void (*cross_entropy_backward)(const Threads&, DType, const char* logits, const char* peaks,
                                 const char* totals, const int32_t* columns, const char* grad,
                                 char* out, size_t rows, size_t width);
  void (*merge_attention)(const Threads&, DType, const char* partial, const float* stats,
                          size_t rows, int shards, size_t width, char* out);
  void (*weigh_backward)(const Threads&, DType, char* grad, const char* y, const char* weights,
                         char* grad_weights, size_t rows, size_t width);
  void (*activate)(const Threads&, DType, Activation, const char* hidden, const float* weights,
                   char* out, size_t rows, size_t width);
  void (*activate_backward)(const Threads&, DType, Activation, const char* hidden,
                            const float* weights, char* grad, char* grad_hidden,
                            float* grad_weights, size_t rows, size_t width);
};

extern const Math portable_math, avx2_math, avx512_math;

// The widest table that this CPU runs, or the one that UNICOMM_SIMD names.
const Math& math();

}  // namespace unicomm
