// Bytes that need no flag, fence or barrier. Each 8 bytes of an empty inbox end in kEmpty, so those
// that do not have arrived. The reader empties them again, and launches alternate between two
// inboxes, as they do between greetings.
//
// Rows may hold any bits. So kEmpty itself is sent as kEscape, after a mark beside the inbox.
#pragma once

#include "moe.cuh"
#include "runs.cuh"

// Tasks go round the blocks first, so that few of them still spread over all SMs.
INLINE u32 first_task() { return warp_id() * gridDim.x + blockIdx.x; }
INLINE u32 task_stride() { return kWarps * gridDim.x; }

class RowInbox {
 public:
  INLINE explicit RowInbox(Meeting& meeting) : meeting_(meeting) {}

  // `to` has a bit for each rank.
  INLINE void send(u32 to, u32 offset, u64 word) const {
    if (__builtin_expect(is(kEmpty, word), 0)) escape(to, offset, word);
    for (; to; to &= to - 1) store_shared(reinterpret_cast<u64*>(cell(lowest(to), offset)), word);
  }
  INLINE void send(u32 to, u32 row, const Run& run, TaskVectors& vectors) const {
    bool seems_empty = false;
    FOR_VECTORS(i, run.has(i)) seems_empty |= holds(kEmpty, vectors[i]);
    if (__builtin_expect(seems_empty, 0)) {
      FOR_VECTORS(i, run.has(i)) {
        if (is(kEmpty, vectors[i].low)) escape(to, row + run.offset(i), vectors[i].low);
        if (is(kEmpty, vectors[i].high)) escape(to, row + run.offset(i) + 8, vectors[i].high);
      }
    }
    for (; to; to &= to - 1) {
      Vec* const cells = cell(lowest(to), row + run.offset(0));
      FOR_VECTORS(i, run.has(i)) store_shared(cells + 32 * i, vectors[i]);
    }
  }

  // Waits for each vector i that `exists`, at offset_of(i) and from rank_of(i), and empties it.
  template <class Exists, class Offset, class Rank>
  INLINE void receive(TaskVectors& vectors, Exists exists, Offset offset_of, Rank rank_of) const {
    const u32 rank = meeting_.peers.rank;
    for (Patience patience;;) {
      FOR_VECTORS(i, exists(i)) vectors[i] = load_shared(cell(rank, offset_of(i)));
      int missing = -1;
      FOR_VECTORS(i, exists(i) && holds(kEmpty, vectors[i])) missing = i;
      if (missing < 0 || meeting_.gives_up(patience, rank_of(missing))) break;
    }
    bool seems_escaped = false;
    FOR_VECTORS(i, exists(i)) {
      *cell(rank, offset_of(i)) = {u64(kEmpty) << 32, u64(kEmpty) << 32};
      seems_escaped |= holds(kEscape, vectors[i]);
    }
    if (__builtin_expect(!seems_escaped, 1)) return;
    fence_for_peers();
    FOR_VECTORS(i, exists(i)) {
      volatile u16* const marks = reinterpret_cast<volatile u16*>(mark(rank, offset_of(i)));
      const u64 both = *marks;
      vectors[i] = {vectors[i].low ^ (both & 1) << 32, vectors[i].high ^ both >> 8 << 32};
      *marks = 0;
    }
  }

 private:
  static constexpr u32 kEmpty = ROW_INBOX_EMPTY, kEscape = kEmpty ^ 1;

  static INLINE bool is(u32 sign, u64 word) { return u32(word >> 32) == sign; }
  static INLINE bool holds(u32 sign, const Vec& v) { return is(sign, v.low) | is(sign, v.high); }

  INLINE u32 in_turn(u32 offset) const { return meeting_.number % 2 * ROW_INBOX_BYTES + offset; }
  INLINE Vec* cell(u32 rank, u32 offset) const {
    return reinterpret_cast<Vec*>(meeting_.peers.arenas[rank] + ROW_INBOX_AT + in_turn(offset));
  }
  INLINE volatile char* mark(u32 rank, u32 offset) const {
    return meeting_.peers.arenas[rank] + ROW_INBOX_MARKS_AT + in_turn(offset) / sizeof(u64);
  }

  INLINE void escape(u32 to, u32 offset, u64& word) const {
#pragma unroll 1
    for (; to; to &= to - 1) *mark(lowest(to), offset) = 1;
    fence_for_peers();
    word ^= 1ull << 32;
  }

  Meeting& meeting_;
};
