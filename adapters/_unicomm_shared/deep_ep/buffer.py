"""`Buffer` with DeepEP's own signatures, which its ports to other frameworks have kept."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor

from .events import EventOverlap
from .low_latency import Finish, Hook, LowLatencyBuffer
from .normal import NormalBuffer

FLOAT32_MANTISSA_BITS = 23


class OriginalBuffer(NormalBuffer, LowLatencyBuffer):
    """Both modes are always available. The sizes and the network's settings are only kept."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool | None = None,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        if enable_shrink:
            raise uc.UnsupportedError("Buffer: unicomm cannot mask ranks, as enable_shrink asks")
        if group is None and comm is None:
            raise ValueError("Buffer: give a group, or an mpi4py communicator as comm")
        super().__init__(comm if group is None else group)
        self.rank, self.group_size = self._group.rank, self._group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 and low-latency mode exist."""
        return True

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
    ) -> tuple[Any, Tensor, Any, EventOverlap, Hook | None]:
        """The `[L, W * N, H]` rows, int32 counts, the handle, the event and the hook."""
        op = "low_latency_dispatch"
        self._refuse_unsupported(op, use_nvfp4=use_nvfp4, x_global_scale=x_global_scale)
        if use_fp8 and use_ue8m0 and not round_scale:
            self._refuse(op, "use_ue8m0 needs round_scale")
        return self._low_latency_dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            ("fp8_pow2" if round_scale else "fp8") if use_fp8 else None,
            Finish(async_finish, return_recv_hook),
            cumulative_local_expert_recv_stats,
            self._as_ue8m0 if use_ue8m0 else None,
            dispatch_wait_recv_cost_stats,
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        overlap: bool = False,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        *,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Each token's weighted sum of its rows, the event and the hook.

        The arguments after `overlap` only describe it, as Blackwell's and Hopper's forks take them.
        """
        self._refuse_unsupported(
            "low_latency_combine",
            use_logfmt=use_logfmt,
            overlap=overlap,
            src_signals=src_signals,
            comp_signal=comp_signal,
        )
        finish = Finish(async_finish, return_recv_hook)
        return self._low_latency_combine(
            x, topk_idx, topk_weights, handle, zero_copy, out, finish, combine_wait_recv_cost_stats
        )

    @staticmethod
    @abstractmethod
    def _as_ue8m0(scales: Tensor) -> Tensor:
        """Powers of two `[L, blocks, rows]`, as words that each hold four blocks' exponents."""
