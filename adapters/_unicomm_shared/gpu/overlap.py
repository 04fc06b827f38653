"""When and in what order a transfer hides behind a GEMM."""

from __future__ import annotations

from unicomm.plugin import Call, Spec

_MIN_BYTES = 4 << 20
_MIN_ROWS = 512
_MOST_PIECES = 4
#: Each rank's part of a piece costs the host a GEMM and a copy. A fast network moves this in
#: the same time.
_MIN_BYTES_BETWEEN_HOSTS = 8 << 20
TILE_ROWS = 256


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
    if _count_pieces(call) < 2:
        return (
            f"two pieces need {2 * _MIN_ROWS} rows a rank, "
            f"and between hosts {2 * _MIN_BYTES_BETWEEN_HOSTS} bytes"
        )
    return declines_overlap(call)


def _count_pieces(call: Call) -> int:
    share = share_of(call)
    count = min(share.shape[0] // _MIN_ROWS, _MOST_PIECES)
    return min(count, share.nbytes // _MIN_BYTES_BETWEEN_HOSTS) if any(call.hosts) else count


def pieces(call: Call) -> list[tuple[int, int]]:
    """The first row and the length of each piece of a rank's rows. No piece is above the first."""
    rows = share_of(call).shape[0]
    length = -(-rows // (_count_pieces(call) * TILE_ROWS)) * TILE_ROWS
    return [(first, min(length, rows - first)) for first in range(0, rows, length)]


def ring(call: Call) -> list[int]:
    """The ranks from this one onward, so that no two ranks ask the same peer at once."""
    return [(call.rank + step) % call.size for step in range(call.size)]
