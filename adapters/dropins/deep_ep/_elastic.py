"""`ElasticBuffer`: the ops' "rank" layout, or their "expert" layout if it is expanded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import unicomm as uc
from _unicomm_shared.deep_ep.base import (
    FLOAT32,
    INT64,
    BaseBuffer,
    Handle,
    as_given,
    or_unused,
    round_up,
)
from _unicomm_shared.deep_ep.events import Event, EventOverlap
from _unicomm_shared.deep_ep.scheduling import Schedule
from unicomm.plugin import Spec, Tensor, moe_return_weights

from ._handle import EPHandle
from .utils import EventHandle, _probe

#: What a call beside compute takes if it is given no count, as a started op does.
_OVERLAPPED_SMS = 20
#: The rows of 4-byte scales that fill the 16 bytes to which TMA aligns a column.
_TMA_ROWS = 4
#: A slot's id and weight.
_SLOT_BYTES = 12


def get_logical_domain_size(group: Any) -> tuple[int, int]:
    """All ranks form one scale-up domain, on any number of hosts."""
    return 1, uc.adopt(group).size


class _Tokens(NamedTuple):
    tensors: Sequence[Tensor]
    specs: Sequence[Spec]
    has_scales_by_column: bool

    def results(self, rows: int) -> Sequence[Spec]:
        specs = [spec.resized(0, rows) for spec in self.specs]
        if self.has_scales_by_column:
            specs[1] = specs[1].like([specs[1].shape[1], round_up(rows, _TMA_ROWS)])
        return specs

    def laid_out(self, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.has_scales_by_column:
            return arrived
        data, scales = arrived
        columns = scales.new_empty(self.results(len(scales))[1].shape)
        columns[:, : len(scales)].copy_(scales.t())
        return data, columns


class _Sent(NamedTuple):
    rows: Sequence[Tensor]
    ids: Tensor
    weights: Tensor
    event: Event | None


class ElasticBuffer(BaseBuffer):
    """The order of rows is always deterministic. Sizes and network settings are unused."""

    _probe = staticmethod(_probe)

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise uc.UnsupportedError("ElasticBuffer: unicomm has no storage for num_cpu_bytes")
        timeouts = {num_cpu_timeout_secs, num_gpu_timeout_secs}
        super().__init__(group, min((each for each in timeouts if each is not None), default=None))
        self.rank_idx, self.num_ranks = self._group.rank, self._group.size
        hint = self.get_buffer_size_hint(self._group, num_max_tokens_per_rank, hidden, num_topk)
        self.num_bytes = hint if num_bytes is None else num_bytes
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode, self.num_allocated_qps = allow_hybrid_mode, num_allocated_qps
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Nothing is allocated by it, but callers make a new buffer only when it has grown."""
        token_bytes = 2 * hidden + _SLOT_BYTES * (num_topk + 1)
        return uc.adopt(group).size * (num_max_tokens_per_rank + 1) * token_bytes

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_logical_domain_size(self) -> tuple[int, int]:
        return get_logical_domain_size(self._group)

    get_physical_domain_size = get_logical_domain_size

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        return _OVERLAPPED_SMS

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self._barrier()
        if with_cpu_sync:
            self._group.check()

    def dispatch(
        self,
        x: Any,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """The rows, their local ids and weights, the handle and the event."""
        op, totals = "dispatch", cumulative_local_expert_recv_stats
        payloads, specs = self._payloads(op, x)
        events = previous_event, previous_event_before_epilogue
        schedule = self._schedule_after(op, *events, async_with_compute_stream, num_sms)
        settings = {
            "num_experts": num_experts,
            "num_max_tokens_per_rank": num_max_tokens_per_rank,
            "expert_alignment": expert_alignment,
            "do_expand": bool(do_expand),
        }
        if handle is None:
            is_exact = do_cpu_sync is None or bool(do_cpu_sync)
            handle = self._new_handle(topk_idx, is_exact, num_sms, **settings)
        else:
            handle = self._own_handle(op, handle, EPHandle)
            if topk_idx is not None or do_cpu_sync:
                self._refuse(op, "a dispatch along a handle takes neither topk_idx nor do_cpu_sync")
            for name, value in settings.items():
                if value not in (None, kept := getattr(handle, name)):
                    self._refuse(op, f"{name} is {value}, but the handle's is {kept}")
        self._require_totals(op, totals, handle._local_experts)
        if by_column := use_tma_aligned_col_major_sf and len(payloads) == 2:
            self._describe(op, "the scales of x", payloads[1], 2)

        tokens = _Tokens(payloads, specs, bool(by_column))
        if handle._is_exact:
            sent = self._send_exactly(handle, tokens, topk_idx, topk_weights, totals, schedule)
        else:
            given = topk_idx, topk_weights, totals
            sent = self._send_at_once(handle, tokens, *given, bool(do_zero_padding), schedule)
        rows, ids, weights, event = sent
        if topk_idx is not None:
            handle._ready = event
        if by_column:
            rows = rows[0], rows[1][:, : handle._rows].t()
        if topk_weights is None:
            weights = None
        elif do_expand:
            weights = weights.squeeze(1)
        return as_given(rows), None if do_expand else ids, weights, handle, EventOverlap(event)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Each token's unweighted sum of its rows, its `[T, K]` weights, and the event."""
        handle = self._own_handle("combine", handle, EPHandle)
        events, num_sms = (
            (previous_event, previous_event_before_epilogue),
            num_sms or handle.num_sms,
        )
        schedule = self._schedule_after("combine", *events, async_with_compute_stream, num_sms)
        if topk_weights is not None and handle.do_expand:
            self._require_weights(topk_weights, (handle._rows,))
            topk_weights = topk_weights.unsqueeze(1)
        elif topk_weights is not None:
            self._require_weights(topk_weights, (handle._rows, handle._ids.shape[1]))
        if handle._hidden_rows:
            if (rows := self._describe("combine", "x", x, 2)[1]).shape[0] != handle._rows:
                self._refuse("combine", f"x is {rows}, but the dispatch gave {handle._rows} rows")
            schedule = _from_now(schedule)
            x, topk_weights = handle._with_hidden_rows(x), handle._with_hidden_rows(topk_weights)
        return self._combine(x, handle, topk_weights, bias, schedule, moe_return_weights)

    def _schedule_after(
        self, op: str, previous: Any, before_epilogue: Any, is_async: bool, num_sms: int
    ) -> Schedule:
        automatic = _OVERLAPPED_SMS if is_async and self.prefer_overlap_with_compute else None
        schedule = self._schedule(op, previous, is_async, num_sms or automatic)
        if before_epilogue is None:
            return schedule
        # There is no separate epilogue. The current stream gathers both events for the whole call.
        _from_now(self._schedule(op, before_epilogue, is_async, None))
        return _from_now(schedule)

    def _new_handle(
        self,
        topk_idx: Tensor,
        is_exact: bool,
        num_sms: int,
        num_experts: Any,
        num_max_tokens_per_rank: Any,
        expert_alignment: Any,
        do_expand: Any,
    ) -> EPHandle:
        op, most = "dispatch", num_max_tokens_per_rank
        most = self.num_max_tokens_per_rank if most is None else most
        alignment = 1 if expert_alignment is None else expert_alignment
        self._local_experts(op, num_experts)
        self._require_count(op, "num_max_tokens_per_rank", most, least=0)
        self._require_count(op, "expert_alignment", alignment)
        _, ids = self._describe(op, "topk_idx", topk_idx, 2)
        handle = EPHandle(
            self._scheduler, ids, is_exact, do_expand, num_experts, alignment, most, num_sms
        )
        if do_expand:
            handle._placement["presum"] = bool(self.allow_multiple_reduction)
        return handle

    def _send_exactly(
        self,
        handle: EPHandle,
        tokens: _Tokens,
        ids: Tensor | None,
        weights: Tensor | None,
        totals: Tensor | None,
        schedule: Schedule,
    ) -> _Sent:
        """The only unused rows are the gaps of the alignment, which are cheap to zero."""
        placement = {**handle._placement, "zero_fill": handle.do_expand}
        if ids is not None:
            routed = self._route(handle, ids, weights, schedule, **placement)
            handle._keep(routed)
            weights = routed.weights
        elif weights is not None:  # only a dispatch puts a slot's weight in its row
            again, schedule = Handle(self._scheduler, handle._ids), _from_now(schedule)
            weights = self._route(again, handle.topk_idx, weights, schedule, **placement).weights

        def send(x: Tensor, handle: EPHandle, totals: Tensor, *scales: Tensor) -> Sequence[Tensor]:
            if totals is not None:
                totals.add_(handle._counts)
            return tokens.laid_out(uc.moe_redispatch((x, *scales), handle._routes))

        x, *scales = tokens.tensors
        operands, results = (x, handle, totals, *scales), partial(tokens.results, handle._rows)
        rows, event = self._scheduler.run("dispatch", send, operands, schedule, results)
        return _Sent(rows, handle._row_ids, weights, event)

    def _send_at_once(
        self,
        handle: EPHandle,
        tokens: _Tokens,
        ids: Tensor | None,
        weights: Tensor | None,
        totals: Tensor | None,
        zero_fill: bool,
        schedule: Schedule,
    ) -> _Sent:
        """Routing is part of the one launch, so a dispatch along a handle simply routes again."""
        is_new = ids is not None
        options = {**handle._placement, "max_tokens": handle.num_max_tokens_per_rank}
        options.update(zero_fill=zero_fill, group=self._group)

        def send(
            x: Tensor,
            handle: EPHandle,
            ids: Tensor,
            weights: Tensor,
            totals: Tensor,
            *scales: Tensor,
        ) -> Sequence[Tensor]:
            ids = ids if is_new else handle._sent_ids()
            sent = uc.moe_dispatch((x, *scales), ids, or_unused(weights, ids), **options)
            if is_new:
                handle._routes = sent.handle
            if totals is not None:
                totals.add_(sent.tokens_per_expert)
            made = *sent.x, sent.topk_ids, sent.topk_weights
            *rows, ids, weights = handle._shown(made, sent.tokens_per_expert)
            return *tokens.laid_out(rows), ids, weights, sent.tokens_per_expert

        def results() -> Sequence[Spec]:
            ids = handle._ids.like([handle._rows, 1 if handle.do_expand else handle._ids.shape[1]])
            counts = ids.like([handle._local_experts], INT64)
            return *tokens.results(handle._rows), ids, ids.like(dtype=FLOAT32), counts

        x, *scales = tokens.tensors
        operands = x, handle, ids, weights, totals, *scales
        (*rows, ids, weights, counts), event = self._scheduler.run(
            "dispatch", send, operands, schedule, results
        )
        if is_new:
            handle._counts = counts
        return _Sent(rows, ids, weights, event)


def _from_now(schedule: Schedule) -> Schedule:
    """Starts from the end of the current stream, which takes over the wait for the event."""
    if schedule.after:
        schedule.after.current_stream_wait()
    return schedule._replace(after=None)
