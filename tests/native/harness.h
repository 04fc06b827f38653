// What the stress programs share. Their ranks are threads, so that ThreadSanitizer sees all sides.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "wait.h"

#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))
#define RUN(...) (std::puts(#__VA_ARGS__), std::fflush(stdout), __VA_ARGS__)

using namespace unicomm;
using Bytes = std::vector<char>;

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::_Exit(1);
}

// A 32-bit counter changes sign at the first and wraps at the second.
constexpr uint64_t kEdges[] = {uint64_t{1} << 31, uint64_t{1} << 32};

// A group's memory. It is on the heap, where AddressSanitizer guards its ends.
class Memory {
 public:
  explicit Memory(size_t bytes) : data_(static_cast<char*>(operator new(bytes, kAlignment))) {
    std::memset(data_, 0, bytes);
  }
  Memory(const Memory&) = delete;
  ~Memory() { operator delete(data_, kAlignment); }
  char* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{4096};
  char* data_;
};

// The watch of a wait that must end.
inline Ranks patient(const Ranks&, double waited, const Ranks&) {
  CHECK(waited < 60);
  return {};
}

template <class Body>
void on_ranks(int size, Body body) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
  for (std::thread& thread : threads) thread.join();
}

inline void pause_for(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

template <class Condition>
void wait_until(Condition condition) {
  for (int waited = 0; !condition(); ++waited, pause_for(1)) CHECK(waited < 60000);
}

template <class Error, class Body>
bool throws(const std::string& part, Body body) {
  try {
    body();
  } catch (const Error& error) {
    return std::string(error.what()).find(part) != std::string::npos;
  }
  return false;
}

// Any rank can make any other's data, from the seed alone. Generating it anew would take most of
// the time under ThreadSanitizer, so each seed has its own place in one pool.
inline const char* noise_at(uint64_t seed) {
  constexpr size_t kPlaces = 1 << 16, kWords = kPlaces + (5 << 20) / sizeof(uint64_t);
  static const std::vector<uint64_t> pool = [] {
    std::vector<uint64_t> words(kWords);
    std::generate(words.begin(), words.end(), std::mt19937_64(1));
    return words;
  }();
  return reinterpret_cast<const char*>(&pool[seed * 7919 % kPlaces]);
}

inline Bytes noise(uint64_t seed, size_t bytes) { return {noise_at(seed), noise_at(seed) + bytes}; }
