// How a warp moves bytes. Every function is called by all of its lanes together.
//
// A peer's bytes are never read through L1, which knows nothing of its writes.
#pragma once

#include "numbers.cuh"

#if __CUDA_ARCH__ >= 900 && !defined(WITHOUT_BULK_COPIES)
#define BULK_COPIES
#endif

INLINE u32 lane_id() { return threadIdx.x % 32; }
INLINE u32 warp_id() { return threadIdx.x / 32; }
INLINE u32 lowest(u32 lanes) { return __ffs(lanes) - 1; }
INLINE u32 lanes_below(u32 lane) { return (1u << lane) - 1; }
template <class T>
INLINE T* pointer_of_lane(T* pointer, u32 lane) {
  return reinterpret_cast<T*>(__shfl_sync(~0u, u64(pointer), lane));
}
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr u32 kWarpBytes = 32 * sizeof(Vec);
constexpr u32 kInFlight = 8;  // loads of each lane

// With ALIGNED, the launcher has seen that all tensors and their rows are whole vectors.
template <class... Position>
INLINE bool is_aligned(Position... positions) {
#ifdef ALIGNED
  return true;
#else
  return (u64(positions) | ...) % sizeof(Vec) == 0;
#endif
}

#if defined(BULK_COPIES) && defined(ALIGNED)
constexpr bool kAllInBulk = true;
#else
constexpr bool kAllInBulk = false;
#endif

// How long L2 should keep bytes.
struct Keep {
  u64 policy;

  INLINE explicit Keep(bool is_used_again) {
    u64 usual, briefly;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(briefly));
    policy = is_used_again ? usual : briefly;
  }
};

template <class Unit>
INLINE void copy_units(const volatile Unit* from, Unit* to, u32 units) {
  for (u32 first = lane_id(); first < units; first += 32 * kInFlight) {
    Unit values[kInFlight];
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i)
      values[i] = from && first + 32 * i < units ? from[first + 32 * i] : Unit(0);
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i)
      if (first + 32 * i < units) to[first + 32 * i] = values[i];
  }
}

// At any alignment, and in global or shared memory. A null `from` gives zeros.
__device__ __noinline__ void copy_ragged(const char* from, char* to, u32 bytes) {
  if ((u64(from) | u64(to) | bytes) % 4 == 0)
    copy_units((const u32*)from, (u32*)to, bytes / 4);
  else
    copy_units(from, to, bytes);
}

INLINE Vec load_past_l1(const char* from, Keep keep) {
  Vec v;
  asm volatile("ld.global.cg.L2::cache_hint.v2.u64 {%0, %1}, [%2], %3;"
               : "=l"(v.low), "=l"(v.high)
               : "l"(from), "l"(keep.policy)
               : "memory");
  return v;
}
INLINE void store_kept(char* to, Vec v, Keep keep) {
  asm volatile("st.global.L2::cache_hint.v2.u64 [%0], {%1, %2}, %3;" ::"l"(to), "l"(v.low),
               "l"(v.high), "l"(keep.policy)
               : "memory");
}

// Reads bytes of global memory once, or takes zeros for a null `from`, and writes them to the `to`
// of each of the lanes `targets`.
INLINE void copy_to_lanes(const char* from, u32 bytes, char* to, u32 targets, Keep read,
                          Keep written) {
  if (!is_aligned(from, bytes, __reduce_or_sync(~0u, targets >> lane_id() & 1 ? u64(to) : 0))) {
    for (; targets; targets &= targets - 1)
      copy_ragged(from, pointer_of_lane(to, lowest(targets)), bytes);
    return;
  }
  for (u32 base = 0; base < bytes; base += kInFlight * kWarpBytes) {
    auto offset = [&](u32 i) -> u32 { return base + (32 * i + lane_id()) * sizeof(Vec); };
    Vec values[kInFlight] = {};
#pragma unroll
    for (u32 i = 0; i < kInFlight; ++i)
      if (from && offset(i) < bytes) values[i] = load_past_l1(from + offset(i), read);
    for (u32 rest = targets; rest; rest &= rest - 1) {
      char* const target = pointer_of_lane(to, lowest(rest));
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i)
        if (offset(i) < bytes) store_kept(target + offset(i), values[i], written);
    }
  }
}

// Copies from the `from` to the `to` of each of the `lanes`. The copies are short, so each half of
// the warp takes one, to have as many bytes in flight.
INLINE void copy_for_lanes(const char* from, u32 bytes, char* to, u32 lanes, Keep read,
                           Keep written) {
  if (!is_aligned(bytes, __reduce_or_sync(~0u, lanes >> lane_id() & 1 ? u64(from) | u64(to) : 0))) {
    for (; lanes; lanes &= lanes - 1)
      copy_ragged(pointer_of_lane(from, lowest(lanes)), pointer_of_lane(to, lowest(lanes)), bytes);
    return;
  }
  while (lanes) {
    const u32 others = lanes & (lanes - 1), mine = lane_id() < 16 ? lanes : others;
    const char* const source = pointer_of_lane(from, lowest(mine) % 32);
    char* const target = pointer_of_lane(to, lowest(mine) % 32);
    lanes = others & (others - 1);
    for (u32 base = 0; mine && base < bytes; base += kInFlight * kWarpBytes / 2) {
      auto offset = [&](u32 i) -> u32 { return base + (16 * i + lane_id() % 16) * sizeof(Vec); };
      Vec values[kInFlight] = {};
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i)
        if (offset(i) < bytes) values[i] = load_past_l1(source + offset(i), read);
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i)
        if (offset(i) < bytes) store_kept(target + offset(i), values[i], written);
    }
  }
}

// Bulk copies go by a path of their own. This orders it with what this thread has done or heard of.
INLINE void order_bulk_copies() {
#ifdef BULK_COPIES
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// A warp's part of shared memory. From Hopper on the SM's copy engine fills and empties it, which
// keeps far more bytes in flight than registers can.
class WarpBuffer {
 public:
  INLINE WarpBuffer(char* bytes, u64* barrier) : bytes_(bytes), barrier_(shared_address(barrier)) {
#ifdef BULK_COPIES
    if (lane_id() == 0)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier_) : "memory");
    publish_writes();
#endif
  }

  INLINE char* at(u32 offset) const { return bytes_ + offset; }

  // Starts each lane's load, if it has any bytes. `await_loads` must follow before the next.
  INLINE void load(u32 offset, const char* from, u32 bytes, Keep keep) {
#ifdef BULK_COPIES
    const u32 expected = __reduce_add_sync(~0u, is_aligned(from, bytes) ? bytes : 0);
    if (lane_id() == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier_),
                   "r"(expected)
                   : "memory");
    __syncwarp();
    if (bytes && is_aligned(from, bytes))
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(at(offset))),
          "l"(from), "r"(bytes), "r"(barrier_), "l"(keep.policy)
          : "memory");
    if (is_aligned(from, bytes)) bytes = 0;
#endif
    if (kAllInBulk) return;
    u32 by_lanes = __ballot_sync(~0u, bytes);
    is_written_by_lanes_ = by_lanes;
    for (; by_lanes; by_lanes &= by_lanes - 1) {
      const u32 lane = lowest(by_lanes), length = __shfl_sync(~0u, bytes, lane);
      const char* const source = pointer_of_lane(from, lane);
      char* const target = at(__shfl_sync(~0u, offset, lane));
      if (!is_aligned(source, length))
        copy_ragged(source, target, length);
      else
        for (u32 i = lane_id() * sizeof(Vec); i < length; i += 32 * sizeof(Vec))
          asm volatile(
              "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target + i)),
              "l"(source + i)
              : "memory");
    }
  }

  INLINE void await_loads() {
#ifdef BULK_COPIES
    for (u32 has_arrived = 0, tries = 0; !has_arrived; ++tries) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(has_arrived)
          : "r"(barrier_), "r"(phase_)
          : "memory");
      if (tries == 1 << 26) __trap();  // a copy waits for no rank, so only a defect gets here
    }
    phase_ ^= 1;
    if (is_written_by_lanes_) publish_writes();
#else
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncwarp();
  }

  // Between the lanes' own writes to the buffer and a `store`.
  static INLINE void publish_writes() {
#ifdef BULK_COPIES
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncwarp();
  }

  // Starts to write the same bytes to each lane's `to` that is not null.
  INLINE void store(u32 offset, u32 bytes, char* to, Keep keep) const {
    if (bytes == 0) return;
#ifdef BULK_COPIES
    if (to && is_aligned(to, bytes))
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
                   :
                   : "l"(to), "r"(shared_address(at(offset))), "r"(bytes), "l"(keep.policy)
                   : "memory");
    if (is_aligned(to, bytes)) to = nullptr;
#endif
    if (kAllInBulk) return;
    for (u32 rest = __ballot_sync(~0u, to != nullptr); rest; rest &= rest - 1) {
      char* const target = pointer_of_lane(to, lowest(rest));
      if (!is_aligned(target, bytes))
        copy_ragged(at(offset), target, bytes);
      else
        for (u32 i = lane_id() * sizeof(Vec); i < bytes; i += 32 * sizeof(Vec))
          *reinterpret_cast<Vec*>(target + i) = *reinterpret_cast<const Vec*>(at(offset + i));
    }
  }

  // Afterwards the stores are like plain ones of this warp, and the buffer is free.
  static INLINE void await_stores() {
#ifdef BULK_COPIES
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
#endif
    __syncwarp();
  }

 private:
  char* const bytes_;
  const u32 barrier_;
  u32 phase_ = 0;
  bool is_written_by_lanes_ = false;
};
