"""Which MoE calls use torch_npu's dispatch and combine v2. _moe_rows.py has how they do."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from unicomm import UnsupportedError
from unicomm.plugin import ANY, Call, DeferredRoutes, DType, Runner, Spec, Tensor

from . import _cann, _fused
from ._communicator import Communicator

if TYPE_CHECKING:
    from ._moe_rows import Exchange

_SIZES: dict[str, Collection[int]] = {
    "A2": (*range(2, 9), 16, 32, 64, 128, 256),
    "A3": range(2, 769),
}
_WIDTHS = {"A2": range(32, 7168 + 1, 32), "A3": range(1024, 8192 + 1)}
_MOST_TOKENS = {"A2": 256, "A3": 512}
_MOST_SLOTS, _MOST_EXPERTS = 16, 1024
#: Before this CANN, v2 is narrower.
_WIDER_CANN, _FEWEST_A2_RANKS_BEFORE, _MOST_EXPERTS_BEFORE = (9, 0), 16, 512
_FLOAT32, _INT32 = DType("float32", 4), DType("int32", 4)


class _Open(NamedTuple):
    """A v2 dispatch that has not had its combine."""

    handle: object
    exchange: Exchange
    is_captured: bool


def _declines_rows(call: Call) -> str | None:
    if reason := _fused.declines_hardware(call, _SIZES):
        return reason
    rows, widths = call.inputs[0], _WIDTHS[str(_cann.generation())]
    if rows.dtype.name not in ("float16", "bfloat16"):
        return f"it takes float16 or bfloat16, not {rows.dtype}"
    if rows.shape[1] not in widths:
        return f"H={rows.shape[1]} is not {_fused.listed(widths)} in steps of {widths.step}"
    if call.deterministic:
        return "the group is deterministic, and CANN does not promise its order of summation"
    return None


def _declines_dispatch(call: Call) -> str | None:
    top_k = call.inputs[1].shape[1]
    if not 0 < top_k <= _MOST_SLOTS:
        return f"K={top_k} is outside 1 to {_MOST_SLOTS}"
    if call.size * top_k > _MOST_EXPERTS:
        return f"K={top_k} times {call.size} ranks is above {_MOST_EXPERTS}"
    return _declines_rows(call)


def _declines_process(call: Call) -> str | None:
    """What holds for any number of tokens."""
    if call.framework.name != "torch":
        return "only torch_npu has it"
    is_few = _cann.generation() == "A2" and call.size < _FEWEST_A2_RANKS_BEFORE
    is_many = call.size * call.inputs[1].shape[1] > _MOST_EXPERTS_BEFORE
    return _fused.declines_version(_WIDER_CANN) if is_few or is_many else None


def _declines_own(call: Call) -> str | None:
    room = call.params["max_tokens"] or max(call.inputs[0].shape[0], 1)
    return _declines_process(call) or _declines_room(call, room, _buffer_setting())


def _declines_room(call: Call, tokens: int, setting: str) -> str | None:
    if not 0 < tokens <= (most := _MOST_TOKENS[str(_cann.generation())]):
        return f"{tokens} tokens are outside 1 to {most}"
    needed = -(-_buffer_bytes(call, tokens) >> 20)
    if not setting.isdigit() or needed > int(setting):
        return f"it needs HCCL_BUFFSIZE={needed} or more"
    return None


def _declines_combine(call: Call) -> str | None:
    if call.params["biased"]:
        return "it adds no bias"
    if len(call.inputs[0].shape) != 2:
        return 'it has only the "expert" layout'
    is_torch = call.framework.name == "torch"
    return _declines_rows(call) or (None if is_torch else "only torch_npu has it")


def _buffer_setting() -> str:
    return os.environ.get("HCCL_BUFFSIZE", "200")


def _buffer_bytes(call: Call, tokens: int) -> int:
    """The vendor's formulas, for K experts on each rank."""
    row, top_k = 2 * call.inputs[0].shape[1], call.inputs[1].shape[1]
    if _cann.generation() == "A2":
        return 2 * (tokens * call.size * top_k * row + (2 << 20))

    def up(nbytes: int, unit: int) -> int:
        return -(-nbytes // unit) * unit

    # The ops count one shared expert by default.
    return 2 * tokens * (top_k * call.size * up(up(row, 32) + 64, 512) + (top_k + 1) * up(row, 512))


class _Dispatch:
    def __init__(self, call: Call, communicator: Communicator) -> None:
        self._call, self._communicator, self._portable = call, communicator, call.portable()
        self._generation, self._setting = str(_cann.generation()), _buffer_setting()
        self._subject = f"moe_dispatch with K={call.inputs[1].shape[1]}"
        self._objection = _fused.declines_process() or _declines_process(call)
        self._declines_room = functools.cache(lambda n: _declines_room(call, n, self._setting))
        self._gather = functools.cache(self._plan_gather)

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        call, communicator = self._call, self._communicator
        if not (room := self._agreed_room()) or not (name := _expert_communicator(communicator)):
            return self._portable(inputs, outputs)
        is_captured = _cann.is_capturing(call.framework.stream(call.device))
        if not _end_pair(call, communicator, is_captured):
            return self._portable(inputs, outputs)
        from ._moe_rows import Exchange, Lookups

        x, ids, weights, handle = inputs
        kind = call.params["num_experts"], ids.shape[1]
        if kind not in communicator.lookups:
            communicator.lookups[kind] = Lookups(call, _MOST_TOKENS[self._generation])
        exchange = Exchange(call, communicator.lookups[kind], room, name, self._generation == "A2")
        routes = DeferredRoutes(call, ids, handle)
        exchange.route(routes.sent_ids(), weights, self._gather(room))
        with communicator.queueing(call, outputs):
            outputs += exchange.dispatch(x, communicator.synchronize)
        routes.complete(exchange.rows, exchange.arrived_slots)
        communicator.open_dispatch = _Open(handle, exchange, is_captured)

    def _agreed_room(self) -> int | None:
        """Collective: the most tokens on any rank, if all ranks are to use v2."""
        call, communicator = self._call, self._communicator
        ballot = None if self._objection else f"HCCL_BUFFSIZE={self._setting}"
        is_free = _fused.is_free("experts", communicator)
        if not communicator.agreements.is_fused(self._subject, ballot, is_free):
            return None
        if (room := call.params["max_tokens"]) is None:  # this form waits for its peers anyway
            room = max(communicator.peers.gather(call.inputs[0].shape[0]))
        return None if self._declines_room(room) else room

    def _plan_gather(self, room: int) -> Runner:
        from ._moe_rows import PLANES

        call = self._call
        table = Spec((len(PLANES), room, call.inputs[1].shape[1]), _INT32, call.device)
        return call.step("all_gather", [table], [table.resized(0, call.size * len(PLANES))])


def _expert_communicator(communicator: Communicator) -> str | None:
    """Collective. It may carry no other op, and takes memory that the device may not have."""
    if communicator.lacks_experts:
        return None
    try:
        name = communicator.name("experts")
    except UnsupportedError as error:
        communicator.lacks_experts = True
        _fused.note_fallback("moe_dispatch", str(error))
        return None
    _fused.claim("experts", communicator)
    return name


def _end_pair(call: Call, communicator: Communicator, is_captured: bool) -> bool:
    """Gives an open dispatch its combine, and tells whether another may now begin.

    The vendor wants the two ops in pairs, so one that has no combine gets a combine of zeros.
    No pair crosses into a graph, whose replays would repeat only one half.
    """
    if (earlier := communicator.open_dispatch) and is_captured and not earlier.is_captured:
        return False
    communicator.open_dispatch = None
    if earlier and earlier.is_captured == is_captured:
        with communicator.queueing(call, ()):
            earlier.exchange.end()
    return True


class _Combine:
    """It serves the calls that v2 declines too, as their dispatch may need its pair ended."""

    def __init__(self, call: Call, communicator: Communicator) -> None:
        self._call, self._communicator, self._portable = call, communicator, call.portable()
        self._is_declined = _declines_combine(call) is not None
        self._scatter = functools.cache(self._plan_scatter)

    def __call__(self, inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        call, communicator = self._call, self._communicator
        y, *weights, handle = inputs
        if not (dispatch := communicator.open_dispatch) or dispatch.handle is not handle:
            return self._portable(inputs, outputs)
        exchange = dispatch.exchange
        is_captured = _cann.is_capturing(call.framework.stream(call.device))
        is_alike = exchange.call.inputs[0].resized(0, len(y)) == call.inputs[0]
        if self._is_declined or not is_alike or dispatch.is_captured != is_captured:
            _end_pair(call, communicator, is_captured)
            return self._portable(inputs, outputs)
        communicator.open_dispatch = None
        scatter = self._scatter(exchange.room, exchange.call.inputs[1].shape[1])
        with communicator.queueing(call, outputs):
            outputs.append(exchange.combine(y, weights[0] if weights else None, scatter))

    def _plan_scatter(self, room: int, top_k: int) -> Runner:
        call, share = self._call, Spec((room, top_k), _FLOAT32, self._call.device)
        return call.step("reduce_scatter", [share.resized(0, call.size * room)], [share])


IMPLEMENTATIONS = (
    *_fused.offers(
        "moe_dispatch",
        _Dispatch,
        _declines_dispatch,
        _declines_own,
        max_tokens=ANY,
        zero_fill=[False],
    ),
    *_fused.offers(
        "moe_combine",
        _Combine,
        lambda call: _fused.declines_hardware(call, _SIZES),
        _declines_combine,
        biased=[True],
        layout=["padded"],
    ),
)
