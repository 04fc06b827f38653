// The arguments and results of a dispatch, for both of its kernels.
//
// A slot's row is its bucket's start, plus the slots that come before it in that bucket. A bucket
// is an expert or, in the "rank" layout, a rank. With FORMAT the one input is quantised on the way,
// and becomes two payloads: a byte for each element, and the scales.
#pragma once

#include "formats.cuh"
#include "moe.cuh"

// With BATCHED, this is the step dispatch_batches.
#ifdef BATCHED
constexpr bool kBatched = true;
using Count = int;
#else
constexpr bool kBatched = false;
using Count = i64;
#endif
// With WEIGHS, it is the step spread_weighted_rows.
#ifdef WEIGHS
constexpr bool kWeighs = true;
#else
constexpr bool kWeighs = false;
#endif
#ifdef FORMAT
constexpr bool kQuantizes = true;
#else
constexpr bool kQuantizes = false;
#endif

// How the decode kernel uses the inbox.
struct Cells {
  u64 room_log2;                      // of `room`, rounded up
  u64 send_vectors, receive_vectors;  // for each lane in a task
  u64 token_bytes, at[MAX_PAYLOADS];
};

struct Shape {
  u64 top_k, local, layout, align, wide_ids, zero_fill, round_up;
  u64 payloads, row_bytes[MAX_PAYLOADS];  // of the results
  Cells cells;
};

// A payload's bytes in one step of the flow, and their offset in the step's buffer.
struct Cut {
  u64 bytes, at;
};

struct Args {
  const void* ids;
  const float* weights;  // null if only rows are wanted, and then so are `out_ids` to `route`
  const char* from[MAX_PAYLOADS];
  char* to[MAX_PAYLOADS];
  void* out_ids;
  float* out_weights;
  Count* counts;
  int* route;
  Lent lent[MAX_PAYLOADS];
  // With WEIGHS, the one payload is the gradient of a weighted combine of this y.
  const char* y;
  const Wide* row_weights;
  Wide* weights_gradient;  // may be null
  i64* sizes;              // if given, the launch only finds each rank's tokens and the rows here
  volatile i64* stray;
  u64 tokens, room, rows;
  struct {
    u64 parts, step_bytes, buffer_bytes, lead, fits_cache;
    u64 senders, staging_senders;  // warps
    Cut cuts[MAX_PAYLOADS];
  } flow;
  Shape shape;
  Peers peers;
};
DEFINE_SHAPE_OF_ARGS

struct Placement {
  u32 used[MAX_EXPERTS], starts[MAX_EXPERTS];  // of each expert, on its rank
  u32 ends[RANKS];                             // the row after each rank's last used one
  u32 tokens[RANKS], rows[RANKS];              // what each rank sends, and has room for
};

class Results {
 protected:
  INLINE Results(const Args& args, Placement& placement)
      : args_(args),
        placement_(placement),
        route_{args.route, args.room, args.tokens, shape_of(args).top_k} {}

  INLINE const Shape& shape() const { return shape_of(args_); }
  INLINE u32 rank() const { return args_.peers.rank; }
  INLINE u32 local() const { return shape().local; }
  INLINE u32 experts() const { return RANKS * local(); }
  INLINE u32 top_k() const { return shape().top_k; }
  INLINE u32 shift() const { return log2_up(top_k()); }
  INLINE bool by_rank() const { return shape().layout == kByRank; }
  INLINE u32 owner_of(int id) const { return u32(id) / local(); }
  // The step dispatch_batches has its scales as `[experts, blocks, rows of each]`.
  static INLINE bool is_transposed(u32 payload) { return kBatched && kQuantizes && payload == 1; }

  // A greeting begins with each rank's tokens and rows. The last warp hears those.
  INLINE void say_sizes(const Meeting& meeting) const {
    meeting.say_to_all(0, args_.tokens, args_.rows);
  }
  INLINE void hear_sizes(Meeting& meeting) const {
    if (warp_id() != kWarps - 1 || lane_id() >= RANKS) return;
    const uint2 sizes = meeting.hear_first();
    placement_.tokens[lane_id()] = min(u64(sizes.x), args_.room);
    placement_.rows[lane_id()] = sizes.y;
  }

  INLINE i64 given_id(u32 slot) const {
    return shape().wide_ids ? static_cast<const i64*>(args_.ids)[slot]
                            : static_cast<const int*>(args_.ids)[slot];
  }
  INLINE bool is_expert(i64 id) const { return u64(id) < experts(); }

  // An id that is no expert is reported, and routed nowhere.
  INLINE int checked_id(i64 given) const {
    if (!is_expert(given) && given != -1 && args_.stray) *args_.stray = given;
    return is_expert(given) ? given : -1;
  }
  // For a whole warp. In the "padded" layout a repeated id is reported, or in batches left out.
  INLINE int without_repeats(int id, const Slot& slot) const {
    if (shape().layout != kPadded) return id;
    const u32 earlier = __match_any_sync(~0u, id) & slot.token_lanes() & lanes_below(lane_id());
    if (id >= 0 && earlier && !kBatched && args_.stray) *args_.stray = REPEATED_ID + id;
    return earlier && kBatched ? -1 : id;
  }

  // Finds `starts` and `ends` from `used`. Warp p does so for rank p.
  INLINE void lay_out_experts() const {
    if (warp_id() >= RANKS) return;
    const u32 lane = lane_id(), align = shape().align;
    u32 next = 0;
    for (u32 base = 0; base < local(); base += 32) {
      const u32 e = warp_id() * local() + base + lane;
      u32 length = 0;
      if (base + lane < local())
        length = shape().layout == kPadded ? RANKS * args_.room
                                           : divide_up(placement_.used[e], align) * align;
      u32 through = length;
#pragma unroll
      for (u32 step = 1; step < 32; step *= 2)
        if (const u32 lower = __shfl_up_sync(~0u, through, step); lane >= step) through += lower;
      if (base + lane < local()) placement_.starts[e] = next + through - length;
      next += __shfl_sync(~0u, through, 31);
    }
    if (lane == 0) placement_.ends[warp_id()] = next;
  }

  // Only a repeated id, which fails the group, can overflow a rank's rows.
  INLINE int if_it_fits(u32 row, u32 owner) const {
    return row < placement_.rows[owner] ? int(row) : -1;
  }

  INLINE char* row_in(char* tensor, u32 payload, u32 row) const {
    if (!is_transposed(payload)) return tensor + row * shape().row_bytes[payload];
    const u32 each = RANKS * u32(args_.room);
    return tensor + row / each * shape().row_bytes[payload] * each + row % each * sizeof(float);
  }
  // From one scale of a transposed row to the next.
  INLINE u64 scale_pitch() const { return RANKS * args_.room * sizeof(float); }

  // For a whole warp, whose lanes have any rank's slots. `row` is -1 unless the slot came here.
  INLINE void record(bool exists, u32 source, u32 token, const Slot& slot, int row, int id,
                     float weight) const {
    int written = row, place = row;
    if (by_rank()) {
      const u32 here = __ballot_sync(~0u, row >= 0) & slot.token_lanes();
      const int token_row = __shfl_sync(~0u, row, here ? lowest(here) : 0);
      written = here ? int(token_row * top_k() + slot.k) : -1;
      place = row >= 0 ? written : -1;
    }
    if (!exists) return;
    if (source != rank() || row >= 0) route_.place(source, token, slot.k) = place;
    if (written >= 0)
      write_id(written, row >= 0 ? int(id - rank() * local()) : -1, row >= 0 ? weight : 0);
  }
  // Leaves the place of a slot that stays here to `record`.
  INLINE void record_own(u32 token, u32 k, int id, int row) const {
    route_.own_ids()[token * top_k() + k] = id;
    if (row < 0 || owner_of(id) != rank())
      route_.place(rank(), token, k) = Route::place_elsewhere(row);
  }

  // Writes all that no slot does. `warp` counts the `warps` of the grid that call this.
  INLINE void finish(u32 warp, u32 warps) const {
    if (warp == 0) write_counts();
    if (args_.sizes) return;
    const u32 thread = 32 * warp + lane_id(), threads = 32 * warps, rows = args_.rows;
    // Before this row, all are used.
    const bool has_gaps = shape().layout == kPadded || shape().align > 1;
    const u32 start = has_gaps ? 0 : placement_.ends[rank()];
    if (args_.route) {
      const u32 per_row = by_rank() ? top_k() : 1;
      for (u32 place = start * per_row + thread; place < rows * per_row; place += threads)
        if (!has_gaps || is_unused(place)) write_id(place, -1, 0.0f);
#pragma unroll 1
      for (u32 source = 0; source < RANKS; ++source)
        for (u32 slot = placement_.tokens[source] * top_k() + thread; slot < args_.room * top_k();
             slot += threads)
          route_.place(source, 0, slot) = -1;
    }
    if (!shape().zero_fill) return;
    for (u32 row = start + warp; row < rows; row += warps)
      if (!has_gaps || is_unused(row)) {
        if (kWeighs && args_.weights_gradient) args_.weights_gradient[row] = 0;
        for (u32 p = 0; p < shape().payloads; ++p)
          copy_to_lanes(nullptr, shape().row_bytes[p], row_in(args_.to[p], p, row), 1, Keep(false),
                        Keep(false));
      }
  }

  // For a whole block. No rows seem to have arrived, so that what follows reads none out of bounds.
  INLINE void spoil_results() const {
    const u64 entries = args_.rows * (by_rank() ? top_k() : 1);
    for (u32 p = 0; p < shape().payloads; ++p)
      spoil(args_.to[p], args_.rows * shape().row_bytes[p]);
    spoil(args_.weights_gradient, args_.rows * sizeof(Wide));
    spoil(args_.out_ids, entries * (shape().wide_ids ? 8 : 4));
    spoil(args_.out_weights, entries * sizeof(float));
    spoil(args_.route, (RANKS * args_.room + args_.tokens) * top_k() * sizeof(int));
    if (args_.counts)
      for (u32 e = threadIdx.x; e < local(); e += kThreads) args_.counts[e] = 0;
  }

  const Args& args_;
  Placement& placement_;
  const Route route_;

 private:
  INLINE void write_id(u32 place, int id, float weight) const {
    if (shape().wide_ids)
      static_cast<i64*>(args_.out_ids)[place] = id;
    else
      static_cast<int*>(args_.out_ids)[place] = id;
    args_.out_weights[place] = weight;
  }

  INLINE void write_counts() const {
    const u32 lane = lane_id();
    if (args_.counts)
      for (u32 e = lane; e < local(); e += 32)
        args_.counts[e] = placement_.used[rank() * local() + e];
    if (args_.route && lane < RANKS) route_.tokens_of(lane) = placement_.tokens[lane];
    if (args_.sizes && lane <= RANKS)
      args_.sizes[lane] = lane < RANKS ? placement_.tokens[lane] : placement_.ends[rank()];
  }

  INLINE bool is_unused(u32 row) const {
    const u32 *const starts = placement_.starts + rank() * local(), *const used = placement_.used +
                                                                                  rank() * local();
    if (shape().layout == kPadded) {
      const u32 each = RANKS * u32(args_.room);
      return row % each >= used[row / each];
    }
    u32 low = 0, high = local();  // the last expert that starts at or before the row
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (starts[middle] <= row ? low : high) = middle;
    }
    return row - starts[low] >= used[low];
  }
};
