#include "collectives.h"

namespace unicomm {
namespace {

constexpr size_t kLine = 64;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Both slots stay in a core's cache, and a step is still long beside its barrier.
size_t share_bytes(int size) {
  return std::max<size_t>(
      round_up((size_t(getenv("SLOT") ? atol(getenv("SLOT")) : 256) << 10) / size, kLine),
      32 << 10);
}

// Leads the first slot of an exchange, where no rank knows what the others send each other.
struct Manifest {
  uint64_t steps;
  uint64_t one_copy;  // all peers get the same bytes, written once
  uint64_t lengths[kMaxRanks];

  static size_t bytes(int size) { return round_up((2 + size) * sizeof(uint64_t), kLine); }
};

size_t slot_bytes(int size, size_t share) {
  return round_up(Manifest::bytes(size) + size * share, sizeof(Counter));
}

// How much of `total` lies in the window of `length` bytes that starts at `first`.
size_t clip(size_t total, size_t first, size_t length) {
  return first < total ? std::min(length, total - first) : 0;
}

}  // namespace

size_t Collectives::bytes(int size) {
  return size * (sizeof(Counter) + 2 * slot_bytes(size, share_bytes(size)));
}

Collectives::Collectives(char* memory, int rank, int size, Watch watch)
    : memory_(memory),
      rank_(rank),
      size_(size),
      share_(share_bytes(size)),
      step_(counter(rank).value.load()),
      waiter_(size, std::move(watch)),
      math_(math()) {}

Counter& Collectives::counter(int rank) const { return reinterpret_cast<Counter*>(memory_)[rank]; }

char* Collectives::slot(int rank, uint32_t step) const {
  return memory_ + size_ * sizeof(Counter) + (2 * rank + step % 2) * slot_bytes(size_, share_);
}

void Collectives::await_peers() const {
  waiter_.await(0, size_, step_, [&](int rank) -> Counter& { return counter(rank); });
}

void Collectives::all_reduce_one_shot(const char* x, char* out, size_t bytes, DType dtype,
                                      ReduceOp op) {
  const char* sources[kMaxRanks];
  size_t first = 0;
  do {
    const size_t length = clip(bytes, first, size_ * share_);
    if (size_ > 1) std::copy_n(x + first, length, outgoing());
    publish();
    await_peers();
    for_peers([&](int peer) { sources[peer] = incoming(peer); });
    sources[rank_] = x + first;
    math_.reduce(dtype, op, sources, size_, length, out + first, nullptr);
    first += length;
  } while (first < bytes);
}

// A slot carries the peers' shares of one chunk and this rank's result for the chunk before it.
void Collectives::all_reduce_two_shot(const char* x, char* out, size_t bytes, DType dtype,
                                      ReduceOp op) {
  const char* sources[kMaxRanks];
  const size_t chunks = std::max<size_t>(1, (bytes + size_ * share_ - 1) / (size_ * share_));
  const size_t share = round_up((bytes + chunks * size_ - 1) / (chunks * size_), kLine);
  auto start = [&](size_t chunk, int rank) {
    return std::min(bytes, (chunk * size_ + rank) * share);
  };
  auto length = [&](size_t chunk, int rank) { return clip(bytes, start(chunk, rank), share); };
  for (size_t chunk = 0; chunk <= chunks; ++chunk) {
    for_peers([&](int peer) {
      std::copy_n(x + start(chunk, peer), length(chunk, peer), outgoing() + peer * share);
    });
    publish();
    await_peers();
    for_peers([&](int peer) { sources[peer] = incoming(peer) + rank_ * share; });
    sources[rank_] = x + start(chunk, rank_);
    math_.reduce(dtype, op, sources, size_, length(chunk, rank_), out + start(chunk, rank_),
                 outgoing() + rank_ * share);
    if (chunk == 0) continue;
    for_peers([&](int peer) {
      std::copy_n(incoming(peer) + peer * share, length(chunk - 1, peer),
                  out + start(chunk - 1, peer));
    });
  }
}

void Collectives::reduce_scatter(const std::vector<Operand>& input, char* out, DType dtype, ReduceOp op) {
  const char* sources[kMaxRanks];
  const Operand& x = input[0];
  const Region& mine = x.regions[rank_];
  size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) longest = std::max(longest, x.regions[rank].bytes());
  size_t first = 0;
  do {
    auto stage = [&](int rank) {
      Stream(input, rank).read(first, share_, outgoing() + rank * share_);
    };
    for_peers(stage);
    if (mine.rows > 1) stage(rank_);
    publish();
    await_peers();
    for (int rank = 0; rank < size_; ++rank) sources[rank] = incoming(rank) + rank_ * share_;
    if (const size_t length = clip(mine.bytes(), first, share_)) {
      if (mine.rows == 1) sources[rank_] = x.base + mine.offset + first;
      math_.reduce(dtype, op, sources, size_, length, out + first, nullptr);
    }
    first += share_;
  } while (first < longest);
}

void Collectives::exchange(const std::vector<Operand>& sent, const std::vector<Operand>& received) {
  const size_t header = Manifest::bytes(size_);
  const int next = (rank_ + 1) % size_;
  auto window = [&](bool one_copy) { return one_copy ? size_ * share_ : share_; };

  Manifest& mine = *reinterpret_cast<Manifest*>(outgoing());
  bool one_copy = true;
  size_t longest = 0;
  for_peers([&](int peer) {
    longest = std::max(longest, mine.lengths[peer] = Stream(sent, peer).bytes());
    for (const Operand& operand : sent) one_copy &= operand.regions[peer] == operand.regions[next];
  });
  const size_t my_window = window(one_copy);
  const uint64_t my_steps = std::max<size_t>(1, (longest + my_window - 1) / my_window);
  mine.steps = my_steps;
  mine.one_copy = one_copy;

  bool one_copy_from[kMaxRanks];
  uint64_t steps = my_steps;
  for (uint64_t step = 0; step < steps; ++step) {
    const size_t first = step * my_window;
    for_peers([&](int peer) {
      if (one_copy && peer != next) return;
      Stream(sent, peer).read(first, my_window, outgoing() + header + !one_copy * peer * share_);
    });
    publish();
    if (step < my_steps) {  // this rank's own part, while the others catch up
      const Stream to(received, rank_);
      Stream(sent, rank_)
          .walk(first, step + 1 < my_steps ? first + my_window : SIZE_MAX,
                [&](const char* from, size_t position, size_t length) {
                  to.write(position, length, from);
                });
    }
    await_peers();
    for_peers([&](int peer) {
      const Stream to(received, peer);
      if (step == 0) {
        const Manifest& theirs = *reinterpret_cast<const Manifest*>(incoming(peer));
        if (theirs.lengths[rank_] != to.bytes())
          throw LengthMismatch(peer, theirs.lengths[rank_], to.bytes());
        one_copy_from[peer] = theirs.one_copy;
        steps = std::max(steps, theirs.steps);
      }
      const size_t length = window(one_copy_from[peer]);
      to.write(step * length, length,
               incoming(peer) + header + !one_copy_from[peer] * rank_ * share_);
    });
  }
}

}  // namespace unicomm
