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

#: For each all-reduce algorithm: the largest message for up to 2, 4 and 8 ranks.
Limits = dict[str, tuple[int, int, int]]

#: Without tuning, in the order they are tried. Two-shot takes the rest. A link favours pushing,
#: which never waits for a read. These follow SGLang's measurements on Hopper hosts with NVLink.
_LIMITS: Limits = {
    "push": (2048 * KIB, 128 * KIB, 64 * KIB),
    "two_shot_push": (4096 * KIB, 4096 * KIB, 2048 * KIB),
    "one_shot": (2048 * KIB, 512 * KIB, 128 * KIB),
}
#: Lower ones for ranks that share a GPU, where reading a peer is as cheap as a local read.
_LIMITS_ON_ONE_GPU: Limits = {
    "push": (1024 * KIB, 128 * KIB, 40 * KIB),
    "two_shot_push": (0, 0, 128 * KIB),
    "one_shot": (2048 * KIB, 384 * KIB, 128 * KIB),
}


def too_many_ranks(call: Call) -> str | None:
    return f"it serves up to {MAX_RANKS} ranks" if call.size > MAX_RANKS else None


def _declines_all_reduce(algorithm: str, call: Call) -> str | None:
    if (reason := too_many_ranks(call)) or not algorithm.endswith("push"):
        return reason
    room = inbox_bytes(call.size)
    if "float" not in call.inputs[0].dtype.name:  # see kExact in peers.cuh
        room //= 2
    if algorithm == "two_shot_push":  # each peer sends two shares
        room = room // 2 * call.size
    return f"its inbox holds {room} bytes" if call.inputs[0].nbytes > room else None


def _defers(table: Limits, algorithm: str, call: Call) -> str | None:
    if call.op != "all_reduce" or algorithm not in table:
        return None
    limit = table[algorithm][max(call.size - 1, 1).bit_length() - 1]
    is_larger = call.inputs[0].nbytes > limit
    return f"another algorithm is faster above {limit} bytes" if is_larger else None


defers_on_one_gpu = functools.partial(_defers, _LIMITS_ON_ONE_GPU)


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
            functools.partial(_defers, _LIMITS, name),
            _OPS,
        )
        for place, name in enumerate([*_LIMITS, "two_shot"])
    ),
    _offer("reduce_scatter", "cuda", "reduce_scatter", _reduce_scatter, understands=_OPS),
    _offer("exchange", "cuda", "exchange", _exchange),
    _offer("exchange_entries", "cuda", "exchange", _exchange_entries),
    _offer("all_gather", "cuda", "exchange", _by_exchange, understands={"format": ANY}),
    _offer("broadcast", "cuda", "exchange", _by_exchange),
    _offer("shared_like", "cuda", "ipc", _shared_like, declines=_declines_sharing),
]
