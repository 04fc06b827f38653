// Python bindings of the core: the journal and the shortcuts.

#include "fast_path.h"

using namespace unicomm;

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // groups may live until the process ends
  nb::class_<PythonJournal>(module, "Journal")
      .def(nb::init<nb::ndarray<uint8_t>, int, int>())
      .def_static("nbytes", &PythonJournal::bytes)
      .def_rw("origin", &PythonJournal::origin)
      .def("enter", &PythonJournal::enter)
      .def("dissenter", &PythonJournal::dissenter)
      .def("barrier", &PythonJournal::barrier, nb::call_guard<nb::gil_scoped_release>())
      .def("chain", &PythonJournal::chain)
      .def("calls", &PythonJournal::calls)
      .def("entry", &PythonJournal::entry)
      .def("report", &PythonJournal::report)
      .def("failure", &PythonJournal::failure)
      .def("leave", &PythonJournal::leave)
      .def("close", &PythonJournal::close)
      .def("closed", &PythonJournal::closed);
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<nb::object, nb::handle, nb::object>())
      .def(
          "add",
          [](Shortcuts& self, nb::handle op, nb::tuple args, nb::handle out, size_t inputs,
             nb::tuple entry) {
            self.add(op, args, out, inputs,
                     {nb::cast<uint64_t>(entry[0]), nb::cast<nb::bytes>(entry[1]),
                      nb::cast<bool>(entry[2]), entry[3], entry[4], entry[5], entry[6], entry[7],
                      entry[8], entry[9]});
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def_ro("lacks_entry", &Shortcuts::lacks_entry)
      .def("clear", &Shortcuts::clear)
      .def("call", &Shortcuts::call, nb::arg(), nb::arg(), nb::arg().none());
}
