// The arguments of a combine and the terms of its sums, for both of its kernels.
//
// A term is a row of y or, with `presum`, the sum of a token's rows on one rank. With SLOT_ID, the
// type of its ids, this is the step collect_slots: the token's rank has the weights.
#pragma once

#include "moe.cuh"
#include "rows.cuh"

#ifdef SLOT_ID
constexpr bool kBySlot = true;
#else
constexpr bool kBySlot = false;
#define SLOT_ID int
#endif

struct Shape {
  u64 top_k, local, layout, width, weighted, biased, wide_bias, presum, keyed;
  u64 room_log2, send_vectors;  // of the decode kernel, with `room` rounded up
};

// How rows are cut into steps of the flow.
struct Steps {
  u64 parts, bytes;
};

struct Args {
  const char* y;
  int* route;
  const float* weights;
  const void* bias;
  const SLOT_ID* keys;  // with SLOT_ID, the ids that the weights belong to
  Stored* out;
  Lent lent;
  u64 tokens, room;
  struct {
    Steps in_place, staged;
    u64 buffer_bytes, lead, fits_cache;
  } flow;
  Shape shape;
  Peers peers;
};
DEFINE_SHAPE_OF_ARGS

// What lane k has read of slot k of one of this rank's tokens.
struct OwnSlot {
  int place = -1, id = -1, key = 0;
  float weight = 0;
};

// A lane's part in a sum.
struct Term {
  bool is_used, is_presummed;
  u32 owner, row;
  u32 order, count;  // its number in the order of summation, and the number of terms
  float weight;      // unless the experts' rank has it
};

class Terms {
 protected:
  INLINE explicit Terms(const Args& args)
      : args_(args), route_{args.route, args.room, args.tokens, shape_of(args).top_k} {}

  INLINE const Shape& shape() const { return shape_of(args_); }
  INLINE u32 rank() const { return args_.peers.rank; }
  INLINE u32 top_k() const { return shape().top_k; }
  INLINE u32 shift() const { return log2_up(top_k()); }
  INLINE bool by_rank() const { return shape().layout == kByRank; }
  INLINE u32 row_bytes() const { return shape().width * sizeof(Stored); }
  INLINE const char* row_of(const char* y, u32 row) const { return y + u64(row) * row_bytes(); }

  INLINE OwnSlot load_slot(u32 token) const {
    if (lane_id() >= top_k()) return {};
    const u32 slot = token * top_k() + lane_id();
    OwnSlot own{route_.place(rank(), token, lane_id()), route_.own_ids()[slot]};
    if (kBySlot || shape().keyed) {
      const i64 key = args_.keys[slot];
      own.key = key == int(key) ? int(key) : -1;
    }
    if (kBySlot) own.weight = args_.weights[slot];
    return own;
  }

  // How many of its token's lanes `terms` come before this one, by their keys and then lanes.
  INLINE u32 order_among(u32 terms, int key) const {
    u32 order = 0;
    const u32 first = lane_id() >> shift() << shift();
    for (u32 k = 0; k < top_k(); ++k) {
      const u32 lane = first + k;
      const int other = __shfl_sync(~0u, key, lane);
      order += (terms >> lane & 1) && (other < key || (other == key && lane < lane_id()));
    }
    return order;
  }

  INLINE Term term_of(const OwnSlot& slot) const {
    Term term{slot.place != -1, false};
    term.owner = term.is_used ? u32(slot.id) / u32(shape().local) : RANKS;
    term.row = route_.row_at(slot.place, by_rank());
    if (by_rank() || shape().presum) {
      // A token's slots with one owner make one term, and the first stands for it.
      const u32 mates = __match_any_sync(~0u, term.owner);
      const u32 owners = __reduce_or_sync(~0u, 1 << term.owner) & kRankLanes;
      term.is_used &= lowest(mates) == lane_id();
      term.is_presummed = shape().presum && __popc(mates) > 1;
      term.order = __popc(owners & lanes_below(term.owner));
      term.count = __popc(owners);
    } else {
      const u32 terms = __ballot_sync(~0u, term.is_used);
      term.order = order_among(terms, shape().keyed ? slot.key : slot.id);
      term.count = __popc(terms);
    }
    term.weight = kBySlot ? 0.0f : 1.0f;
    for (u32 k = 0; kBySlot && k < top_k(); ++k) {
      const float given = __shfl_sync(~0u, slot.weight, k);
      if (__shfl_sync(~0u, slot.key, k) == slot.id) term.weight += given;
    }
    return term;
  }

  // With `rounds`, a row that has no others on its rank becomes what that rank's sum would be.
  INLINE void add(Values<>& total, const Vec& vector, float weight, bool rounds) const {
    if (!kBySlot && !shape().weighted) return accumulate(kSum, total, unpack(vector));
    if (!rounds) return add_weighted(total, unpack(vector), weight);
    Values<> alone{};
    add_weighted(alone, unpack(vector), weight);
    accumulate(kSum, total, unpack(pack(alone)));
  }

  INLINE void write_sum(u32 token, u32 offset, Values<> total) const {
    const u64 row_start = token * shape().width;
    const u32 column = offset / sizeof(Stored);
    if (shape().biased)
      accumulate(kSum, total,
                 load_either(args_.bias, shape().wide_bias, row_start, column, shape().width));
    if (is_aligned(args_.out, row_bytes()))
      *reinterpret_cast<Vec*>(args_.out + row_start + column) = pack(total);
    else
      store_values(args_.out + row_start, column, shape().width, total);
  }

  INLINE void spoil_result() const { spoil(args_.out, args_.tokens * row_bytes()); }

  const Args& args_;
  const Route route_;
};
