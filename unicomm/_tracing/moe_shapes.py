"""The shapes of the MoE ops, which `max_tokens` fixes before they run."""

from __future__ import annotations

from .._contracts.backend import Call
from .._contracts.spec import FLOAT32, INT64, Spec
from .._ops.mxfp8 import quantized_specs


def fixed_outputs(call: Call, tokens: int | None) -> list[Spec]:
    """Empty if they are not fixed. `tokens` is the T of the traced dispatch that a combine ends."""
    x, params = call.inputs[0], call.params
    if call.op == "moe_combine" and tokens is not None:
        return [x.resized(0, tokens)]
    if call.op != "moe_dispatch" or params["max_tokens"] is None:
        return []
    ids = call.inputs[1]
    copies, slots = (ids.shape[1], 1) if params["layout"] == "expert" else (1, ids.shape[1])
    rows = x.resized(0, call.size * params["max_tokens"] * copies)
    ids = ids.like((rows.shape[0], slots))
    counts = x.like([params["num_experts"] // call.size], INT64)
    data = quantized_specs(rows) if params["quant"] else [rows]
    return [*data, ids, ids.like(dtype=FLOAT32), counts]
