"""The handle of an `ElasticBuffer`'s dispatch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from _unicomm_shared.deep_ep.base import Handle, Routed, round_up
from _unicomm_shared.deep_ep.events import Event
from _unicomm_shared.deep_ep.scheduling import Scheduler
from unicomm.plugin import Spec, Tensor, moe_sent_ids, moe_tokens_by_source


class EPHandle(Handle):
    """Its tensors are computed when they are first read, as each costs launches."""

    #: int64, for each local expert.
    _counts: Tensor
    #: The local ids of an exact dispatch's rows.
    _row_ids: Tensor
    #: The end of the dispatch, if it was asynchronous.
    _ready: Event | None = None
    #: The ops leave room for tokens that repeat an expert, and DeepEP does not. Callers pass over
    #: all rows, so they do not get these last ones.
    _hidden_rows = 0

    def __init__(
        self,
        scheduler: Scheduler,
        ids: Spec,
        is_exact: bool,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
    ) -> None:
        """It `is_exact` if the host waits to learn the number of rows."""
        super().__init__(scheduler, ids)
        self.do_expand, self.num_experts, self.num_sms = do_expand, num_experts, num_sms
        self.expert_alignment = expert_alignment
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_recv_tokens_per_expert_list: list[int] = []
        self._is_exact, self._local_experts = is_exact, num_experts // scheduler.group.size
        self._was_captured = _is_capturing(ids)
        self._placement: dict[str, Any] = {"num_experts": num_experts, "layout": "rank"}
        self._rows = scheduler.group.size * num_max_tokens_per_rank
        if do_expand:
            self._placement.update(layout="expert", align=expert_alignment)
            top_k, gaps = ids.shape[1], (expert_alignment - 1) * self._local_experts
            self._rows, all_rows = (
                (self._rows * slots + gaps) // expert_alignment * expert_alignment
                for slots in (min(top_k, self._local_experts), top_k)
            )
            self._hidden_rows = 0 if is_exact else all_rows - self._rows

    @cached_property
    def topk_idx(self) -> Tensor:
        return self._computed(self._sent_ids)

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return self._computed(
            lambda: moe_tokens_by_source(self._routes).cumsum(0, dtype=torch.int32)
        )

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        """Where each expert's aligned rows end. If they are expanded, where its used rows end."""

        def ends() -> Tensor:
            counts = self._counts
            if self.expert_alignment == 1:
                return counts.cumsum(0, dtype=torch.int32)
            aligned = round_up(counts, self.expert_alignment)
            ends = aligned.cumsum(0, dtype=torch.int32)
            return ends.sub_(aligned - counts) if self.do_expand else ends

        return self._computed(ends)

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self._computed(lambda: self._counts.int())

    @property
    def num_recv_tokens(self) -> int:
        """Without `do_cpu_sync`, the most that could have come."""
        if not self._is_exact:
            return self._scheduler.group.size * self.num_max_tokens_per_rank
        return int(self.psum_num_recv_tokens_per_scaleup_rank[-1]) if self.do_expand else self._rows

    @property
    def num_expanded_tokens(self) -> int:
        if not (self.do_expand or self._is_exact):
            raise ValueError("num_expanded_tokens needs a dispatch with do_expand or do_cpu_sync")
        return self._rows if self.do_expand else sum(self.num_recv_tokens_per_expert_list)

    def _keep(self, routed: Routed) -> None:
        """Not the weights: autograd may make them own a node that holds this handle."""
        self._counts, self._row_ids, self._rows = routed.counts, routed.ids, len(routed.ids)
        aligned = (round_up(count, self.expert_alignment) for count in routed.host_counts)
        self.num_recv_tokens_per_expert_list = [*aligned]

    def _shown(self, results: Sequence[Tensor], counts: Tensor) -> Sequence[Tensor]:
        if not self._hidden_rows:
            return results
        torch._assert_async(
            round_up(counts, self.expert_alignment).sum() <= self._rows,
            "dispatch: tokens that repeat an expert have overflowed the expanded rows",
        )
        return [result[: self._rows] for result in results]

    def _with_hidden_rows(self, shown: Tensor | None) -> Tensor | None:
        if shown is None:
            return None
        rows = shown.new_empty((self._rows + self._hidden_rows, *shown.shape[1:]))
        rows[: self._rows] = shown.detach()
        return rows

    def _sent_ids(self) -> Tensor:
        return moe_sent_ids(self._routes).to(getattr(torch, self._ids.dtype.name), copy=True)

    def _computed(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._was_captured and not _is_capturing(self._ids):
            raise RuntimeError(
                "a tensor of an EPHandle must first be read in the graph that holds its dispatch, "
                "or the replays would not update it"
            )
        if self._ready:
            self._ready.current_stream_wait()
        self._scheduler.note_use_in_place()
        return compute()


def _is_capturing(spec: Spec) -> bool:
    return spec.device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())
