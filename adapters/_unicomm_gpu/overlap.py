"""When and in what order a transfer hides behind a GEMM."""

from __future__ import annotations

from unicomm.plugin import Call, Spec

_MIN_BYTES = 4 << 20
_MIN_ROWS = 512


def share_of(call: Call) -> Spec:
    """One rank's rows: the input of a gather, or the output of a scatter."""
    return min(call.inputs[0], call.outputs[0], key=lambda spec: spec.nbytes)


def declines_overlap(call: Call) -> str | None:
    share = share_of(call)
    if call.size == 1 or share.nbytes < _MIN_BYTES or share.shape[0] < _MIN_ROWS:
        return "a GEMM for each rank's rows would cost more than the transfer"
    return None


def ring(call: Call) -> list[int]:
    """The ranks from this one onward, so that no two ranks ask the same peer at once."""
    return [(call.rank + step) % call.size for step in range(call.size)]
