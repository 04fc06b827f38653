// Dispatch of few tokens, in one trip over the links.
//
// A rank pushes each token to the inboxes of its experts' ranks, and greets all ranks with its ids
// and weights. So every block knows all slots, and can find any slot's row from a bit for each
// token in each bucket.

#include "moe_inbox.cuh"
#include "moe_results.cuh"

// Of all ranks together. Rank p's tokens count from p * room.
constexpr u32 kMostTokens = DECODE_TOKENS, kMostSlots = DECODE_SLOTS;
constexpr u32 kSlotColumns = 2;  // a pair for each slot

#ifdef FORMAT
using Scales = Array<FORMAT::Scale, sizeof(u64) / sizeof(FORMAT::Scale)>;
#endif

struct Tables {
  Placement placement;
  u32 members[MAX_EXPERTS][kMostTokens / 32];  // by bucket
  short ids[kMostSlots];
  float weights[kMostSlots];
};

class Dispatch : Results {
 public:
  INLINE Dispatch(const Args& args, Tables& tables, Meeting& meeting)
      : Results(args, tables.placement), tables_(tables), meeting_(meeting), inbox_(meeting) {}

  INLINE void run() {
    if (blockIdx.x == gridDim.x - 1) greet();
    send();
    const bool has_repeats = hear();
    if (!__syncthreads_or(meeting_.has_failed())) {
      has_repeats_ = shape().layout == kByExpert && __syncthreads_or(has_repeats);
      meeting_.count_launch();
      admit_next_kernel();
      if (!by_rank()) {
        lay_out_experts();
        __syncthreads();
      }
      // From the last warp down, as the first ones have the rows to look after.
      if (const u32 task = task_stride() - 1 - first_task(); task < task_stride() / 2) {
        if (args_.route) record_slots(task, task_stride() / 2);
        if (by_rank()) count_arrivals();
        finish(task, task_stride() / 2);
      }
      receive();
    }
    if (meeting_.ends_in_failure()) spoil_results();
  }

 private:
  INLINE const Cells& cells() const { return shape().cells; }
  INLINE u32 room() const { return 1 << cells().room_log2; }
  INLINE u32 all_slots() const { return RANKS * room() << shift(); }
  INLINE u32 bucket_of(int id) const { return by_rank() ? owner_of(id) : id; }
  INLINE u32 cell_of(u32 token, u32 payload) const {
    return token * u32(cells().token_bytes) + u32(cells().at[payload]);
  }
  // A scale takes a vector of the inbox.
  INLINE u32 sent_bytes(u32 payload) const {
#ifdef FORMAT
    if (payload == 1) return shape().row_bytes[1] / sizeof(FORMAT::Scale) * sizeof(Vec);
#endif
    return shape().row_bytes[payload];
  }

  INLINE void greet() const {
    const u32 index = 32 * (kWarps - 1 - warp_id()) + lane_id();
    if (index - lane_id() >= max(room() << shift(), 1u)) return;
    const Slot slot(index, top_k());
    const bool exists = slot.k < top_k() && slot.token < args_.tokens;
    const u32 flat = slot.token * top_k() + slot.k;
    const float weight = exists && args_.weights ? args_.weights[flat] : 0.0f;
    const int id = without_repeats(checked_id(exists ? given_id(flat) : -1), slot);
    if (slot.token < room())
      meeting_.say_to_all(kSlotColumns + 2 * index, id, __float_as_uint(weight));
    if (index == 0) say_sizes(meeting_);
  }

  // Calls visit(token, payload, run's number) for this warp's runs of `tokens` rows.
  template <class Visit>
  INLINE void for_tasks(u32 tokens, u32 vectors, Visit visit) const {
    u32 task = first_task();
    for (u32 p = 0; p < shape().payloads; ++p) {
      const u32 runs = Run::in_row(sent_bytes(p), vectors);
#pragma unroll 1
      for (; task < tokens * runs; task += task_stride()) visit(task / runs, p, task % runs);
      task -= tokens * runs;
    }
  }

  // A bit for each rank that gets one of this rank's tokens.
  INLINE u32 owners_of(i64 given) const {
    const u32 owners = __reduce_or_sync(~0u, is_expert(given) ? 1 << owner_of(given) : 0);
    return meeting_.has_failed() ? 0 : owners;
  }
  INLINE i64 lane_given(u32 token) const {
    return lane_id() < top_k() ? given_id(token * top_k() + lane_id()) : -1;
  }

#ifdef FORMAT
  // A lane's vector is 8 elements here.
  INLINE void send() const {
    const u32 width = shape().row_bytes[0], vectors = cells().send_vectors;
    const u32 runs = divide_up(width, vectors * 32 * 8);
#pragma unroll 1
    for (u32 task = first_task(); task < u32(args_.tokens) * runs; task += task_stride()) {
      const u32 token = task / runs, cell = rank() * room() + token;
      const auto* const x = reinterpret_cast<const Stored*>(args_.from[0]) + token * width;
      auto column = [&](u32 i) { return ((task % runs * vectors + i) * 32 + lane_id()) * 8; };
      auto load = [&](u32 i) {
        return load_some<Stored, 8>(x + column(i), i64(width) - column(i));
      };
      const i64 given = lane_given(token);
      auto loaded = load(0);
      const u32 owners = owners_of(given);
#pragma unroll 1
      for (u32 i = 0; i < vectors; ++i) {
        const auto values = widen(loaded);
        if (i + 1 < vectors) loaded = load(i + 1);
        Array<u8, 8> bytes;
        const auto scale = quantize_eight<FORMAT>(values, shape().round_up, bytes);
        // The receiver waits for whole vectors, of the elements and for each scale.
        if (column(i) / sizeof(Vec) * sizeof(Vec) >= width) continue;
        inbox_.send(owners, cell_of(cell, 0) + column(i), bit_cast<u64>(bytes));
        if (const u32 within = column(i) % FORMAT::kBlock; within < sizeof(Vec))
          inbox_.send(owners, cell_of(cell, 1) + column(i) / FORMAT::kBlock * sizeof(Vec) + within,
                      bit_cast<u64>(Scales{scale}));
      }
    }
  }
#else
  INLINE void send() const {
    for_tasks(args_.tokens, cells().send_vectors, [&](u32 token, u32 p, u32 number) {
      const i64 given = lane_given(token);
      const Run run(sent_bytes(p), cells().send_vectors, number);
      TaskVectors vectors;
      run.load(args_.from[p] + token * shape().row_bytes[p], vectors);
      inbox_.send(owners_of(given), cell_of(rank() * room() + token, p), run, vectors);
    });
  }
#endif

  // Returns whether this thread has met an id that its token names twice.
  INLINE bool hear() {
    hear_sizes(meeting_);
    bool repeats = false;
    for (u32 index = threadIdx.x; index < all_slots(); index += kThreads) {
      const u32 each = room() << shift(), token = index >> shift();
      const uint2 heard = meeting_.hear_pair(index / each, kSlotColumns + 2 * (index % each));
      const int id = heard.x < experts() ? heard.x : -1;
      tables_.ids[index] = id;
      tables_.weights[index] = __uint_as_float(heard.y);
      if (id < 0) continue;
      atomicAdd(&placement_.used[id], 1);
      const u32 bit = 1u << token % 32;
      repeats |= (atomicOr(&tables_.members[bucket_of(id)][token / 32], bit) & bit) != 0;
    }
    return repeats;
  }

  INLINE u32 members_before(u32 bucket, u32 token) const {
    u32 count = 0;
#pragma unroll
    for (u32 word = 0; word < kMostTokens / 32; ++word) {
      if (32 * word >= RANKS * room()) break;
      const u32 before = min(token - min(token, 32 * word), 32u);
      count += __popc(tables_.members[bucket][word] & u32((1ull << before) - 1));
    }
    return count;
  }
  // Every warp writes the same, and reads it back at once.
  INLINE void count_arrivals() const {
    placement_.ends[rank()] = members_before(rank(), kMostTokens);
    __syncwarp();
  }

  // The row of a used slot, on its expert's rank.
  INLINE int row_of(u32 index) const {
    const int id = tables_.ids[index];
    u32 row = members_before(bucket_of(id), index >> shift());
    if (has_repeats_) {
      row = 0;
#pragma unroll 1
      for (u32 earlier = 0; earlier < index; ++earlier) row += tables_.ids[earlier] == id;
    }
    return if_it_fits(by_rank() ? row : row + placement_.starts[id], owner_of(id));
  }

  INLINE void record_slots(u32 warp, u32 warps) const {
    for (u32 base = 32 * warp; base < all_slots(); base += 32 * warps) {
      const u32 index = base + lane_id();
      const Slot slot(index, top_k());
      const u32 source = slot.token / room(), token = slot.token % room();
      const bool exists = source < RANKS && slot.k < top_k() && token < placement_.tokens[source];
      const int id = exists ? tables_.ids[index] : -1, row = id >= 0 ? row_of(index) : -1;
      record(exists, source, token, slot, id >= 0 && owner_of(id) == rank() ? row : -1, id,
             exists ? tables_.weights[index] : 0.0f);
      if (exists && source == rank()) record_own(token, slot.k, id, row);
    }
  }

  INLINE void receive() const {
    for_tasks(RANKS * room(), cells().receive_vectors, [&](u32 token, u32 p, u32 number) {
      const u32 index = (token << shift()) + lane_id();
      const int id = lane_id() < top_k() ? tables_.ids[index] : -1;
      const bool is_here = id >= 0 && owner_of(id) == rank();
      const u32 here = __ballot_sync(~0u, is_here);
      if (!here) return;
      const Run run(sent_bytes(p), cells().receive_vectors, number);
      TaskVectors vectors;
      inbox_.receive(
          vectors, [&](u32 i) { return run.has(i); },
          [&](u32 i) { return cell_of(token, p) + run.offset(i); },
          [&](u32) { return token / room(); });
      if (by_rank()) {
        const int row = if_it_fits(members_before(rank(), token), rank());
        if (row >= 0) store(row, p, run, vectors);
        return;
      }
      const int row = is_here ? row_of(index) : -1;
      for (u32 rest = __ballot_sync(~0u, row >= 0); rest; rest &= rest - 1)
        store(__shfl_sync(~0u, row, lowest(rest)), p, run, vectors);
    });
  }

  INLINE void store(u32 row, u32 payload, const Run& run, const TaskVectors& vectors) const {
    char* const to = row_in(args_.to[payload], payload, row);
#ifdef FORMAT
    if (payload == 1) {
      const u64 pitch = is_transposed(1) ? scale_pitch() : sizeof(FORMAT::Scale);
      FOR_VECTORS(i, run.has(i)) {
        *reinterpret_cast<FORMAT::Scale*>(to + run.offset(i) / sizeof(Vec) * pitch) =
            bit_cast<Scales>(vectors[i].low).at[0];
      }
      return;
    }
#endif
    run.store(to, vectors);
  }

  Tables& tables_;
  Meeting& meeting_;
  const RowInbox inbox_;
  bool has_repeats_ = false;
};

PEER_KERNEL(dispatch, Args) {
  __shared__ Tables tables;
  for (u32 e = threadIdx.x; e < RANKS * shape_of(args).local; e += kThreads) {
    tables.placement.used[e] = 0;
#pragma unroll
    for (u32 word = 0; word < kMostTokens / 32; ++word) tables.members[e][word] = 0;
  }
  __syncthreads();
  await_previous_kernel();
  Meeting meeting(args.peers);
  Dispatch(args, tables, meeting).run();
}
