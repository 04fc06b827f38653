"""Finds the ids that cannot be routed: strays, and repeats in the "padded" layout."""

from __future__ import annotations

from ..._contracts.backend import Call
from ..._contracts.errors import CommError
from ..._contracts.kernels import Buckets, Cell
from ..._contracts.spec import CPU, INT32, INT64, Tensor
from .tables import MINUS_ONE, Tables

MAX_EXPERTS = 65536
#: A cell holds this plus the id, for an id that repeats in a row of the "padded" layout.
REPEATED_ID = -(2**62)


def host_checks_ids(dispatch: Call) -> bool:
    """Otherwise nothing may wait for the device, and a bad id fails the group later."""
    return dispatch.params["max_tokens"] is None or dispatch.device == CPU


def checked_ids(dispatch: Call, ids: Tensor) -> Tensor:
    """An int32 copy. It waits for the device, and raises ValueError for a bad id."""
    kernels, experts = dispatch.kernels, dispatch.params["num_experts"]
    stray = stray_cell(dispatch, watched=False)
    narrow = narrowed_ids(dispatch, ids, stray)
    kernels.synchronize()
    if found := stray.host.value:
        kernels.clear(stray)
        dispatch._planner.monitor.check()  # ids from a device that gave up are garbage
        raise ValueError(
            f"topk_ids holds {_repeat(found)}"
            if _is_repeat(found)
            else f"topk_ids holds {found}, but with num_experts={experts} "
            f"an id must be -1 to {experts - 1}"
        )
    return narrow


def narrowed_ids(dispatch: Call, ids: Tensor, stray: Cell) -> Tensor:
    """An int32 copy. A bad id becomes -1, and is left in `stray`."""
    spec = dispatch.inputs[1]
    if dispatch.op == "moe_dispatch_batched":
        ids = without_repeats(dispatch, ids)
    elif dispatch.params["layout"] == "padded" and spec.numel:
        ids = _with_repeats_as_strays(dispatch, ids)
    narrow = dispatch.framework.empty(spec.like(dtype=INT32))
    dispatch.kernels.narrow_ids(ids, dispatch.params["num_experts"], narrow, stray)
    return narrow


def without_repeats(dispatch: Call, ids: Tensor) -> Tensor:
    """With -1 in each slot that repeats an earlier slot of its token."""
    if not dispatch.inputs[1].numel:
        return ids
    xp = dispatch.framework.namespace
    return dispatch.framework.dense(xp.where(_repeats(dispatch, ids), xp.full_like(ids, -1), ids))


def stray_cell(dispatch: Call, watched: bool) -> Cell:
    """Where a kernel leaves a bad id. One in the `watched` cell fails the group."""
    monitor, rank = dispatch._planner.monitor, dispatch.rank
    key = stray_cell, dispatch.kernels, watched  # a cell belongs to the kernels that made it
    cells: dict[object, Cell] = dispatch._planner.op_state
    if key not in cells:
        cell = cells[key] = dispatch.kernels.cell()

        def fault() -> CommError | None:
            if not (found := cell.host.value):
                return None
            what = _repeat(found) if _is_repeat(found) else f"{found}, which is no expert"
            return CommError(f"moe_dispatch: rank {rank}'s topk_ids held {what}", [rank])

        if watched:
            monitor.supervise(fault)
    return cells[key]


def _with_repeats_as_strays(dispatch: Call, ids: Tensor) -> Tensor:
    framework, xp = dispatch.framework, dispatch.framework.namespace
    ids = framework.cast(ids, INT64)
    marked = ids + xp.full_like(ids, REPEATED_ID)
    return framework.dense(xp.where(_repeats(dispatch, ids), marked, ids))


def _repeats(dispatch: Call, ids: Tensor) -> Tensor:
    """A stable sort by expert puts a repeat right behind another slot of its token."""
    framework, tables, shape = dispatch.framework, Tables(dispatch), dispatch.inputs[1].shape
    xp, experts = framework.namespace, dispatch.params["num_experts"]

    def constant(value: int, like: Tensor = ids) -> Tensor:
        return xp.full_like(like, value)  # Paddle would take a plain number through a float

    is_expert = (ids >= constant(0)) & (ids < constant(experts))
    keys = framework.dense(framework.cast(xp.where(is_expert, ids, constant(-1)), INT32))
    slots = tables.sort(keys, Buckets(0, 1, experts), shape[0] * shape[1])
    before = tables.take(slots.order, slots.position - constant(1, keys), shape, MINUS_ONE)
    is_same_expert = tables.take_slots(keys, before, shape, MINUS_ONE) == keys
    is_same_token = before // constant(shape[1], keys) == tables.numbers(shape[0])[:, None]
    return is_expert & is_same_expert & is_same_token


def _is_repeat(found: int) -> bool:
    return 0 <= found - REPEATED_ID < MAX_EXPERTS


def _repeat(found: int) -> str:
    return f'{found - REPEATED_ID} more than once in a row, which the "padded" layout forbids'
