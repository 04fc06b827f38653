#include "routing.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "../cuda/spares.h"

namespace unicomm {
namespace {

template <class Id>
void narrow_ids_as(const char* ids, size_t length, int64_t experts, int32_t* out, int64_t* stray) {
  *stray = 0;
  for (size_t slot = 0; slot < length; ++slot) {
    Id id;
    std::memcpy(&id, ids + slot * sizeof id, sizeof id);
    const bool valid = id >= -1 && id < experts;
    if (!valid) *stray = id;
    out[slot] = valid ? id : -1;
  }
}

}  // namespace

void narrow_ids(const char* ids, bool wide, size_t length, int64_t experts, int32_t* out,
                int64_t* stray) {
  (wide ? narrow_ids_as<int64_t> : narrow_ids_as<int32_t>)(ids, length, experts, out, stray);
}

// A stable counting sort. `position` holds each item's bucket until the second pass.
void sort_ids(const int32_t* ids, size_t tokens, size_t slots, const Buckets& buckets,
              int64_t* counts, int32_t* order, size_t order_length, int32_t* position,
              int32_t* keys) {
  const size_t items = tokens * (buckets.by_token ? buckets.count : slots);
  const uint32_t span = buckets.width * (buckets.segment ? 1 : buckets.count);
  std::fill_n(position, items, -1);
  for (size_t token = 0, slot = 0; token < tokens; ++token) {
    for (; slot < (token + 1) * slots; ++slot) {
      const uint32_t id = ids[slot] - buckets.first;
      if (id >= span) continue;
      const int32_t bucket =
          buckets.segment ? slot / buckets.segment : id / uint32_t(buckets.width);
      position[buckets.by_token ? token * buckets.count + bucket : slot] = bucket;
    }
  }
  if (keys != nullptr) std::copy_n(position, items, keys);

  std::fill_n(counts, buckets.count, 0);
  for (size_t item = 0; item < items; ++item)
    if (position[item] >= 0) ++counts[position[item]];
  std::vector<int32_t> next(buckets.count);
  for (int64_t bucket = 1; bucket < buckets.count; ++bucket)
    next[bucket] = next[bucket - 1] + (buckets.capacity ? buckets.capacity : counts[bucket - 1]);

  std::fill_n(order, order_length, -1);
  for (size_t item = 0; item < items; ++item) {
    if (position[item] < 0) continue;
    position[item] = next[position[item]]++;
    order[position[item]] = buckets.by_token ? item / buckets.count : item;
  }
}

void take_rows(const Threads& threads, const char* rows, size_t row_bytes, const int32_t* index,
               size_t length, int32_t divisor, uint8_t fill, char* out) {
  if (row_bytes == 0) return;
  threads.split(length, 1, length * row_bytes, [&](size_t first, size_t last) {
    for (size_t row = first; row < last; ++row) {
      if (index[row] < 0)
        std::memset(out + row * row_bytes, fill, row_bytes);
      else
        std::memcpy(out + row * row_bytes, rows + index[row] / divisor * row_bytes, row_bytes);
    }
  });
}

void plan_loans(const int64_t* counts, int64_t* table, int64_t ranks, int64_t local, int64_t spares,
                int64_t rank, int64_t slack) {
  std::vector<int64_t> scratch(ranks * (local + 2));
  const LoanPlanner<int64_t> planner{{table, ranks, local, spares}, counts, scratch.data()};
  for (int64_t expert = 0; expert < planner.experts(); ++expert) planner.count_expert(expert);
  for (int64_t each = 0; each < ranks; ++each) planner.count_rank(each);
  planner.lend(slack);
  for (int64_t loan = 0; loan < planner.loans.count(); ++loan) planner.localize(loan, rank);
}

void assign_slots(const int32_t* ids, const int32_t* position, int32_t* servers, int64_t* table,
                  int64_t ranks, int64_t local, int64_t spares, size_t slots) {
  const Loans<int64_t> loans{table, ranks, local, spares};
  for (size_t slot = 0; slot < slots; ++slot)
    servers[slot] = loans.server(ids[slot], position[slot]);
}

}  // namespace unicomm
