// The exit status, which Python neither shows to its exit handlers nor lets them set.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdio>
#include <cstdlib>

namespace unicomm {

// Sets the status to 1 once all exit handlers have run.
inline void fail_at_exit() {
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(1);
  });
}

// Has a SystemExit that fails the program set `sys.last_value`, as other exceptions do. The one
// sign of it is that the interpreter reads its code with no Python frame left. A wrapper around
// `sys.exit` would miss `raise SystemExit(1)`, and take a caught one for the end.
inline void note_failing_exits() {
  reinterpret_cast<PyTypeObject*>(PyExc_SystemExit)->tp_getattro = [](PyObject* exit,
                                                                      PyObject* name) {
    PyObject* const value = PyObject_GenericGetAttr(exit, name);
    if (value && !PyEval_GetFrame() && PyUnicode_CompareWithASCIIString(name, "code") == 0) {
      const bool is_clean = value == Py_None || (PyLong_Check(value) && PyObject_Not(value));
      if (!is_clean && PySys_SetObject("last_value", exit) != 0) PyErr_Clear();
    }
    return value;
  };
}

}  // namespace unicomm
