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

// The sum of the values of this lane and the lower ones.
INLINE u32 sum_through_lane(u32 value) {
  for (u32 step = 1; step < 32; step *= 2)
    if (const u32 lower = __shfl_up_sync(~0u, value, step); threadIdx.x % 32 >= step)
      value += lower;
  return value;
}

// One warp.
KERNEL(running_totals, const i64* counts; int* totals; u64 length;) {
  u32 before = 0;
  for (u32 base = 0; base < args.length; base += 32) {
    const u32 i = base + threadIdx.x,
              through = sum_through_lane(i < args.length ? args.counts[i] : 0);
    if (i < args.length) args.totals[i] = before + through;
    before += __shfl_sync(~0u, through, 31);
  }
}

// A stable counting sort in three launches: count, scan, place. Each warp owns one part of the
// items, and `table` has a counter for each bucket and part, followed by each bucket's start.
struct Sort {
  const int* ids;
  i64* counts;
  int *order, *position, *keys;
  u32* table;
  u64 tokens, slots, order_length, first, width, number, capacity, segment, by_token, parts;

  INLINE u32 items() const { return tokens * (by_token ? number : slots); }
  INLINE u32* starts() const { return table + number * parts; }

  INLINE int bucket_of(u32 item) const {
    if (!by_token) {
      const u32 id = ids[item] - u32(first);
      if (id >= width * (segment ? 1 : number)) return -1;
      return segment ? item / u32(segment) : id / u32(width);
    }
    const u32 token = item / u32(number), bucket = item % u32(number);
    bool found = false;
#pragma unroll 8
    for (u32 k = 0; k < slots; ++k)
      found |= ids[token * slots + k] - u32(first + bucket * width) < u32(width);
    return found ? bucket : -1;
  }

  // Calls visit(item, its bucket, its counter, the lanes with that bucket) on all lanes together.
  template <class Visit>
  INLINE void for_own_items(u32 part, Visit visit) const {
    const u32 per_part = ceil_div(items(), parts * 32) * 32;
    const u32 end = min(u64(items()), u64(part + 1) * per_part);
    for (u64 base = u64(part) * per_part; base < end; base += 32) {
      const u32 item = base + threadIdx.x % 32;
      const int bucket = item < end ? bucket_of(item) : -1;
      visit(item, bucket, table + bucket * i64(parts) + part, __match_any_sync(~0u, bucket));
    }
  }
};

INLINE u32 own_part() { return (blockIdx.x * blockDim.x + threadIdx.x) / 32; }
INLINE bool leads(u32 lanes) { return __ffs(lanes) - 1 == threadIdx.x % 32; }

extern "C" __global__ void count_ids(const Sort sort) {
  FOR_ITEMS(i, sort.order_length) sort.order[i] = -1;
  if (own_part() >= sort.parts) return;
  for (u32 b = threadIdx.x % 32; b < sort.number; b += 32)
    sort.table[b * sort.parts + own_part()] = 0;
  __syncwarp();
  sort.for_own_items(own_part(), [&](u32 item, int bucket, u32* counter, u32 lanes) {
    if (bucket >= 0 && leads(lanes)) atomicAdd(counter, __popc(lanes));
    if (sort.keys && item < sort.items()) sort.keys[item] = bucket;
  });
}

// One block of 32 warps.
extern "C" __global__ void scan_ids(const Sort sort) {
  __shared__ u32 warp_totals[32];
  const u32 length = sort.number * sort.parts, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 per_warp = ceil_div(length, 1024) * 32, end = min(length, (warp + 1) * per_warp);
  u32 total = 0;
#pragma unroll 4
  for (u32 i = warp * per_warp + lane; i < end; i += 32) total += sort.table[i];
  warp_totals[warp] = __reduce_add_sync(~0u, total);
  __syncthreads();
  u32 before = __reduce_add_sync(~0u, lane < warp ? warp_totals[lane] : 0);
  for (u32 base = warp * per_warp; base < end; base += 32) {
    const u32 i = base + lane, count = i < end ? sort.table[i] : 0;
    const u32 through = sum_through_lane(count);
    if (i < end) sort.table[i] = before + through - count;
    before += __shfl_sync(~0u, through, 31);
  }
  total = __reduce_add_sync(~0u, warp_totals[lane]);
  __syncthreads();
  for (u32 b = threadIdx.x; b < sort.number; b += blockDim.x) {
    const u32 start = sort.starts()[b] = sort.table[b * sort.parts];
    sort.counts[b] = (b + 1 < sort.number ? sort.table[(b + 1) * sort.parts] : total) - start;
  }
}

extern "C" __global__ void place_ids(const Sort sort) {
  if (own_part() >= sort.parts) return;
  sort.for_own_items(own_part(), [&](u32 item, int bucket, u32* counter, u32 lanes) {
    u32 place = bucket >= 0 && leads(lanes) ? atomicAdd(counter, __popc(lanes)) : 0;
    place =
        __shfl_sync(~0u, place, __ffs(lanes) - 1) + __popc(lanes & ((1u << threadIdx.x % 32) - 1));
    if (bucket >= 0 && sort.capacity) place += bucket * sort.capacity - sort.starts()[bucket];
    // The bound holds unless a failed exchange has left garbage ids.
    const bool placed = bucket >= 0 && place < sort.order_length;
    if (placed) sort.order[place] = sort.by_token ? item / u32(sort.number) : item;
    if (item < sort.items()) sort.position[item] = placed ? place : -1;
  });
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
