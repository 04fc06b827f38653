"""The shapes of the MoE ops, which `max_tokens` fixes before they run."""

from __future__ import annotations

from .._contracts.backend import Call
from .._contracts.spec import Spec
from .._ops.moe.layouts import Layout, RowDims, as_rows, dispatched_specs


def fixed_outputs(call: Call, tokens: int | None, dims: RowDims | None) -> list[Spec]:
    """Empty if they are not fixed. `tokens` and `dims` are those of a handle's traced dispatch."""
    if call.op == "moe_dispatch" and (limit := call.params["max_tokens"]) is not None:
        return dispatched_specs(call, Layout.of(call).worst_case(limit))
    if call.op == "moe_combine" and tokens is not None:
        y = call.inputs[0]
        return [y.like((tokens, y.shape[-1]))]
    if call.op == "moe_redispatch" and dims is not None:
        return as_rows(call.inputs, dims)
    return []
