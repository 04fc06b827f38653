// The call log: every rank's recent calls, in memory that the whole group maps.
//
// A rank writes a call's fingerprint and then reads its peers'. Of any two ranks the later one
// therefore sees a disagreement before it has sent a byte, whichever backend each would have used.
#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "wait.h"

namespace unicomm {

constexpr uint64_t kEntries = 1024;
constexpr size_t kTextBytes = 240;
constexpr size_t kReportBytes = 16384;

// A stamp is one atomic word: the lap of the ring above the fingerprint.
constexpr int kFingerprintBits = 48;
constexpr uint64_t kFingerprintMask = (uint64_t{1} << kFingerprintBits) - 1;
constexpr uint64_t kLaps = (1 << (64 - kFingerprintBits)) - 1;  // lap 0 is a blank stamp's

// Writes at most `capacity` bytes and returns how many. A longer text loses its middle.
inline size_t abridge(std::string_view text, char* to, size_t capacity) {
  if (text.size() <= capacity) return text.copy(to, text.size());
  constexpr std::string_view kGap = "...";
  auto inside_character = [&](size_t at) { return (text[at] & 0xC0) == 0x80; };  // of UTF-8
  size_t head = (capacity - kGap.size()) / 2, tail = text.size() - head;
  while (head > 0 && inside_character(head)) --head;
  while (tail < text.size() && inside_character(tail)) ++tail;
  size_t length = text.copy(to, head);
  length += kGap.copy(to + length, kGap.size());
  return length + text.copy(to + length, text.size() - tail, tail);
}

// A peer may have left out the terminator.
inline std::string read_text(const char* from, size_t capacity) {
  return {from, strnlen(from, capacity)};
}

struct Entry {
  std::string text;
  uint64_t subject, origin;
};

// A sequence lock: its rank may overwrite it while others read, and never waits for them. A reader
// that sees any new word also sees that `call` has changed.
struct SharedEntry {
  static constexpr size_t kWords = kTextBytes / sizeof(uint64_t);
  std::atomic<uint64_t> call;  // 0 during a write
  std::atomic<uint64_t> subject, origin, words[kWords];

  void write(uint64_t number, std::string_view text, uint64_t new_subject, uint64_t new_origin) {
    char padded[kTextBytes + sizeof(uint64_t)];
    const size_t length = abridge(text, padded, kTextBytes - 1);
    std::memset(padded + length, 0, sizeof(uint64_t));
    call.store(0, std::memory_order_relaxed);
    subject.store(new_subject, std::memory_order_release);
    origin.store(new_origin, std::memory_order_release);
    for (size_t index = 0; index <= length / sizeof(uint64_t); ++index) {
      uint64_t word;
      std::memcpy(&word, padded + index * sizeof word, sizeof word);
      words[index].store(word, std::memory_order_release);
    }
    call.store(number, std::memory_order_release);
  }

  std::optional<Entry> read(uint64_t number) const {
    if (number == 0 || call.load() != number) return std::nullopt;
    uint64_t text[kWords];
    std::copy_n(words, kWords, text);
    Entry entry{read_text(reinterpret_cast<char*>(text), kTextBytes), subject, origin};
    if (call.load() != number) return std::nullopt;
    return entry;
  }
};

struct Page {
  Counter arrivals;
  std::atomic<uint64_t> calls;
  std::atomic<bool> closed;
  // For a send and for a recv under way: one more than its peer. Only errors read these.
  alignas(128) std::atomic<uint32_t> partners[2];
  alignas(128) std::atomic<uint64_t> stamps[kEntries];
  std::atomic<uint64_t> milestones[kEntries];  // the first stamp of each lap
  SharedEntry entries[kEntries];
  char report[kReportBytes];
};

struct alignas(128) Header {
  std::atomic<uint32_t> reporter;  // one more than the first rank to report a failure
};

// One thread at a time makes calls: enter, dissenter, chain and barrier. Any may use the rest.
class CallLog {
 public:
  static size_t bytes(int size) { return sizeof(Header) + size * sizeof(Page); }

  CallLog(char* memory, int rank, int size)
      : header_(reinterpret_cast<Header*>(memory)),
        pages_(reinterpret_cast<Page*>(header_ + 1)),
        rank_(rank),
        size_(size),
        calls_(page(rank).calls.load()),
        arrivals_(page(rank).arrivals.value.load()) {}

  // The number of the call whose backward pass is running, or 0. It is part of each call's
  // identity: gradients of one shape would otherwise pair with any call that looks alike.
  uint64_t origin = 0;

  // Records the next call. False if the group has failed or a peer made another call.
  bool enter(uint64_t fingerprint, std::string_view text, uint64_t subject) {
    if (header_->reporter.load(std::memory_order_relaxed) != 0) return false;
    // Chained, so that a disagreement still shows after its entry has been overwritten. The
    // factors are odd, so that every bit of a call's number counts.
    chain_ ^= fingerprint ^ (subject * 0xBF58476D1CE4E5B9) ^ (origin * 0x94D049BB133111EB);
    chain_ *= 0x9E3779B97F4A7C15;
    chain_ ^= chain_ >> 29;
    Page& mine = pages_[rank_];
    const size_t entry = ++calls_ % kEntries;
    mine.entries[entry].write(calls_, text, subject, origin);
    mine.calls.store(calls_, std::memory_order_release);
    mine.stamps[entry].store(lap(calls_) << kFingerprintBits | (chain_ & kFingerprintMask));
    if (entry == 0) mine.milestones[calls_ / kEntries % kEntries].store(mine.stamps[0].load());
    return dissenter() < 0;
  }

  // A rank whose call with this rank's latest number is another one, or -1.
  int dissenter() const {
    const uint64_t mine = pages_[rank_].stamps[calls_ % kEntries].load(std::memory_order_relaxed);
    for (int peer = 0; peer < size_; ++peer) {
      const uint64_t theirs = pages_[peer].stamps[calls_ % kEntries].load();
      if (theirs == mine || (theirs ^ mine) > kFingerprintMask) continue;
      // Laps wrap, so a very old stamp can seem to be of this one.
      if (calls(peer) - calls_ < kLaps * kEntries) return peer;
    }
    return -1;
  }

  // Returns the last rank to arrive, and the seconds waited for it.
  std::pair<int, double> barrier(Watch watch) {
    pages_[rank_].arrivals.publish(++arrivals_);
    std::vector<std::atomic<uint64_t>> waited(size_);
    Waiter waiter(std::move(watch));
    waiter.count_in(waited.data());
    waiter.await(pages_[rank_].arrivals, 0, size_, arrivals_,
                 [&](int rank) -> Counter& { return pages_[rank].arrivals; });
    const auto last = std::max_element(waited.begin(), waited.end());
    return {last - waited.begin(), *last / 1e9};
  }

  // Stands for every call so far. Ranks on different hosts compare it in their messages.
  uint64_t chain() const { return chain_; }

  // Stands for this rank's calls up to that one. It is 0 unless the call is among the latest
  // kEntries, or among the latest kEntries multiples of that.
  uint64_t digest(uint64_t call) const {
    const Page& mine = pages_[rank_];
    const size_t entry = call % kEntries;
    const auto& stamp = entry ? mine.stamps[entry] : mine.milestones[call / kEntries % kEntries];
    const uint64_t found = stamp.load();
    return found >> kFingerprintBits == lap(call) ? found : 0;
  }

  uint64_t calls(int rank) const { return page(rank).calls.load(std::memory_order_acquire); }

  // Empty if the call is still to come, or has been overwritten.
  std::optional<Entry> entry(int rank, uint64_t call) const {
    return page(rank).entries[call % kEntries].read(call);
  }

  // Of several threads' messages in one direction, the latest is shown.
  void begin_message(size_t direction, uint32_t peer) {
    pages_[rank_].partners[direction % 2].store(peer + 1, std::memory_order_relaxed);
  }
  void end_message(size_t direction, uint32_t peer) {
    uint32_t shown = peer + 1;
    pages_[rank_].partners[direction % 2].compare_exchange_strong(shown, 0);
  }
  // -1 if the rank is in no such message.
  int64_t partner(int rank, size_t direction) const {
    return int64_t{page(rank).partners[direction % 2].load()} - 1;
  }

  // Only the first report counts, so that every rank names the same cause.
  void report(std::string_view text) {
    const std::lock_guard<std::mutex> lock(reporting_);
    uint32_t none = 0;
    if (header_->reporter.load() != none) return;
    char* const to = pages_[rank_].report;
    to[abridge(text, to, kReportBytes - 1)] = 0;
    header_->reporter.compare_exchange_strong(none, rank_ + 1);
  }

  std::optional<std::string> failure() const {
    const uint32_t reporter = header_->reporter.load();
    if (reporter == 0) return std::nullopt;
    if (reporter > uint32_t(size_))
      throw std::runtime_error("the group's shared memory is corrupt: it names rank " +
                               std::to_string(reporter - 1) + " as the first to fail");
    return read_text(pages_[reporter - 1].report, kReportBytes);
  }

  void leave() { pages_[rank_].closed.store(true); }
  bool closed(int rank) const { return page(rank).closed.load(); }

 private:
  static uint64_t lap(uint64_t call) { return call / kEntries % kLaps + 1; }

  const Page& page(int rank) const {
    if (rank < 0 || rank >= size_) throw std::out_of_range("no such rank");
    return pages_[rank];
  }

  Header* header_;
  Page* pages_;
  int rank_, size_;
  uint64_t calls_, chain_ = 0;
  uint32_t arrivals_;
  std::mutex reporting_;  // a rank's threads share one page
};

}  // namespace unicomm
