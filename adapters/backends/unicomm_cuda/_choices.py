"""Which calls the `cuda` backend takes, and with which kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from _unicomm_shared.gpu.late import late
from unicomm.plugin import ANY, Call, Implementation, PointerRunner, Runner

from ._layout import MAX_RANKS, inbox_bytes

if TYPE_CHECKING:
    from ._arena import Arena

KIB = 1024
_OPS = {"op": ("avg", "max", "min", "prod")}

#: Without tuning, the largest message for each all-reduce algorithm, in the order they are tried:
#: for up to 2, 4 and 8 ranks. Two-shot takes the rest.
ALL_REDUCE_LIMITS = {
    "push": (1024 * KIB, 128 * KIB, 64 * KIB),
    "two_shot_push": (0, 512 * KIB, 128 * KIB),
    "one_shot": (2048 * KIB, 512 * KIB, 256 * KIB),
}


def too_many_ranks(call: Call) -> str | None:
    return f"it serves up to {MAX_RANKS} ranks" if call.size > MAX_RANKS else None


def _declines_all_reduce(algorithm: str, call: Call) -> str | None:
    if (reason := too_many_ranks(call)) or not algorithm.endswith("push"):
        return reason
    if "float" not in call.inputs[0].dtype.name:
        return "it marks an empty cell with a NaN, which integers lack"
    room = inbox_bytes(call.size)
    if algorithm == "two_shot_push":  # each peer sends two shares
        room = room // 2 * call.size
    return f"its inbox holds {room} bytes" if call.inputs[0].nbytes > room else None


def _defers_all_reduce(algorithm: str) -> Callable[[Call], str | None]:
    def defers(call: Call) -> str | None:
        (x,), limits = call.inputs, ALL_REDUCE_LIMITS.get(algorithm)
        if limits and x.nbytes > (limit := limits[max(call.size - 1, 1).bit_length() - 1]):
            return f"another algorithm is faster above {limit} bytes"
        return None

    return defers


def _all_reduce(algorithm: str) -> Callable[[Call, Arena], Runner]:
    def build(call: Call, arena: Arena) -> Runner:
        from ._all_reduce import AllReduce

        (x,), stream = call.inputs, arena.stream_getter(call)
        reduce = AllReduce(arena, algorithm, x.dtype, x.numel, call.params["op"])
        runner = PointerRunner(call.framework, lambda x, out: reduce(x, out, stream()))
        return arena.releasing_stream(runner)

    return build


def _by_exchange(call: Call, arena: Arena) -> Runner:
    """Claims an op whose portable form is one exchange, which NCCL's own form would outrank."""
    return call.portable()


def _declines_sharing(call: Call) -> str | None:
    return too_many_ranks(call) if call.inputs[0].nbytes else "the tensor is empty"


_exchange = late(f"{__package__}._exchange", "exchange")
_exchange_entries = late(f"{__package__}._exchange", "exchange_entries")
_reduce_scatter = late(f"{__package__}._exchange", "reduce_scatter")
_shared_like = late(f"{__package__}._memory", "shared_like")
_offer = functools.partial(Implementation, declines=too_many_ranks, priority=100)

IMPLEMENTATIONS = [
    *(
        Implementation(
            "all_reduce",
            "cuda",
            name,
            _all_reduce(name),
            functools.partial(_declines_all_reduce, name),
            110 - place,
            _defers_all_reduce(name),
            _OPS,
        )
        for place, name in enumerate([*ALL_REDUCE_LIMITS, "two_shot"])
    ),
    _offer("reduce_scatter", "cuda", "reduce_scatter", _reduce_scatter, understands=_OPS),
    _offer("exchange", "cuda", "exchange", _exchange),
    _offer("exchange_entries", "cuda", "exchange", _exchange_entries),
    _offer("all_gather", "cuda", "exchange", _by_exchange, understands={"format": ANY}),
    _offer("broadcast", "cuda", "exchange", _by_exchange),
    _offer("shared_like", "cuda", "ipc", _shared_like, declines=_declines_sharing),
]
