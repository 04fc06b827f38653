#include "mailbox.h"

#include <algorithm>

namespace unicomm {
namespace {

// A power of two, so that positions stay right when the 32-bit counters wrap.
uint32_t ring_capacity(int size) {
  uint32_t capacity = 512 << 10;
  while (size_t{capacity} * size > 16 << 20) capacity /= 2;
  return capacity;
}

}  // namespace

size_t Mailbox::bytes(int size) { return (sizeof(Ring) + ring_capacity(size)) * size * size; }

Mailbox::Mailbox(char* memory, int rank, int size, Watch watch)
    : memory_(memory),
      rank_(rank),
      size_(size),
      capacity_(ring_capacity(size)),
      waiter_(std::move(watch)) {}

Mailbox::Ring& Mailbox::ring(int from, int to) const {
  return *reinterpret_cast<Ring*>(memory_ + (sizeof(Ring) + capacity_) * (from * size_ + to));
}

// Advances `mine` by `bytes`, never more than `lead` ahead of `theirs`.
template <class Copy>
void Mailbox::stream(Ring& ring, Counter& mine, Counter& theirs, uint32_t lead, int peer,
                     size_t bytes, Copy copy) {
  uint32_t position = mine.value.load(std::memory_order_relaxed);
  const uint32_t piece = capacity_ / 4;
  for (size_t done = 0; done < bytes;) {
    const uint32_t length = std::min<size_t>(bytes - done, piece - position % piece);
    waiter_.await(mine, peer, peer + 1, position + length - lead,
                  [&](int) -> Counter& { return theirs; });
    const uint32_t seen = theirs.value.load(std::memory_order_relaxed);
    if (seen + lead - position > capacity_) throw CorruptMemory(peer, "place in a mailbox", seen);
    copy(reinterpret_cast<char*>(&ring + 1) + position % capacity_, done, length);
    mine.publish(position += length);
    done += length;
  }
}

void Mailbox::write(int peer, const char* data, size_t bytes) {
  Ring& out = ring(rank_, peer);
  stream(out, out.written, out.consumed, capacity_, peer, bytes,
         [&](char* to, size_t done, size_t length) { std::copy_n(data + done, length, to); });
}

void Mailbox::read(int peer, char* data, size_t bytes) {
  Ring& in = ring(peer, rank_);
  stream(in, in.consumed, in.written, 0, peer, bytes,
         [&](char* from, size_t done, size_t length) { std::copy_n(from, length, data + done); });
}

}  // namespace unicomm
