// Collectives over shared memory.
//
// Ranks move in steps. In a step each writes, publishes the step's number, waits for everyone's,
// and reads. Messages of any size stream through two kinds of place:
//
// - A pair of ranks has two cells, which they swap at every step. So a rank writes where it has
// just
//   read, and each cache line crosses between cores once in a step, where it would else cross
//   twice.
// - What all peers read goes in a rank's slot. Two slots alternate: a rank that starts to write
// step
//   n + 2 has seen everyone publish n + 1, so nobody still reads step n.
#pragma once

#include <stdexcept>

#include "arithmetic.h"
#include "regions.h"
#include "threads.h"
#include "wait.h"

namespace unicomm {

struct LengthMismatch : std::exception {
  int peer;
  uint64_t sent, expected;
  LengthMismatch(int peer, uint64_t sent, uint64_t expected)
      : peer(peer), sent(sent), expected(expected) {}
};

// Leads the first slot of an exchange, where no rank knows what the others send each other.
struct Manifest {
  enum Mode : uint64_t {
    kShares,   // each peer's bytes stream through its cell
    kOneCopy,  // all peers get the same bytes, which stream through one place
    kDirect,   // peers read the sender's own memory
  };
  uint64_t steps;
  Mode mode;
  struct {
    uint64_t length, address;
  } to[kMaxRanks];
};

class Collectives {
 public:
  static size_t bytes(int size);

  Collectives(char* memory, int rank, int size, Watch watch);
  void count_waits(std::atomic<uint64_t>* nanoseconds) { waiter_.count_in(nanoseconds); }

  // Every rank reduces the whole message: one step for each cell of data.
  void all_reduce_one_shot(const Threads&, const char* x, char* out, size_t bytes, DType, ReduceOp);
  // Every rank reduces its share and the others copy it: twice the steps, 1/W of the arithmetic.
  void all_reduce_two_shot(const Threads&, const char* x, char* out, size_t bytes, DType, ReduceOp);
  void reduce_scatter(const Threads&, const std::vector<Operand>& input, char* out, DType,
                      ReduceOp);
  // Throws LengthMismatch if a peer sends more or less than `received` has room for, and
  // CorruptMemory if its manifest is impossible.
  void exchange(const Threads&, const std::vector<Operand>& sent,
                const std::vector<Operand>& received);

  // Collective. Finds out whether the kernel lets all ranks read each other's private memory, which
  // saves large exchanges a copy. Containers and Yama often forbid it.
  void enable_direct_reads();

 private:
  friend struct Inspector;  // of tests/native
  enum Kind { kAllReduce, kReduceScatter, kGather, kExchange, kKinds };

  size_t window(Manifest::Mode) const;
  int fewest_threads() const;
  uint64_t steps_for(Manifest::Mode, uint64_t longest) const;
  std::pair<Manifest::Mode, uint64_t> checked_plan(int peer, size_t expected,
                                                   bool may_be_direct) const;
  void require_present(int peer) const;
  bool read_directly(int peer, uint64_t address, const Stream& to, size_t first, size_t last) const;
  bool all_agree(bool mine);
  void exchange(const Threads&, const std::vector<Operand>& sent,
                const std::vector<Operand>& received, bool may_be_direct);
  PathChoice::Trial trial(Kind kind, size_t bytes) {
    // A direct read pays from a smaller size than streaming stores do.
    const bool may_be_direct = kind >= kGather && !processes_.empty();
    const size_t least = may_be_direct ? 32 << 10 : 128 << 10;
    return {choices_[kind][63 - __builtin_clzll(bytes | 1)], bytes, least};
  }

  Counter& counter(int rank) const;
  std::atomic<uint32_t>& departed(int rank) const;
  char* slot(int rank, uint32_t step) const;
  char* cell(int peer) const;
  char* outgoing() const { return slot(rank_, step_ + 1); }
  const char* incoming(int peer) const { return slot(peer, step_); }
  void publish() {
    finish_streaming();
    counter(rank_).publish(++step_);
  }
  void await_peers() const;

  template <class Visit>
  void for_peers(Visit visit) const {
    for (int peer = rank_ + 1; peer < size_; ++peer) visit(peer);
    for (int peer = 0; peer < rank_; ++peer) visit(peer);
  }

  char* memory_;
  int rank_, size_;
  size_t share_;  // bytes of a cell that one thread uses
  size_t cell_bytes_, slot_bytes_;
  int threads_ = 1;  // the fewest that any rank had in the latest long all-reduce
  uint32_t step_;
  Waiter waiter_;
  const Math& math_;
  std::vector<pid_t> processes_;    // empty unless direct reads work
  PathChoice choices_[kKinds][64];  // by the size's power of two
};

}  // namespace unicomm
