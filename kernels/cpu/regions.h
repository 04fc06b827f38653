// The bytes that one rank exchanges with one peer, seen as a single stream.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "copying.h"

namespace unicomm {

// See unicomm.plugin.Region.
struct Region {
  size_t offset, rows, row_bytes, pitch;
  size_t bytes() const { return rows * row_bytes; }
  bool operator==(const Region& other) const { return !std::memcmp(this, &other, sizeof other); }
};

// A tensor and its region for each peer. With `picks`, regions name entries of that row table.
struct Operand {
  char* base;
  const Region* regions;
  const int32_t* picks;
};

class Stream {
 public:
  Stream(const std::vector<Operand>& operands, int peer) : operands_(operands), peer_(peer) {}

  size_t bytes() const {
    size_t total = 0;
    for (const Operand& operand : operands_) total += operand.regions[peer_].bytes();
    return total;
  }

  // Calls visit(address, position, length) for each run of memory in [first, last) of the stream.
  template <class Visit>
  void walk(size_t first, size_t last, Visit visit) const {
    size_t start = 0;
    for (const Operand& operand : operands_) {
      const Region& region = operand.regions[peer_];
      const size_t end = std::min(last, start + region.bytes());
      if (first < end) {
        size_t row = (first - start) / region.row_bytes,
               column = (first - start) % region.row_bytes;
        for (; first < end; ++row, column = 0) {
          const size_t length = std::min(region.row_bytes - column, end - first);
          if (operand.picks == nullptr)
            visit(operand.base + region.offset + row * region.pitch + column, first, length);
          else if (const int32_t pick = operand.picks[region.offset + row]; pick >= 0)
            visit(operand.base + pick * region.pitch + column, first, length);
          first += length;
        }
      }
      start += region.bytes();
    }
  }

  void read(size_t first, size_t length, char* to, bool streaming) const {
    walk(first, first + length, [&](const char* from, size_t position, size_t run) {
      copy_bytes(to + (position - first), from, run, streaming);
    });
  }

  void write(size_t first, size_t length, const char* from, bool streaming = false) const {
    walk(first, first + length, [&](char* to, size_t position, size_t run) {
      if (to != from + (position - first))
        copy_bytes(to, from + (position - first), run, streaming);
    });
  }

 private:
  const std::vector<Operand>& operands_;
  int peer_;
};

}  // namespace unicomm
