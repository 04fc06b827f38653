// Python bindings of the shm backend and the CPU kernels. Pointers arrive as integers.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "collectives.h"
#include "mailbox.h"
#include "routing.h"

namespace nb = nanobind;
using namespace unicomm;

namespace {

// Converts to a pointer of whichever type the kernel takes.
struct Address {
  uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

template <class T>
auto from_python(FromPython<T> value) {
  if constexpr (std::is_pointer_v<T>)
    return Address{value};
  else
    return value;
}

template <class... Args>
auto bind(void (*kernel)(Args...)) {
  return [kernel](FromPython<Args>... args) {
    nb::gil_scoped_release unlocked;
    kernel(from_python<Args>(args)...);
  };
}

template <class Bound, class Engine, class... Args>
auto bind(void (Engine::*method)(Args...)) {
  return [method](Bound& self, FromPython<Args>... args) {
    nb::gil_scoped_release unlocked;
    (self.*method)(from_python<Args>(args)...);
  };
}

// An engine that keeps its mapping alive for as long as a call may run.
template <class Engine>
struct Mapped : Engine {
  Mapped(nb::ndarray<uint8_t> memory, int rank, int size, Watch watch)
      : Engine(checked(memory, rank, size), rank, size, std::move(watch)), memory(memory) {}

  static char* checked(nb::ndarray<uint8_t>& memory, int rank, int size) {
    if (rank < 0 || rank >= size) throw nb::index_error("no such rank");
    if (size > kMaxRanks || memory.size() < Engine::bytes(size))
      throw nb::value_error("the shared memory is too small for the group");
    return reinterpret_cast<char*>(memory.data());
  }

  nb::ndarray<uint8_t> memory;
};

template <class Engine>
auto bind_engine(nb::module_& module, const char* name) {
  return nb::class_<Mapped<Engine>>(module, name)
      .def(nb::init<nb::ndarray<uint8_t>, int, int, Watch>())
      .def("count_waits", [](Mapped<Engine>& self, uintptr_t at) { self.count_waits(Address{at}); })
      .def_static("nbytes", &Engine::bytes);
}

struct Addresses {
  const nb::args& all;
  Address operator[](size_t index) const {
    if (index >= all.size()) throw nb::index_error("too few addresses");
    return {nb::cast<uintptr_t>(all[index])};
  }
};

// A collective with everything but its tensors' addresses filled in.
struct Step {
  std::function<void(const Addresses&)> run;
};

// The regions of several tensors, converted once for a plan.
class Layout {
 public:
  // For each tensor: its place among the call's addresses, its row table's or -1, its regions.
  using Rows = std::vector<std::tuple<int, int, std::vector<std::array<size_t, 4>>>>;

  explicit Layout(const Rows& rows) {
    for (const auto& [tensor, picks, fields] : rows) {
      entries_.push_back({tensor, picks, {}});
      for (const auto& f : fields) entries_.back().regions.push_back({f[0], f[1], f[2], f[3]});
    }
  }

  const std::vector<Operand>& at(const Addresses& addresses) {
    operands_.clear();
    for (const Entry& entry : entries_)
      operands_.push_back({addresses[entry.tensor], entry.regions.data(),
                           entry.picks < 0 ? Address{0} : addresses[entry.picks]});
    return operands_;
  }

 private:
  struct Entry {
    int tensor, picks;
    std::vector<Region> regions;
  };
  std::vector<Entry> entries_;
  std::vector<Operand> operands_;
};

using Group = Mapped<Collectives>;

Step all_reduce(Group& group, Threads threads, bool one_shot, size_t bytes, DType dtype,
                ReduceOp op) {
  const auto method =
      one_shot ? &Collectives::all_reduce_one_shot : &Collectives::all_reduce_two_shot;
  return {[=, &group](const Addresses& addresses) {
    const Address x = addresses[0], out = addresses[1];
    nb::gil_scoped_release unlocked;
    (group.*method)(threads, x, out, bytes, dtype, op);
  }};
}

Step reduce_scatter(Group& group, Threads threads, const Layout::Rows& rows, DType dtype,
                    ReduceOp op) {
  return {[=, &group, layout = Layout(rows)](const Addresses& addresses) mutable {
    const auto& x = layout.at(addresses);
    const Address out = addresses[1];
    nb::gil_scoped_release unlocked;
    group.reduce_scatter(threads, x, out, dtype, op);
  }};
}

Step exchange(Group& group, Threads threads, const Layout::Rows& sent, const Layout::Rows& received,
              nb::callable on_mismatch) {
  return {[=, &group, from = Layout(sent), to = Layout(received)](const Addresses& all) mutable {
    const auto &sources = from.at(all), &targets = to.at(all);
    try {
      nb::gil_scoped_release unlocked;
      group.exchange(threads, sources, targets);
    } catch (const LengthMismatch& mismatch) {
      on_mismatch(mismatch.peer, mismatch.sent, mismatch.expected);
    }
  }};
}

void prefer_huge_pages(char* memory, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t head = -uintptr_t(memory) % kHugePage;
  if (bytes > head) madvise(memory + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void reduce_parts(const Threads& threads, DType dtype, ReduceOp op, const char* parts, int count,
                  size_t bytes, char* out) {
  threads.split(bytes, 64, count * bytes, [&](size_t first, size_t last) {
    std::vector<const char*> sources(count);
    for (int part = 0; part < count; ++part) sources[part] = parts + part * bytes + first;
    char* const target = out + first;
    math().reduce(dtype, op, sources.data(), count, last - first, &target, 1);
  });
}

void softmax_terms(const Threads& threads, DType dtype, const char* logits, const char* target,
                   const char* widths, size_t rank, size_t ranks, int64_t ignored, size_t rows,
                   size_t width, char* terms, int32_t* columns) {
  auto read = [](const char* array, size_t at) {
    int64_t value;
    std::memcpy(&value, array + at * sizeof value, sizeof value);
    return value;
  };
  uint64_t first_id = 0, vocabulary = 0;
  for (size_t each = 0; each < ranks; vocabulary += read(widths, each++))
    if (each == rank) first_id = vocabulary;
  for (size_t row = 0; row < rows; ++row)
    if (const int64_t id = read(target, row); id != ignored && uint64_t(id) >= vocabulary)
      throw std::out_of_range("target holds " + std::to_string(id) + ", which is no rank's class");
  math().softmax_terms(threads, dtype, logits, target, first_id, ignored, rows, width, terms,
                       columns);
}

void make_threads(Threads* place, std::array<uintptr_t, 4> functions, int most, bool may_grow,
                  pthread_t owner) {
  const Threads::OpenMp runtime{Address{functions[0]}, Address{functions[1]}, Address{functions[2]},
                                Address{functions[3]}};
  new (place) Threads(runtime, most, may_grow, owner);
}

}  // namespace

NB_MODULE(_engine, module) {
  nb::set_leak_warnings(false);  // groups may live until the process ends
  module.attr("simd") = math().name;

  nb::enum_<DType>(module, "DType")
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("float32", DType::float32)
      .value("float64", DType::float64)
      .value("int8", DType::int8)
      .value("uint8", DType::uint8)
      .value("int16", DType::int16)
      .value("uint16", DType::uint16)
      .value("int32", DType::int32)
      .value("uint32", DType::uint32)
      .value("int64", DType::int64)
      .value("uint64", DType::uint64);
  nb::enum_<ReduceOp>(module, "ReduceOp")
      .value("sum", ReduceOp::sum)
      .value("avg", ReduceOp::avg)
      .value("max", ReduceOp::max)
      .value("min", ReduceOp::min)
      .value("prod", ReduceOp::prod);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh);
  nb::class_<Step>(module, "Step").def("run", [](Step& self, nb::args all) { self.run({all}); });
  nb::class_<Threads>(module, "Threads").def(nb::init<>()).def("__init__", make_threads);
  nb::class_<Buckets>(module, "Buckets")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, bool>());

  bind_engine<Collectives>(module, "Collectives")
      .def(
          "enable_direct_reads", [](Group& group) { group.enable_direct_reads(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("all_reduce", all_reduce, nb::keep_alive<0, 1>())
      .def("reduce_scatter", reduce_scatter, nb::keep_alive<0, 1>())
      .def("exchange", exchange, nb::keep_alive<0, 1>());
  bind_engine<Mailbox>(module, "Mailbox")
      .def("write", bind<Mapped<Mailbox>>(&Mailbox::write))
      .def("read", bind<Mapped<Mailbox>>(&Mailbox::read));

  module.def("prefer_huge_pages", bind(prefer_huge_pages));
  module.def("reduce", bind(reduce_parts));
  module.def("sum_rows", bind(math().sum_rows));
  module.def("quantize", bind(math().quantize));
  module.def("dequantize", bind(math().dequantize));
  module.def("quantize_fp8", bind(math().quantize_fp8));
  module.def("dequantize_fp8", bind(math().dequantize_fp8));
  module.def("add_rmsnorm", bind(math().add_rmsnorm));
  module.def("rmsnorm_backward", bind(math().rmsnorm_backward));
  module.def("softmax_terms", bind(softmax_terms));
  module.def("merge_softmax_terms", bind(math().merge_softmax_terms));
  module.def("cross_entropy_backward", bind(math().cross_entropy_backward));
  module.def("merge_attention", bind(math().merge_attention));
  module.def("weigh_backward", bind(math().weigh_backward));
  module.def("activate", bind(math().activate));
  module.def("activate_backward", bind(math().activate_backward));
  module.def("plan_loans", bind(plan_loans));
  module.def("assign_slots", bind(assign_slots));
  module.def("narrow_ids", bind(narrow_ids));
  module.def("sort_ids", bind(sort_ids));
  module.def("take_rows", bind(take_rows));
}
