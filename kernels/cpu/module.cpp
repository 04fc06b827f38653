// Python bindings of the shm backend and the CPU kernels. Pointers arrive as integers.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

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
      : Engine(checked(memory, size), rank, size, std::move(watch)), memory(memory) {}

  static char* checked(nb::ndarray<uint8_t>& memory, int size) {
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
      .def_static("nbytes", &Engine::bytes);
}

// The regions of several tensors, converted once for a plan.
struct Layout {
  // For each tensor: its place among the call's pointers, its row table's or -1, its regions.
  using Row = std::tuple<int, int, std::vector<std::array<size_t, 4>>>;

  explicit Layout(const std::vector<Row>& rows) {
    for (const auto& [tensor, picks, fields] : rows) {
      entries.push_back({tensor, picks, {}});
      for (const auto& f : fields) entries.back().regions.push_back({f[0], f[1], f[2], f[3]});
    }
  }

  std::vector<Operand> at(const std::vector<uintptr_t>& pointers) const {
    std::vector<Operand> operands;
    operands.reserve(entries.size());
    for (const Entry& entry : entries)
      operands.push_back({Address{pointers.at(entry.tensor)}, entry.regions.data(),
                          Address{entry.picks < 0 ? 0 : pointers.at(entry.picks)}});
    return operands;
  }

  struct Entry {
    int tensor, picks;
    std::vector<Region> regions;
  };
  std::vector<Entry> entries;
};

void reduce_parts(DType dtype, ReduceOp op, const char* parts, int count, size_t bytes, char* out) {
  std::vector<const char*> sources(count);
  for (int part = 0; part < count; ++part) sources[part] = parts + part * bytes;
  math().reduce(dtype, op, sources.data(), count, bytes, out, nullptr);
}

}  // namespace

NB_MODULE(_native, module) {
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
  nb::class_<Layout>(module, "Layout").def(nb::init<const std::vector<Layout::Row>&>());
  nb::class_<Buckets>(module, "Buckets")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, bool>());

  using Group = Mapped<Collectives>;
  bind_engine<Collectives>(module, "Collectives")
      .def("all_reduce_one_shot", bind<Group>(&Collectives::all_reduce_one_shot))
      .def("all_reduce_two_shot", bind<Group>(&Collectives::all_reduce_two_shot))
      .def(
          "reduce_scatter",
          [](Group& self, const Layout& layout, uintptr_t x, uintptr_t out, DType dtype,
             ReduceOp op) { self.reduce_scatter(layout.at({x})[0], Address{out}, dtype, op); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("exchange",
           [](Group& self, const Layout& sent, const std::vector<uintptr_t>& inputs,
              const Layout& received, const std::vector<uintptr_t>& outputs) -> nb::object {
             try {
               nb::gil_scoped_release unlocked;
               self.exchange(sent.at(inputs), received.at(outputs));
             } catch (const LengthMismatch& mismatch) {
               return nb::make_tuple(mismatch.peer, mismatch.sent, mismatch.expected);
             }
             return nb::none();
           });
  bind_engine<Mailbox>(module, "Mailbox")
      .def("write", bind<Mapped<Mailbox>>(&Mailbox::write))
      .def("read", bind<Mapped<Mailbox>>(&Mailbox::read));

  module.def("reduce", bind(reduce_parts));
  module.def("sum_rows", bind(math().sum_rows));
  module.def("quantize", bind(math().quantize));
  module.def("dequantize", bind(math().dequantize));
  module.def("add_rmsnorm", bind(math().add_rmsnorm));
  module.def("merge_attention", bind(math().merge_attention));
  module.def("narrow_ids", bind(narrow_ids));
  module.def("sort_ids", bind(sort_ids));
  module.def("take_rows", bind(take_rows));
}
