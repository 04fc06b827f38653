// Combine. In a round, the experts' ranks copy a window's rows to the staging areas of their
// tokens' ranks, which sum them. A row that the token's rank can read where it lies is not copied:
// one of its own, or one in shared memory. A note then says where it is.
//
// Windows are small, so that the staged rows stay in L2.
//
// With SLOT_ID, the type of its ids, this is the step collect_slots: the token's rank has the
// weights.

#include "moe.cuh"
#include "rows.cuh"

#ifdef SLOT_ID
constexpr bool kBySlot = true;
#else
constexpr bool kBySlot = false;
#define SLOT_ID int
#endif

struct Shape {
  u64 top_k, local, layout, width, pitch, weighted, biased, wide_bias;
  u64 window, shared_window, staged_bytes;
};

struct Args {
  const char* y;
  int* route;
  const float* weights;
  union {
    const void* bias;
    const SLOT_ID* ids;
  };
  Stored* out;
  u64 y_at[8];  // where each rank can read y, or 0
  u64 shared;   // all can
  u64 tokens, room;
  Shape shape;
  Peers peers;
};
DEFINE_SHAPE_OF_ARGS

struct alignas(16) Term {
  const char* row;
  float weight;
  u32 is_staged;
};

struct Move {
  const char* from;
  char* to;
  u32 bytes;
};

struct Tables {
  Share shares[RANKS];
  u32 longest_share, fewest_parts_log2, shared_ranks;
  u32 move_count;
  Move moves[RANKS * kSlots];
  // A token's terms in the order of summation, from the index of its first slot.
  Term terms[kSlots];
  u32 term_counts[kSlots];
};

class Combine {
 public:
  INLINE Combine(const Args& args, Tables& tables)
      : args_(args),
        tables_(tables),
        team_(args.peers),
        own_(args.tokens, args.peers),
        slot_(args.peers.rank, shape_of(args).top_k),
        route_{args.route, args.room, args.tokens, shape_of(args).top_k} {}

  INLINE void run() {
    u32 done = 0, window = shape().window;
    // Ranks mostly have as many tokens as each other, and guessing so saves a trip to memory.
    load_slot(own_, done, window);
    const Share share = find_shares();
    if (share.first != own_.first || share.count != own_.count) load_slot(share, done, window);

    for (u32 round = 0; round == 0 || done < tables_.longest_share; ++round) {
      const u32 tokens = own_.in_window(done, window), first = own_.first + done;
      const bool is_term = leads_its_row(place_ >= 0, 0);
      if (is_term && (slot_.rank != rank() || !args_.y_at[rank()])) offer_row();
      __syncthreads();
      const int term = slot_.rank == rank() && threadIdx.x < RANKS * kSlots ? list_terms() : -1;
      move_rows();
      Vec words{args_.shared, 0};
      const bool arrived = team_.sync(true, words, [&] {
        tables_.shared_ranks = __ballot_sync(kRankLanes, words.low);
        tables_.move_count = 0;
      });
      if (!arrived) return;
      if (round == 0) admit_next_kernel();
      if (shape().weighted || tables_.shared_ranks) read_note(term);

      done += window;
      if (tables_.shared_ranks == kRankLanes) window = shape().shared_window;
      load_slot(tables_.shares[slot_.rank], done, window);  // now, so that the sums hide the wait
      sum_rows(first, tokens);
      team_.end_round();
    }
    // A shared y must stay as it is until every rank has read it.
    if (tables_.shared_ranks && !team_.sync(false)) return;
    team_.close();
  }

 private:
  static constexpr u32 kNoteBytes = kSlots * sizeof(Term);

  INLINE const Shape& shape() const { return shape_of(args_); }
  INLINE u32 rank() const { return args_.peers.rank; }
  INLINE u32 top_k() const { return shape().top_k; }
  INLINE u32 row_bytes() const { return shape().width * sizeof(Stored); }
  INLINE u32 owner() const { return u32(id_) / u32(shape().local); }
  INLINE u32 row() const { return shape().layout == kByRank ? u32(place_) / top_k() : place_; }
  INLINE u64 row_offset() const { return row() * shape().pitch * sizeof(Stored); }
  INLINE float weight() const { return shape().weighted ? args_.weights[row()] : 1.0f; }
  INLINE Vec* note(u32 reader) const { return team_.stage(reader) + slot_.index; }
  INLINE char* staged(u32 reader) const {
    return reinterpret_cast<char*>(team_.stage(reader)) + kNoteBytes +
           (slot_.token * top_k() + slot_.k) * u32(shape().staged_bytes);
  }

  // Returns the share of this thread's slot.
  INLINE Share find_shares() {
    if (const u32 p = threadIdx.x; p < RANKS) {
      const Share share(min(u32(route_.tokens_of(p)), u32(args_.room)), args_.peers);
      tables_.shares[p] = share;
      tables_.longest_share = __reduce_max_sync(kRankLanes, share.count);
      tables_.fewest_parts_log2 =
          __reduce_min_sync(kRankLanes, share.count ? share.parts_log2 : 16);
      tables_.move_count = 0;
    }
    __syncthreads();
    return tables_.shares[slot_.rank];
  }

  INLINE void load_slot(const Share& share, u32 done, u32 window) {
    const bool is_real = slot_.exists && slot_.token < share.in_window(done, window);
    const u32 token = share.first + done + slot_.token;
    place_ = is_real ? route_.place(slot_.rank, token, slot_.k) : -1;
    id_ = is_real && slot_.rank == rank() ? route_.own_ids()[token * top_k() + slot_.k] : -1;
    if (!kBySlot) return;
    const bool is_own = is_real && slot_.rank == rank();
    const i64 given = is_own ? args_.ids[token * top_k() + slot_.k] : -1;
    given_id_ = given == int(given) ? int(given) : -1;
    given_weight_ = is_own ? args_.weights[token * top_k() + slot_.k] : 0.0f;
  }

  // In the "rank" layout a token's slots with one owner share a row, and the first stands for it.
  INLINE bool leads_its_row(bool is_used, u32 owner) const {
    return shape().layout == kByRank ? is_first_for_owner(is_used, owner, top_k()) : is_used;
  }

  INLINE void offer_row() const {
    const u32 reader = slot_.rank;
    const u64 seen_at = args_.shared ? args_.y_at[reader] + row_offset() : 0;
    if (shape().weighted || args_.shared)
      store_shared(note(reader), {seen_at, __float_as_uint(weight())});
    if (args_.shared) return;
    const auto [begin, end] = tables_.shares[reader].columns(row_bytes());
    tables_.moves[atomicAdd(&tables_.move_count, 1)] = {args_.y + row_offset() + begin,
                                                        staged(reader) + begin, end - begin};
  }

  // For the warps of this rank's own slots. Returns the index of this slot's term, if a note will
  // come for it.
  INLINE int list_terms() const {
    const bool is_term = leads_its_row(id_ >= 0, owner());
    const u32 lane = threadIdx.x % 32, first_lane = lane - slot_.k;
    const u32 terms = __ballot_sync(~0u, is_term) & token_lanes(top_k());
    u32 order = 0;
    float slot_weight = kBySlot ? 0.0f : 1.0f;
    for (u32 k = 0; k < top_k(); ++k) {
      const int other = __shfl_sync(~0u, id_, first_lane + k);
      order += (terms >> (first_lane + k) & 1) && (other < id_ || (other == id_ && k < slot_.k));
      if (!kBySlot) continue;
      const float given = __shfl_sync(~0u, given_weight_, first_lane + k);
      if (__shfl_sync(~0u, given_id_, first_lane + k) == id_) slot_weight += given;
    }
    if (slot_.k == 0) tables_.term_counts[slot_.token] = __popc(terms);
    if (!is_term) return -1;
    const u32 index = slot_.index - slot_.k + order;
    if (owner() == rank() && args_.y_at[rank()]) {
      // A slot has no place only after a repeated id has failed the group.
      tables_.terms[index] =
          place_ < 0 ? Term{staged(rank()), 0.0f, false}
                     : Term{args_.y + row_offset(), kBySlot ? slot_weight : weight(), false};
      return -1;
    }
    tables_.terms[index] = {staged(rank()), slot_weight, true};
    return index | owner() << 16;
  }

  INLINE void move_rows() const {
    Share cutting;
    cutting.parts_log2 = tables_.fewest_parts_log2;
    const u32 chunks = divide_up(cutting.widest(row_bytes()), kChunkBytes);
    const u32 tasks = tables_.move_count * chunks;
    for (u32 task = threadIdx.x / 32; task < tasks; task += kWarps) {
      const Move move = tables_.moves[task / chunks];
      const u32 begin = min(task % chunks * kChunkBytes, move.bytes);
      copy_bytes<Cache::kStream, Cache::kKeep>(
          move.from + begin, min(kChunkBytes, move.bytes - begin), move.to + begin);
    }
  }

  INLINE void read_note(int term) const {
    if (term >= 0) {
      const bool is_shared = tables_.shared_ranks >> (term >> 16) & 1;
      if (is_shared || shape().weighted) {
        const Vec words = load_shared(note(rank()));
        Term& entry = tables_.terms[term & 0xFFFF];
        if (!kBySlot) entry.weight = __uint_as_float(words.high);
        if (is_shared) entry = {reinterpret_cast<const char*>(words.low), entry.weight, false};
      }
    }
    __syncthreads();
  }

  INLINE void sum_rows(u32 first, u32 tokens) const {
    constexpr u32 kBatch = 8, kSpan = 2;  // in flight for each thread
    constexpr u32 kPieceBytes = kSpan * 32 * sizeof(Vec);
    const auto [begin, end] = own_.columns(row_bytes());
    const u32 pieces = divide_up(end - begin, kPieceBytes), lane = threadIdx.x % 32;
    for (u32 task = threadIdx.x / 32; task < tokens * pieces; task += kWarps) {
      const u32 token = task / pieces, piece = begin + task % pieces * kPieceBytes;
      const Term* const terms = tables_.terms + (token << log2_up(top_k()));
      const u32 count = tables_.term_counts[token];
      auto offset = [&](u32 v) -> u32 { return piece + (32 * v + lane) * sizeof(Vec); };
      Values<> totals[kSpan] = {};
      for (u32 batch = 0; batch < count; batch += kBatch) {
        Vec parts[kBatch][kSpan] = {};
#pragma unroll
        for (u32 i = 0; i < kBatch * kSpan; ++i)
          if (const u32 term = batch + i / kSpan; term < count && offset(i % kSpan) < end)
            parts[i / kSpan][i % kSpan] =
                load_shared(reinterpret_cast<const Vec*>(terms[term].row + offset(i % kSpan)));
#pragma unroll
        for (u32 i = 0; i < kBatch * kSpan; ++i)
          if (const u32 term = batch + i / kSpan; term < count)
            add_weighted(totals[i % kSpan], unpack(parts[i / kSpan][i % kSpan]),
                         terms[term].weight);
      }
      const u64 row_start = (first + token) * shape().pitch;
#pragma unroll
      for (u32 v = 0; v < kSpan; ++v) {
        if (offset(v) >= end) break;
        const u32 column = offset(v) / sizeof(Stored);
        if (shape().biased)
          accumulate(kSum, totals[v],
                     load_either(args_.bias, shape().wide_bias, row_start, column, shape().width));
        store_values(args_.out + row_start, column, shape().width, totals[v]);
      }
      if (kFitsCache) continue;
      // Otherwise L2 would write the staged rows to memory, though nobody reads them again.
      __syncwarp();
      constexpr u32 kLines = kPieceBytes / kLineBytes;
      for (u32 i = lane; i < count * kLines; i += 32)
        if (const u32 line = piece + i % kLines * kLineBytes;
            terms[i / kLines].is_staged && line < end)
          discard_line(terms[i / kLines].row + line);
    }
  }

  const Args& args_;
  Tables& tables_;
  BlockTeam team_;
  const Share own_;
  const Slot slot_;
  const Route route_;
  int place_, id_;  // of this thread's slot in this round; the id only for this rank's own
  int given_id_;
  float given_weight_;
};

PEER_KERNEL(combine, Args) {
  __shared__ Tables tables;
  await_previous_kernel();
  Combine(args, tables).run();
}
