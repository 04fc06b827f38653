// Combine. A step is a part of a token's row, and the token's rank reads its terms where they lie.
// The experts' rank produces only what cannot be read there: weights, sums under `presum`, and the
// rows of a y that is not mapped. It writes those to a ring in the staging area of the token's
// rank.

#include "moe_flow.cuh"
#include "moe_terms.cuh"

// The workers that produce: where they have rows to move, and where they have only weights.
constexpr u32 kRowProducers = ROW_PRODUCERS, kWeightProducers = 4;

enum { kAddressColumns = 0, kSizeColumns = 2 };

struct Tables {
  FlowState flow;
  const char* y[RANKS];  // null where it is not mapped
  u32 tokens[RANKS], blocks[RANKS];
  float weights[kWorkers][32];  // in the order of summation
  u64 barriers[kWorkers];
};

class Combine : Terms {
 public:
  INLINE Combine(const Args& args, Tables& tables, char* buffers)
      : Terms(args), tables_(tables), buffers_(buffers), meeting_(args.peers) {}

  INLINE void run() {
    const bool greets = !meeting_.has_failed();
    greet();
    if (!__syncthreads_or(meeting_.has_failed())) {
      meeting_.count_launch();
      admit_next_kernel();
      move_rows();
    }
    if (meeting_.ends_in_failure() && (greets || blockIdx.x == 0)) spoil_result();
  }

 private:
  // The kernels that wrote y have ended, and peers read it past L1. So no fence is needed.
  INLINE void greet() {
    const u32 peer = lane_id() % RANKS;
    if (warp_id() < kWorkers) return guess_first_term();
    if (blockIdx.x == 0 && warp_id() == kWorkers) {
      const u64 seen_at = args_.y ? args_.lent.seen_by(peer) : 1;  // no row, and so none to stage
      const u64 said = __all_sync(~0u, seen_at != 0) ? seen_at : 0;
      if (lane_id() < RANKS) {
        meeting_.say(peer, kSizeColumns, args_.tokens, gridDim.x);
        meeting_.say(peer, kAddressColumns, said, said >> 32);
      }
    }
    if (lane_id() >= RANKS) return;
    if (warp_id() == kWorkers) {
      const uint2 sizes = meeting_.hear_pair(peer, kSizeColumns);
      tables_.tokens[peer] = min(u64(sizes.x), args_.room);
      tables_.blocks[peer] = sizes.y;
    } else {
      const uint2 address = meeting_.hear_first();
      order_bulk_copies();
      tables_.y[peer] = reinterpret_cast<const char*>(u64(address.y) << 32 | address.x);
    }
  }

  // While the ranks meet, a worker prepares the step that it gets if all is mapped and alike.
  INLINE void guess_first_term() {
    const Share share(args_.tokens, gridDim.x);
    const u32 step = warp_id() - (shape().weighted ? kWeightProducers : 0);
    const u32 token = step / u32(args_.flow.in_place.parts);
    if (shape().presum || token >= share.count) return;
    guessed_token_ = share.first + token;
    guessed_term_ = term_of(load_slot(guessed_token_));
  }

  INLINE void move_rows() {
    const u32 peer = lane_id() % RANKS;
    const u32 blocks = __reduce_min_sync(~0u, tables_.blocks[peer]);
    if (blockIdx.x >= blocks) return;
    share_ = Share(tables_.tokens[peer], blocks);
    const bool stages = shape().presum || __any_sync(~0u, RANKS > 1 && !tables_.y[peer]);
    producers_ = stages ? kRowProducers : shape().weighted ? kWeightProducers : 0;
    steps_ = stages ? args_.flow.staged : args_.flow.in_place;
    const Flow flow(meeting_, tables_.flow, blocks, producers_,
                    stages && !args_.flow.fits_cache ? Flow::kDiscarded : Flow::kReturned);
    depth_ = kNoteSlots >> shift();
    if (stages)
      depth_ = min(min(depth_, flow.lead(args_.flow.lead)),
                   flow.stage_bytes() / (max(top_k(), 1u) * u32(steps_.bytes)));
    if (warp_id() >= kWorkers) return flow.talk(stages ? 0 : producers_, stages);
    WarpBuffer buffer(buffers_ + warp_id() * args_.flow.buffer_bytes, &tables_.barriers[warp_id()]);
    warp_id() < producers_ ? produce(flow, buffer) : consume(flow, buffer);
  }

  INLINE u32 parts() const { return steps_.parts; }
  INLINE Columns columns_of(u32 step) const {
    return Columns(step % parts(), steps_.bytes, row_bytes());
  }
  INLINE char* staged(const Flow& flow, u32 reader, u32 step, u32 k) const {
    return flow.stage(reader) + (step % depth_ * top_k() + k) * u32(steps_.bytes);
  }
  INLINE float* noted_weight(const Flow& flow, u32 reader, u32 step, u32 k) const {
    return reinterpret_cast<float*>(flow.notes(reader, 0)) + (step % depth_ << shift()) + k;
  }

  INLINE void produce(const Flow& flow, WarpBuffer& buffer) const {
    const u32 steps = __reduce_max_sync(~0u, share_.count) * parts();
    for (u32 step = warp_id(); step < steps; step += producers_) {
      flow.reach(step);
      int place = place_in(0, step);
      if (!flow.await_room(step, depth_)) return;
      for (u32 base = 0; base < RANKS << shift(); base += 32) {
        const int next = place_in(base + 32, step);
        offer(flow, buffer, step, Slot(base + lane_id(), top_k()), place);
        place = next;
      }
    }
    flow.reach(Flow::kEnd);
  }

  // A producer's lanes have the slots of one token of each rank. Each rank starts with another
  // peer, to use all links at once.
  INLINE u32 reader_of(const Slot& slot) const { return (rank() + 1 + slot.token) % RANKS; }
  INLINE int place_in(u32 base, u32 step) const {
    const Slot slot(base + lane_id(), top_k());
    const u32 reader = reader_of(slot), token = step / parts();
    const u32 first = __shfl_sync(~0u, share_.first, reader);
    const u32 count = __shfl_sync(~0u, share_.count, reader);
    const bool exists = slot.token < RANKS && slot.k < top_k() && token < count;
    return exists ? route_.place(reader, first + token, slot.k) : -1;
  }

  INLINE void offer(const Flow& flow, WarpBuffer& buffer, u32 step, const Slot& slot,
                    int place) const {
    const u32 reader = reader_of(slot), row = route_.row_at(max(place, 0), by_rank());
    const u32 mates = __ballot_sync(~0u, place >= 0) & slot.token_lanes();
    const bool leads = place >= 0 && lowest(mates) == lane_id();
    const bool is_presummed = shape().presum && __popc(mates) > 1;
    const bool is_term = by_rank() ? leads : place >= 0 && !is_presummed;
    const float weight = place >= 0 && shape().weighted ? args_.weights[row] : 1.0f;
    const Columns columns = columns_of(step);
    const char* const from = row_of(args_.y, row) + columns.begin;
    char* const to = staged(flow, reader, step, slot.k);

    const bool is_copied = is_term && reader != rank() && !tables_.y[rank()];
    copy_for_lanes(from, columns.length(), to, __ballot_sync(~0u, is_copied), Keep(false),
                   Keep(true));
    for (u32 rest = __ballot_sync(~0u, leads && is_presummed); rest; rest &= rest - 1) {
      const u32 lanes = __shfl_sync(~0u, mates, lowest(rest));
      char* const sums = pointer_of_lane(to, lowest(rest));
      // Rows lie in the order of their experts.
      const Term term{bool(lanes >> lane_id() & 1), false, 0, 0, order_among(lanes, row),
                      u32(__popc(lanes)),           weight};
      sum(buffer, term, from, columns.length(), false, [&](u32 offset, const Values<>& total) {
        *reinterpret_cast<Vec*>(sums + offset) = pack(total);
      });
    }
    if (is_term && shape().weighted) *noted_weight(flow, reader, step, slot.k) = weight;
  }

  INLINE void consume(const Flow& flow, WarpBuffer& buffer) const {
    const u32 first = __shfl_sync(~0u, share_.first, rank());
    const u32 steps = __shfl_sync(~0u, share_.count, rank()) * parts();
    const u32 consumers = kWorkers - producers_;
    auto slot_of = [&](u32 step) {
      return step < steps ? load_slot(first + step / parts()) : OwnSlot{};
    };
    u32 step = warp_id() - producers_;
    if (step >= steps) return flow.reach(Flow::kEnd);
    Term term = first + step / parts() == guessed_token_ ? guessed_term_ : term_of(slot_of(step));
    for (; step < steps; step += consumers) {
      const OwnSlot next = slot_of(step + consumers);
      if (producers_) {
        flow.reach(step);
        if (!flow.await_produced(step)) return;
      }
      const Columns columns = columns_of(step);
      const char* y = term.owner == rank() ? args_.y : tables_.y[term.owner % RANKS];
      const bool is_staged = term.is_used && (term.is_presummed || !y);
      const char* const from =
          is_staged ? staged(flow, rank(), step, lane_id()) : row_of(y, term.row) + columns.begin;
      if (shape().weighted && term.is_used && !term.is_presummed)
        term.weight = __ldcg(noted_weight(flow, rank(), step, lane_id()));
      sum(buffer, term, from, columns.length(), shape().presum,
          [&](u32 offset, const Values<>& total) {
            write_sum(first + step / parts(), columns.begin + offset, total);
          });
      // Otherwise L2 would write the staged rows to memory, though nobody reads them again.
      for (u32 rest = __ballot_sync(~0u, is_staged && !args_.flow.fits_cache); rest;
           rest &= rest - 1) {
        const char* const lines = pointer_of_lane(from, lowest(rest));
        for (u32 at = lane_id() * kLineBytes; at < columns.length(); at += 32 * kLineBytes)
          discard_line(lines + at);
      }
      if (step + consumers < steps) term = term_of(next);
    }
    flow.reach(Flow::kEnd);
  }

  // Adds `bytes` from each term's `from`, and calls finish(offset, total) for each vector.
  template <class Finish>
  INLINE void sum(WarpBuffer& buffer, const Term& term, const char* from, u32 bytes, bool rounds,
                  Finish finish) const {
    // As much of each term as the buffer holds, in whole vectors for all lanes if it holds one.
    const u32 room = u32(args_.flow.buffer_bytes) / max(term.count, 1u);
    const u32 piece = room & -(room < kWarpBytes ? u32(sizeof(Vec)) : kWarpBytes);
    float* const weights = tables_.weights[warp_id()];
    for (u32 begin = 0; begin < bytes; begin += piece) {
      const u32 length = min(piece, bytes - begin);
      buffer.load(term.order * piece, from + begin, term.is_used ? length : 0,
                  Keep(producers_ != kRowProducers));
      if (begin == 0 && term.is_used) weights[term.order] = term.weight;
      buffer.await_loads();
      for (u32 at = lane_id() * sizeof(Vec); at < length; at += 2 * kWarpBytes) {
        const bool has_second = at + kWarpBytes < length;
        const char* vectors = buffer.at(at);
        const u32 second = has_second ? kWarpBytes : 0;
        Values<> totals[2] = {};
#pragma unroll 2
        for (u32 i = 0; i < term.count; ++i, vectors += piece) {
          add(totals[0], *reinterpret_cast<const Vec*>(vectors), weights[i], rounds);
          add(totals[1], *reinterpret_cast<const Vec*>(vectors + second), weights[i], rounds);
        }
        finish(begin + at, totals[0]);
        if (has_second) finish(begin + at + kWarpBytes, totals[1]);
      }
      __syncwarp();
    }
  }

  Tables& tables_;
  char* const buffers_;
  Meeting meeting_;
  Share share_;  // on lane p, that of rank p
  Steps steps_;
  u32 guessed_token_ = ~0u;
  Term guessed_term_{};
  u32 producers_;
  u32 depth_;  // the steps that the ring holds
};

PEER_KERNEL(combine, Args) {
  __shared__ Tables tables;
  extern __shared__ __align__(128) char buffers[];
  tables.flow.reset();
  await_previous_kernel();
  Combine(args, tables, buffers).run();
}
