"""Which fused ops and steps the `cuda` backend takes."""

from __future__ import annotations

from collections.abc import Callable

from _unicomm_shared.gpu.late import late
from _unicomm_shared.gpu.overlap import declines_overlap, share_of
from unicomm.plugin import Call, Implementation

from ._choices import too_many_ranks
from ._layout import MAX_EXPERTS, STAGE_TOTAL, THREADS, VECTOR_BYTES, ceil_div, inbox_cells

_MAX_NORM_VECTORS = 4  # that a thread keeps in registers
_NORM_BYTES_READ = 16 << 20
_MAX_TOP_K = 32  # a lane for each
_MAX_QUANTIZED_WIDTH = 1 << 17


def _declines_staged_overlap(call: Call) -> str | None:
    if reason := declines_overlap(call):
        return reason
    if share_of(call).resized(0, 1).nbytes * call.size > STAGE_TOTAL // 2:
        return "a row does not fit the staging area"
    return None


def _declines_norm(call: Call) -> str | None:
    x = call.inputs[0]
    if x.shape[-1] * x.dtype.itemsize > _MAX_NORM_VECTORS * THREADS * VECTOR_BYTES:
        return "a row does not fit a block's registers"
    if call.params["quant"] and x.dtype.itemsize != 2:
        return "it quantises only 16-bit floats on the way"
    if call.size > 2 and x.nbytes * call.size > _NORM_BYTES_READ:
        return "at this size a two-shot all-reduce is faster"
    return None


def _declines_merge(call: Call) -> str | None:
    (out,) = call.outputs
    rows, width = out.matrix
    team = ceil_div(width * out.dtype.itemsize, VECTOR_BYTES) + 1  # one thread takes the statistics
    if team > THREADS:
        return "a row does not fit a block"
    room = inbox_cells(call.size, 1) * (THREADS // team)  # however many blocks share the inbox
    return f"its inbox holds {room} rows" if rows > room else None


def _declines_moe(call: Call) -> str | None:
    if call.params["top_k"] > _MAX_TOP_K:
        return f"it serves K up to {_MAX_TOP_K}"
    if call.params["num_experts"] > MAX_EXPERTS:
        return f"it serves up to {MAX_EXPERTS} experts"
    if call.params.get("quant") and call.inputs[2].shape[1] > _MAX_QUANTIZED_WIDTH:
        return "a quantised row does not fit the staging area"
    return None


def _declines_batches(call: Call) -> str | None:
    if (call.params["quant"] or "").startswith("mx"):
        return "it transposes only float32 scales"
    return _declines_moe(call)


def _implementation(op: str, module: str, declines: Callable[[Call], str | None]) -> Implementation:
    def test(call: Call) -> str | None:
        return too_many_ranks(call) or declines(call)

    return Implementation(op, "cuda", op, late(f"{__package__}.{module}", op), test, 100)


IMPLEMENTATIONS = [
    _implementation("all_reduce_rmsnorm", "_fused", _declines_norm),
    _implementation("helix_merge", "_fused", _declines_merge),
    _implementation("count_rows", "_moe_dispatch", _declines_moe),
    _implementation("dispatch_rows", "_moe_dispatch", _declines_moe),
    _implementation("dispatch_batches", "_moe_dispatch", _declines_batches),
    _implementation("spread_rows", "_moe_dispatch", _declines_moe),
    _implementation("collect_rows", "_moe_combine", _declines_moe),
    _implementation("collect_slots", "_moe_combine", _declines_moe),
    _implementation("gather_ahead", "_overlap", _declines_staged_overlap),
    _implementation("scatter_behind", "_overlap", _declines_staged_overlap),
]
