// Point-to-point byte streams over shared memory: one ring for each ordered pair of ranks.
#pragma once

#include <cstddef>

#include "wait.h"

namespace unicomm {

class Mailbox {
 public:
  static size_t bytes(int size);

  Mailbox(char* memory, int rank, int size, Watch watch);
  void count_waits(std::atomic<uint64_t>* nanoseconds) { waiter_.count_in(nanoseconds); }

  // Returns once the last byte is in the ring, so a small message does not wait for its reader.
  void write(int peer, const char* data, size_t bytes);
  void read(int peer, char* data, size_t bytes);

 private:
  friend struct Inspector;  // of tests/native
  struct Ring {
    Counter written, consumed;
  };

  Ring& ring(int from, int to) const;
  template <class Copy>
  void stream(Ring&, Counter& mine, Counter& theirs, uint32_t lead, int peer, size_t bytes, Copy);

  char* memory_;
  int rank_, size_;
  uint32_t capacity_;
  Waiter waiter_;
};

}  // namespace unicomm
