"""Paddle's `deep_ep`, which has an early form of DeepEP's `Buffer`. See docs/deep-ep.md."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import paddle

from _unicomm_shared.deep_ep import events
from _unicomm_shared.deep_ep.base import BaseBuffer
from _unicomm_shared.deep_ep.config import Config
from _unicomm_shared.deep_ep.events import Event, streams_of
from _unicomm_shared.deep_ep.low_latency import Finish, Hook, LowLatencyBuffer
from _unicomm_shared.deep_ep.normal import NormalBuffer
from _unicomm_shared.deep_ep.scheduling import Scheduler
from unicomm.plugin import FP8_BLOCK, Tensor

__all__ = [
    "Buffer",
    "Config",
    "EventOverlap",
    "get_event_from_calc_stream",
    "get_event_from_comm_stream",
    "get_event_from_custom_stream",
]

#: By the id of Paddle's group.
_schedulers: WeakValueDictionary[int, Scheduler] = WeakValueDictionary()


def _probe() -> Tensor:
    return paddle.empty([0])


class EventOverlap(events.EventOverlap):
    def calc_stream_wait(self, group_idx: int) -> None:
        self.current_stream_wait()

    def comm_stream_wait(self, group_idx: int) -> None:
        scheduler, event = _schedulers.get(group_idx), self.event
        if event and event.streams and scheduler:
            event.streams.hold(scheduler.stream(event.streams, _probe()), event.mark())
        else:
            self.current_stream_wait()


def get_event_from_calc_stream(group_id: int) -> EventOverlap:
    return EventOverlap(Event(streams_of(_probe())))


def get_event_from_comm_stream(group_id: int) -> EventOverlap:
    """The end of the asynchronous calls that the group's buffers have made."""
    scheduler = _schedulers.get(group_id)
    return EventOverlap(scheduler.end if scheduler else Event())


def get_event_from_custom_stream(stream: Any) -> EventOverlap:
    """`stream` is the `stream_base` of a `paddle.device.Stream`."""
    streams = streams_of(_probe())
    return EventOverlap(Event(streams, streams and paddle.device.Stream(stream_base=stream)))


class PaddleBuffer(BaseBuffer):
    """What both of Paddle's forms have."""

    _overlap = EventOverlap
    _probe = staticmethod(_probe)

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        if hasattr(group, "id"):  # unicomm's own groups have none
            _schedulers[group.id] = self._scheduler

    def barrier_all(self) -> None:
        self._barrier()

    @staticmethod
    def _version(tensor: Tensor) -> int | None:
        return int(tensor.inplace_version)


class Buffer(NormalBuffer, LowLatencyBuffer, PaddleBuffer):
    """Both modes are always available. The sizes are only kept."""

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 12,
    ) -> None:
        super().__init__(group)
        self.rank, self.group_size = self._group.rank, self._group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        bias: Any = None,
    ) -> tuple[Tensor, Tensor | None, events.EventOverlap]:
        """In Paddle `config` comes fourth."""
        return super().combine(x, handle, topk_weights, bias, config, previous_event, async_finish)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        expertwise_scale: Tensor | None,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = FP8_BLOCK,
    ) -> tuple[Any, Tensor, Any, events.EventOverlap, Hook | None]:
        """The `[L, W * N, H]` rows, int32 counts, the handle, the event and the hook."""
        op = "low_latency_dispatch"
        self._refuse_unsupported(op, expertwise_scale=expertwise_scale)
        if use_fp8 and num_per_channel != FP8_BLOCK:
            self._refuse(op, f"num_per_channel must be {FP8_BLOCK}, not {num_per_channel}")
        quant, finish = "fp8" if use_fp8 else None, Finish(async_finish, return_recv_hook)
        most = num_max_dispatch_tokens_per_rank
        return self._low_latency_dispatch(x, topk_idx, most, num_experts, quant, finish)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, events.EventOverlap, Hook | None]:
        """Each token's weighted sum of its rows, the event and the hook."""
        finish = Finish(async_finish, return_recv_hook)
        return self._low_latency_combine(x, topk_idx, topk_weights, handle, zero_copy, out, finish)
