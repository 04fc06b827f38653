"""How many rows a dispatch gives a rank, and the shapes of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._contracts.backend import Call
from ..._contracts.spec import FLOAT32, INT32, INT64, Spec
from ..formats import quantization

LAYOUTS = ("expert", "rank", "padded")
#: Slots and rows are numbered in int32.
MAX_SLOTS = 2**31 - 1

#: The dims that count rows: `[rows]`, or `[experts, rows of each]` in the "padded" layout.
RowDims = tuple[int, ...]


class Layout(NamedTuple):
    name: str
    ranks: int
    #: With the spares.
    local_experts: int
    top_k: int
    align: int
    #: There are enough spares that no rank gets more than the mean of the rows.
    is_even: bool

    @staticmethod
    def of(dispatch: Call) -> Layout:
        return Layout.given(dispatch.params, dispatch.size, dispatch.inputs[1].shape[1])

    @staticmethod
    def given(params: Mapping[str, Any], ranks: int, top_k: int) -> Layout:
        own, spares = params["num_experts"] // ranks, params["spare_experts"]
        is_even = spares >= own and not params.get("slack")
        return Layout(params["layout"], ranks, own + spares, top_k, params["align"], is_even)

    def worst_case(self, max_tokens: int) -> RowDims:
        tokens = max_tokens if self.is_even else self.ranks * max_tokens
        if self.name == "padded":
            return self.local_experts, tokens
        if self.name == "rank":
            return (tokens,)
        gaps = (self.align - 1) * self.local_experts
        return ((tokens * self.top_k + gaps) // self.align * self.align,)


def payloads_of(dispatch: Call) -> list[Spec]:
    return [dispatch.inputs[0], *dispatch.inputs[3:]]


def as_rows(payloads: Sequence[Spec], dims: RowDims) -> list[Spec]:
    return [spec.like((*dims, *spec.shape[1:])) for spec in payloads]


def dispatched_specs(dispatch: Call, dims: RowDims) -> list[Spec]:
    """The rows, their local ids and weights, and the experts' counts."""
    layout, rows = Layout.of(dispatch), as_rows(payloads_of(dispatch), dims)
    if quant := quantization(dispatch.params["quant"]):
        rows = [*quant.format.specs(rows[0])]
    ids = dispatch.inputs[1].like((*dims, layout.top_k if layout.name == "rank" else 1))
    return [*rows, ids, ids.like(dtype=FLOAT32), ids.like([layout.local_experts], INT64)]


def batched_specs(dispatch: Call, dims: RowDims) -> list[Spec]:
    """The same, with int32 counts, and with scales as `[experts, blocks, rows of each]`."""
    rows, *scales, ids, weights, counts = dispatched_specs(dispatch, dims)
    scales = [spec.like((dims[0], spec.shape[-1], dims[1])) for spec in scales]
    return [rows, *scales, ids, weights, counts.like(dtype=INT32)]
