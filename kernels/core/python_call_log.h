// The call log as Python sees it: it owns its mapping, and its texts are bytes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "call_log.h"

namespace nb = nanobind;

namespace unicomm {

class PythonCallLog : public CallLog {
 public:
  PythonCallLog(nb::ndarray<uint8_t> memory, int rank, int size)
      : CallLog(checked(memory, size), rank, size), memory_(memory) {}

  bool enter(uint64_t fingerprint, const nb::bytes& text, uint64_t subject) {
    return CallLog::enter(fingerprint, {text.c_str(), text.size()}, subject);
  }

  nb::object entry(int rank, uint64_t call) const {
    const auto entry = CallLog::entry(rank, call);
    if (!entry) return nb::none();
    return nb::make_tuple(as_bytes(entry->text), entry->subject, entry->origin);
  }

  void report(const nb::bytes& text) { CallLog::report({text.c_str(), text.size()}); }

  nb::object failure() const {
    const auto text = CallLog::failure();
    return text ? as_bytes(*text) : nb::none();
  }

  // Gives up the mapping too. No method but `is_open` may follow.
  void close() {
    leave();
    memory_ = {};
  }

  bool is_open() const { return memory_.is_valid(); }

 private:
  static char* checked(nb::ndarray<uint8_t>& memory, int size) {
    if (memory.size() < bytes(size)) throw nb::value_error("the call log's memory is too small");
    return reinterpret_cast<char*>(memory.data());
  }

  static nb::object as_bytes(const std::string& text) {
    return nb::bytes(text.data(), text.size());
  }

  nb::ndarray<uint8_t> memory_;
};

}  // namespace unicomm
