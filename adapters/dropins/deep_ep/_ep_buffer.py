"""`EPBuffer`: `ElasticBuffer` with the signatures of DeepEP 2.5."""

from __future__ import annotations

from typing import Any

import torch

import unicomm as uc
from unicomm.plugin import Tensor

from ._elastic import ElasticBuffer
from ._handle import EPHandle


class EPBuffer(ElasticBuffer):
    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        *later: Any,
        **named: Any,
    ) -> None:
        """From `deterministic` on, the arguments are those of `ElasticBuffer`."""
        if lb_allocation_plan_or_num_bytes:
            raise uc.UnsupportedError(
                "EPBuffer: unicomm has no storage for lb_allocation_plan_or_num_bytes"
            )
        sizes = num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
        super().__init__(group, num_bytes, 0, *sizes, *later, **named)

    def barrier(
        self, wait_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        super().barrier(wait_comm_stream, with_cpu_sync, sequential)

    def dispatch(  # type: ignore[override]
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """With `defer_epilogue` only the event, whose wait returns the other results."""
        *results, event = super().dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
            handle=handle,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            do_zero_padding=do_zero_padding,
            use_tma_aligned_col_major_sf=use_tma_aligned_col_major_sf,
        )
        if not defer_epilogue:
            return *results, event
        event.register_hook_after_wait(lambda: tuple(results))
        return event

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """With `defer_epilogue` only the event, whose wait returns the other results."""
        total, weights, event = super().combine(
            x,
            handle,
            topk_weights,
            None if defer_epilogue else bias,
            num_sms,
            previous_event=previous_event,
            async_with_compute_stream=async_with_compute_stream,
        )
        if not defer_epilogue:
            return total, weights, event
        # DeepEP reads the biases at the wait, so the caller may not have computed them yet.
        biases = self._biases(bias, tuple(total.shape))
        event.register_hook_after_wait(lambda: (_plus(total, biases), weights))
        return event


def _plus(total: Tensor, biases: list[Tensor]) -> Tensor:
    wide = torch.promote_types(total.dtype, torch.float32)
    return (
        sum((each.detach() for each in biases), total.to(wide)).to(total.dtype) if biases else total
    )
