"""`Buffer` in normal mode, which is the ops' "rank" layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import unicomm as uc
from unicomm.plugin import Spec, Tensor

from .base import FLOAT32, BaseBuffer, Handle, as_given, or_unused, round_up
from .config import Config
from .events import Event, EventOverlap, streams_of
from .layout import BOOL, Layout, ids_for, layout_of, layout_specs
from .scheduling import Schedule


class NormalHandle(Handle):
    _rows: int


class _KnownLayout(NamedTuple):
    ids: Tensor
    layout: Layout
    versions: Sequence[int | None]


class NormalBuffer(BaseBuffer):
    #: Bounds the SMs of calls in normal mode that are given no `config`.
    num_sms = 20
    _last_layout: _KnownLayout | None = None

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        if new_num_sms < 1:
            raise ValueError(f"set_num_sms: the count must be 1 or more, not {new_num_sms}")
        NormalBuffer.num_sms = new_num_sms

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    get_combine_config = get_dispatch_config

    @classmethod
    def capture(cls) -> EventOverlap:
        return cls._overlap(Event(streams_of(cls._probe())))

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, None, tokens for each expert, `is_token_in_rank` and the event."""
        op, size = "get_dispatch_layout", self._group.size
        framework, ids = self._describe(op, "topk_idx", topk_idx, 2)
        self._local_experts(op, num_experts)
        made, event = self._scheduler.run(
            op,
            lambda ids: layout_of(framework, ids, num_experts, size),
            [topk_idx],
            self._schedule(op, previous_event, async_finish, None),
            lambda: layout_specs(ids, num_experts, size),
        )
        layout = Layout(*made)
        self._last_layout = _KnownLayout(topk_idx, layout, [*map(self._version, layout[1:])])
        return layout[0], None, layout[1], layout[2], self._overlap(event)

    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """The rows, their local ids and weights, each expert's count, the handle and the event."""
        op = "dispatch"
        payloads, specs = self._payloads(op, x)
        schedule = self._schedule(op, previous_event, async_finish, self._sms(config))
        if handle is not None:
            handle = self._own_handle(op, handle, NormalHandle)
            if topk_idx is not None or topk_weights is not None:
                self._refuse(op, "topk_idx and topk_weights must be None with a handle")
            if num_worst_tokens not in (0, handle._rows):
                self._refuse(op, f"num_worst_tokens must be 0 or the handle's {handle._rows} rows")
            rows, event = self._follow(handle, payloads, specs, schedule)
            return rows, None, None, None, None, event

        self._require_count(op, "expert_alignment", expert_alignment)
        self._require_count(op, "num_worst_tokens", num_worst_tokens, least=0)
        ids = self._routing_ids(topk_idx, is_token_in_rank, num_tokens_per_expert, schedule)
        if topk_idx is None and topk_weights is not None:
            self._refuse(op, "topk_weights needs topk_idx")
        handle = NormalHandle(self._scheduler, self._describe(op, "topk_idx", ids, 2)[1])
        experts = num_tokens_per_expert.shape[0]  # type: ignore[union-attr]
        if num_worst_tokens:
            handle._rows, counts = num_worst_tokens, list[int]()
            operands = ids, topk_weights, *payloads
            (*tensors, ids, weights), event = self._at_once(
                handle, operands, specs, experts, schedule
            )
            rows = as_given(tensors)
        else:
            placement = {"num_experts": experts, "layout": "rank", "zero_fill": False}
            ids, weights, _, counts = self._route(handle, ids, topk_weights, schedule, **placement)
            if topk_idx is None:
                counts = self._summed_counts(num_tokens_per_expert, schedule)
            handle._rows = ids.shape[0]
            rows, event = self._follow(handle, payloads, specs, schedule)
        return (
            rows,
            None if topk_idx is None else ids,
            None if topk_weights is None else weights,
            [round_up(count, expert_alignment) for count in counts],
            handle,
            event,
        )

    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Each token's unweighted sum of its rows, that of their weights, and the event."""
        handle = self._own_handle("combine", handle, NormalHandle)
        schedule = self._schedule("combine", previous_event, async_finish, self._sms(config))
        if topk_weights is not None:
            self._require_weights(topk_weights, (handle._rows, handle._ids.shape[1]))
        return self._combine(x, handle, topk_weights, bias, schedule, uc.moe_combine)

    def _sms(self, config: Any) -> int:
        """Paddle's compiled `Config` shows none of its settings, and they change no result."""
        return getattr(config, "num_sms", self.num_sms)

    def _routing_ids(
        self, ids: Tensor | None, in_rank: Tensor, per_expert: Tensor, schedule: Schedule
    ) -> Tensor:
        """DeepEP routes by the layout and the ops by the ids, so the two must say the same."""
        op, size = "dispatch", self._group.size
        _, counts = self._describe(op, "num_tokens_per_expert", per_expert, 1)
        framework, mask = self._describe(op, "is_token_in_rank", in_rank, 2)
        local_experts = self._local_experts(op, counts.numel)
        if (mask.dtype, mask.shape[1]) != (BOOL, size):
            self._refuse(op, f"is_token_in_rank is {mask}, but must be bool[T, {size}]")
        if ids is None:
            (ids,), _ = self._scheduler.run(
                op, lambda mask: [ids_for(framework, mask, local_experts)], [in_rank], schedule
            )
        elif not self._is_last_layout(ids, per_expert, in_rank):
            self._describe(op, "topk_idx", ids, 2)

            def compare(ids: Tensor, *given: Tensor) -> Sequence[Tensor]:
                implied = layout_of(framework, ids, counts.numel, size)[1:]
                if [each.tolist() for each in given] != [each.tolist() for each in implied]:
                    self._refuse(
                        op, "is_token_in_rank and num_tokens_per_expert contradict topk_idx"
                    )
                return []

            self._scheduler.run(op, compare, (ids, per_expert, in_rank), schedule)
        return ids

    def _is_last_layout(self, ids: Tensor, *given: Tensor) -> bool:
        if (last := self._last_layout) is None or last.ids is not ids:
            return False
        is_same = all(a is b for a, b in zip(given, last.layout[1:], strict=True))
        return is_same and last.versions == [*map(self._version, given)]

    def _summed_counts(self, per_expert: Tensor, schedule: Schedule) -> list[int]:
        counts: list[int] = []

        def add(per_expert: Tensor) -> Sequence[Tensor]:
            counts.extend(uc.reduce_scatter(per_expert, group=self._group).tolist())
            return []

        self._scheduler.run("dispatch", add, [per_expert], schedule)
        return counts

    def _follow(
        self,
        handle: NormalHandle,
        payloads: Sequence[Tensor],
        specs: list[Spec],
        schedule: Schedule,
    ) -> tuple[Any, EventOverlap]:
        rows, event = self._scheduler.run(
            "dispatch",
            lambda *operands: uc.moe_redispatch(operands[:-1], handle._routes),
            (*payloads, handle),
            schedule,
            lambda: [spec.resized(0, handle._rows) for spec in specs],
        )
        return as_given(rows), self._overlap(event)

    def _at_once(
        self,
        handle: NormalHandle,
        operands: Sequence[Tensor],
        specs: list[Spec],
        experts: int,
        schedule: Schedule,
    ) -> tuple[Sequence[Tensor], EventOverlap]:
        """With `num_worst_tokens`. `operands` are the ids, the weights and the payloads."""
        rows, size, tokens = handle._rows, self._group.size, handle._ids.shape[0]
        if rows % size or tokens * size > rows:
            self._refuse(
                "dispatch",
                f"num_worst_tokens is {rows}, but must be {size} times a bound on every rank's "
                f"tokens, and this rank has {tokens}",
            )
        dispatch = partial(
            uc.moe_dispatch, max_tokens=rows // size, zero_fill=False, group=self._group
        )

        def send(ids: Tensor, weights: Tensor | None, *payloads: Tensor) -> Sequence[Tensor]:
            sent = dispatch(payloads, ids, or_unused(weights, ids), experts, "rank")
            handle._routes = sent.handle
            return *sent.x, sent.topk_ids, sent.topk_weights

        results = *specs, handle._ids, handle._ids.like(dtype=FLOAT32)
        made, event = self._scheduler.run(
            "dispatch", send, operands, schedule, lambda: [s.resized(0, rows) for s in results]
        )
        return made, self._overlap(event)
