#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "arithmetic.h"

namespace unicomm {
namespace {

// As unicomm/_system/settings.py reads a choice: without the spaces around it, and in any case.
std::string setting(const char* name) {
  const char* const typed = std::getenv(name);
  const char* const spaces = " \t\n\v\f\r";
  std::string text = typed ? typed : "";
  text.erase(text.find_last_not_of(spaces) + 1);
  text.erase(0, text.find_first_not_of(spaces));
  for (char& letter : text) letter = char(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

const Math& choose() {
  std::vector<const Math*> usable{&portable_math};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"))
    usable.push_back(&avx2_math);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq"))
    usable.push_back(&avx512_math);
#endif
  const std::string wanted = setting("UNICOMM_SIMD");
  if (wanted.empty()) return *usable.back();
  std::string names;
  for (const Math* table : usable) {
    if (wanted == table->name) return *table;
    names += std::string(" ") + table->name;
  }
  throw std::invalid_argument("UNICOMM_SIMD=" + wanted + " is not one that this CPU runs:" + names);
}

}  // namespace

const Math& math() {
  static const Math& chosen = choose();
  return chosen;
}

}  // namespace unicomm
