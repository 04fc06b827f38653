// The index work of mixture-of-experts routing. unicomm.plugin.Kernels documents the operands.

#include "local.cuh"

KERNEL(narrow_ids, const void* ids; int* out; volatile i64 * stray; u64 length, wide;
       i64 experts;) {
  FOR_ITEMS(slot, args.length) {
    const i64 id = args.wide ? static_cast<const i64*>(args.ids)[slot]
                             : static_cast<const int*>(args.ids)[slot];
    const bool valid = id >= -1 && id < args.experts;
    if (!valid) *args.stray = id;
    args.out[slot] = valid ? id : -1;
  }
}

// A stable counting sort in two launches, with a block of 32 warps for each bucket. The first
// counts; the second, knowing where each bucket starts, places.
KERNEL(sort_ids, const int* ids; i64 * counts; int* order, *position, *keys;
       u64 tokens, slots, order_length, first, width, number, capacity, segment, by_token,
       places;) {
  __shared__ u32 warp_counts[32], before;
  const u32 bucket = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto bucket_of = [&](u32 slot) -> int {
    const u32 id = args.ids[slot] - args.first;
    if (id >= args.width * (args.segment ? 1 : args.number)) return -1;
    return args.segment ? slot / u32(args.segment) : id / u32(args.width);
  };
  const u32 items = args.tokens * (args.by_token ? 1 : args.slots);
  // The same test as bucket_of(slot) == bucket, without its divisions.
  const u32 lowest = args.first + (args.segment ? 0 : bucket * args.width), width = args.width;
  const u32 first_slot = bucket * args.segment, slots = args.segment ? args.segment : ~0u;
  auto in_bucket = [&](u32 slot) {
    return (args.ids[slot] - lowest < width) & (slot - first_slot < slots);
  };
  auto belongs = [&](u32 item) -> bool {
    if (!args.by_token) return in_bucket(item);
    bool found = false;
#pragma unroll 8
    for (u32 k = 0; k < args.slots; ++k) found |= in_bucket(item * args.slots + k);
    return found;
  };

  const u32 per_warp = ceil_div(items, 1024) * 32, first = warp * per_warp;
  const u32 end = min(items, first + per_warp);
  u32 count = 0;
#pragma unroll 8
  for (u32 item = first + lane; item < end; item += 32) count += belongs(item);
  count = __reduce_add_sync(~0u, count);
  if (lane == 0) warp_counts[warp] = count;
  if (threadIdx.x == 0) before = bucket * args.capacity;
  __syncthreads();

  if (!args.places) {
    const u32 total = __reduce_add_sync(~0u, warp_counts[lane]);
    if (threadIdx.x == 0) args.counts[bucket] = total;
    FOR_ITEMS(i, args.order_length) args.order[i] = -1;
    FOR_ITEMS(i, items * (args.by_token ? args.number : 1)) args.position[i] = -1;
    if (args.keys) FOR_ITEMS(i, items) args.keys[i] = bucket_of(i);
    return;
  }
  if (args.capacity == 0)
    for (u32 b = threadIdx.x; b < bucket; b += blockDim.x) atomicAdd(&before, u32(args.counts[b]));
  __syncthreads();
  u32 next = before + __reduce_add_sync(~0u, lane < warp ? warp_counts[lane] : 0);
  constexpr u32 kBatch = 8;  // loads in flight
  for (u32 base = first; base < end; base += 32 * kBatch) {
    bool mine[kBatch];
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i)
      mine[i] = belongs(min(base + 32 * i + lane, end - 1)) & (base + 32 * i + lane < end);
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      const u32 item = base + 32 * i + lane, found = __ballot_sync(~0u, mine[i]);
      const u32 place = next + __popc(found & ((1u << lane) - 1));
      // The bound holds unless a failed exchange has left garbage ids.
      if (mine[i] && place < args.order_length) {
        args.order[place] = item;
        args.position[args.by_token ? item * args.number + bucket : item] = place;
      }
      next += __popc(found);
    }
  }
}

template <class Unit>
INLINE void take_units(const char* rows, const int* index, char* out, u64 length, u64 row_bytes,
                       u32 divisor, u8 fill) {
  const u64 per_row = row_bytes / sizeof(Unit);
  FOR_ITEMS(item, length * per_row) {
    const u64 row = item / per_row;
    const int source = index[row];
    Unit value;
    memset(&value, fill, sizeof value);
    if (source >= 0)
      value =
          reinterpret_cast<const Unit*>(rows)[source / divisor * per_row + item - row * per_row];
    reinterpret_cast<Unit*>(out)[item] = value;
  }
}

KERNEL(take_rows, const char* rows; const int* index; char* out;
       u64 length, row_bytes, divisor, fill;) {
  const u64 misalignment = u64(args.rows) | u64(args.out) | args.row_bytes;
  if (misalignment % 16 == 0)
    take_units<uint4>(args.rows, args.index, args.out, args.length, args.row_bytes, args.divisor,
                      args.fill);
  else if (misalignment % 4 == 0)
    take_units<u32>(args.rows, args.index, args.out, args.length, args.row_bytes, args.divisor,
                    args.fill);
  else
    take_units<u8>(args.rows, args.index, args.out, args.length, args.row_bytes, args.divisor,
                   args.fill);
}
