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

#if PY_VERSION_HEX < 0x030C0000
// Before Python 3.12, `sys.exit` leaves a bare value for as long as no handler asks for the
// exception. The function is changed in place, as `sys.exit(main())` has fetched it already.
inline void make_exits_objects() {
  PyObject* const exit = PySys_GetObject("exit");
  if (!exit || !PyCFunction_Check(exit) || PyCFunction_GET_FLAGS(exit) != METH_FASTCALL) return;
  PyMethodDef*& definition = reinterpret_cast<PyCFunctionObject*>(exit)->m_ml;
  static const auto original = (_PyCFunctionFast)(void (*)())definition->ml_meth;
  static PyMethodDef changed = *definition;
  changed.ml_meth = (PyCFunction)(void (*)())(
      +[](PyObject* sys, PyObject* const* args, Py_ssize_t count) -> PyObject* {
        original(sys, args, count);
        PyObject *kind, *value, *trace;
        PyErr_Fetch(&kind, &value, &trace);
        PyErr_NormalizeException(&kind, &value, &trace);
        PyErr_Restore(kind, value, trace);
        return nullptr;
      });
  definition = &changed;
}
#else
inline void make_exits_objects() {}
#endif

// Has a SystemExit that fails the program set `sys.last_value`, as other exceptions do. The one
// sign of it is that the interpreter reads its code with no Python frame left. A wrapper around
// `sys.exit` would miss `raise SystemExit(1)`, and take a caught one for the end.
inline void note_failing_exits() {
  make_exits_objects();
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
