"""torch_npu's MoE dispatch and combine v2, for the calls in which they keep unicomm's contract.

They move only the rows. The portable dispatch of rows of width 0 gives the ids, weights and counts,
and leaves routes in the handle for gradients and for any combine that v2 cannot take.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from unicomm import UnsupportedError
from unicomm.plugin import Call, DType, Implementation, Runner, Spec, Tensor

from . import _cann, _fused
from ._communicator import Communicator

_SIZES: dict[str, Collection[int]] = {
    "A2": (*range(2, 9), 16, 32, 64, 128, 256),
    "A3": range(2, 769),
}
_WIDTHS = {"A2": range(32, 7168 + 1, 32), "A3": range(1024, 8192 + 1)}
_MOST_TOKENS = {"A2": 256, "A3": 512}
_MOST_SLOTS, _MOST_EXPERTS = 16, 1024
_FLOAT32 = DType("float32", 4)


class _Dispatch(NamedTuple):
    """A v2 dispatch that has not had its combine. The vendor wants the two in pairs."""

    handle: object
    #: Of the padded rows.
    rows: Spec
    #: Each token's experts in rising order, which is unicomm's order of summation.
    ids: Tensor
    #: The slot from which each of `ids` came.
    slots: Tensor
    info: Tensor
    counts: Tensor
    group: tuple[str, int, int, int]
    options: dict[str, Any]

    def combine(self, padded: Tensor, weights: Tensor | None) -> Tensor:
        import torch
        import torch_npu

        ones = torch.ones_like(self.ids, dtype=torch.float32)
        scales = ones if weights is None else weights.gather(1, self.slots)
        return torch_npu.npu_moe_distribute_combine_v2(
            padded, self.ids, self.info, self.counts, scales, *self.group, **self.options
        )


def _declines_rows(call: Call) -> str | None:
    if reason := _fused.declines_hardware(call, _SIZES):
        return reason
    rows, widths = call.inputs[0], _WIDTHS[str(_cann.generation())]
    if rows.dtype.name not in ("float16", "bfloat16"):
        return f"it takes float16 or bfloat16, not {rows.dtype}"
    if rows.shape[1] not in widths:
        return f"H={rows.shape[1]} is not {_fused.listed(widths)} in steps of {widths.step}"
    return None


def _declines_dispatch(call: Call) -> str | None:
    params, top_k = call.params, call.inputs[1].shape[1]
    if params["layout"] != "expert":
        return 'it has only the "expert" layout'
    if params["quant"]:
        return "it documents no MXFP8 or FP8"
    if len(call.inputs) > 3 or len(call.inputs[0].shape) != 2:
        return "it takes only one matrix of tokens"
    if params["align"] != 1:
        return "it does not align the experts' rows"
    if not params["zero_fill"]:
        return "it has no zero_fill=False"
    if params["max_tokens"] is not None:
        return "it forbids repeated ids, and max_tokens forbids waiting for a look at them"
    if not 0 < top_k <= _MOST_SLOTS:
        return f"K={top_k} is outside 1 to {_MOST_SLOTS}"
    if params["num_experts"] > _MOST_EXPERTS:
        return f"it takes up to {_MOST_EXPERTS} experts"
    return _declines_rows(call)


def _declines_own(call: Call) -> str | None:
    if reason := _declines_framework(call):
        return reason
    tokens, most = call.inputs[0].shape[0], _MOST_TOKENS[str(_cann.generation())]
    if not 0 < tokens <= most:
        return f"T={tokens} is outside 1 to {most}"
    # The need grows with the largest T, whose rank therefore speaks for all.
    needed, setting = -(-_buffer_bytes(call) >> 20), os.environ.get("HCCL_BUFFSIZE", "200")
    if not setting.isdigit() or needed > int(setting):
        return f"it needs HCCL_BUFFSIZE={needed} or more"
    return None


def _declines_framework(call: Call) -> str | None:
    return None if call.framework.name == "torch" else "only torch_npu has it"


def _declines_combine(call: Call) -> str | None:
    """Ranks that differ in framework have had no v2 dispatch, so all run the portable form."""
    if call.deterministic:
        return "the group is deterministic, and CANN does not promise its order of summation"
    if call.params["biased"]:
        return "it adds no bias"
    if len(call.inputs[0].shape) != 2:
        return 'it has only the "expert" layout'
    return _declines_rows(call) or _declines_framework(call)


def _buffer_bytes(call: Call) -> int:
    (tokens, width), top_k = call.inputs[0].shape, call.inputs[1].shape[1]
    local, row = int(call.params["num_experts"]) // call.size, 2 * width
    if _cann.generation() == "A2":
        return 2 * (tokens * call.size * min(local, top_k) * row + (2 << 20))

    def up(nbytes: int, unit: int) -> int:
        return -(-nbytes // unit) * unit

    # The ops count one shared expert by default.
    return 2 * tokens * (local * call.size * up(up(row, 32) + 64, 512) + (top_k + 1) * up(row, 512))


def _dispatch(call: Call, communicator: Communicator, willing: bool) -> Runner:
    framework, portable, x = call.framework, call.portable(), call.inputs[0]
    no_rows = x.resized(1, 0)
    route = call.step("moe_dispatch", [no_rows, *call.inputs[1:]], [], **call.params)

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        able = willing and _fused.is_free("experts", communicator)
        if able:
            ids, slots = inputs[1].int().sort(1)
            # v2 takes no unused slot, and no expert twice in a row.
            able = not bool((ids[:, 0] < 0).any() | (ids[:, 1:] == ids[:, :-1]).any())
        tokens = communicator.peers.gather(x.shape[0] if able else 0)
        name = _expert_communicator(communicator) if all(tokens) else None
        if name is None:
            portable(inputs, outputs)
            return
        import torch
        import torch_npu

        route([framework.empty(no_rows), *inputs[1:]], outputs)
        group = name, call.size, call.rank, call.params["num_experts"]
        options: dict[str, Any] = {"global_bs": max(tokens) * call.size}
        scales, on_a2 = None, _cann.generation() == "A2"
        if on_a2:
            options["comm_alg"], scales = "fullmesh", torch.ones_like(ids, dtype=torch.float32)
        with communicator.queueing(call):
            if earlier := communicator.open_dispatch:
                earlier.combine(framework.zeros(earlier.rows), None)
            rows, _, info, _, counts, _, arrived_scales = torch_npu.npu_moe_distribute_dispatch_v2(
                inputs[0], ids, *group, expert_scales=scales, **options
            )
        if on_a2:
            options["expand_scales"] = arrived_scales
        communicator.open_dispatch = _Dispatch(
            inputs[-1], framework.spec(rows), ids, slots, info, counts, group, options
        )
        outputs[0] = rows[: len(outputs[0])].clone()  # a view would keep the padding alive

    return run


def _expert_communicator(communicator: Communicator) -> str | None:
    """Collective. It may carry no other op, and takes memory that the device may not have."""
    if communicator.lacks_experts:
        return None
    try:
        name = communicator.name("experts")
    except UnsupportedError:
        communicator.lacks_experts = True
        return None
    _fused.claim("experts", communicator)
    return name


def _combine(call: Call, communicator: Communicator) -> Runner:
    framework, portable, spec = call.framework, call.portable(), call.inputs[0]
    weight_specs = [weights.like(dtype=_FLOAT32) for weights in call.inputs[1:]]
    # v2 weighs rows where their token lives, so weights go back there as their gradients would.
    send_back = call.step("moe_dispatch.backward", weight_specs, []) if weight_specs else None

    def run(inputs: Sequence[Any], outputs: list[Tensor]) -> None:
        y, handle, dispatch = inputs[0], inputs[-1], communicator.open_dispatch
        is_pair = dispatch is not None and dispatch.handle is handle
        if not is_pair or dispatch.rows.resized(0, len(y)) != spec:
            portable(inputs, outputs)
            return
        communicator.open_dispatch = None
        weights: list[Tensor] = []
        if send_back:
            send_back([framework.cast(inputs[1], _FLOAT32), handle], weights)
        padded = framework.empty(dispatch.rows)
        framework.copy(padded[: len(y)], y)
        with communicator.queueing(call):
            outputs.append(dispatch.combine(padded, weights[0] if weights else None))

    return run


IMPLEMENTATIONS = (
    *_fused.voted("moe_dispatch", "fused", _dispatch, _declines_dispatch, _declines_own),
    Implementation("moe_combine", "hccl", "fused", _combine, _declines_combine, 60),
)
