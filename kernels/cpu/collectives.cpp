#include "collectives.h"

#include <sys/uio.h>

#include <random>

#include "seat.h"

namespace unicomm {
namespace {

constexpr size_t kLine = 64, kPage = 4096;
// A result this large would only push other data out of the cache, which a system call cannot
// avoid.
constexpr size_t kStreamingBytes = 4 << 20;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// So much in a step stays in a core's cache, and is still long beside the step's barrier.
constexpr size_t kStepBytes = 256 << 10;
// A step may be as many times longer as a rank has threads, up to this.
constexpr size_t kMostThreads = 8;

size_t share_bytes(int size) {
  return std::max<size_t>(round_up(kStepBytes / size, kLine), 32 << 10);
}

// The last term puts the cells in different sets of the cache.
size_t cell_bytes(int size) {
  const size_t widest = std::max(kMostThreads * kStepBytes / size, share_bytes(size));
  return round_up(widest, kPage) + 10 * kLine;
}

size_t manifest_bytes(int size) { return round_up((1 + size) * 2 * sizeof(uint64_t), kLine); }

size_t slot_bytes(int size) { return round_up(manifest_bytes(size) + kStepBytes, sizeof(Counter)); }

// How much of `total` lies in the window of `length` bytes that starts at `first`.
size_t clip(size_t total, size_t first, size_t length) {
  return first < total ? std::min(length, total - first) : 0;
}

}  // namespace

size_t Collectives::bytes(int size) {
  return size *
         (sizeof(Counter) + 2 * slot_bytes(size) + size * cell_bytes(size) + sizeof(uint32_t));
}

Collectives::Collectives(char* memory, int rank, int size, Watch watch)
    : memory_(memory),
      rank_(rank),
      size_(size),
      share_(share_bytes(size)),
      cell_bytes_(cell_bytes(size)),
      slot_bytes_(slot_bytes(size)),
      step_(counter(rank).value.load()),
      waiter_(std::move(watch)),
      math_(math()) {}

Counter& Collectives::counter(int rank) const { return reinterpret_cast<Counter*>(memory_)[rank]; }

// Set for good once the rank has left an exchange by an exception. The flags follow the cells.
std::atomic<uint32_t>& Collectives::departed(int rank) const {
  char* const flags = slot(size_, 0) + size_t(size_) * size_ * cell_bytes_;
  return reinterpret_cast<std::atomic<uint32_t>*>(flags)[rank];
}

char* Collectives::slot(int rank, uint32_t step) const {
  return memory_ + size_ * sizeof(Counter) + (2 * rank + step % 2) * slot_bytes_;
}

// The one that this rank holds. It has what the peer sent in this step, and takes what goes there
// in the next. The cells follow the slots.
char* Collectives::cell(int peer) const {
  const size_t index = step_ % 2 ? peer * size_ + rank_ : rank_ * size_ + peer;
  return slot(size_, 0) + index * cell_bytes_;
}

void Collectives::await_peers() const {
  waiter_.await(counter(rank_), 0, size_, step_,
                [&](int rank) -> Counter& { return counter(rank); });
}

void Collectives::all_reduce_one_shot(const Threads& threads, const char* x, char* out,
                                      size_t bytes, DType dtype, ReduceOp op) {
  const size_t share = std::min(bytes, share_);
  threads.split_with_meetings(share, kLine, share, [=](size_t first, size_t last, Seat& seat) {
    auto pass_on = [&] {
      publish();
      await_peers();
    };
    size_t done = 0;
    do {
      const size_t at = std::min(bytes, done + first), length = clip(bytes, at, last - first);
      for_peers([&](int peer) { std::copy_n(x + at, length, cell(peer) + first); });
      if (!seat.meet(pass_on)) return;
      const char* sources[kMaxRanks];
      for_peers([&](int peer) { sources[peer] = cell(peer) + first; });
      sources[rank_] = x + at;
      char* const target = out + at;
      math_.reduce(dtype, op, sources, size_, length, &target, 1);
    } while ((done += share) < bytes);
  });
}

// Of those that the ranks have put in their slots.
int Collectives::fewest_threads() const {
  int fewest = kMostThreads;
  for (int rank = 0; rank < size_; ++rank) fewest = std::clamp<int>(*incoming(rank), 1, fewest);
  return fewest;
}

// In each chunk, the peers' shares go out in one step, and their results come back in the same
// cells in the next. Each thread takes the same bytes [first, last) of every share.
void Collectives::all_reduce_two_shot(const Threads& threads, const char* x, char* out,
                                      size_t bytes, DType dtype, ReduceOp op) {
  const size_t widest = std::min(threads_ * share_, cell_bytes_ / kPage * kPage);
  const size_t chunks = std::max<size_t>(1, (bytes + size_ * widest - 1) / (size_ * widest));
  const size_t share = round_up((bytes + chunks * size_ - 1) / (chunks * size_), kLine);
  auto path = trial(kAllReduce, bytes);
  const bool streaming = path.bypass();
  struct Piece {
    size_t at, length;
  };
  auto piece = [=](size_t chunk, int rank, size_t first, size_t last) {
    const size_t at = std::min(bytes, (chunk * size_ + rank) * share + first);
    return Piece{at, clip(bytes, at, last - first)};
  };
  auto reduce = [=](size_t chunk, size_t first, size_t last) {
    const Piece mine = piece(chunk, rank_, first, last);
    const char* sources[kMaxRanks];
    char* targets[kMaxRanks];
    int count = 0;
    sources[rank_] = x + mine.at;
    targets[count++] = out + mine.at;
    for_peers([&](int peer) { sources[peer] = targets[count++] = cell(peer) + first; });
    math_.reduce(dtype, op, sources, size_, mine.length, targets, streaming ? 1 : count);
    while (streaming && --count > 0) copy_bytes(targets[count], targets[0], mine.length, true);
  };
  // Takes the results of the chunk before this one, if there is one, and sends this one's shares.
  auto swap = [=](size_t chunk, size_t first, size_t last) {
    for_peers([&](int peer) {
      if (chunk > 0) {
        const Piece result = piece(chunk - 1, peer, first, last);
        math_.fetch(cell(peer) + first, result.length, out + result.at);
      }
      const Piece theirs = piece(chunk, peer, first, last);
      copy_bytes(cell(peer) + first, x + theirs.at, theirs.length, streaming);
    });
  };

  // Ranks must cut alike, so the threads of a long call count from the next one on.
  bool is_uncounted = bytes > size_ * share_;
  threads.split_with_meetings(share, kLine, size_ * share,
                              [=, &path, &is_uncounted](size_t first, size_t last, Seat& seat) {
                                auto pass_on = [&] {
                                  const bool counts_threads = std::exchange(is_uncounted, false);
                                  if (counts_threads)
                                    *outgoing() = std::min<int>(seat.threads(), kMostThreads);
                                  publish();
                                  path.during([&] { await_peers(); });
                                  if (counts_threads) threads_ = fewest_threads();
                                };
                                swap(0, first, last);
                                for (size_t chunk = 0; chunk < chunks && seat.meet(pass_on);
                                     ++chunk) {
                                  reduce(chunk, first, last);
                                  if (!seat.meet(pass_on)) break;
                                  swap(chunk + 1, first, last);
                                }
                              });
  path.finish();
}

void Collectives::reduce_scatter(const Threads& threads, const std::vector<Operand>& input,
                                 char* out, DType dtype, ReduceOp op) {
  const Operand& x = input[0];
  const Region& mine = x.regions[rank_];
  size_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) longest = std::max(longest, x.regions[rank].bytes());
  auto path = trial(kReduceScatter, longest * size_);
  size_t done = 0;
  do {
    const size_t sent = clip(longest, done, share_), kept = clip(mine.bytes(), done, share_);
    threads.split(sent, kLine, (size_ - 1) * sent, [&](size_t first, size_t last) {
      auto stage = [&](int rank) {
        Stream(input, rank)
            .read(done + first, last - first, cell(rank) + first, rank != rank_ && path.bypass());
      };
      for_peers(stage);
      if (mine.rows > 1) stage(rank_);
    });
    publish();
    path.during([&] { await_peers(); });
    if (kept > 0)
      threads.split(kept, kLine, size_ * kept, [&](size_t first, size_t last) {
        const char* sources[kMaxRanks];
        for (int rank = 0; rank < size_; ++rank) sources[rank] = cell(rank) + first;
        if (mine.rows == 1) sources[rank_] = x.base + mine.offset + done + first;
        char* const target = out + done + first;
        math_.reduce(dtype, op, sources, size_, last - first, &target, 1);
      });
    done += share_;
  } while (done < longest);
  path.finish();
}

void Collectives::exchange(const Threads& threads, const std::vector<Operand>& sent,
                           const std::vector<Operand>& received) {
  try {
    exchange(threads, sent, received, !processes_.empty());
  } catch (...) {
    departed(rank_).exchange(1);  // the caller may now change memory that peers have yet to read
    throw;
  }
}

size_t Collectives::window(Manifest::Mode mode) const {
  return mode == Manifest::kShares ? share_ : kStepBytes;
}

uint64_t Collectives::steps_for(Manifest::Mode mode, uint64_t longest) const {
  if (mode == Manifest::kDirect || longest <= window(mode)) return 1;
  return (longest - 1) / window(mode) + 1;
}

// The mode and the steps of a peer's manifest. Each is read once, so what is checked is what is
// used. Too few steps would cut the message short, and too many would never end.
std::pair<Manifest::Mode, uint64_t> Collectives::checked_plan(int peer, size_t expected,
                                                              bool may_be_direct) const {
  const volatile Manifest& theirs = *reinterpret_cast<const Manifest*>(incoming(peer));
  const uint64_t length = theirs.to[rank_].length, steps = theirs.steps;
  const Manifest::Mode mode = theirs.mode;
  if (length != expected) throw LengthMismatch(peer, length, expected);
  if (mode > (may_be_direct ? Manifest::kDirect : Manifest::kOneCopy))
    throw CorruptMemory(peer, "copy mode", mode);
  if (steps != steps_for(mode, length)) {
    uint64_t longest = length;  // each of the other lengths is checked by its receiver
    for_peers([&](int rank) {
      if (rank != peer) longest = std::max(longest, uint64_t{theirs.to[rank].length});
    });
    if (steps != steps_for(mode, longest)) throw CorruptMemory(peer, "number of steps", steps);
  }
  return {mode, steps};
}

// Follows a direct read. It is a write, so that the read is ordered before the peer's departure.
void Collectives::require_present(int peer) const {
  if (departed(peer).fetch_or(0) == 0) return;
  // The peer takes no further step. Waiting for one lets the watch raise the root cause.
  waiter_.await(counter(rank_), peer, peer + 1, step_ + 2,
                [&](int rank) -> Counter& { return counter(rank); });
  throw std::runtime_error("rank " + std::to_string(peer) + " left during an exchange");
}

void Collectives::exchange(const Threads& threads, const std::vector<Operand>& sent,
                           const std::vector<Operand>& received, bool may_be_direct) {
  const size_t header = manifest_bytes(size_);
  const int next = (rank_ + 1) % size_;
  auto in_cell = [&](Manifest::Mode mode) { return mode == Manifest::kShares || size_ == 2; };

  Manifest& mine = *reinterpret_cast<Manifest*>(outgoing());
  bool one_copy = true;
  size_t longest = 0;
  bool direct = may_be_direct && sent.size() == 1 && sent[0].picks == nullptr;
  for_peers([&](int peer) {
    const size_t length = Stream(sent, peer).bytes();
    mine.to[peer] = {length, uint64_t(sent[0].base + sent[0].regions[peer].offset)};
    longest = std::max(longest, length);
    direct &= sent[0].regions[peer].rows == 1;
    for (const Operand& operand : sent) one_copy &= operand.regions[peer] == operand.regions[next];
  });
  auto path = trial(sent[0].regions[rank_] == sent[0].regions[next] ? kGather : kExchange, longest);
  direct &= path.bypass() && longest < kStreamingBytes && (size_ == 2 || !one_copy);
  const Manifest::Mode mode = mine.mode = direct     ? Manifest::kDirect
                                          : one_copy ? Manifest::kOneCopy
                                                     : Manifest::kShares;
  const size_t my_window = window(mode);
  const uint64_t my_steps = mine.steps = steps_for(mode, longest);

  const Stream own(received, rank_);
  const bool large = own.bytes() >= kStreamingBytes;
  Manifest::Mode modes[kMaxRanks];
  bool anyone_direct = direct;
  std::atomic<bool> reads_worked = true;
  for (uint64_t step = 0, steps = my_steps; step < steps; ++step) {
    const size_t done = step * my_window, staged = direct ? 0 : clip(longest, done, my_window);
    threads.split(
        staged, kLine, staged * (one_copy ? 1 : size_ - 1), [&](size_t first, size_t last) {
          for_peers([&](int peer) {
            if (one_copy && peer != next) return;
            char* const place = in_cell(mode) ? cell(peer) : outgoing() + header;
            Stream(sent, peer).read(done + first, last - first, place + first, path.bypass());
          });
        });
    publish();
    if (step < my_steps) {  // this rank's own part, while the others catch up
      const size_t kept = clip(own.bytes(), done, step + 1 < my_steps ? my_window : SIZE_MAX);
      threads.split(kept, kLine, kept, [&](size_t first, size_t last) {
        Stream(sent, rank_)
            .walk(done + first, done + last, [&](const char* from, size_t position, size_t length) {
              own.write(position, length, from, large);
            });
      });
    }
    path.during([&] { await_peers(); });
    if (step == 0 && size_ == 2)  // a short message's lines then arrive together with the manifest
      for (size_t at = 0; at < std::min(Stream(received, next).bytes(), kPage); at += kLine)
        __builtin_prefetch(cell(next) + at);
    size_t widest = 0, arrived = 0;
    auto length_from = [&](int peer) {
      const size_t length = modes[peer] == Manifest::kDirect ? 0 : window(modes[peer]);
      return clip(Stream(received, peer).bytes(), step * length, length);
    };
    for_peers([&](int peer) {
      if (step == 0) {
        const Stream to(received, peer);
        const auto [their_mode, their_steps] = checked_plan(peer, to.bytes(), may_be_direct);
        modes[peer] = their_mode;
        steps = std::max(steps, their_steps);
        if (their_mode == Manifest::kDirect) {
          anyone_direct = true;
          // Only the kernel follows this address, and it refuses one that the peer has not mapped.
          const auto address = reinterpret_cast<const Manifest*>(incoming(peer))->to[rank_].address;
          threads.split(to.bytes(), kPage, to.bytes(), [&](size_t first, size_t last) {
            if (!read_directly(peer, address, to, first, last)) reads_worked = false;
          });
          require_present(peer);
        }
      }
      const size_t length = length_from(peer);
      widest = std::max(widest, length);
      arrived += length;
    });
    threads.split(widest, kLine, arrived, [&](size_t first, size_t last) {
      for_peers([&](int peer) {
        const Stream to(received, peer);
        const char* const place = in_cell(modes[peer]) ? cell(peer) : incoming(peer) + header;
        if (const size_t length = clip(length_from(peer), first, last - first))
          to.write(step * window(modes[peer]) + first, length, place + first,
                   to.bytes() >= kStreamingBytes);
      });
    });
  }
  finish_streaming();
  // This also keeps a sender here until its memory has been read. Some memory, such as a driver's
  // pinned pages, cannot be.
  if (anyone_direct && !all_agree(reads_worked)) exchange(threads, sent, received, false);
  path.finish();
}

// Fills the bytes [first, last) of a stream that lies at `address` in the peer.
bool Collectives::read_directly(int peer, uint64_t address, const Stream& to, size_t first,
                                size_t last) const {
  constexpr size_t kMaxPieces = 1024, kMaxBytes = 1 << 30;  // of one system call
  iovec pieces[kMaxPieces];
  size_t count = 0, bytes = 0;
  bool worked = !processes_.empty();
  auto flush = [&] {
    const iovec remote{reinterpret_cast<void*>(address), bytes};
    worked =
        worked && size_t(process_vm_readv(processes_[peer], pieces, count, &remote, 1, 0)) == bytes;
    address += bytes;
    count = bytes = 0;
  };
  for (address += first; first < last; first += kMaxBytes) {
    to.walk(first, std::min(first + kMaxBytes, last), [&](char* piece, size_t, size_t length) {
      if (count == kMaxPieces) flush();
      pieces[count++] = {piece, length};
      bytes += length;
    });
    flush();
  }
  return worked;
}

bool Collectives::all_agree(bool mine) {
  *outgoing() = mine;
  publish();
  await_peers();
  for_peers([&](int peer) { mine &= *incoming(peer) != 0; });
  return mine;
}

void Collectives::enable_direct_reads() {
  // Ranks in different PID namespaces would give each other a stranger's number; hence the secret.
  struct Offer {
    uint64_t process, address, secret;
  };
  std::random_device random;
  const uint64_t secret = uint64_t(random()) << 32 | random();
  *reinterpret_cast<Offer*>(outgoing()) = {uint64_t(getpid()), uint64_t(&secret), secret};
  publish();
  await_peers();
  processes_.resize(size_);
  bool worked = true;
  for_peers([&](int peer) {
    const Offer offer = *reinterpret_cast<const Offer*>(incoming(peer));
    processes_[peer] = offer.process;
    uint64_t found = ~offer.secret;
    const Region region{0, 1, sizeof found, sizeof found};
    const std::vector<Operand> target{{reinterpret_cast<char*>(&found), &region, nullptr}};
    worked &= read_directly(peer, offer.address, Stream(target, 0), 0, sizeof found) &&
              found == offer.secret;
  });
  if (!all_agree(worked)) processes_.clear();
}

}  // namespace unicomm
