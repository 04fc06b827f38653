// Dispatch, routing included, in one launch.
//
// A slot's row is its bucket's start, plus the slots that lower ranks have in that bucket, plus its
// number among its own rank's. A bucket is an expert or, in the "rank" layout, a rank. Every block
// counts all of its rank's ids, so the sender knows that number, and the receiver the rest.
//
// In a round, a block stages a window of its tokens, quantised if FORMAT is defined, and sends each
// slot's expert a note. That rank reads the token once, and writes it to all of its rows there.
// The notes follow the flag and bring their own proof of arrival, so a round costs a link one
// one-way trip and one read, and no fence waits for a link.

#include "formats.cuh"
#include "moe.cuh"

// With BATCHED, the results have the forms of the step dispatch_batches.
#ifdef BATCHED
using Count = int;
#else
using Count = i64;
#endif

struct Payload {
  u64 bytes, from_pitch, to_pitch;
  u64 staged_at, cut;  // its offset in a staged token, and the multiples at which blocks cut it
};

struct Shape {
  u64 top_k, local, layout, align, wide_ids, zero_fill, round_up;
  u64 window, staged_bytes, payload_count;
  Payload payloads[MAX_PAYLOADS];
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
  i64* sizes;  // if given, the launch only finds each rank's tokens and the rows here
  volatile i64* stray;
  u64 tokens, room, rows;
  Shape shape;
  Peers peers;
};
DEFINE_SHAPE_OF_ARGS

// Each half is 0 until it has arrived, and its reader puts the 0 back.
struct Note {
  u32 number;
  u16 expert;
  u8 slot, arrived;
  float weight;
  u32 arrived_too;
};

struct Tables {
  // As a sender. By bucket: all its slots, and those before this round's.
  u32 total[MAX_EXPERTS], before[MAX_EXPERTS], total_for[RANKS], before_for[RANKS];
  int ids[kSlots];
  u32 notes_for[RANKS], tokens_for[RANKS];  // of this round; the second is a mask
  // As a receiver. By source and bucket: at first its slots, then the row of its first one.
  u32 first_row[MAX_EXPERTS], first_row_of[RANKS];
  u32 starts[MAX_EXPERTS + 1], used[MAX_EXPERTS];  // by local expert
  Share shares[RANKS];
  u32 sizes[RANKS], notes_from[RANKS];
  u32 rounds, fewest_parts_log2, used_rows;
  // This round's arrivals.
  int slot_rows[RANKS][kSlots], token_rows[RANKS][kSlots], slot_ids[RANKS][kSlots];
  float slot_weights[RANKS][kSlots];
  u32 arrival_count;
  u16 arrivals[RANKS * kSlots];
};

class Dispatch {
 public:
  INLINE Dispatch(const Args& args, Tables& tables)
      : args_(args),
        tables_(tables),
        team_(args.peers),
        own_(args.tokens, args.peers),
        slot_(args.peers.rank, shape_of(args).top_k),
        route_{args.route, args.room, args.tokens, shape_of(args).top_k} {}

  INLINE void run() {
    u32 done = 0;
    for (u32 round = 0; round == 0 || round < tables_.rounds; ++round, done += shape().window) {
      if (!announce(done, round == 0)) return;
      if (round == 0) {
        admit_next_kernel();
        if (!find_first_rows()) return;
      }
      if (!read_notes()) return;
      if (!args_.sizes) {
        record_slots(done);
        copy_arrivals();
      }
      team_.end_round();
    }
    team_.close();
    if (!args_.sizes) fill_unused();
  }

 private:
  INLINE const Shape& shape() const { return shape_of(args_); }
  INLINE u32 rank() const { return args_.peers.rank; }
  INLINE u32 local() const { return shape().local; }
  INLINE u32 top_k() const { return shape().top_k; }
  INLINE bool by_rank() const { return shape().layout == kByRank; }
  // In the "rank" layout the experts' counts are only a result, which one block writes.
  INLINE bool counts_experts() const { return !by_rank() || args_.peers.block() == 0; }

  INLINE i64 given_id(u32 slot) const {
    return shape().wide_ids ? static_cast<const i64*>(args_.ids)[slot]
                            : static_cast<const int*>(args_.ids)[slot];
  }
  INLINE bool is_expert(i64 id) const { return u64(id) < RANKS * local(); }

  INLINE Vec* notes(u32 to, u32 from) const {
    return reinterpret_cast<Vec*>(team_.notes(to)) + from * kSlots;
  }
  INLINE u64* told_counts(u32 to) const { return reinterpret_cast<u64*>(notes(to, RANKS)); }

  INLINE void count_own_slots() {
    constexpr u32 kBatch = 4;
    const u32 shift = log2_up(top_k()), slots = u32(args_.tokens) << shift;
    const u32 k = threadIdx.x & ((1 << shift) - 1), warp_start = threadIdx.x & ~31;
    for (u32 base = 0; base + warp_start < slots; base += kBatch * kThreads) {
      auto token = [&](u32 i) { return (base + i * kThreads + threadIdx.x) >> shift; };
      i64 ids[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i)
        ids[i] =
            token(i) < u32(args_.tokens) && k < top_k() ? given_id(token(i) * top_k() + k) : -1;
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i)
        if (base + i * kThreads + warp_start < slots) count_slot(ids[i], token(i) < own_.first);
    }
  }

  // For a whole warp. An id that is no expert is reported, and routed nowhere.
  INLINE void count_slot(i64 id, bool is_before) {
    const bool is_used = is_expert(id);
    const u32 owner = u32(id) / local();
    if (!is_used && id != -1 && args_.stray) *args_.stray = id;
    if (is_used && counts_experts()) atomicAdd(&tables_.total[u32(id)], 1);
    if (!by_rank()) {
      if (is_used && is_before) atomicAdd(&tables_.before[u32(id)], 1);
    } else if (is_first_for_owner(is_used, owner, top_k())) {
      atomicAdd(&tables_.total_for[owner], 1);
      if (is_before) atomicAdd(&tables_.before_for[owner], 1);
    }
  }

  // Stages a window, sends its flags and notes, and hears every rank's flag.
  INLINE bool announce(u32 done, bool is_first) {
    const u32 first = own_.first + done,
              tokens = args_.sizes ? 0 : own_.in_window(done, shape().window);
    // These threads are in neither the warp that sends the flags nor, for few tokens, those that
    // count or stage.
    const bool has_slot = threadIdx.x / kSlots == 2;
    const bool is_real = has_slot && slot_.k < top_k() && slot_.token < tokens;
    const u32 flat = (first + slot_.token) * top_k() + slot_.k;
    const float weight = is_real && args_.weights ? args_.weights[flat] : 0.0f;
    const i64 given = is_real ? given_id(flat) : -1;
    if (is_first) count_own_slots();
    stage(first, tokens);
    const int id = is_expert(given) ? given : -1;
    const u32 owner = u32(max(id, 0)) / local();
    u32 note = 0;
    if (has_slot) tables_.ids[slot_.index] = id;
    if (is_real && args_.route && own_.part == 0) route_.own_ids()[flat] = id;
    if (id >= 0) {
      note = atomicAdd(&tables_.notes_for[owner], 1);
      atomicOr(&tables_.tokens_for[owner], 1u << slot_.token);
    }
    __syncthreads();

    const u32 peer = threadIdx.x % RANKS;
    team_.announce(true,
                   {args_.tokens, u64(tables_.total_for[peer]) << 8 | tables_.notes_for[peer]});
    const u32 number = id >= 0 ? number_in_bucket(id, owner) : 0;
    if (threadIdx.x < RANKS * kSlots)
      tables_.slot_rows[slot_.rank][slot_.index] = tables_.token_rows[slot_.rank][slot_.index] = -1;
    if (threadIdx.x == 0) tables_.arrival_count = 0;
    __syncthreads();

    if (id >= 0) {
      const Note sent{number, u16(id - owner * local()), u8(slot_.index), 1, weight, 1};
      store_shared(notes(owner, rank()) + note, bit_cast<Vec>(sent));
      if (!by_rank()) atomicAdd(&tables_.before[id], 1);
    }
    if (is_first && counts_experts())
      for (u32 e = threadIdx.x; e < RANKS * local(); e += kThreads)
        store_shared(told_counts(e / local()) + rank() * local() + e % local(),
                     tables_.total[e] + 1ull);
    if (threadIdx.x < RANKS) {
      tables_.before_for[peer] += __popc(tables_.tokens_for[peer]);
      tables_.notes_for[peer] = tables_.tokens_for[peer] = 0;
    }
    Vec words{};
    return team_.hear(words, [&] {
      tables_.notes_from[peer] = min(u32(words.high & 0xFF), kSlots);
      if (is_first) learn_sizes(words.low, words.high >> 8);
    });
  }

  INLINE u32 number_in_bucket(int id, u32 owner) const {
    if (by_rank())
      return tables_.before_for[owner] +
             __popc(tables_.tokens_for[owner] & ((1u << slot_.token) - 1));
    u32 number = tables_.before[id];
    for (u32 other = 0; other < slot_.index; ++other) {
      number += tables_.ids[other] == id;
      const bool repeats = tables_.ids[other] == id && other >= slot_.index - slot_.k;
      if (repeats && shape().layout == kPadded && args_.stray) *args_.stray = REPEATED_ID + id;
    }
    return number;
  }

  // On thread p, for rank p.
  INLINE void learn_sizes(u32 tokens, u32 arriving) {
    const Share share(min(u64(tokens), args_.room), args_.peers);
    tables_.shares[threadIdx.x] = share;
    tables_.sizes[threadIdx.x] = min(u64(tokens), args_.room);
    const u32 rounds = divide_up(__reduce_max_sync(kRankLanes, share.count), shape().window);
    const u32 parts_log2 = __reduce_min_sync(kRankLanes, share.count ? share.parts_log2 : 31);
    u32 lower = 0, all = 0;
#pragma unroll
    for (u32 p = 0; p < RANKS; ++p) {
      const u32 theirs = __shfl_sync(kRankLanes, arriving, p);
      all += theirs;
      lower += p < threadIdx.x ? theirs : 0;
    }
    tables_.first_row_of[threadIdx.x] = lower;
    if (threadIdx.x > 0) return;
    tables_.rounds = args_.sizes ? 0 : rounds;
    tables_.fewest_parts_log2 = min(parts_log2, 16u);
    tables_.used_rows = all;
  }

  INLINE bool find_first_rows() {
    if (!counts_experts()) return true;
    bool gave_up = false;
    for (u32 i = threadIdx.x; i < RANKS * local(); i += kThreads) {
      u64* const cell = told_counts(rank()) + i;
      u64 told;
      for (Patience patience; (told = load_shared(cell)) == 0 && !gave_up;)
        gave_up = patience.exhausted(args_.peers, i / local());
      *cell = 0;
      tables_.first_row[i] = told - 1;
    }
    if (__syncthreads_or(gave_up)) return false;
    if (threadIdx.x < 32) lay_out_experts();
    __syncthreads();
    if (args_.peers.block() > 0) return true;
    if (args_.counts)
      for (u32 e = threadIdx.x; e < local(); e += kThreads) args_.counts[e] = tables_.used[e];
    if (args_.route && threadIdx.x < RANKS)
      route_.tokens_of(threadIdx.x) = tables_.sizes[threadIdx.x];
    if (args_.sizes && threadIdx.x <= RANKS)
      args_.sizes[threadIdx.x] = threadIdx.x < RANKS ? tables_.sizes[threadIdx.x]
                                 : by_rank()         ? tables_.used_rows
                                                     : tables_.starts[local()];
    return true;
  }

  // One warp, with a lane for each of 32 experts at a time.
  INLINE void lay_out_experts() {
    const u32 lane = threadIdx.x, align = shape().align;
    u32 next = 0;
    for (u32 base = 0; base < local(); base += 32) {
      const u32 e = base + lane;
      u32 slots[RANKS], used = 0;
#pragma unroll
      for (u32 p = 0; p < RANKS; ++p)
        used += slots[p] = e < local() ? tables_.first_row[p * local() + e] : 0;
      u32 length = shape().layout == kPadded ? RANKS * args_.room : divide_up(used, align) * align;
      length = e < local() ? length : 0;
      u32 through = length;
#pragma unroll
      for (u32 step = 1; step < 32; step *= 2)
        if (const u32 lower = __shfl_up_sync(~0u, through, step); lane >= step) through += lower;
      if (u32 row = next + through - length; e < local()) {
        tables_.starts[e] = row;
        tables_.used[e] = used;
#pragma unroll
        for (u32 p = 0; p < RANKS; row += slots[p++]) tables_.first_row[p * local() + e] = row;
      }
      next += __shfl_sync(~0u, through, 31);
    }
    if (lane == 0) tables_.starts[local()] = next;
  }

  INLINE bool read_notes() {
    bool gave_up = false;
    const u32 source = slot_.rank;
    if (threadIdx.x < RANKS * kSlots && slot_.index < tables_.notes_from[source]) {
      Vec* const cell = notes(rank(), source) + slot_.index;
      Vec words{};
      for (Patience patience; !gave_up; gave_up = patience.exhausted(args_.peers, source))
        if (words = load_shared(cell); words.low != 0 && words.high != 0) break;
      *cell = {0, 0};
      const Note note = bit_cast<Note>(words);
      const u32 slot = note.slot % kSlots, token = slot >> log2_up(top_k());
      const u32 row = note.number + (by_rank() ? tables_.first_row_of[source]
                                               : tables_.first_row[source * local() + note.expert]);
      if (!gave_up && row < args_.rows) {  // only a repeated id can overflow the "padded" layout
        tables_.slot_rows[source][slot] = row;
        tables_.slot_ids[source][slot] = note.expert;
        tables_.slot_weights[source][slot] = note.weight;
        if (atomicExch(&tables_.token_rows[source][token], int(row)) < 0)
          tables_.arrivals[atomicAdd(&tables_.arrival_count, 1)] = source * kSlots + token;
      }
    }
    return !__syncthreads_or(gave_up);
  }

  INLINE void write_id(u32 place, int id, float weight) const {
    if (shape().wide_ids)
      static_cast<i64*>(args_.out_ids)[place] = id;
    else
      static_cast<int*>(args_.out_ids)[place] = id;
    args_.out_weights[place] = weight;
  }

  INLINE void record_slots(u32 done) const {
    if (!args_.route || !slot_.exists) return;
    const u32 source = slot_.rank;
    const Share share = tables_.shares[source];
    if (share.part > 0 || slot_.token >= share.in_window(done, shape().window)) return;
    const bool is_here = tables_.slot_rows[source][slot_.index] >= 0;
    const int row = by_rank() ? tables_.token_rows[source][slot_.token]
                              : tables_.slot_rows[source][slot_.index];
    const int place = by_rank() ? row * top_k() + slot_.k : row;
    route_.place(source, share.first + done + slot_.token, slot_.k) = is_here ? place : -1;
    if (row >= 0)
      write_id(place, is_here ? tables_.slot_ids[source][slot_.index] : -1,
               is_here ? tables_.slot_weights[source][slot_.index] : 0.0f);
  }

  // Gives each of `items` rows to the warps in chunks: visit(item, payload, chunk's number).
  // The last warps go first, as the first ones have the ids to look after.
  template <class Visit>
  INLINE void for_chunks(u32 items, u32 parts_log2, u32 payloads, u32 chunk_bytes,
                         Visit visit) const {
    Share cutting;
    cutting.parts_log2 = parts_log2;
    u32 task = kWarps - 1 - threadIdx.x / 32;
    for (u32 p = 0; p < payloads; ++p) {
      const Payload& payload = shape().payloads[p];
      const u32 chunks = divide_up(cutting.widest(payload.bytes, payload.cut), chunk_bytes);
      for (; task < items * chunks; task += kWarps) visit(task / chunks, p, task % chunks);
      task -= items * chunks;
    }
  }

  static INLINE Columns chunk_of(const Share& share, const Payload& payload, u32 chunk,
                                 u32 chunk_bytes) {
    const Columns all = share.columns(payload.bytes, payload.cut);
    const u32 begin = min(all.begin + chunk * chunk_bytes, all.end);
    return {begin, min(begin + chunk_bytes, all.end)};
  }

  INLINE char* staged(u32 source, u32 token, u32 payload) const {
    return reinterpret_cast<char*>(team_.stage(source)) + token * u32(shape().staged_bytes) +
           u32(shape().payloads[payload].staged_at);
  }

#ifdef FORMAT
  // The one input becomes two payloads: a byte for each element, and the scales.
  INLINE void stage(u32 first, u32 tokens) const {
    constexpr u32 kLoads = kChunkVectors, kElements = kLoads * 32 * 8;
    const Payload& data = shape().payloads[0];
    for_chunks(tokens, own_.parts_log2, 1, kElements, [&](u32 token, u32, u32 chunk) {
      const Columns columns = chunk_of(own_, data, chunk, kElements);
      const auto* x =
          reinterpret_cast<const Stored*>(args_.from[0] + (first + token) * data.from_pitch);
      auto column = [&](u32 i) { return columns.begin + (32 * i + threadIdx.x % 32) * 8; };
      auto left = [&](u32 i) { return i64(columns.end) - column(i); };
      Array<Stored, 8> loaded[kLoads];
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) loaded[i] = load_some<Stored, 8>(x + column(i), left(i));
      auto* const scales = reinterpret_cast<FORMAT::Scale*>(staged(rank(), token, 1));
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        if (columns.begin + 32 * 8 * i >= columns.end) break;
        Array<u8, 8> bytes;
        const auto scale = quantize_eight<FORMAT>(widen(loaded[i]), shape().round_up, bytes);
        if (left(i) <= 0) continue;
        *reinterpret_cast<Array<u8, 8>*>(staged(rank(), token, 0) + column(i)) = bytes;
        if (column(i) % FORMAT::kBlock == 0) scales[column(i) / FORMAT::kBlock] = scale;
      }
    });
  }
#else
  INLINE void stage(u32 first, u32 tokens) const {
    for_chunks(tokens, own_.parts_log2, shape().payload_count, kChunkBytes,
               [&](u32 token, u32 p, u32 chunk) {
                 const auto [begin, end] = chunk_of(own_, shape().payloads[p], chunk, kChunkBytes);
                 const char* row = args_.from[p] + (first + token) * shape().payloads[p].from_pitch;
                 copy_bytes<kTensorCache, Cache::kKeep>(row + begin, end - begin,
                                                        staged(rank(), token, p) + begin);
               });
  }
#endif

  // A warp writes some of a token's float32 scales to each lane's row of `[experts, blocks, rows]`.
  INLINE void transpose_scales(const char* from, Columns columns, int row) const {
    const u32 blocks = shape().payloads[1].bytes / 4, rows = RANKS * u32(args_.room);
    const u32 lanes = __ballot_sync(~0u, row >= 0), end = columns.end / 4;
    const u64 first = u64(u32(row) / rows) * blocks * rows + u32(row) % rows;
    for (u32 base = columns.begin / 4; base < end; base += 32) {
      const u32 block = base + threadIdx.x % 32;
      const u32 scale = block < end ? __ldcg(reinterpret_cast<const u32*>(from) + block) : 0;
      for (u32 rest = lanes; rest != 0; rest &= rest - 1) {
        const u64 at = __shfl_sync(~0u, first, __ffs(rest) - 1) + u64(block) * rows;
        if (block < end) reinterpret_cast<u32*>(args_.to[1])[at] = scale;
      }
    }
  }

  INLINE void copy_arrivals() const {
    const u32 lane = threadIdx.x % 32, shift = log2_up(top_k());
    for_chunks(tables_.arrival_count, tables_.fewest_parts_log2, shape().payload_count, kChunkBytes,
               [&](u32 arrival, u32 p, u32 chunk) {
                 const u32 source = tables_.arrivals[arrival] / kSlots;
                 const u32 token = tables_.arrivals[arrival] % kSlots;
                 int row = lane == 0 ? tables_.token_rows[source][token] : -1;
                 if (!by_rank())
                   row = lane < top_k() ? tables_.slot_rows[source][(token << shift) + lane] : -1;
                 const Payload& payload = shape().payloads[p];
                 const auto [begin, end] =
                     chunk_of(tables_.shares[source], payload, chunk, kChunkBytes);
#if defined(BATCHED) && defined(FORMAT)
                 if (p == 1) return transpose_scales(staged(source, token, p), {begin, end}, row);
#endif
                 copy_bytes<Cache::kKeep, kTensorCache>(
                     staged(source, token, p) + begin, end - begin, args_.to[p] + begin,
                     payload.to_pitch, row, __ballot_sync(~0u, row >= 0));
               });
  }

  INLINE bool is_unused(u32 row) const {
    if (by_rank()) return row >= tables_.used_rows;
    if (row >= tables_.starts[local()]) return true;
    if (shape().layout == kPadded) {
      const u32 each = RANKS * u32(args_.room);
      return row % each >= tables_.used[row / each];
    }
    u32 low = 0, high = local();  // the last expert that starts at or before the row
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      (tables_.starts[middle] <= row ? low : high) = middle;
    }
    return row - tables_.starts[low] >= tables_.used[low];
  }

  INLINE void fill_unused() const {
    const u32 block = args_.peers.block(), rows = args_.rows;
    const u32 thread = block * kThreads + threadIdx.x, threads = kBlocks * kThreads;
    // Before this row, all are used.
    const u32 start = by_rank()                                           ? tables_.used_rows
                      : shape().layout == kByExpert && shape().align == 1 ? tables_.starts[local()]
                                                                          : 0;
    if (args_.route) {
      const u32 per_row = by_rank() ? top_k() : 1;
      for (u32 place = start * per_row + thread; place < rows * per_row; place += threads)
        if (by_rank() || is_unused(place)) write_id(place, -1, 0.0f);
      for (u32 source = 0; source < RANKS; ++source)
        for (u32 slot = tables_.sizes[source] * top_k() + thread; slot < args_.room * top_k();
             slot += threads)
          route_.place(source, 0, slot) = -1;
    }
    if (!shape().zero_fill) return;
    for (u32 row = start + threadIdx.x / 32 * kBlocks + block; row < rows; row += kBlocks * kWarps)
      if (is_unused(row))
        for (u32 p = 0; p < shape().payload_count; ++p)
          copy_bytes<Cache::kKeep, Cache::kStream>(
              nullptr, shape().payloads[p].bytes, args_.to[p] + row * shape().payloads[p].to_pitch);
  }

  const Args& args_;
  Tables& tables_;
  BlockTeam team_;
  const Share own_;
  const Slot slot_;
  const Route route_;
};

PEER_KERNEL(dispatch, Args) {
  __shared__ Tables tables;
  for (u32 e = threadIdx.x; e < RANKS * shape_of(args).local; e += kThreads)
    tables.total[e] = tables.before[e] = 0;
  if (const u32 p = threadIdx.x; p < RANKS)
    tables.total_for[p] = tables.before_for[p] = tables.notes_for[p] = tables.tokens_for[p] = 0;
  __syncthreads();
  await_previous_kernel();
  Dispatch(args, tables).run();
}
