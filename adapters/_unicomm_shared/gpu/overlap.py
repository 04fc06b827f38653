"""When and in what order a transfer hides behind a GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unicomm.plugin import Call, Runner, Spec

_MIN_BYTES = 4 << 20
_MIN_ROWS = 512
_MOST_PIECES = 4
_TILE_ROWS = 256
#: What cutting a GEMM adds to its time. A tenth was measured on an H100.
_COST_OF_PIECES = 1 / 8
#: An H100's operations a second, by the size of an element. A slower GPU cuts a little too often.
_FLOPS = {2: 800e12, 4: 50e12, 8: 50e12}


def share_of(call: Call) -> Spec:
    """One rank's rows: the input of a gather, or the output of a scatter."""
    return min(call.inputs[0], call.outputs[0], key=lambda spec: spec.nbytes)


def declines_overlap(call: Call) -> str | None:
    share = share_of(call)
    if call.size == 1 or share.nbytes < _MIN_BYTES or share.shape[0] < _MIN_ROWS:
        return "a GEMM for each rank's rows would cost more than the transfer"
    return None


def declines_direct_sends(call: Call) -> str | None:
    """Sends between all pairs, where they could load a link more than one NCCL collective."""
    if reason := declines_overlap(call):
        return reason
    has_own_links = call.size == 2 or len(set(call.hosts)) == call.size
    # A deterministic reduce-scatter sends between all pairs too.
    if has_own_links or (call.op == "scatter_behind" and call.deterministic):
        return None
    neighbours = max(map(call.hosts.count, call.hosts))
    if (leaving := neighbours * (call.size - neighbours)) >= call.size:
        return (
            f"its sends would take {leaving} shards out of a host, "
            f"and NCCL's collective at most {call.size - 1}"
        )
    return "ranks may share a link, which sends between all pairs cross more often than a ring"


def declines_pieces(call: Call) -> str | None:
    """NCCL's own collective, once for each of `pieces`."""
    if call.op == "scatter_behind" and call.deterministic:
        return "the group is deterministic, and NCCL has its own order of summation"
    if share_of(call).shape[0] < 2 * _MIN_ROWS:
        return f"it needs {2 * _MIN_ROWS} rows a rank, to make two pieces"
    return declines_overlap(call)


def pieces(rows: int) -> list[tuple[int, int]]:
    """The first row and the length of each piece of a rank's rows. No piece is above the first."""
    count = min(rows // _MIN_ROWS, _MOST_PIECES)
    length = -(-rows // (count * _TILE_ROWS)) * _TILE_ROWS
    return [(first, min(length, rows - first)) for first in range(0, rows, length)]


def in_pieces_if_it_pays(call: Call, gather: Runner, bytes_per_second: float) -> Runner:
    """`gather_ahead`, with one GEMM at its end if the transfer costs less than cutting would.

    That depends on this rank's own columns, so only the GEMMs may differ, and never the transfer.
    """
    (shard,), (gathered,) = call.inputs, call.outputs
    transfer_seconds = (gathered.nbytes - shard.nbytes) / bytes_per_second
    gemm_seconds = 2 * gathered.numel * call.params["columns"] / _FLOPS[shard.dtype.itemsize]
    if transfer_seconds > _COST_OF_PIECES * gemm_seconds:
        return gather

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        gather([inputs[0], lambda rows: None], outputs)
        inputs[1](slice(0, gathered.shape[0]))

    return run


def ring(call: Call) -> list[int]:
    """The ranks from this one onward, so that no two ranks ask the same peer at once."""
    return [(call.rank + step) % call.size for step in range(call.size)]
