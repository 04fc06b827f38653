// Repeats a call that has already passed every check, without running Python code on the way.
//
// A call qualifies when its key is one that Python has added: the same op and values, and dense
// tensors of the same specs. Anything else is left to unicomm._call.run.
//
// The key of a *family* leaves out each tensor's rows, and the numbers in lists of sizes. Its entry
// serves calls that differ in those, as an MoE layer's all-to-all does at every step.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>

#include "tensor_view.h"
#include "turn.h"

namespace unicomm {

// Whether each of a tuple of functions gives the very object that it is paired with.
inline bool are_idle(nb::handle probes) {
  for (nb::handle probe : nb::borrow<nb::tuple>(probes)) {
    const auto answer = nb::steal(PyObject_CallNoArgs(PyTuple_GET_ITEM(probe.ptr(), 0)));
    if (!answer.is_valid()) throw nb::python_error();
    if (answer.ptr() != PyTuple_GET_ITEM(probe.ptr(), 1)) return false;
  }
  return true;
}

class FastPath {
 public:
  // See unicomm._call.plan.Plan._add_entry.
  struct Entry {
    uint64_t fingerprint;
    nb::bytes text;
    bool in_place;
    // `needs_grad`, `result` and `mark_written` are None where they would do what their base
    // classes' do.
    nb::object run, needs_grad, allocators, result, mark_written;
    nb::object profiler_flags, profiler_key;
    nb::tuple idle_probes;
    // `run` takes a list of inputs and a list of outputs, and not their addresses.
    bool takes_tensors;
    // unicomm._call.node.record, or None for an op that has no gradient.
    nb::object record;
    // The op's count of calls and of bytes, which outlive the entry, and this call's bytes.
    uint64_t* totals;
    uint64_t bytes;
    // The framework and the device.
    nb::object device;
    // Of a family, else None: see unicomm._contracts.op.Op._refit.
    nb::object refit;
    // Of an op that follows autocast: gives the cast inputs, or None to leave the call to Python.
    nb::object autocast;

    // Whether one of the framework's tools may be watching. Python then shows it the call.
    bool may_be_watched() const {
      if (PyDict_GetItemWithError(profiler_flags.ptr(), profiler_key.ptr()) == Py_True) return true;
      return !are_idle(idle_probes);
    }
  };

  // Whether the current call might qualify, had its key or its family's been added.
  bool lacks_entry = false, lacks_family = false;

  FastPath(nb::object turn, nb::object rejection)
      : turn_object_(turn), turn_(nb::cast<Turn&>(turn)), rejection_(rejection) {}

  // From now on, arguments of this tensor's type count as operands.
  void add_type_of(nb::handle tensor) {
    if (viewer_of(tensor.ptr()) == nullptr) viewers_.emplace_back(tensor.type());
  }

  void add(nb::handle op, nb::tuple args, nb::handle out, size_t inputs, const Entry& entry) {
    if (!is_sequence(args[0].ptr())) add_type_of(args[0]);
    Operands operands(!entry.refit.is_none());
    if (!describe(op, args, out, operands) || operands.inputs != inputs) return;
    if (operands.is_nested && !entry.takes_tensors) return;
    if (entries_.count(operands.key.view())) return;
    entries_.emplace(keys_.emplace_back(operands.key.view()), std::make_shared<Entry>(entry));
    if (keys_.size() > kMaxEntries) {  // one at a time, so that no call pays for many
      const auto oldest = entries_.extract(keys_.front());
      keys_.pop_front();
    }
  }

  void clear() {
    const auto keys = std::exchange(keys_, {});
    std::exchange(entries_, {});  // freeing an entry may run Python code, which may come here
  }

  // Whether a call with these arguments has passed its checks before. It needs no turn. One that
  // follows autocast may have passed only as its casts.
  bool knows(nb::handle op, nb::tuple args, nb::handle out) {
    Operands operands;
    if (!describe(op, args, out, operands)) return false;
    const auto found = entries_.find(operands.key.view());
    return found != entries_.end() && found->second->autocast.is_none();
  }

  // Takes the group's turn. A call without an entry goes to `in_python`, with the other arguments.
  nb::object call(nb::handle in_python, nb::handle op, nb::handle group, nb::tuple args,
                  nb::handle out, nb::handle state) {
    const auto at_once = [](size_t, const nb::list&, auto run) { run(); };
    return turn_.take(op, [&] {
      lacks_entry = lacks_family = false;
      if (state.is_none())
        if (nb::object result = repeat(op, args, out, {}, at_once)) return result;
      turn_.note_frame();
      return in_python(op, group, args, out, state);
    });
  }

  Turn& turn() const { return turn_; }

  // With the turn: the call's result, or a null object if it does not qualify. It is launched by
  // `around(number of inputs, new outputs, launch)`. If it is `started_on` a framework's device,
  // only a call there qualifies, and only if it needs neither autograd nor the framework's ops.
  template <class Around>
  nb::object repeat(nb::handle op, const nb::tuple& args, nb::handle out, nb::handle started_on,
                    Around around) {
    Operands operands;
    if (!describe(op, args, out, operands)) {
      lacks_entry = args.size() > 0 && viewer_of(args[0].ptr()) == nullptr;
      return {};
    }
    const auto found = entries_.find(operands.key.view());
    lacks_entry = found == entries_.end();
    const auto entry = lacks_entry ? from_family(op, args, out, operands) : found->second;
    if (!entry || entry->may_be_watched()) return {};
    if (started_on && (entry->takes_tensors || !entry->device.equal(started_on))) return {};

    nb::list outputs;
    nb::object inputs;
    bool is_recorded = false;
    if (out.is_none()) {
      inputs = operands.input_tuple();
      if (!entry->autocast.is_none() && (inputs = entry->autocast(inputs)).is_none()) return {};
      is_recorded = !entry->record.is_none() && !entry->needs_grad.is_none() &&
                    nb::bool_(entry->needs_grad(inputs));
      if (is_recorded && (started_on || !entry->refit.is_none())) return {};
      if (is_recorded && entry->takes_tensors) {  // autograd must not see the runner's own ops
        enter(*entry);
        turn_.note_frame();
        return entry->record(inputs);
      }
      for (nb::handle allocate : entry->allocators) {
        const nb::object output = allocate();
        if (!operands.take(*this, output.ptr(), true)) return {};
        outputs.append(output);
      }
    } else if (entry->takes_tensors || operands.overlap(entry->in_place)) {
      return {};
    }

    enter(*entry);
    if (entry->takes_tensors) {
      turn_.note_frame();
      entry->run(nb::list(inputs), outputs);
    } else {
      around(operands.inputs, outputs, [&] { operands.pass_to(entry->run); });
    }
    if (is_recorded) {
      turn_.note_frame();
      return entry->record(inputs, outputs);
    }
    if (out.is_none())
      return entry->result.is_none() ? nb::object(outputs[0]) : entry->result(outputs);
    if (!entry->mark_written.is_none()) entry->mark_written(out);
    return nb::borrow(out);
  }

 private:
  static constexpr size_t kMaxEntries = 1024;
  static constexpr int kMaxDepth = 2;  // several weights, each with its scales

  void enter(const Entry& entry) {
    if (!turn_.log().enter(entry.fingerprint, entry.text, 0)) {
      const nb::object error = rejection_();
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
    entry.totals[0] += 1;
    entry.totals[1] += entry.bytes;
  }

  // The inputs, then the outputs.
  struct Operands {
    static constexpr size_t kMax = 16;
    Extent extents[kMax];
    nb::object tensors[kMax];
    size_t count = 0, inputs = 0;
    bool is_nested = false;
    const bool of_family;
    Key key;

    explicit Operands(bool of_family = false) : of_family(of_family) { key.append(of_family); }

    // A tensor is `plain` if its memory is known to hold its values.
    bool take(FastPath& owner, PyObject* tensor, bool plain = false) {
      const TensorViewer* viewer = owner.viewer_of(tensor);
      if (!viewer || count == kMax || !(plain || viewer->can_view(tensor))) return false;
      tensors[count] = nb::borrow(tensor);
      Extent& extent = extents[count++];
      return viewer->view(tensor, key, extent, of_family) &&
             (plain || viewer->is_plain(tensor, extent));
    }

    // Also a tuple or list of them, such as several weights, or quantised data and its scales.
    bool take_all(FastPath& owner, PyObject* value, int depth = 0) {
      if (!is_sequence(value)) return take(owner, value);
      is_nested = true;
      key.append(Py_TYPE(value));
      key.append(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i)
        if (depth == kMaxDepth || !take_all(owner, PySequence_Fast_GET_ITEM(value, i), depth + 1))
          return false;
      return true;
    }

    nb::object input_tuple() const {
      const auto tuple = nb::steal(PyTuple_New(inputs));
      if (!tuple) throw nb::python_error();
      for (size_t i = 0; i < inputs; ++i)
        PyTuple_SET_ITEM(tuple.ptr(), i, tensors[i].inc_ref().ptr());
      return tuple;
    }

    bool overlap(bool in_place) const {
      const Extent& out = extents[inputs];
      return std::any_of(extents, extents + inputs, [&](const Extent& in) {
        return in.address < out.address + out.bytes && out.address < in.address + in.bytes &&
               !(in_place && in.address == out.address);
      });
    }

    void pass_to(nb::handle run) const {
      nb::object owners[kMax];
      PyObject* addresses[kMax];
      for (size_t i = 0; i < count; ++i)
        addresses[i] = (owners[i] = nb::int_(extents[i].address)).ptr();
      if (!nb::steal(PyObject_Vectorcall(run.ptr(), addresses, count, nullptr)).is_valid())
        throw nb::python_error();
    }
  };

  // An entry for this call alone, or null. A call that comes again goes to Python, to get its own.
  std::shared_ptr<Entry> from_family(nb::handle op, const nb::tuple& args, nb::handle out,
                                     const Operands& exact) {
    Operands operands(true);
    if (!describe(op, args, out, operands)) return {};
    const auto found = entries_.find(operands.key.view());
    if ((lacks_family = found == entries_.end())) return {};
    const size_t hash = std::hash<std::string_view>()(exact.key.view());
    if (std::exchange(seen_[hash % std::size(seen_)], hash) == hash) return {};
    const auto entry = std::make_shared<Entry>(*found->second);
    entry->bytes = exact.extents[0].bytes;
    const nb::object out_bytes =
        out.is_none() ? nb::none() : nb::object(nb::int_(exact.extents[exact.inputs].bytes));
    const nb::object fitted = entry->refit(args, entry->bytes, out_bytes);
    if (fitted.is_none()) return {};
    entry->run = fitted[0];
    entry->allocators = fitted[1];
    return entry;
  }

  static bool is_sequence(PyObject* value) { return PyTuple_Check(value) || PyList_Check(value); }

  // Of a parallel layer's parameter. Whether an op may take it does not follow from its spec.
  static bool is_part(PyObject* tensor) {
    static PyObject* const mark = PyUnicode_InternFromString("_unicomm_part");
    return Py_TYPE(tensor)->tp_dictoffset != 0 && PyObject_HasAttr(tensor, mark);
  }

  bool leads_with_tensor(PyObject* value) const {
    for (int depth = 0; depth < kMaxDepth && is_sequence(value) && Py_SIZE(value) > 0; ++depth)
      value = PySequence_Fast_GET_ITEM(value, 0);
    return viewer_of(value) != nullptr;
  }

  const TensorViewer* viewer_of(PyObject* object) const {
    for (const TensorViewer& viewer : viewers_)
      if (viewer.views(object)) return &viewer;
    return nullptr;
  }

  bool describe(nb::handle op, const nb::tuple& args, nb::handle out, Operands& operands) {
    operands.key.append(op.ptr());
    const size_t total = args.size();
    auto arg = [&](size_t i) { return PyTuple_GET_ITEM(args.ptr(), i); };
    // Only leading tensors are operands. A later one, such as `sizes`, is no value that qualifies.
    size_t i = 0;
    for (; i < total && leads_with_tensor(arg(i)); ++i)
      if (!operands.take_all(*this, arg(i))) return false;
    for (; i < total; ++i)
      if (!describe_value(operands.key, arg(i), operands.of_family)) return false;
    operands.inputs = operands.count;
    if (operands.inputs && is_part(arg(0))) return false;
    if (!out.is_none() && !operands.take(*this, out.ptr(), operands.inputs && out.is(arg(0))))
      return false;
    return operands.key.fits();
  }

  static bool describe_value(Key& key, PyObject* value, bool of_family, bool nested = false) {
    key.append(Py_TYPE(value));
    if (nested && of_family) return PyLong_CheckExact(value);
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
      int overflow;
      key.append(PyLong_AsLongLongAndOverflow(value, &overflow));
      return overflow == 0;
    }
    if (PyFloat_CheckExact(value)) {
      key.append(PyFloat_AS_DOUBLE(value));
      return true;
    }
    if (PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value)) {
      key.append(PyUnicode_GET_LENGTH(value));
      key.append(PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value));
      return true;
    }
    if (!nested && (PyList_CheckExact(value) || PyTuple_CheckExact(value))) {
      key.append(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i)
        if (!describe_value(key, PySequence_Fast_GET_ITEM(value, i), of_family, true)) return false;
      return true;
    }
    return value == Py_None;
  }

  nb::object turn_object_;
  Turn& turn_;
  nb::object rejection_;
  size_t seen_[1024] = {};           // hashes of calls that a family has served
  std::list<TensorViewer> viewers_;  // another thread may add one while `knows` uses one
  std::unordered_map<std::string_view, std::shared_ptr<Entry>> entries_;
  std::deque<std::string> keys_;  // behind those views, the oldest first
};

}  // namespace unicomm
