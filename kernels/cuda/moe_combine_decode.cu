// Combine of few tokens, in one trip over the links. The experts' rank pushes each term to its slot
// in the inbox of the token's rank, and greets that rank with its weight.

#include "moe_inbox.cuh"
#include "moe_terms.cuh"

constexpr u32 kWeightColumns = 2;  // a pair for each slot

// What a warp needs of a token's terms, in the order of summation.
struct Addend {
  u32 cell, owner;
  float weight;
};

class Combine : Terms {
 public:
  INLINE Combine(const Args& args, Addend* addends, Meeting& meeting)
      : Terms(args), addends_(addends), meeting_(meeting), inbox_(meeting) {}

  INLINE void run() {
    const u32 runs = divide_up(row_bytes(), kWarpBytes), tasks = args_.tokens * runs;
    OwnSlot slot = first_task() < tasks ? load_slot(first_task() / runs) : OwnSlot{};
    const bool greets = warp_id() == kWarps - 1;
    if (greets && lane_id() < RANKS && blockIdx.x == 0) meeting_.say(lane_id(), 0, 0, 0);
    send();
    if (greets) {
      if (lane_id() < RANKS) meeting_.hear_first();
      __syncwarp();
      admit_next_kernel();
    }
#pragma unroll 1
    for (u32 task = first_task(); task < tasks && !__any_sync(~0u, meeting_.has_failed());
         task += task_stride()) {
      const Term term = term_of(slot);
      if (task + task_stride() < tasks) slot = load_slot((task + task_stride()) / runs);
      sum(term, task / runs, task % runs * kWarpBytes + lane_id() * sizeof(Vec));
    }
    if (meeting_.ends_in_failure()) return spoil_result();
    meeting_.count_launch();
  }

 private:
  INLINE u32 cell_of(u32 token, u32 k) const {
    return (token * top_k() + k) * (divide_up(row_bytes(), kLineBytes) * kLineBytes);
  }
  INLINE u32 weight_column(u32 token, u32 k) const {
    return kWeightColumns + 2 * (token * top_k() + k);
  }

  INLINE void send() const {
    const u32 runs = Run::in_row(row_bytes(), shape().send_vectors), k = lane_id();
    const u32 room = 1 << shape().room_log2;
#pragma unroll 1
    for (u32 task = first_task(); task < RANKS * room * runs; task += task_stride()) {
      const u32 reader = task / runs / room, token = task / runs % room;
      const int place = k < top_k() && token < args_.room ? route_.place(reader, token, k) : -1;
      u32 here = __ballot_sync(~0u, place >= 0 && !meeting_.has_failed());
      if (!here) continue;
      if (by_rank()) here &= -here;
      const u32 row = route_.row_at(max(place, 0), by_rank());
      const float weight = place >= 0 && shape().weighted ? args_.weights[row] : 1.0f;
      const Run run(row_bytes(), shape().send_vectors, task % runs);
      TaskVectors vectors;
      if (shape().presum) {
        presum(here, row, weight, run, vectors);
        inbox_.send(1 << reader, cell_of(token, lowest(here)), run, vectors);
        continue;
      }
      for (u32 rest = here; rest; rest &= rest - 1) {
        run.load(row_of(args_.y, __shfl_sync(~0u, row, lowest(rest))), vectors);
        inbox_.send(1 << reader, cell_of(token, lowest(rest)), run, vectors);
      }
      if (shape().weighted && task % runs == 0 && here >> k & 1)
        meeting_.say(reader, weight_column(token, k), __float_as_uint(weight), 0);
    }
  }

  // Adds the rows of the lanes `here`, which lie in the order of their experts.
  INLINE void presum(u32 here, u32 row, float weight, const Run& run, TaskVectors& vectors) const {
    const u32 order = order_among(here, row);
    Values<> totals[kMostVectors] = {};
    for (u32 next = 0; next < __popc(here); ++next) {
      const u32 lane = lowest(__ballot_sync(~0u, order == next) & here);
      const float factor = __shfl_sync(~0u, weight, lane);
      run.load(row_of(args_.y, __shfl_sync(~0u, row, lane)), vectors);
      FOR_VECTORS(i, run.has(i)) add(totals[i], vectors[i], factor, false);
    }
    FOR_VECTORS(i, run.has(i)) vectors[i] = pack(totals[i]);
  }

  INLINE void sum(const Term& term, u32 token, u32 offset) {
    if (term.is_used) {
      float weight = term.weight;
      if (shape().weighted && !shape().presum)
        weight = __uint_as_float(meeting_.hear_pair(term.owner, weight_column(token, lane_id())).x);
      addends_[term.order] = {cell_of(token, lane_id()), term.owner, weight};
    }
    __syncwarp();
    const u32 most = by_rank() || shape().presum ? min(top_k(), RANKS) : top_k();
    if (offset < row_bytes()) {
      Values<> total{};
      for (u32 first = 0; first < most; first += kMostVectors) {
        const Addend* const addends = addends_ + first;
        auto exists = [&](u32 i) { return first + i < most && first + i < term.count; };
        TaskVectors vectors = {};
        inbox_.receive(
            vectors, exists, [&](u32 i) { return addends[i].cell + offset; },
            [&](u32 i) { return addends[i].owner; });
        FOR_VECTORS(i, exists(i)) add(total, vectors[i], addends[i].weight, false);
      }
      write_sum(token, offset, total);
    }
    __syncwarp();
  }

  Addend* const addends_;
  Meeting& meeting_;
  const RowInbox inbox_;
};

PEER_KERNEL(combine, Args) {
  __shared__ Addend addends[kWarps][32];
  await_previous_kernel();
  Meeting meeting(args.peers);
  Combine(args, addends[warp_id()], meeting).run();
}
