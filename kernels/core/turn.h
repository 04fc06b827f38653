// Whose turn it is to make a call: a re-entrant lock that also sees how each call ends.
//
// It is native because Python may run a signal handler between any two instructions, those of
// `with` and `finally` included. Nothing can come between taking this lock and giving it back
// except the step that it was taken for, and no exception leaves that step unnoticed.
#pragma once

#include <Python.h>
#include <frameobject.h>
#include <pythread.h>

#include <optional>
#include <string_view>
#include <utility>

#include "python_call_log.h"

namespace unicomm {

class Turn {
 public:
  // See unicomm._queue.turns for the arguments.
  Turn(nb::object log, nb::object admit_nested, nb::object on_error, nb::bytes last_resort)
      : log_(log), admit_nested_(admit_nested), on_error_(on_error), last_resort_(last_resort) {}
  Turn(const Turn&) = delete;
  ~Turn() { PyThread_free_lock(lock_); }

  PythonCallLog& log() const { return *nb::inst_ptr<PythonCallLog>(log_); }
  bool is_mine() const { return depth_ > 0 && thread_ == PyThread_get_thread_ident(); }
  bool is_wanted() const { return waiters_ > 0; }

  // Runs `step` as the call `op`, after the calls that were started before it. A step that only
  // makes other calls is not `in_flight` itself.
  template <class Step>
  nb::object take(nb::handle op, Step step, bool in_flight = true) {
    require_open();  // before the lock, which a forked child could never take
    std::optional<Held> held;
    try {
      held.emplace(*this, kForEver);
    } catch (nb::python_error& error) {
      report(op, error, false, true);
      throw;
    }
    return call(op, true, in_flight, step);
  }

  // For the backlog's own use: like `take`, but None if another thread has the turn.
  template <class Step>
  nb::object take_if_free(nb::handle op, Step step) {
    require_open();
    const Held held(*this, 0);
    return held ? call(op, false, false, step) : nb::none();
  }

  // Runs `step` while no other thread is in a call. False if one still is after so many seconds.
  template <class Step>
  bool hold(double seconds, Step step) {
    const Held held(*this, seconds);
    if (held) step();
    return bool(held);
  }

  // No peer waits for more from the current call, so it may now raise, or make further calls.
  void settle() {
    if (is_mine() && current_) current_->in_flight = false;
  }

  // A step that may make further calls needs this, so that a signal handler's can be told apart.
  // It costs an allocation, which the fast path saves.
  void note_frame() { current_->frame = reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

  // `catch_up(op)` runs before a call unless the containers `waiting` and `errors` are empty.
  void set_backlog(nb::object waiting, nb::object errors, nb::object catch_up) {
    waiting_ = waiting;
    errors_ = errors;
    catch_up_ = catch_up;
  }

  // From now on every call raises `kind(reason)`.
  void end(nb::object kind, nb::object reason) {
    ended_kind_ = kind;
    ended_reason_ = reason;
    set_backlog({}, {}, {});  // it refers back to this object, in a cycle that no collector sees
  }

  static constexpr double kForEver = -1;

 private:
  struct Call {
    nb::handle op;
    bool in_flight;   // peers may depend on it
    PyObject* frame;  // the one that made the call
  };

  class Held {
   public:
    Held(Turn& turn, double seconds) : turn_(turn), acquired_(turn.acquire(seconds)) {}
    ~Held() {
      if (acquired_ && --turn_.depth_ == 0) PyThread_release_lock(turn_.lock_);
    }
    explicit operator bool() const { return acquired_; }

   private:
    Turn& turn_;
    const bool acquired_;
  };

  // The GIL guards `thread_`, `depth_` and `waiters_`.
  bool acquire(double seconds) {
    if (is_mine()) return ++depth_;
    PyLockStatus status = PyThread_acquire_lock_timed(lock_, 0, 0);
    while (status != PY_LOCK_ACQUIRED && seconds != 0) {
      ++waiters_;
      PyThreadState* const state = PyEval_SaveThread();
      status = PyThread_acquire_lock_timed(lock_, seconds < 0 ? -1 : seconds * 1e6, 1);
      PyEval_RestoreThread(state);
      --waiters_;
      if (status == PY_LOCK_FAILURE) break;
      if (status == PY_LOCK_INTR && PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    if (status != PY_LOCK_ACQUIRED) return false;
    thread_ = PyThread_get_thread_ident();
    depth_ = 1;
    return true;
  }

  // The turn is held.
  template <class Step>
  nb::object call(nb::handle op, bool after_backlog, bool in_flight, Step& step) {
    require_open();  // again, as it may have closed during the wait for the turn
    Call mine{op, false, nullptr};
    const struct Restore {
      Call *&current, *outer;
      ~Restore() { current = outer; }
    } calls{current_, current_};
    try {
      if (const Call* outer = calls.outer; outer && (outer->in_flight || !is_ours(outer->frame)))
        admit_nested_(op, outer->op, outer->in_flight, or_none(outer->frame));
      current_ = &mine;
      if (!calls.outer && after_backlog && waiting_ &&
          (PyList_GET_SIZE(errors_.ptr()) > 0 || PyObject_Size(waiting_.ptr()) > 0)) {
        note_frame();
        nb::borrow(catch_up_)(op);
      }
      mine.in_flight = in_flight;
      return step();
    } catch (nb::python_error& error) {
      // Before the turn is given back, or another thread's call could meet a half-made one.
      report(op, error, mine.in_flight, !calls.outer);
      throw;
    } catch (const std::bad_alloc&) {
      fail();
      throw;
    }
  }

  // Whether all Python code that has been entered from that frame is unicomm's, and so no handler.
  static bool is_ours(PyObject* since) {
    static PyObject* const globals_key = PyUnicode_InternFromString("f_globals");
    static PyObject* const name_key = PyUnicode_InternFromString("__name__");
    auto frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame && frame.ptr() != since) {
      PyObject* name = PyDict_GetItem(nb::getattr(frame, globals_key).ptr(), name_key);
      if (!name || !PyUnicode_CheckExact(name) || !PyUnicode_IS_ASCII(name)) return false;
      const std::string_view text(static_cast<char*>(PyUnicode_DATA(name)));
      if (text.rfind("unicomm.", 0) && text.rfind("unicomm_", 0) && text.rfind("_unicomm_", 0))
        return false;
      auto* caller = PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr()));
      frame = nb::steal(reinterpret_cast<PyObject*>(caller));
    }
    return true;
  }

  void report(nb::handle op, nb::python_error& error, bool in_flight, bool is_outermost) {
    try {
      on_error_(op, error.value(), in_flight, is_outermost);
    } catch (nb::python_error& second) {  // a second interrupt
      fail();
      if (!second.value().is(error.value()))
        PyException_SetContext(second.value().ptr(), error.value().inc_ref().ptr());
      throw;
    }
  }

  void fail() {
    if (log().is_open()) log().report(last_resort_);
  }

  void require_open() const {
    if (!ended_kind_) return;
    PyErr_SetObject(ended_kind_.ptr(), ended_reason_.ptr());
    throw nb::python_error();
  }

  static nb::handle or_none(PyObject* object) { return object ? object : Py_None; }

  nb::object log_, admit_nested_, on_error_;
  nb::bytes last_resort_;
  nb::object waiting_, errors_, catch_up_, ended_kind_, ended_reason_;
  PyThread_type_lock lock_ = PyThread_allocate_lock();
  unsigned long thread_ = 0;
  int depth_ = 0, waiters_ = 0;
  Call* current_ = nullptr;
};

}  // namespace unicomm
