// The journal: every rank's recent calls, in memory that the whole group maps.
//
// A rank writes a call's fingerprint and then reads its peers'. Of any two ranks the later one
// therefore sees a disagreement before it has sent a byte, whichever backend each would have used.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "wait.h"

namespace nb = nanobind;

namespace unicomm {

constexpr uint64_t kEntries = 1024;
constexpr size_t kTextBytes = 240;
constexpr size_t kReportBytes = 16384;

// A stamp is one atomic word: the lap of the ring above the fingerprint.
constexpr int kFingerprintBits = 48;
constexpr uint64_t kFingerprintMask = (uint64_t{1} << kFingerprintBits) - 1;

struct Page {
  Counter arrivals;
  std::atomic<uint64_t> calls;
  std::atomic<bool> closed;
  alignas(128) std::atomic<uint64_t> stamps[kEntries];
  struct {
    uint64_t subject, origin;
    char text[kTextBytes];
  } entries[kEntries];
  char report[kReportBytes];
};

struct alignas(128) Header {
  std::atomic<uint32_t> reporter;  // one more than the first rank to report a failure
};

inline void write_text(char* to, size_t capacity, const nb::bytes& text) {
  const size_t length = std::min(text.size(), capacity - 1);
  std::memcpy(to, text.c_str(), length);
  to[length] = 0;
}

inline nb::bytes read_text(const char* from, size_t capacity) {
  return nb::bytes(from, strnlen(from, capacity));
}

class Journal {
 public:
  static size_t bytes(int size) { return sizeof(Header) + size * sizeof(Page); }

  Journal(nb::ndarray<uint8_t> memory, int rank, int size)
      : memory_(memory),
        header_(reinterpret_cast<Header*>(memory.data())),
        pages_(reinterpret_cast<Page*>(header_ + 1)),
        rank_(rank),
        size_(size) {
    if (memory.size() < bytes(size)) throw nb::value_error("the journal's memory is too small");
  }

  // The number of the call whose backward pass is running, or 0. It is part of each call's
  // identity: gradients of one shape would otherwise pair with any call that looks alike.
  uint64_t origin = 0;

  // Records the next call. False if the group has failed or a peer made another call.
  bool enter(uint64_t fingerprint, const nb::bytes& text, uint64_t subject) {
    if (header_->reporter.load(std::memory_order_relaxed) != 0) return false;
    // Chained, so that a disagreement still shows after its entry has been overwritten.
    chain_ = (chain_ ^ fingerprint ^ (subject << 17) ^ (origin << 32)) * 0x9E3779B97F4A7C15;
    chain_ ^= chain_ >> 29;
    Page& mine = pages_[rank_];
    const size_t entry = ++calls_ % kEntries;
    mine.entries[entry].subject = subject;
    mine.entries[entry].origin = origin;
    write_text(mine.entries[entry].text, kTextBytes, text);
    mine.calls.store(calls_, std::memory_order_release);
    mine.stamps[entry].store(lap(calls_) << kFingerprintBits | (chain_ & kFingerprintMask));
    return dissenter() < 0;
  }

  // A rank whose call with this rank's latest number is another one, or -1.
  int dissenter() const {
    const uint64_t mine = pages_[rank_].stamps[calls_ % kEntries].load(std::memory_order_relaxed);
    for (int peer = 0; peer < size_; ++peer) {
      const uint64_t difference = pages_[peer].stamps[calls_ % kEntries].load() ^ mine;
      if (difference != 0 && difference <= kFingerprintMask) return peer;
    }
    return -1;
  }

  void barrier(Watch watch) {
    pages_[rank_].arrivals.publish(++arrivals_);
    Waiter(size_, std::move(watch)).await(0, size_, arrivals_, [&](int rank) -> Counter& {
      return pages_[rank].arrivals;
    });
  }

  // Stands for every call so far. Ranks on different hosts compare it in their messages.
  uint64_t chain() const { return chain_; }

  uint64_t calls(int rank) const { return page(rank).calls.load(std::memory_order_acquire); }

  nb::object entry(int rank, uint64_t call) const {
    if (page(rank).stamps[call % kEntries].load() >> kFingerprintBits != lap(call))
      return nb::none();
    const auto& entry = page(rank).entries[call % kEntries];
    return nb::make_tuple(read_text(entry.text, kTextBytes), entry.subject, entry.origin);
  }

  // Only the first report counts, so that every rank names the same cause.
  void report(const nb::bytes& text) {
    uint32_t none = 0;
    if (header_->reporter.load() != none) return;
    write_text(pages_[rank_].report, kReportBytes, text);
    header_->reporter.compare_exchange_strong(none, rank_ + 1);
  }

  std::optional<nb::bytes> failure() const {
    const uint32_t reporter = header_->reporter.load();
    if (reporter == 0) return std::nullopt;
    return read_text(page(reporter - 1).report, kReportBytes);
  }

  // Gives up the mapping too. No other method may follow.
  void close() {
    pages_[rank_].closed.store(true);
    memory_ = {};
  }
  bool closed(int rank) const { return page(rank).closed.load(); }

 private:
  static uint64_t lap(uint64_t call) { return (call / kEntries + 1) & 0xFFFF; }

  const Page& page(int rank) const {
    if (rank < 0 || rank >= size_) throw nb::index_error("no such rank");
    return pages_[rank];
  }

  nb::ndarray<uint8_t> memory_;
  Header* header_;
  Page* pages_;
  int rank_, size_;
  uint64_t calls_ = 0, chain_ = 0;
  uint32_t arrivals_ = 0;
};

}  // namespace unicomm
