"""The MoE calls that a plugin for API 1 would misread."""

from __future__ import annotations

from ..._contracts.backend import Call
from ..._registry.steps import added_in_api
from ..params import quant_beyond_mxfp8


@added_in_api(2, "moe_dispatch")
def _new_dispatch(call: Call) -> str | None:
    params = call.params
    if params["layout"] == "padded":
        return 'layout="padded"'
    if params.get("align", 1) != 1:
        return f"align={params['align']}"
    if not params.get("zero_fill", True):
        return "zero_fill=False"
    if len(call.inputs) > 3 or len(call.inputs[0].shape) != 2:
        return "an x that is not one matrix"
    return quant_beyond_mxfp8(call)


@added_in_api(2, "moe_combine")
def _new_combine(call: Call) -> str | None:
    if call.params.get("biased"):
        return "a bias"
    return None if len(call.inputs[0].shape) == 2 else "a y that is not a matrix"
