// Starts a call that the fast path knows on its group's side stream, and waits for it.
//
// It serves only the usual case: a start outside a capture, from the same stream as the last one.
// Any other is left to unicomm._queue.side_stream, which has the rules.
#pragma once

#include "fast_path.h"

namespace unicomm {

// A SideStream, and the framework's compiled functions: see unicomm._contracts.overlap.StreamCalls.
struct Side {
  nb::object side, stream, current, current_id, probes, switch_to, new_event, record, hold, query,
      protect;
  std::vector<nb::object> spare_events;

  Side(nb::object side, nb::handle calls)
      : side(side),
        stream(side.attr("stream")),
        current(side.attr("streams").attr("current")),
        current_id(calls.attr("current_id")),
        probes(calls.attr("probes")),
        switch_to(calls.attr("switch_to")),
        new_event(calls.attr("new_event")),
        record(calls.attr("record")),
        hold(calls.attr("hold")),
        query(calls.attr("query")),
        protect(calls.attr("protect")) {}
};

// The end of such a call, with the methods of side_stream.Place.
//
// The outputs are the memory of the caller's stream. Unless that stream waits, the allocator must
// be told that the side stream writes them. Telling it always would cost an event as each is freed.
class WarmPlace {
 public:
  const std::shared_ptr<Side> side;

  WarmPlace(std::shared_ptr<Side> side, nb::object origin, nb::object origin_id)
      : side(side), origin_(origin), origin_id_(origin_id) {
    if (side->spare_events.empty()) side->spare_events.push_back(side->new_event());
    event_ = std::move(side->spare_events.back());
    side->spare_events.pop_back();
  }

  ~WarmPlace() {
    side->spare_events.push_back(std::move(event_));
    if (is_joined_) return;
    const nb::error_scope pending;
    try {
      for (nb::handle output : outputs_) side->protect(output, side->stream);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("dropping a started call");
    }
  }

  void begin(nb::list outputs) {
    outputs_ = outputs;
    side->record(event_, origin_);
    side->hold(event_, side->stream);  // for the place that it marks now, whatever it marks later
  }
  void end() { side->record(event_, side->stream); }

  bool is_reached() const { return bool(nb::bool_(side->query(event_))); }

  void join(nb::handle /* result */) {
    if (side->current_id().equal(origin_id_)) {
      side->hold(event_, origin_);
      is_joined_ = true;
      return;
    }
    const nb::object stream = side->current();
    side->hold(event_, stream);
    for (nb::handle output : outputs_) side->protect(output, stream);
  }

 private:
  const nb::object origin_, origin_id_;
  nb::object event_;
  nb::list outputs_;
  bool is_joined_ = false;
};

class Starter {
 public:
  // `to_work(op, result, place)` makes the Work. `to_failed_work(op, error)` may decline with None.
  Starter(nb::object fast_path, nb::object peers, nb::object max_sms, nb::object side,
          nb::handle calls, nb::object to_work, nb::object to_failed_work)
      : fast_path_(fast_path),
        peers_(peers),
        max_sms_(max_sms),
        to_work_(to_work),
        to_failed_work_(to_failed_work),
        device_(nb::make_tuple(side.attr("framework"), side.attr("device"))),
        side_(std::make_shared<Side>(side, calls)),
        to_side_(side_->switch_to(side_->stream)) {}

  // The work, or None if the call does not qualify.
  nb::object start(nb::handle op, nb::tuple args, nb::handle out) {
    FastPath& fast_path = *nb::inst_ptr<FastPath>(fast_path_);
    return fast_path.turn().take(op, [&]() -> nb::object {
      const nb::object origin_id = side_->current_id();
      if (!origin_id.equal(side_->side.attr(origin_id_key_)) || !are_idle(side_->probes))
        return nb::none();
      if (nb::object origin = side_->side.attr(origin_key_); !origin.is(origin_)) {
        to_origin_ = side_->switch_to(origin);
        origin_ = origin;
      }
      std::unique_ptr<WarmPlace> place;
      const auto beside = [&](size_t inputs, const nb::list& outputs, auto run) {
        place = std::make_unique<WarmPlace>(side_, origin_, origin_id);
        place->begin(outputs);
        for (size_t i = 0; i < inputs; ++i) side_->protect(args[i], side_->stream);
        if (!out.is_none() && !out.is(args[0])) side_->protect(out, side_->stream);
        on_side_stream(run);
        place->end();
      };
      try {
        const nb::object result = fast_path.repeat(op, args, out, device_, beside);
        if (!result) return nb::none();
        return to_work_(op, result, nb::cast(place.release(), nb::rv_policy::take_ownership));
      } catch (nb::python_error& error) {
        if (nb::object work = to_failed_work_(op, error.value()); !work.is_none()) return work;
        throw;
      }
    });
  }

 private:
  template <class Run>
  void on_side_stream(Run run) {
    const bool lacks_bound = peers_.attr(max_sms_key_).is_none();
    const auto restore = [&] {
      if (lacks_bound) peers_.attr(max_sms_key_) = nb::none();
      to_origin_();
    };
    try {
      if (lacks_bound) peers_.attr(max_sms_key_) = max_sms_;
      to_side_();
      run();
    } catch (...) {
      restore();
      throw;
    }
    restore();
  }

  static nb::object interned(const char* name) {
    return nb::steal(PyUnicode_InternFromString(name));
  }

  const nb::object origin_key_ = interned("last_origin"),
                   origin_id_key_ = interned("last_origin_id"), max_sms_key_ = interned("max_sms");
  const nb::object fast_path_, peers_, max_sms_, to_work_, to_failed_work_, device_;
  const std::shared_ptr<Side> side_;
  const nb::object to_side_;
  nb::object origin_, to_origin_;
};

}  // namespace unicomm
