"""One dispatch and combine through torch_npu's v2 ops, with no look at the ids by the host.

v2 forbids an id of -1 and an id that repeats in a row. So it never sees the real ids. Each rank has
K stand-by experts, and slot k of a token goes to number k on the rank of its real expert, or on its
own rank if it is unused. All ranks gather all ids, and so know which row of v2 is whose.

Three orders number the same W·N·K places:

slots     by source rank, token and slot
arrivals  v2's rows: by slot, source rank and token, and then the slots that went elsewhere
rows      unicomm's rows: by local expert, source rank, token and slot, and then the unused ones
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from unicomm.plugin import Call, Runner, Tensor

#: The planes of the int32 table that the ranks gather.
PLANES = _IDS, _TARGETS, _WEIGHTS = range(3)


class Lookups:
    """The constants of all dispatches with one number of experts and one K."""

    def __init__(self, call: Call, most_tokens: int) -> None:
        experts, top_k = call.params["num_experts"], call.inputs[1].shape[1]
        self.local = local = experts // call.size

        def table(values: Any, dtype: Any) -> Tensor:
            return torch.tensor([*values], dtype=dtype, device=str(call.device))

        def key(number: int, each: int) -> int:
            return number % each if number // each == call.rank else each

        # By id, with -1 last: the first stand-by expert of its rank, and its place among the rows.
        # Keys are floats, as integers would be sorted on the AI CPU.
        ranks = *(expert // local for expert in range(experts)), call.rank
        self.targets = table((rank * top_k for rank in ranks), torch.int32)
        self.row_keys = table((key(id, local) for id in (*range(experts), -1)), torch.float32)
        #: By stand-by expert.
        self.arrival_keys = table((key(n, top_k) for n in range(call.size * top_k)), torch.float32)
        self.slots = table(range(top_k), torch.int32)
        self.all_row_keys = table(range(local + 1), torch.float32)[:, None]
        self.numbers = torch.arange(call.size * most_tokens * top_k, device=str(call.device))
        self.ones = self.row_keys.new_ones(most_tokens, top_k)
        call.kernels.synchronize()  # any stream may use them

    def inverse(self, order: Tensor) -> Tensor:
        return torch.empty_like(order).scatter_(0, order, self.numbers[: len(order)])


class Exchange:
    """Every rank sends `room` tokens. Those that it does not have go nowhere, like unused slots."""

    def __init__(self, call: Call, lookups: Lookups, room: int, name: str, on_a2: bool) -> None:
        self.call, self.room, self._lookups, self._on_a2 = call, room, lookups, on_a2
        self._group = name, call.size, call.rank, call.size * call.inputs[1].shape[1]
        self._options: dict[str, Any] = {"global_bs": room * call.size}
        if on_a2:
            self._options["comm_alg"] = "fullmesh"

    def route(self, ids: Tensor, weights: Tensor, gather: Runner) -> None:
        lookups, shape = self._lookups, (len(PLANES), self.room, ids.shape[1])
        table = ids.new_empty(shape) if len(ids) == self.room else ids.new_full(shape, -1)
        table[_IDS, : len(ids)] = ids
        table.view(torch.float32)[_WEIGHTS, : len(ids)] = weights
        self._targets = torch.add(lookups.targets[table[_IDS]], lookups.slots, out=table[_TARGETS])
        everyone = table.new_empty(self.call.size, *shape)
        gather([table], [everyone])

        self._weights = everyone.view(torch.float32)[:, _WEIGHTS]
        self._slot_keys = lookups.row_keys[everyone[:, _IDS]]
        self._row_keys, self._slot_of_row = self._slot_keys.view(-1).sort(stable=True)
        arrival_keys = lookups.arrival_keys[everyone[:, _TARGETS]].view(-1)
        self._row_of_slot = lookups.inverse(self._slot_of_row)
        self._row_of_arrival = self._row_of_slot[arrival_keys.sort(stable=True).indices]
        has_key = self._row_keys == lookups.all_row_keys
        self._is_for_expert, self._is_unused = has_key[:-1], has_key[-1, :, None]

    def arrived_slots(self) -> Tensor:
        return (self._slot_keys < self._lookups.local).int() - 1

    def dispatch(self, x: Tensor, wait: Callable[[], None]) -> list[Tensor]:
        """The results of `moe_dispatch`. Without `max_tokens` it reads the counts after `wait`."""
        lookups, params = self._lookups, self.call.params
        scales = lookups.ones[: self.room] if self._on_a2 else None
        arrivals, _, info, _, received, _, arrived_scales = (
            torch_npu.npu_moe_distribute_dispatch_v2(
                _padded(x, self.room),
                self._targets,
                *self._group,
                expert_scales=scales,
                **self._options,
            )
        )
        self._opaque = info, received
        if self._on_a2:
            self._options["expand_scales"] = arrived_scales
        counts = self._is_for_expert.sum(1)
        self.rows = len(arrivals)
        if params["max_tokens"] is None:
            wait()
            self.rows = sum(counts.tolist())
        used = slice(self.rows)
        rows = arrivals.index_select(0, lookups.inverse(self._row_of_arrival)[used])
        ids = self._row_keys[used, None].to(getattr(torch, self.call.inputs[1].dtype.name))
        weights = self._weights.take(self._slot_of_row[used, None])
        if params["max_tokens"] is not None:
            ids.masked_fill_(self._is_unused, -1)
            weights.masked_fill_(self._is_unused, 0)
            if params["zero_fill"]:
                rows.masked_fill_(self._is_unused, 0)
        return [rows, ids, weights, counts]

    def combine(self, y: Tensor, weights: Tensor | None, scatter: Runner) -> Tensor:
        """v2 weighs rows where their token lives, so `scatter` takes the weights back there."""
        places, scales = len(self._is_unused), self._lookups.ones[: self.room]
        if weights is not None:
            used = _padded(weights.float(), places).masked_fill(self._is_unused, 0)
            scales = torch.empty_like(scales)
            scatter([used[self._row_of_slot].view(-1, scales.shape[1])], [scales])
        arrivals = _padded(y, places).index_select(0, self._row_of_arrival)
        arrivals.masked_fill_(self._is_unused[self._row_of_arrival], 0)  # they may hold NaN
        return self._combine(arrivals, scales)[: self.call.inputs[0].shape[0]].detach()

    def end(self) -> None:
        """The vendor wants a combine for each dispatch."""
        zeros = self.call.framework.zeros(self.call.inputs[0].resized(0, len(self._is_unused)))
        self._combine(zeros, self._lookups.ones[: self.room])

    def _combine(self, arrivals: Tensor, scales: Tensor) -> Tensor:
        return torch_npu.npu_moe_distribute_combine_v2(
            arrivals, self._targets, *self._opaque, scales, *self._group, **self._options
        )


def _padded(matrix: Tensor, rows: int) -> Tensor:
    """The added rows hold anything."""
    if len(matrix) == rows:
        return matrix
    padded = matrix.new_empty(rows, matrix.shape[1])
    padded[: len(matrix)] = matrix
    return padded
