"""Which fused ops and steps the `cuda` backend takes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from _unicomm_shared.gpu.late import late
from _unicomm_shared.gpu.overlap import declines_overlap, share_of
from unicomm.plugin import ANY, Call, Implementation

from ._choices import too_many_ranks
from ._layout import MAX_EXPERTS, OVERLAP_BYTES, THREADS, VECTOR_BYTES, ceil_div, inbox_cells
from ._slicing import quantized_slices

_MAX_NORM_VECTORS = 4  # that a thread keeps in registers
_FEWEST_WEIGHED_TOKENS, _LONGEST_WEIGHED_ROW = 128, 256 << 10
_MAX_TOP_K = 32  # a lane for each
_MOST_PADDING, _MOST_QUANTIZED = 256 << 10, 1 << 34  # elements
_FP8_QUANTS = ("fp8", "fp8_pow2")
_QUANTS = ("mxfp8", "mxfp8_ceil", *_FP8_QUANTS)


def _declines_staged_overlap(call: Call) -> str | None:
    if reason := declines_overlap(call):
        return reason
    if share_of(call).resized(0, 1).nbytes * call.size > OVERLAP_BYTES:
        return "a row does not fit the staging area"
    return None


def _declines_norm(call: Call) -> str | None:
    x = call.inputs[0]
    if x.shape[-1] * x.dtype.itemsize > _MAX_NORM_VECTORS * THREADS * VECTOR_BYTES:
        return "a row does not fit a block's registers"
    if call.params["quant"] and x.dtype.itemsize != 2:
        return "it quantises only 16-bit floats on the way"
    return None


def _declines_quantized(call: Call) -> str | None:
    (x,), (out,) = call.inputs, call.outputs
    if not call.params["quant"]:
        return "it is for calls with quant"
    if out.dtype != x.dtype:
        return "it does not widen its result"
    padded = call.size * max(each.padded for each in quantized_slices(call)[0])
    if padded > 1.5 * x.numel + _MOST_PADDING:
        return "it pads rows to whole blocks and slices to one length, which would add too much"
    return "it numbers its blocks in 32 bits" if max(padded, x.numel) > _MOST_QUANTIZED else None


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
    return None


def _declines_weighing(call: Call) -> str | None:
    grad = call.inputs[1]
    if call.deterministic:
        return "the order of a weight's sum depends on the number of tokens"
    if call.params["room"] <= _FEWEST_WEIGHED_TOKENS:
        return "few rows are weighed faster by all SMs"
    if grad.shape[1] * grad.dtype.itemsize > _LONGEST_WEIGHED_ROW:
        return "a row does not fit the staging area"
    return _declines_moe(call)


def _implementation(
    op: str, module: str, declines: Callable[[Call], str | None], /, **understands: Collection[Any]
) -> Implementation:
    def test(call: Call) -> str | None:
        return too_many_ranks(call) or declines(call)

    build = late(f"{__package__}.{module}", op)
    return Implementation(op, "cuda", op, build, test, 100, understands=understands)


def _quantized(op: str) -> Implementation:
    options = {"op": ["avg"], "quant": _QUANTS}
    found = _implementation(op, "_quantized", _declines_quantized, **options)
    return replace(found, name="quantized")


def _moe(
    op: str,
    module: str,
    declines: Callable[[Call], str | None] = _declines_moe,
    **understands: Collection[Any],
) -> Implementation:
    layouts = "rank", "padded"
    return _implementation(op, module, declines, layout=layouts, align=ANY, **understands)


IMPLEMENTATIONS = [
    _implementation(
        "all_reduce_rmsnorm",
        "_fused",
        _declines_norm,
        weight_offset=ANY,
        quant=_QUANTS,
        in_place=[True],
    ),
    _quantized("all_reduce"),
    _quantized("reduce_scatter"),
    _implementation("helix_merge", "_fused", _declines_merge),
    _moe("count_rows", "_moe_dispatch"),
    _moe("dispatch_rows", "_moe_dispatch", zero_fill=[False], quant=_QUANTS),
    # It transposes only float32 scales.
    _moe("dispatch_batches", "_moe_dispatch", zero_fill=[False], quant=_FP8_QUANTS),
    _moe("spread_rows", "_moe_dispatch"),
    _moe("spread_weighted_rows", "_moe_dispatch", _declines_weighing),
    _moe("collect_rows", "_moe_combine", presum=[True], keyed=[True]),
    _moe("collect_slots", "_moe_combine"),
    _implementation("gather_ahead", "_overlap", _declines_staged_overlap),
    _implementation("scatter_behind", "_overlap", _declines_staged_overlap),
]
