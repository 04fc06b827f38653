"""How many rows a dispatch gives a rank, and the shapes of its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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
    local_experts: int
    top_k: int
    align: int

    @staticmethod
    def of(dispatch: Call) -> Layout:
        params, top_k = dispatch.params, dispatch.inputs[1].shape[1]
        local_experts = params["num_experts"] // dispatch.size
        return Layout(params["layout"], dispatch.size, local_experts, top_k, params["align"])

    def worst_case(self, max_tokens: int) -> RowDims:
        tokens = self.ranks * max_tokens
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
