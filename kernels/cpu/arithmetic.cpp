#include "arithmetic.h"

#include "experts.h"
#include "formats.h"
#include "lanes.h"
#include "norm.h"
#include "softmax.h"

namespace unicomm {
namespace {

// A rank that flushes subnormals (torch.set_flush_denormal) must still get its peers' bits.
struct KeepSubnormals {
#if defined(__x86_64__)
  static constexpr unsigned kFlushBits = 0x8040;
  const unsigned mode = __builtin_ia32_stmxcsr();
  KeepSubnormals() {
    if (mode & kFlushBits) __builtin_ia32_ldmxcsr(mode & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (mode & kFlushBits) __builtin_ia32_ldmxcsr(mode);
  }
#endif
};

template <class Body>
void with_float32_math(DType dtype, Body body) {
  [[maybe_unused]] const KeepSubnormals scope;
  if (dtype == DType::float16) body(Float16{});
  if (dtype == DType::bfloat16) body(BFloat16{});
  if (dtype == DType::float32) body(Plain<float>{});
}

template <class Body>
void with_float(DType dtype, Body body) {
  if (dtype != DType::float64) return with_float32_math(dtype, body);
  [[maybe_unused]] const KeepSubnormals scope;
  body(Plain<double>{});
}

// Calls body(element, first, last) for ranges of rows, each of about `row_elements`, on the
// threads.
template <bool kHasFloat64, class Body>
void for_rows(const Threads& threads, DType dtype, size_t rows, size_t row_elements, Body body) {
  threads.split(rows, 1, rows * row_elements * sizeof(uint16_t), [&](size_t first, size_t last) {
    auto with_element = [&](auto element) { body(element, first, last); };
    if constexpr (kHasFloat64)
      with_float(dtype, with_element);
    else
      with_float32_math(dtype, with_element);
  });
}

// Signed sums and products run as unsigned: the same bits, and wrapping is defined.
template <class Body>
void with_number(DType dtype, bool needs_sign, Body body) {
  switch (dtype) {  // clang-format off
    case DType::int8: if (needs_sign) return body(Plain<int8_t>{}); [[fallthrough]];
    case DType::uint8: return body(Plain<uint8_t>{});
    case DType::int16: if (needs_sign) return body(Plain<int16_t>{}); [[fallthrough]];
    case DType::uint16: return body(Plain<uint16_t>{});
    case DType::int32: if (needs_sign) return body(Plain<int32_t>{}); [[fallthrough]];
    case DType::uint32: return body(Plain<uint32_t>{});
    case DType::int64: if (needs_sign) return body(Plain<int64_t>{}); [[fallthrough]];
    case DType::uint64: return body(Plain<uint64_t>{});
    default: return with_float(dtype, body);
  }  // clang-format on
}

// The CPU's own prefetching stops at each page, and is slow to fetch from another core. Ours does
// not pass the end, where another thread may be writing.
constexpr size_t kAhead = 1024, kLine = 64;

void fetch(const char* from, size_t bytes, char* to) {
  size_t at = 0;
  for (; at + kLine <= bytes; at += kLine) {
    if (at + kAhead < bytes) __builtin_prefetch(from + at + kAhead);
    std::memcpy(to + at, from + at, kLine);
  }
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

template <ReduceOp kOp, class V>
INLINE V combine(V a, V b) {
  if constexpr (kOp == ReduceOp::max) return ((b > a) | (b != b)) ? b : a;
  if constexpr (kOp == ReduceOp::min) return ((b < a) | (b != b)) ? b : a;
  if constexpr (kOp == ReduceOp::prod) return a * b;
  return a + b;
}

template <class E, ReduceOp kOp>
void reduce_as(const char* const* sources, int parts, size_t bytes, char* const* outs, int copies) {
  constexpr size_t kPairs = 2, kPair = Pair<E>::kBytes, kItem = sizeof(typename E::Stored);
  auto finished = [&](Value<E> total) INLINE_LAMBDA {
    if constexpr (kOp == ReduceOp::avg) total /= static_cast<typename E::Wide>(parts);
    return total;
  };
  size_t at = 0;
  for (; at + kPairs * kPair <= bytes; at += kPairs * kPair) {
    const size_t ahead = at + kAhead + kPairs * kPair <= bytes ? kAhead : 0;
    auto next_of = [&](int part) INLINE_LAMBDA {
      for (size_t line = 0; line < kPairs * kPair; line += kLine)
        __builtin_prefetch(sources[part] + at + ahead + line);
      return sources[part] + at;
    };
    Pair<E> totals[kPairs];
    const char* from = next_of(0);
    for (size_t p = 0; p < kPairs; ++p) totals[p] = Pair<E>::from(from + p * kPair);
    for (int part = 1; part < parts; ++part) {
      from = next_of(part);
      for (size_t p = 0; p < kPairs; ++p) {
        const Pair<E> term = Pair<E>::from(from + p * kPair);
        totals[p] = {combine<kOp>(totals[p].first, term.first),
                     combine<kOp>(totals[p].second, term.second)};
      }
    }
    for (size_t p = 0; p < kPairs; ++p) {
      const auto result = Pair<E>{finished(totals[p].first), finished(totals[p].second)}.narrowed();
      for (int copy = 0; copy < copies; ++copy)
        std::memcpy(outs[copy] + at + p * kPair, &result, kPair);
    }
  }
  for_vectors<E>(at / kItem, bytes / kItem, [&](size_t first, size_t count) INLINE_LAMBDA {
    Value<E> total = load<E>(sources[0], first, count);
    for (int part = 1; part < parts; ++part)
      total = combine<kOp>(total, load<E>(sources[part], first, count));
    for (int copy = 0; copy < copies; ++copy) store<E>(outs[copy], first, count, finished(total));
  });
}

void reduce(DType dtype, ReduceOp op, const char* const* sources, int parts, size_t bytes,
            char* const* outs, int copies) {
  with_number(dtype, op == ReduceOp::max || op == ReduceOp::min, [&](auto element) {
    using E = decltype(element);
    auto* kernel = reduce_as<E, ReduceOp::sum>;
    if (op == ReduceOp::max) kernel = reduce_as<E, ReduceOp::max>;
    if (op == ReduceOp::min) kernel = reduce_as<E, ReduceOp::min>;
    if (op == ReduceOp::prod) kernel = reduce_as<E, ReduceOp::prod>;
    if constexpr (std::is_floating_point_v<typename E::Wide>)
      if (op == ReduceOp::avg) kernel = reduce_as<E, ReduceOp::avg>;
    kernel(sources, parts, bytes, outs, copies);
  });
}

struct Term {
  const char* row;
  float weight;
  int32_t key;
};

template <class E>
void weighted_sum(const Term* terms, int used, size_t width, char* out) {
  for_vectors<E>(0, width, [&](size_t at, size_t count) INLINE_LAMBDA {
    Value<E> total{};
    for (int term = 0; term < used; ++term)
      total += load<E>(terms[term].row, at, count) * typename E::Wide(terms[term].weight);
    store<E>(out, at, count, total);
  });
}

void sum_rows(const Threads& threads, DType dtype, const char* rows, size_t width,
              const int32_t* index, const int32_t* keys, const float* weights, size_t tokens,
              int slots, char* out) {
  for_rows<true>(
      threads, dtype, tokens, slots * width, [&](auto element, size_t first, size_t last) {
        using E = decltype(element);
        const size_t row_bytes = width * sizeof(typename E::Stored);
        Term terms[kMaxRowsPerToken];
        for (size_t token = first; token < last; ++token) {
          int used = 0;
          for (size_t slot = token * slots; slot < (token + 1) * slots; ++slot) {
            if (index[slot] < 0) continue;
            const Term term{rows + index[slot] * row_bytes, weights ? weights[index[slot]] : 1.0f,
                            keys ? keys[slot] : 0};
            int at = used++;
            for (; at > 0 && terms[at - 1].key > term.key; --at) terms[at] = terms[at - 1];
            terms[at] = term;
          }
          weighted_sum<E>(terms, used, width, out + token * row_bytes);
        }
      });
}

void merge_attention(const Threads& threads, DType dtype, const char* partial,
                     const float* all_stats, size_t rows, int shards, size_t width, char* out) {
  for_rows<true>(
      threads, dtype, rows, shards * width, [&](auto element, size_t first, size_t last) {
        using E = decltype(element);
        const size_t row_bytes = width * sizeof(typename E::Stored);
        Term terms[kMaxShards];
        for (size_t row = first; row < last; ++row) {
          const float* const stats = all_stats + 2 * shards * row;
          auto empty = [&](int s) {
            return stats[2 * s + 1] == 0 || stats[2 * s] == -__builtin_inff();
          };
          float largest = -__builtin_inff(), total = 0;
          for (int s = 0; s < shards; ++s)
            if (!empty(s) && stats[2 * s] > largest) largest = stats[2 * s];
          int used = 0;
          for (int s = 0; s < shards; ++s) {
            if (empty(s)) continue;
            const float weight = stats[2 * s + 1] * __builtin_expf(stats[2 * s] - largest);
            terms[used++] = {partial + (row * shards + s) * row_bytes, weight, 0};
            total += weight;
          }
          for (int term = 0; term < used; ++term) terms[term].weight /= total;
          weighted_sum<E>(terms, used, width, out + row * row_bytes);
        }
      });
}

template <class Format>
void quantize(const Threads& threads, DType dtype, const char* x, size_t rows, size_t width,
              bool round_up, uint8_t* data, char* scales) {
  for_rows<false>(threads, dtype, rows * blocks_in<Format>(width), Format::kBlock,
                  [&](auto element, size_t first, size_t last) {
                    quantize_blocks<Format, decltype(element)>(x, first, last, width, round_up,
                                                               data, scales);
                  });
}

void quantize_fp8(const Threads& threads, DType dtype, const char* x, size_t rows, size_t width,
                  bool round_up, bool keeps_tiny, uint8_t* data, char* scales) {
  (keeps_tiny ? quantize<FP8<true>> : quantize<FP8<>>)(threads, dtype, x, rows, width, round_up,
                                                       data, scales);
}

template <class Format>
void dequantize(const Threads& threads, DType dtype, const uint8_t* data, const char* scales,
                int parts, size_t rows, size_t width, float divisor, char* out) {
  for_rows<false>(threads, dtype, rows * blocks_in<Format>(width), parts * Format::kBlock,
                  [&](auto element, size_t first, size_t last) {
                    dequantize_blocks<Format, decltype(element)>(data, scales, parts, rows, first,
                                                                 last, width, divisor, out);
                  });
}

void add_rmsnorm(const Threads& threads, DType dtype, const char* sum, const char* residual,
                 bool wide_residual, const char* weight, bool wide_weight, size_t rows,
                 size_t width, double eps, char* normed, char* h) {
  for_rows<true>(threads, dtype, rows, 2 * width, [&](auto element, size_t first, size_t last) {
    for (size_t row = first; row < last; ++row)
      add_rmsnorm_row<decltype(element)>(sum, {residual, wide_residual}, {weight, wide_weight}, row,
                                         width, eps, normed, h);
  });
}

void rmsnorm_backward(const Threads& threads, DType dtype, const char* h, const char* grad_normed,
                      const char* grad_h, const char* weight, bool wide_weight, double offset,
                      size_t rows, size_t width, double eps, size_t parts, char* grad,
                      char* weight_parts) {
  const size_t part_elements = 4 * width * rows / parts;
  for_rows<true>(threads, dtype, parts, part_elements,
                 [&](auto element, size_t first, size_t last) {
                   using E = decltype(element);
                   const size_t part_bytes = width * sizeof(typename E::Wide);
                   for (size_t part = first; part < last; ++part) {
                     char* const sums = weight_parts + part * part_bytes;
                     std::memset(sums, 0, part_bytes);
                     for (size_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
                       rmsnorm_row_backward<E>(h, grad_normed, grad_h, {weight, wide_weight},
                                               offset, row, width, eps, grad, sums);
                   }
                 });
}

void softmax_terms(const Threads& threads, DType dtype, const char* logits, const char* target,
                   int64_t first_id, int64_t ignored, size_t rows, size_t width, char* terms,
                   int32_t* columns) {
  for_rows<true>(threads, dtype, rows, 4 * width, [&](auto element, size_t first, size_t last) {
    using E = decltype(element);
    auto* const wide = reinterpret_cast<typename E::Wide*>(terms);
    for (size_t row = first; row < last; ++row) {
      const auto id = read<int64_t>(target, row);
      const uint64_t own_id = uint64_t(id) - first_id;
      const int32_t column = id == ignored ? kIgnored : own_id < width ? own_id : kElsewhere;
      Exponentials<E> own;
      if (column != kIgnored) own.include(logits, row * width, (row + 1) * width);
      columns[row] = column;
      wide[row] = own.peak;
      wide[rows + row] = own.total;
      wide[2 * rows + row] = column < 0 ? 0 : load<E>(logits, row * width + column, 1)[0];
    }
  });
}

void merge_softmax_terms(DType dtype, const char* terms, const int32_t* columns, size_t ranks,
                         size_t rows, char* loss, char* peaks, char* totals) {
  with_float(dtype, [&](auto element) {
    using Wide = typename decltype(element)::Wide;
    for (size_t row = 0; row < rows; ++row) {
      auto term = [&](size_t rank, size_t which) -> double {
        return read<Wide>(terms, (3 * rank + which) * rows + row);
      };
      double peak = term(0, 0), total = 0, chosen = 0;
      for (size_t rank = 1; rank < ranks; ++rank)
        if (term(rank, 0) > peak) peak = term(rank, 0);
      for (size_t rank = 0; rank < ranks; ++rank) {
        total += term(rank, 1) * __builtin_exp(term(rank, 0) - peak);
        chosen += term(rank, 2);
      }
      const double own_loss = __builtin_log(total) - (chosen - peak);
      reinterpret_cast<Wide*>(loss)[row] = columns[row] == kIgnored ? 0 : own_loss;
      reinterpret_cast<Wide*>(peaks)[row] = peak;
      reinterpret_cast<Wide*>(totals)[row] = total;
    }
  });
}

void cross_entropy_backward(const Threads& threads, DType dtype, const char* logits,
                            const char* peaks, const char* totals, const int32_t* columns,
                            const char* grad, char* out, size_t rows, size_t width) {
  for_rows<true>(threads, dtype, rows, 4 * width, [&](auto element, size_t first, size_t last) {
    using E = decltype(element);
    using Wide = typename E::Wide;
    for (size_t row = first; row < last; ++row)
      write_slopes<E>(logits, row * width, width, read<Wide>(peaks, row), read<Wide>(totals, row),
                      columns[row], read<Wide>(grad, row), out);
  });
}

void weigh_backward(const Threads& threads, DType dtype, char* grad, const char* y,
                    const char* weights, char* grad_weights, size_t rows, size_t width) {
  for_rows<true>(threads, dtype, rows, 2 * width, [&](auto element, size_t first, size_t last) {
    using E = decltype(element);
    for (size_t row = first; row < last; ++row) {
      const auto weight = read<typename E::Wide>(weights, row);
      const auto dot = weigh_row_backward<E>(grad, grad_weights ? y : nullptr, weight, row, width);
      if (grad_weights) std::memcpy(grad_weights + row * sizeof dot, &dot, sizeof dot);
    }
  });
}

void activate(const Threads& threads, DType dtype, Activation activation, const char* hidden,
              const float* weights, char* out, size_t rows, size_t width) {
  for_rows<true>(threads, dtype, rows, 3 * width, [&](auto element, size_t first, size_t last) {
    for (size_t row = first; row < last; ++row)
      activate_row<decltype(element)>(activation, hidden, weights[row], row, width, out);
  });
}

void activate_backward(const Threads& threads, DType dtype, Activation activation,
                       const char* hidden, const float* weights, char* grad, char* grad_hidden,
                       float* grad_weights, size_t rows, size_t width) {
  for_rows<true>(threads, dtype, rows, 6 * width, [&](auto element, size_t first, size_t last) {
    for (size_t row = first; row < last; ++row)
      grad_weights[row] = activate_row_backward<decltype(element)>(activation, hidden, weights[row],
                                                                   row, width, grad, grad_hidden);
  });
}

}  // namespace

const Math MATH_TABLE{kInstructionSet,
                      fetch,
                      reduce,
                      sum_rows,
                      quantize<MXFP8>,
                      dequantize<MXFP8>,
                      quantize_fp8,
                      dequantize<FP8<>>,
                      add_rmsnorm,
                      rmsnorm_backward,
                      softmax_terms,
                      merge_softmax_terms,
                      cross_entropy_backward,
                      merge_attention,
                      weigh_backward,
                      activate,
                      activate_backward};

}  // namespace unicomm
