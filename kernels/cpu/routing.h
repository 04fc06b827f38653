// The index work of mixture-of-experts routing. unicomm.plugin.Kernels documents the operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "threads.h"

namespace unicomm {

// See unicomm.plugin.Buckets.
struct Buckets {
  int64_t first, width, count, capacity, segment;
  bool by_token;
};

void narrow_ids(const char* ids, bool wide, size_t length, int64_t experts, int32_t* out,
                int64_t* stray);
void sort_ids(const int32_t* ids, size_t tokens, size_t slots, const Buckets&, int64_t* counts,
              int32_t* order, size_t order_length, int32_t* position, int32_t* keys);
void take_rows(const Threads&, const char* rows, size_t row_bytes, const int32_t* index,
               size_t length, int32_t divisor, uint8_t fill, char* out);
void plan_loans(const int64_t* counts, int64_t* table, int64_t ranks, int64_t local, int64_t spares,
                int64_t rank, int64_t slack);
void assign_slots(const int32_t* ids, const int32_t* position, int32_t* servers, int64_t* table,
                  int64_t ranks, int64_t local, int64_t spares, size_t slots);

}  // namespace unicomm
