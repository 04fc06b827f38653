// Block b of every rank serves share b of every rank's tokens, in numbered steps. Some of its warps
// produce a step's data for the peers, and others consume what the peers have produced. Those
// workers only read and write shared memory to keep in step. Two further warps do the talking, so
// that no fence or trip over a link ever holds up a copy.
#pragma once

#include "moe.cuh"

constexpr u32 kWorkers = kWarps - 2, kLeastLead = 4;
// A block has notes for this many slots of each rank at a time.
constexpr u32 kNoteSlots = NOTE_SLOTS;

// One block's share of a rank's tokens.
struct Share {
  u32 first, count;

  Share() = default;
  INLINE Share(u32 tokens, u32 blocks) {
    const u32 each = tokens / blocks, longer = tokens % blocks;
    first = blockIdx.x * each + min(blockIdx.x, longer);
    count = each + (blockIdx.x < longer);
  }
};

// A counter in shared memory, with which one warp hands its writes to others of its block.
struct Counter {
  u32 value;

  INLINE void set(u32 to) {
    __syncwarp();
    if (lane_id() == 0)
      asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&value)), "r"(to)
                   : "memory");
  }
  INLINE u32 get() const {
    u32 now;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
                 : "=r"(now)
                 : "r"(shared_address(&value))
                 : "memory");
    return now;
  }
};

struct FlowState {
  Counter reached[kWorkers];   // each worker's first unfinished step
  Counter produced, consumed;  // the least of all ranks'
  Counter has_failed;

  // Before a barrier of the block.
  INLINE void reset() {
    if (threadIdx.x < kWorkers) reached[threadIdx.x].value = 0;
    if (threadIdx.x == 0) produced.value = consumed.value = has_failed.value = 0;
  }
};

class Flow {
 public:
  static constexpr u32 kEnd = ~0u;

  // What a consumer does to the memory that it has read, beside using it.
  enum Release {
    kNone,      // it is this rank's, and peers write there again only within this launch
    kReturned,  // it is a peer's, whose launch must last until then
    kDiscarded  // the same, and it is written to as well
  };

  // The first `producers` workers produce.
  INLINE Flow(Meeting& meeting, FlowState& state, u32 blocks, u32 producers, Release release)
      : meeting_(meeting),
        state_(state),
        blocks_(blocks),
        producers_(producers),
        release_(release) {}

  // A worker has finished its steps below this one.
  INLINE void reach(u32 step) const { state_.reached[warp_id()].set(step); }

  // These are false if the flow has failed.
  INLINE bool await_produced(u32 step) const { return await(state_.produced, step + 1); }
  // Until every rank has consumed the step that lies `lead` before this one.
  INLINE bool await_room(u32 step, u32 lead) const {
    return await(state_.consumed, step < lead ? 0 : step - lead + 1);
  }
  INLINE bool await(const Counter& counter, u32 least) const {
    for (;; __nanosleep(32)) {
      if (__any_sync(~0u, state_.has_failed.get())) return false;
      if (__all_sync(~0u, counter.get() >= least)) return true;
    }
  }

  // For every warp that is no worker. The worker `mover` is busy for as long as the rows move.
  INLINE void talk(u32 mover, bool rows_are_awaited) const {
    if (warp_id() == kWorkers) return announce();
    listen({state_.reached[mover], rows_are_awaited ? 2000u : 8000u});
  }

  // This block's part of the steps by which a rank may work ahead, so that they stay in L2.
  INLINE u32 lead(u64 of_all_blocks) const { return max(u32(of_all_blocks) / blocks_, kLeastLead); }
  // This block's part of a rank's staging area. Every rank has left it once the ranks have met.
  INLINE u32 stage_bytes() const { return STAGE_TOTAL / blocks_ / kLineBytes * kLineBytes; }
  INLINE char* stage(u32 rank) const {
    return meeting_.peers.arenas[rank] + STAGE_AT + blockIdx.x * stage_bytes();
  }
  // Twelve bytes for each of kNoteSlots.
  INLINE char* notes(u32 to, u32 from) const {
    return meeting_.peers.arenas[to] + NOTES_AT + (blockIdx.x * RANKS + from) * kNoteSlots * 12;
  }

 private:
  // Polling slows the copies by some percent, so it pauses for a small part of the time so far.
  struct Pause {
    const Counter& mover;
    u32 longest;  // in nanoseconds
    u64 start = nanoseconds();

    INLINE void operator()() const {
      const u64 now = nanoseconds(), end = now + min((now - start) / 16, u64(longest));
      while (__all_sync(~0u, mover.get() != kEnd && nanoseconds() + 256 < end)) __nanosleep(256);
    }
  };

  INLINE Vec* flag(u32 to, u32 from) const {
    return reinterpret_cast<Vec*>(meeting_.peers.arenas[to] + FLOW_FLAGS_AT) + blockIdx.x * 8 +
           from;
  }

  INLINE void tell(u32 produced, u32 consumed) const {
    if (lane_id() < RANKS)
      store_shared(flag(lane_id(), meeting_.peers.rank),
                   {meeting_.tagged(produced), meeting_.tagged(consumed)});
  }

  INLINE void announce() const {
    const u32 lane = lane_id();
    for (u32 produced = producers_ ? 0 : kEnd, consumed = 0; (produced & consumed) != kEnd;) {
      const bool is_needless = release_ == kNone && state_.produced.get() == kEnd;
      if (__any_sync(~0u, is_needless || state_.has_failed.get())) return;
      const u32 reached = lane < kWorkers ? state_.reached[lane].get() : kEnd;
      const u32 now_produced = __reduce_min_sync(~0u, lane < producers_ ? reached : kEnd);
      const u32 now_consumed = __reduce_min_sync(~0u, lane < producers_ ? kEnd : reached);
      if (now_produced == produced && now_consumed == consumed) {
        __nanosleep(32);
        continue;
      }
      __syncwarp();
      // Under load a fence takes microseconds, so what needs none goes first.
      if (release_ != kDiscarded) tell(produced, now_consumed);
      if (now_produced != produced || release_ == kDiscarded) {
        fence_for_peers();
        tell(now_produced, now_consumed);
      }
      produced = now_produced, consumed = now_consumed;
    }
  }

  INLINE void listen(Pause pause) const {
    const u32 peer = lane_id() % RANKS;
    const Vec* const mine = flag(meeting_.peers.rank, peer);
    u32 produced = 0, consumed = 0;
    for (Patience patience;; pause()) {
      meeting_.look_for_failure();
      const u64 high = load_shared(&mine->high), low = load_acquire(&mine->low);
      const u32 their_produced = meeting_.is_fresh(low) ? u32(low) : 0;
      const u32 their_consumed = meeting_.is_fresh(high) ? u32(high) : 0;
      const u32 now_produced = __reduce_min_sync(~0u, their_produced);
      const u32 now_consumed = __reduce_min_sync(~0u, their_consumed);
      // The rank that has got least far holds up the others.
      const bool is_behind = their_consumed == now_consumed;
      const u32 least = __reduce_min_sync(~0u, is_behind ? their_produced : kEnd);
      const u32 awaited = lowest(__ballot_sync(~0u, is_behind && their_produced == least));
      if (now_produced != produced || now_consumed != consumed) {
        produced = now_produced, consumed = now_consumed, patience = {};
        order_bulk_copies();
        state_.produced.set(produced);
        state_.consumed.set(consumed);
      }
      const bool has_ended = produced == kEnd && (release_ == kNone || consumed == kEnd);
      if (has_ended && release_ == kNone) return;
      // At the end too: a rank that has given up may have reused what this block has read of it.
      if (__any_sync(~0u, meeting_.gives_up(patience, awaited))) return state_.has_failed.set(1);
      if (has_ended) return;
    }
  }

  Meeting& meeting_;
  FlowState& state_;
  const u32 blocks_, producers_;
  const Release release_;
};
