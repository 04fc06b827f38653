// Python bindings of the core: the call log, the turn, the fast path and its started calls.

#include "exit.h"
#include "starter.h"

using namespace unicomm;

namespace {

// A step for `Turn` that calls a Python function.
auto calling(Turn& turn, nb::handle function, const nb::args& args) {
  return [&turn, function, &args] {
    turn.note_frame();
    return function(*args);
  };
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // groups may live until the process ends
  module.def("fail_at_exit", fail_at_exit);
  module.def("note_failing_exits", note_failing_exits);

  nb::class_<PythonCallLog>(module, "CallLog")
      .def(nb::init<nb::ndarray<uint8_t>, int, int>())
      .def_static("nbytes", &PythonCallLog::bytes)
      .def_rw("origin", &PythonCallLog::origin)
      .def("enter", &PythonCallLog::enter)
      .def("dissenter", &PythonCallLog::dissenter)
      .def("barrier", &PythonCallLog::barrier, nb::call_guard<nb::gil_scoped_release>())
      .def("chain", &PythonCallLog::chain)
      .def("digest", &PythonCallLog::digest)
      .def("calls", &PythonCallLog::calls)
      .def("entry", &PythonCallLog::entry)
      .def("begin_message", &PythonCallLog::begin_message)
      .def("end_message", &PythonCallLog::end_message)
      .def("partner", &PythonCallLog::partner)
      .def("report", &PythonCallLog::report)
      .def("failure", &PythonCallLog::failure)
      .def("leave", &PythonCallLog::leave)
      .def("close", &PythonCallLog::close)
      .def("closed", &PythonCallLog::closed);

  nb::class_<Turn>(module, "Turn")
      .def(nb::init<nb::object, nb::object, nb::object, nb::bytes>())
      .def_prop_ro("is_mine", &Turn::is_mine)
      .def_prop_ro("is_wanted", &Turn::is_wanted)
      .def("take", [](Turn& self, nb::handle op, nb::handle step,
                      nb::args args) { return self.take(op, calling(self, step, args)); })
      .def("take_settled",
           [](Turn& self, nb::handle op, nb::handle step, nb::args args) {
             return self.take(op, calling(self, step, args), false);
           })
      .def("take_if_free",
           [](Turn& self, nb::handle op, nb::handle step, nb::args args) {
             return self.take_if_free(op, calling(self, step, args));
           })
      .def(
          "hold",
          [](Turn& self, nb::handle step, double seconds) { return self.hold(seconds, step); },
          nb::arg(), nb::arg() = Turn::kForEver)
      .def("settle", &Turn::settle)
      .def("set_backlog", &Turn::set_backlog)
      .def("end", &Turn::end);

  nb::class_<FastPath>(module, "FastPath")
      .def(nb::init<nb::object, nb::object>())
      .def(
          "add",
          [](FastPath& self, nb::handle op, nb::tuple args, nb::handle out, size_t inputs,
             nb::tuple entry) {
            self.add(op, args, out, inputs,
                     {nb::cast<uint64_t>(entry[0]), nb::cast<nb::bytes>(entry[1]),
                      nb::cast<bool>(entry[2]), entry[3], entry[4], entry[5], entry[6], entry[7],
                      entry[8], entry[9], nb::cast<nb::tuple>(entry[10]), nb::cast<bool>(entry[11]),
                      entry[12], reinterpret_cast<uint64_t*>(nb::cast<uintptr_t>(entry[13])),
                      nb::cast<uint64_t>(entry[14]), entry[15], entry[16], entry[17]});
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("knows", &FastPath::knows, nb::arg(), nb::arg(), nb::arg().none())
      .def("add_type_of", &FastPath::add_type_of)
      .def_ro("lacks_entry", &FastPath::lacks_entry)
      .def_ro("lacks_family", &FastPath::lacks_family)
      .def("clear", &FastPath::clear)
      .def("call", &FastPath::call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none());

  nb::class_<Starter>(module, "Starter")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object, nb::handle, nb::object,
                    nb::object>())
      .def("start", &Starter::start, nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<WarmPlace>(module, "WarmPlace")
      .def_prop_ro("side", [](const WarmPlace& self) { return self.side->side; })
      .def_prop_ro("is_captured", [](const WarmPlace&) { return false; })
      .def("is_reached", &WarmPlace::is_reached)
      .def("join", &WarmPlace::join, nb::arg().none());
}
