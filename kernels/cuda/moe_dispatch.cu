// Dispatch, routing included, in one launch.
//
// The ranks greet each other with their counts and with where their results lie, so a sender knows
// each slot's final row. A step is a part of a token's row. It crosses a link once: the sender
// writes it to the token's first row on each rank, which copies it to any further rows while it is
// in L2. A rank whose results are not mapped reads it from the sender's staging area instead. So
// does one that weighs a gradient's rows, as it has to read each of them anyway.

#include "moe_flow.cuh"
#include "moe_results.cuh"
#ifdef WEIGHS
#include "moe_weighing.cuh"
#endif

// The router loads this many slots at once, as it cannot afford a trip to memory for each 32.
constexpr u32 kLoadedSlots = 128;
// After giving up, time for the peers to notice that, and for their last writes to land.
constexpr u64 kLingerNanoseconds = 100'000'000;

enum {
  kBlocksColumn = 2,
  kWeighsColumn,
  kAddressColumns = 8,  // two for each payload
  kRankColumns = kAddressColumns + 2 * MAX_PAYLOADS,
  kExpertColumns = 32,
};

// What the router tells the senders of a slot.
struct Target {
  int row;
  u8 owner;
  bool leads, has_followers;  // among its token's slots with that owner
};

struct Tables {
  Placement placement;
  FlowState flow;
  u32 heard[kRankColumns][RANKS];
  // By expert and by rank: at first a count of this rank's slots, then the row of its next one.
  u32 next[MAX_EXPERTS], next_on[RANKS];
  Share shares[RANKS];
  int2 loaded[kLoadedSlots];  // ids and weights
  Counter routed;
  Target targets[kNoteSlots];
  u64 barriers[kWorkers];
};

class Dispatch : Results {
 public:
  INLINE Dispatch(const Args& args, Tables& tables, char* buffers)
      : Results(args, tables.placement), tables_(tables), buffers_(buffers), meeting_(args.peers) {}

  INLINE void run() {
    const bool greets = !meeting_.has_failed();
    greet();
    if (!__syncthreads_or(meeting_.has_failed())) {
      meeting_.count_launch();
      admit_next_kernel();
      move_rows();
    }
    if (!meeting_.ends_in_failure()) return;
    for (const u64 start = nanoseconds(); greets && nanoseconds() - start < kLingerNanoseconds;)
      __nanosleep(10'000);
    if (greets || blockIdx.x == 0) spoil_results();
  }

 private:
  INLINE bool is_first_block() const { return blockIdx.x == 0; }
  // In the "rank" layout the experts' counts are only a result, which one block writes.
  INLINE bool counts_experts() const { return !by_rank() || is_first_block(); }
  INLINE u32 parts() const { return args_.flow.parts; }
  // Where receivers copy nothing they need only the notes, so senders claim to be this much
  // further.
  INLINE bool is_copied_on() const { return mapped_ != kRankLanes || (!by_rank() && RANKS > 1); }
  INLINE u32 noted_steps() const { return (kNoteSlots >> shift()) * parts(); }
  INLINE u32 senders_credit() const { return is_copied_on() ? 0 : noted_steps() / 2; }
  INLINE u32 note_of(u32 token, u32 k) const { return ((token << shift()) + k) % kNoteSlots; }
  INLINE bool is_mapped(u32 owner) const { return mapped_ >> owner & 1; }
  INLINE char* result_of(u32 owner, u32 payload) const {
    const u32 column = kAddressColumns + 2 * payload;
    const u64 seen_at = u64(tables_.heard[column + 1][owner]) << 32 | tables_.heard[column][owner];
    return owner == rank() ? args_.to[payload] : reinterpret_cast<char*>(seen_at);
  }

  // Adds the slots of the tokens [begin, tokens) to `next` and `next_on`.
  INLINE void count_slots(u32 begin, u32 tokens) const {
    u32 for_lane = 0;
    // The router's warp comes last, as it has its own slots to load.
    for (u32 base = begin + (threadIdx.x - 32) % kThreads - lane_id(); base < tokens;
         base += kThreads) {
      const u32 token = base + lane_id();
      u32 owners = 0;
      for (u32 first = 0; first < top_k(); first += kInFlight) {
        i64 ids[kInFlight];
#pragma unroll
        for (u32 i = 0; i < kInFlight; ++i)
          ids[i] =
              token < tokens && first + i < top_k() ? given_id(token * top_k() + first + i) : -1;
#pragma unroll
        for (u32 i = 0; i < kInFlight; ++i) {
          bool counts = is_expert(ids[i]);
          if (kBatched && counts) {
#pragma unroll
            for (u32 j = 0; j < i; ++j) counts &= ids[j] != ids[i];
            for (u32 k = 0; k < first; ++k) counts &= given_id(token * top_k() + k) != ids[i];
          }
          if (counts && counts_experts()) atomicAdd(&tables_.next[u32(ids[i])], 1);
          if (counts) owners |= 1 << owner_of(ids[i]);
        }
      }
      if (!by_rank()) continue;
#pragma unroll
      for (u32 p = 0; p < RANKS; ++p)
        if (const u32 count = __popc(__ballot_sync(~0u, owners >> p & 1)); p == lane_id())
          for_lane += count;
    }
    if (for_lane) atomicAdd(&tables_.next_on[lane_id()], for_lane);
  }

  // For one warp. The results count as mapped only if every rank has mapped them all.
  INLINE void say_where_results_lie() const {
    const u32 payload = lane_id() / 8, peer = lane_id() % 8;
    const bool is_needed = payload < shape().payloads && shape().row_bytes[payload] && args_.rows;
    const u64 seen_at = is_needed && peer < RANKS ? args_.lent[payload].seen_by(peer) : 1;
    const u64 said = __all_sync(~0u, seen_at != 0) ? seen_at : 0;
    if (peer < RANKS) meeting_.say(peer, kAddressColumns + 2 * payload, said, said >> 32);
  }

  INLINE void greet() {
    if (is_first_block() && warp_id() == kWarps - 1) say_where_results_lie();
    if (is_first_block() && threadIdx.x == kThreads - 64) {
      say_sizes(meeting_);
      meeting_.say_to_all(kBlocksColumn, gridDim.x, kWeighs);
    }
    if (warp_id() == 0) load_slots(Share(args_.tokens, gridDim.x), 0, Slot(lane_id(), top_k()));
    // The first block counts all slots, for the peers. Each other counts those before its share.
    count_slots(0, is_first_block() ? args_.tokens : Share(args_.tokens, gridDim.x).first);
    __syncthreads();
    const u32 columns = kExpertColumns + (counts_experts() ? experts() : 0);
    if (is_first_block())
      for (u32 column = threadIdx.x; column < columns; column += kThreads) {
        if (u32* const count = count_in(column)) {
          meeting_.say_to_all(column, *count);
          *count = 0;
        }
      }
    hear_sizes(meeting_);
    for (u32 column = threadIdx.x; column < columns; column += kThreads) hear(column);
  }

  // The entry of `next` or `next_on` that a column is about, if any.
  INLINE u32* count_in(u32 column) const {
    if (column >= kExpertColumns) return &tables_.next[column - kExpertColumns];
    return column - kRankColumns < RANKS ? &tables_.next_on[column - kRankColumns] : nullptr;
  }

  INLINE void hear(u32 column) {
    u32* const next = count_in(column);
    if (!next && column / 2 != kBlocksColumn / 2 && column - kAddressColumns >= 2 * MAX_PAYLOADS)
      return;
    u32 values[RANKS], all = 0;
    meeting_.hear_all(column, values);
#pragma unroll
    for (u32 p = 0; p < RANKS; ++p) {
      if (next && p == rank()) *next += all;
      all += values[p];
      if (!next) tables_.heard[column][p] = values[p];
    }
    if (column >= kExpertColumns)
      placement_.used[column - kExpertColumns] = all;
    else if (next)
      placement_.ends[column - kRankColumns] = all;
  }

  INLINE void move_rows() {
    const u32 peer = lane_id() % RANKS;
    const u32 blocks = __reduce_min_sync(~0u, tables_.heard[kBlocksColumn][peer]);
    if (blockIdx.x >= blocks) return;
    // The blocks have begun as if all ranks had this grid. A smaller one begins each share later.
    if (blocks < gridDim.x)
      count_slots(Share(args_.tokens, gridDim.x).first, Share(args_.tokens, blocks).first);
    if (!by_rank()) lay_out_experts();
    const Share share(placement_.tokens[peer], blocks);
    if (threadIdx.x < RANKS) tables_.shares[peer] = share;
    __syncthreads();
    if (args_.sizes) return finish(warp_id(), kWarps);

    const u32* const address = tables_.heard[kAddressColumns] + peer;
    const u32 weighing = __ballot_sync(~0u, tables_.heard[kWeighsColumn][peer]);
    mapped_ =
        __ballot_sync(~0u, RANKS == 1 || address[0] || address[RANKS]) & ~weighing & kRankLanes;
    // The first worker routes, the next ones send, and the rest receive.
    const bool stages = mapped_ != kRankLanes;
    senders_ = stages ? args_.flow.staging_senders : args_.flow.senders;
    const u32 producers = 1 + senders_, receivers = kWorkers - producers;
    const Flow flow(meeting_, tables_.flow, blocks, producers,
                    stages ? Flow::kReturned : Flow::kNone);
    depth_ = stages ? flow.stage_bytes() / u32(args_.flow.step_bytes) : ~0u;
    // A receiver that weighs takes whole tokens, and each needs one.
    if (is_copied_on())
      lead_ = min(max(flow.lead(args_.flow.lead), weighing ? kWorkers * parts() : 0), depth_);
    if (warp_id() == 0) {
      route_slots(flow, blocks == gridDim.x);
    } else if (warp_id() < producers) {
      send(flow, warp_id() - 1);
    } else if (const u32 receiver = warp_id() - producers; receiver < receivers) {
      flow.reach(receiver);
      finish(receiver * blocks + blockIdx.x, receivers * blocks);
      receive(flow, receiver, __reduce_max_sync(~0u, share.count));
    } else {
      flow.talk(1, is_copied_on());
    }
  }

  // Gives each slot of this block's share its row, and tells the senders and the slot's expert.
  INLINE void route_slots(const Flow& flow, bool has_loaded) const {
    const Share share = tables_.shares[rank()];
    const Slot slot(lane_id(), top_k());
    const u32 each = 32 >> shift();
    auto exists = [&](u32 done) { return slot.k < top_k() && done + slot.token < share.count; };
    for (u32 done = 0; done < share.count; done += each) {
      const u32 pass = done / each % (kLoadedSlots / 32);
      if (pass == 0 && (done > 0 || !has_loaded)) load_slots(share, done, slot);
      const int2 loaded = tables_.loaded[32 * pass + lane_id()];
      const int id = without_repeats(loaded.x, slot);
      const Target target = find_row(id, slot);
      if (!flow.await_room((done + each) * parts() - 1, noted_steps() - senders_credit())) return;
      const u32 note = note_of(done + slot.token, slot.k);
      tables_.targets[note] = target;
      tables_.routed.set(done + each);
      if (exists(done)) {
#pragma unroll
        for (u32 p = 0; p < RANKS; ++p)
          noted_rows(flow, p, rank())[note] = p == target.owner ? target.row : -1;
        if (target.row >= 0 && args_.route)
          noted_ids(flow, target.owner, rank())[note] = {id, loaded.y};
        if (args_.route) record_own(share.first + done + slot.token, slot.k, id, target.row);
      }
      flow.reach((done + each) * parts());
    }
    flow.reach(Flow::kEnd);
  }

  // Each lane loads what it will itself read.
  INLINE void load_slots(const Share& share, u32 done, const Slot& slot) const {
    i64 ids[kLoadedSlots / 32];
    float weights[kLoadedSlots / 32];
#pragma unroll
    for (u32 pass = 0; pass < kLoadedSlots / 32; ++pass) {
      const u32 token = done + pass * (32 >> shift()) + slot.token;
      const u32 index = (share.first + token) * top_k() + slot.k;
      const bool exists = slot.k < top_k() && token < share.count;
      ids[pass] = exists ? given_id(index) : -1;
      weights[pass] = exists && args_.weights ? args_.weights[index] : 0.0f;
    }
#pragma unroll
    for (u32 pass = 0; pass < kLoadedSlots / 32; ++pass)
      tables_.loaded[32 * pass + lane_id()] = {checked_id(ids[pass]),
                                               __float_as_int(weights[pass])};
  }

  INLINE Target find_row(int id, const Slot& slot) const {
    const u32 owner = id >= 0 ? owner_of(id) : RANKS, lane = lane_id();
    const u32 with_owner = __match_any_sync(~0u, owner), mates = with_owner & slot.token_lanes();
    const bool leads = lowest(mates) == lane;
    // In the "rank" layout a token's slots with one owner share a row.
    const u32 alike =
        by_rank() ? with_owner & __ballot_sync(~0u, leads) : __match_any_sync(~0u, id);
    u32* const next = by_rank() ? &tables_.next_on[owner] : &tables_.next[id];
    u32 row = 0;
    if (id >= 0) row = *next + __popc(alike & lanes_below(by_rank() ? lane - slot.k : lane));
    __syncwarp();
    if (id >= 0 && lowest(alike) == lane) *next += __popc(alike);
    __syncwarp();
    if (id < 0) return {-1, RANKS, false, false};
    return {if_it_fits(by_rank() ? row : row + placement_.starts[id], owner), u8(owner), leads,
            !by_rank() && __popc(mates) > 1};
  }

  static INLINE int2* noted_ids(const Flow& flow, u32 to, u32 from) {
    return reinterpret_cast<int2*>(flow.notes(to, from));
  }
  static INLINE int* noted_rows(const Flow& flow, u32 to, u32 from) {
    return reinterpret_cast<int*>(noted_ids(flow, to, from) + kNoteSlots);
  }
  INLINE Columns columns_of(u32 step, u32 payload) const {
    return Columns(step % parts(), args_.flow.cuts[payload].bytes, shape().row_bytes[payload]);
  }
  INLINE char* staged(const Flow& flow, u32 source, u32 step, u32 payload) const {
    return flow.stage(source) + step % depth_ * args_.flow.step_bytes + args_.flow.cuts[payload].at;
  }

  // A sender has two buffers, and loads its next step while it stores this one.
  INLINE void send(const Flow& flow, u32 sender) const {
    const Share share = tables_.shares[rank()];
    const u32 steps = share.count * parts(), half = args_.flow.buffer_bytes;
    WarpBuffer buffer(buffers_ + 2 * sender * half, &tables_.barriers[sender]);
    u32 at = 0;
    if (sender < steps) load(buffer, at, share.first, sender);
    for (u32 step = sender; step < steps; step += senders_, at = half - at) {
      flow.reach(step + senders_credit());
      buffer.await_loads();
      const bool goes_on = flow.await(tables_.routed, step / parts() + 1) &&
                           (!is_copied_on() || flow.await_room(step, lead_));
      if (!goes_on) return;
      if (step + senders_ < steps) load(buffer, half - at, share.first, step + senders_);
      quantize(buffer, at, step);
      store(flow, buffer, at, step);
      buffer.await_stores();
    }
    flow.reach(Flow::kEnd);
  }

  // Lane p loads payload p. An input to quantise goes behind what it becomes.
  INLINE void load(WarpBuffer& buffer, u32 at, u32 first_token, u32 step) const {
    const bool has_payload = lane_id() < (kQuantizes ? 1 : shape().payloads);
    const u32 p = kQuantizes || !has_payload ? 0 : lane_id(),
              size = kQuantizes ? sizeof(Stored) : 1;
    const Columns columns = columns_of(step, p);
    const u64 offset = (first_token + step / parts()) * shape().row_bytes[p] + columns.begin;
    buffer.load(at + (kQuantizes ? args_.flow.step_bytes : args_.flow.cuts[p].at),
                args_.from[p] + offset * size, has_payload ? columns.length() * size : 0,
                Keep(args_.flow.fits_cache));
  }

  INLINE void quantize(const WarpBuffer& buffer, u32 at, u32 step) const {
#ifdef FORMAT
    const auto* const x = reinterpret_cast<const Stored*>(buffer.at(at + args_.flow.step_bytes));
    auto* const scales = reinterpret_cast<FORMAT::Scale*>(buffer.at(at + args_.flow.cuts[1].at));
    const u32 length = columns_of(step, 0).length();
#pragma unroll 2
    for (u32 base = 0; base < length; base += 32 * 8) {
      const u32 column = base + 8 * lane_id();
      Array<u8, 8> bytes;
      const auto values = widen(load_some<Stored, 8>(x + column, i64(length) - column));
      const auto scale = quantize_eight<FORMAT>(values, shape().round_up, bytes);
      if (column >= length) continue;
      *reinterpret_cast<Array<u8, 8>*>(buffer.at(at + column)) = bytes;
      if (column % FORMAT::kBlock == 0) scales[column / FORMAT::kBlock] = scale;
    }
    buffer.publish_writes();
#endif
  }

  INLINE void store(const Flow& flow, const WarpBuffer& buffer, u32 at, u32 step) const {
    Target target{-1};
    if (lane_id() < top_k()) target = tables_.targets[note_of(step / parts(), lane_id())];
    const bool is_used = target.row >= 0, is_own = target.owner == rank() && !kWeighs;
    const bool is_direct =
        is_used && (is_own ? target.leads || !by_rank() : target.leads && is_mapped(target.owner));
    const u32 unmapped = __ballot_sync(~0u, is_used && !is_own && !is_mapped(target.owner));
    const bool stages = unmapped && lowest(unmapped) == lane_id();
    const Keep keep(args_.flow.fits_cache || stages || (target.has_followers && !is_own));
    for (u32 p = 0; p < shape().payloads; ++p) {
      const Columns columns = columns_of(step, p);
      const u32 offset = at + args_.flow.cuts[p].at;
      char* const row = is_direct ? row_in(result_of(target.owner, p), p, target.row) : nullptr;
      char* to = stages ? staged(flow, rank(), step, p) : nullptr;
      if (is_transposed(p))
        copy_scales(buffer.at(offset), sizeof(float), columns, row, __ballot_sync(~0u, is_direct));
      else if (is_direct)
        to = row + columns.begin;
      buffer.store(offset, columns.length(), to, keep);
    }
  }

  // Writes float32 scales that lie `pitch` apart to the transposed `row` of each of the `targets`.
  INLINE void copy_scales(const char* from, u64 pitch, Columns columns, char* row,
                          u32 targets) const {
    for (u32 base = 0; base < columns.length() / 4; base += 32) {
      const u32 i = base + lane_id();
      const bool exists = i < columns.length() / 4;
      const u32 scale = exists ? *reinterpret_cast<const volatile u32*>(from + i * pitch) : 0;
      for (u32 rest = targets; rest; rest &= rest - 1) {
        char* const target = pointer_of_lane(row, lowest(rest));
        if (exists)
          *reinterpret_cast<u32*>(target + (columns.begin / 4 + i) * scale_pitch()) = scale;
      }
    }
  }

  // What a receiver's lane knows of a slot. The lanes have one token of each rank.
  struct Arrival {
    Slot slot;
    u32 source, token;
    bool exists;
    int row;
    int2 id;  // and weight
  };

  INLINE Arrival read_notes(const Flow& flow, u32 step, u32 base, bool with_ids) const {
    const Slot slot(base + lane_id(), top_k());
    // Each rank starts with another peer, to use all links at once.
    const u32 source = (rank() + 1 + slot.token) % RANKS, token = step / parts();
    const Share share = tables_.shares[source];
    const bool exists = slot.token < RANKS && slot.k < top_k() && token < share.count;
    const u32 note = note_of(token, slot.k);
    return {slot,
            source,
            share.first + token,
            exists,
            exists ? __ldcg(noted_rows(flow, rank(), source) + note) : -1,
            exists && with_ids ? __ldcg(noted_ids(flow, rank(), source) + note) : int2{}};
  }

#ifdef WEIGHS
  // A weight's gradient is a sum over its row, so one warp takes all of a token's steps.
  INLINE void receive(const Flow& flow, u32 receiver, u32 tokens) const {
    for (u32 token = receiver; token < tokens; token += kWorkers - 1 - senders_) {
      const u32 first_step = token * parts(), end = first_step + parts();
      flow.reach(first_step);
      if (!flow.await_produced(end - 1)) return;
#pragma unroll 1
      for (u32 base = 0; base < RANKS << shift(); base += 32) {
        const Arrival arrival = read_notes(flow, first_step, base, false);
        const u32 mates = __ballot_sync(~0u, arrival.row >= 0) & arrival.slot.token_lanes();
        const u32 first = mates & -mates, targets = by_rank() ? first : mates;
        const bool has_row = targets >> lane_id() & 1;
        const Wide weight = has_row ? args_.row_weights[arrival.row] : 0;
        Wide dot = 0;
        for (u32 leaders = __ballot_sync(~0u, first >> lane_id() == 1); leaders;
             leaders &= leaders - 1) {
          const u32 source = __shfl_sync(~0u, arrival.source, lowest(leaders));
          const u32 lanes = __shfl_sync(~0u, targets, lowest(leaders));
          for (u32 step = first_step; step < end; ++step)
            dot += weigh_rows(args_, staged(flow, source, step, 0), columns_of(step, 0), lanes,
                              arrival.row, weight);
        }
        if (has_row && args_.weights_gradient) args_.weights_gradient[arrival.row] = dot;
      }
    }
    flow.reach(Flow::kEnd);
  }
#else
  INLINE void receive(const Flow& flow, u32 receiver, u32 tokens) const {
    for (u32 step = receiver; step < tokens * parts(); step += kWorkers - 1 - senders_) {
      flow.reach(step);
      if (!flow.await_produced(step)) return;
      const bool records = args_.route && step % parts() == 0;
      Arrival next = read_notes(flow, step, 0, records);
#pragma unroll 1
      for (u32 base = 0; base < RANKS << shift(); base += 32) {
        const auto [slot, source, token, exists, row, id] = next;
        next = read_notes(flow, step, base + 32, records);
        if (records) record(exists, source, token, slot, row, id.x, __int_as_float(id.y));
        fan_out(flow, step, source, slot, source == rank() ? -1 : row);
      }
    }
    flow.reach(Flow::kEnd);
  }
#endif

  // Fills the rows that their sender has not.
  INLINE void fan_out(const Flow& flow, u32 step, u32 source, const Slot& slot, int row) const {
    const bool is_direct = is_mapped(rank());
    if (is_direct && by_rank()) return;
    const u32 mates = __ballot_sync(~0u, row >= 0) & slot.token_lanes(), first = mates & -mates;
    const u32 targets = is_direct ? mates ^ first : by_rank() ? first : mates;
    for (u32 leaders = __ballot_sync(~0u, targets && first >> lane_id() == 1); leaders;
         leaders &= leaders - 1) {
      const u32 leader = lowest(leaders), lanes = __shfl_sync(~0u, targets, leader);
      for (u32 p = 0; p < shape().payloads; ++p) {
        const Columns columns = columns_of(step, p);
        char* const to = row_in(args_.to[p], p, max(row, 0));
        const u64 begin = is_transposed(p) ? columns.begin / 4 * scale_pitch() : columns.begin;
        const char* const from =
            pointer_of_lane(is_direct ? to + begin : staged(flow, source, step, p), leader);
        if (is_transposed(p))
          copy_scales(from, is_direct ? scale_pitch() : sizeof(float), columns, to, lanes);
        else
          copy_to_lanes(from, columns.length(), to + begin, lanes, Keep(!is_direct),
                        Keep(args_.flow.fits_cache));
      }
    }
  }

  Tables& tables_;
  char* const buffers_;
  Meeting meeting_;
  u32 mapped_;  // a bit for each rank whose results the peers write
  u32 senders_, lead_ = 0;
  u32 depth_;  // the steps that the staging area holds
};

PEER_KERNEL(dispatch, Args) {
  __shared__ Tables tables;
  extern __shared__ __align__(128) char buffers[];
  for (u32 e = threadIdx.x; e < RANKS * shape_of(args).local; e += kThreads) tables.next[e] = 0;
  if (threadIdx.x < RANKS) tables.next_on[threadIdx.x] = tables.routed.value = 0;
  tables.flow.reset();
  __syncthreads();
  await_previous_kernel();
  Dispatch(args, tables, buffers).run();
}
