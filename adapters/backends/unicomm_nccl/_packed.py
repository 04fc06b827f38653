"""Even gathers and scatters along a later dim, or of a quantised pair, as NCCL's own collectives.

Their portable form sends between all pairs, which crosses a link between hosts or sockets many
times more often than a ring does. NCCL needs each rank's slice in one run, so a copy packs them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from unicomm.plugin import Call, Runner, Spec


def all_gather(call: Call, connection: object) -> Runner:
    gathers = [_gather(call, share) for share in call.inputs]

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        for gather, x, out in zip(gathers, inputs, outputs, strict=True):
            gather([x], [out])

    return run


def reduce_scatter(call: Call, connection: object) -> Runner:
    framework, (share,) = call.framework, call.outputs
    one, packed = _as_matrices(call, share)
    sizes, op = (1,) * call.size, call.params["op"]
    scatter = call.step("reduce_scatter", [packed], [one], sizes=sizes, op=op)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        by_row = framework.reshape(inputs[0], _swapped(packed))
        by_rank = framework.dense(framework.namespace.moveaxis(by_row, 0, 1))
        scatter([by_rank], [framework.reshape(outputs[0], one.shape)])

    return run


def _gather(call: Call, share: Spec) -> Runner:
    framework = call.framework
    one, packed = _as_matrices(call, share)
    gather = call.step("all_gather", [one], [packed], sizes=(1,) * call.size)

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        x = framework.reshape(inputs[0], one.shape)
        if one.shape[1] == 1:  # the slices already lie one after another
            gather([x], [framework.reshape(outputs[0], packed.shape)])
            return
        gather([x], [by_rank := framework.empty(packed)])
        by_row = framework.reshape(outputs[0], _swapped(packed))
        framework.copy(by_row, framework.namespace.moveaxis(by_rank, 0, 1))

    return run


def _as_matrices(call: Call, share: Spec) -> tuple[Spec, Spec]:
    """A stack of one rank's slice as a matrix, and the stack of all ranks'."""
    dim = call.params["dim"]
    matrix = math.prod(share.shape[:dim]), math.prod(share.shape[dim:])
    return share.like((1, *matrix)), share.like((call.size, *matrix))


def _swapped(packed: Spec) -> tuple[int, int, int]:
    ranks, rows, columns = packed.shape
    return rows, ranks, columns
