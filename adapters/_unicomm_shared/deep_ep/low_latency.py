"""`Buffer` in low-latency mode, which is the ops' "padded" layout. Every launch counts here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unicomm.plugin import (
    FP8_BLOCK,
    DType,
    Framework,
    Spec,
    Tensor,
    device_waits,
    moe_combine_batched,
    moe_dispatch_batched,
)

from .base import FLOAT32, INT32, INT64, BaseBuffer, Handle, or_unused, round_up
from .config import SIZE_HINT
from .events import EventOverlap, streams_of
from .scheduling import Schedule, Step
from .waits import adding_waits

Hook = Callable[[], None]

_E4M3, _BYTE = DType("float8_e4m3fn", 1), DType("uint8", 1)
#: UE8M0 scales in an int32.
SCALES_PER_WORD = 4


class LowLatencyHandle(Handle):
    _framework: Framework
    #: As they would be without quantising.
    _rows: Spec
    _combine_buffer: Tensor | None = None


class Finish(NamedTuple):
    """How the caller wants to wait."""

    by_event: bool
    by_hook: bool


class LowLatencyBuffer(BaseBuffer):
    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return SIZE_HINT

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """The two modes share no memory that one could leave dirty for the other."""

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """What the next combine with this handle and `zero_copy=True` reads in place of its `x`."""
        own = self._own_handle("get_next_low_latency_combine_buffer", handle, LowLatencyHandle)
        if own._combine_buffer is None:
            with self._group.shared_memory():
                own._combine_buffer = own._framework.empty(own._rows)
        return own._combine_buffer

    def _low_latency_dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        max_tokens: int,
        experts: int,
        quant: str | None,
        finish: Finish,
        totals: Tensor | None = None,
        pack_scales: Callable[[Tensor], Tensor] | None = None,
        waits: Tensor | None = None,
    ) -> tuple[Any, Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        """The counts are added to `totals`. `pack_scales` turns `[L, blocks, rows]` into UE8M0."""
        op = "low_latency_dispatch"
        framework, tokens = self._describe(op, "x", x, 2)
        self._require_count(op, "num_max_dispatch_tokens_per_rank", max_tokens, least=0)
        local, room = self._local_experts(op, experts), self._group.size * max_tokens
        handle = LowLatencyHandle(self._scheduler, self._describe(op, "topk_idx", ids, 2)[1])
        handle._framework, handle._rows = framework, tokens.like((local, room, tokens.shape[1]))
        self._require_totals(op, totals, local)

        def send(x: Tensor, ids: Tensor, totals: Tensor | None) -> Sequence[Tensor]:
            (rows, *scales, counts), handle._routes = moe_dispatch_batched(
                x, ids, or_unused(None, ids), experts, quant, max_tokens, self._group
            )
            if totals is not None:
                totals.add_(counts)
            return rows, *(map(pack_scales, scales) if pack_scales else scales), counts

        def results() -> Sequence[Spec]:
            counts = tokens.like([local], INT32)
            if quant is None:
                return handle._rows, counts
            block, dtype = (
                (FP8_BLOCK * SCALES_PER_WORD, INT32) if pack_scales else (FP8_BLOCK, FLOAT32)
            )
            scales = tokens.like((local, round_up(tokens.shape[1], block) // block, room), dtype)
            return handle._rows.like(dtype=_BYTE), scales, counts

        made, event, hook = self._run(op, send, (x, ids), [totals], finish, results, waits)
        rows = made[0]
        if quant:
            data = framework.tensor_ops(tokens.device).view(rows, _E4M3)
            rows = data, framework.namespace.moveaxis(made[1], 1, 2)
        return rows, made[-1], handle, event, hook

    def _low_latency_combine(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        handle: Any,
        zero_copy: bool,
        out: Tensor | None,
        finish: Finish,
        waits: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        op = "low_latency_combine"
        handle = self._own_handle(op, handle, LowLatencyHandle)
        if zero_copy:  # servers keep a handle for each layer, which must not keep these rows
            x, handle._combine_buffer = handle._combine_buffer, None
        if zero_copy and x is None:
            self._refuse(op, "zero_copy needs get_next_low_latency_combine_buffer for this handle")
        _, rows = self._describe(op, "x", x, 3)
        total = rows.like((handle._ids.shape[0], rows.shape[2]))

        def combine(
            x: Tensor, ids: Tensor, weights: Tensor, handle: Handle, out: Tensor | None
        ) -> Sequence[Tensor]:
            summed = moe_combine_batched(x, ids, weights, handle._routes, out)
            return [summed] if out is None else []

        results = [total] * (out is None)
        made, event, hook = self._run(
            op, combine, (x, ids, weights), (handle, out), finish, lambda: results, waits
        )
        return made[0] if out is None else out, event, hook

    def _run(
        self,
        op: str,
        step: Step,
        inputs: Sequence[Tensor],
        others: Sequence[Any],
        finish: Finish,
        results: Callable[[], Sequence[Spec]],
        waits: Tensor | None,
    ) -> tuple[Sequence[Tensor], EventOverlap, Hook | None]:
        """With a hook, DeepEP has read the inputs when it returns, and then holds no SMs.

        Our kernels send and receive at once, so on a device all of it goes on the current stream.
        """
        if waits is not None:
            self._require_waits(op, waits, inputs[0])
            step, others = adding_waits(self._group, step), [*others, waits]
        is_async = finish.by_event
        if finish.by_hook:
            is_async = is_async or self._describe(op, "x", inputs[0])[1].device.type == "cpu"
            inputs = [self._copy(op, each) for each in inputs] if is_async else inputs
        schedule = Schedule(None, bool(is_async))
        made, event = self._scheduler.run(op, step, (*inputs, *others), schedule, results)
        hook = self._overlap(event).current_stream_wait if finish.by_hook else None
        return made, self._overlap(event if finish.by_event else None), hook

    def _require_waits(self, op: str, waits: Tensor, x: Tensor) -> None:
        name = f"{op.removeprefix('low_latency_')}_wait_recv_cost_stats"
        (framework, rows), (_, found) = self._describe(op, "x", x), self._describe(op, name, waits)
        if found != (wanted := rows.like([self._group.size], INT64)):
            given = f"{found} on {found.device}"
            self._refuse(op, f"{name} is {given}, but must be {wanted} on {wanted.device}")
        is_captured = (streams := streams_of(x)) and streams.is_capturing()
        if is_captured and device_waits(self._group, framework, rows.device) is None:
            self._refuse(op, f"a graph can fill {name} only on the `cuda` backend")

    def _copy(self, op: str, tensor: Tensor) -> Tensor:
        framework, spec = self._describe(op, "an input", tensor)
        framework.copy(copy := framework.empty(spec), tensor.detach())
        return copy
