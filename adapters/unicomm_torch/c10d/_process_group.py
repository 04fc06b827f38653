"""The ProcessGroup. torch calls its methods from Python and from C++."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from _unicomm_process_group import Collectives, Communicator
from unicomm.plugin import Tensor

from .._eager import never_traced
from .._framework import Torch
from . import _reductions
from ._joining import join, seconds, unused_part
from ._tally import Tally
from ._toolkit import TorchToolkit
from ._work import Coalesced, Finished, Running

Collective = Callable[..., None]

_NO_TIME = timedelta()


def create(common: Any, options: object) -> ProcessGroup:
    world_ranks = common.global_ranks_in_group or [*range(common.group_size)]
    return ProcessGroup(common.store, common.group_rank, world_ranks, common.timeout)


def _plain(tensors: Any) -> list[Tensor]:
    """A flat list of aliases. Writing to them leaves autograd alone, as Gloo and NCCL do."""
    if isinstance(tensors, (list, tuple)):
        if len(tensors) == 1:
            return _plain(tensors[0])
        return [tensor for item in tensors for tensor in _plain(item)]
    if not isinstance(tensors, torch.Tensor):
        raise TypeError(f"expected tensors, not {type(tensors).__name__}")
    if type(tensors) is not torch.Tensor and hasattr(tensors, "trigger_wait"):
        tensors = tensors.trigger_wait()  # the result of a functional collective
    return [tensors if tensors.is_sparse else tensors.data]


def _options(kind: Any, *values: Any, opts: Any = None, **named: Any) -> Any:
    """From the short forms of a method, which take a root, an op or a timeout instead."""
    options = opts or kind()
    for value in (*values, *named.values()):
        if isinstance(value, kind):
            options = value
        elif isinstance(value, timedelta):
            options.timeout = value
        elif isinstance(value, int):
            options.rootRank = value
        elif value is not None:
            options.reduceOp = value
    return options


def _in_place(collective: Collective, kind: Any, *fields: str) -> Callable[..., Finished]:
    def method(self: ProcessGroup, tensors: Any, *rest: Any, **named: Any) -> Finished:
        options = rest[0] if rest and type(rest[0]) is kind else _options(kind, *rest, **named)
        return self._run(
            collective, _plain(tensors), [], options, *(getattr(options, f) for f in fields)
        )

    return method


def _out_of_place(collective: Collective, kind: Any, *fields: str) -> Callable[..., Finished]:
    def method(self: ProcessGroup, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> Finished:
        options = rest[0] if rest and type(rest[0]) is kind else _options(kind, *rest, **named)
        return self._run(
            collective,
            _plain(outputs),
            _plain(inputs),
            options,
            *(getattr(options, f) for f in fields),
        )

    return method


@never_traced
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    # It is also its own backend for every device, which torch asks about these.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Any, rank: int, world_ranks: list[int], timeout: timedelta) -> None:
        super().__init__(rank, len(world_ranks))
        self._store, self._timeout = store, timeout
        self._name = self._description = ""
        own = unused_part(store, rank, len(world_ranks), timeout)
        self._group = join(own, rank, len(world_ranks), world_ranks[rank], timeout)
        tally = Tally(own, rank, len(world_ranks))
        self._shared = Communicator(self._group, TorchToolkit(Torch()), seconds(timeout), tally)
        self._when_closed = self._shared.when_closed

    allreduce = _in_place(_reductions.all_reduce, c10d.AllreduceOptions, "reduceOp")
    allreduce_coalesced = _in_place(
        _reductions.all_reduce_coalesced, c10d.AllreduceCoalescedOptions, "reduceOp"
    )
    reduce = _in_place(_reductions.reduce, c10d.ReduceOptions, "reduceOp", "rootRank")
    broadcast = _in_place(Collectives.broadcast, c10d.BroadcastOptions, "rootRank")
    allgather = allgather_coalesced = _out_of_place(Collectives.all_gather, c10d.AllgatherOptions)
    reduce_scatter = _out_of_place(
        _reductions.reduce_scatter, c10d.ReduceScatterOptions, "reduceOp"
    )
    gather = _out_of_place(Collectives.gather, c10d.GatherOptions, "rootRank")
    gather_single = _out_of_place(Collectives.gather_single, c10d.GatherOptions, "rootRank")
    scatter = _out_of_place(Collectives.scatter, c10d.ScatterOptions, "rootRank")
    alltoall = _out_of_place(Collectives.all_to_all, c10d.AllToAllOptions)
    all_gather_single = _out_of_place(Collectives.all_gather_single, c10d.AllgatherOptions)
    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single = _out_of_place(
        _reductions.reduce_scatter_single, c10d.ReduceScatterOptions, "reduceOp"
    )
    reduce_scatter_single_coalesced = reduce_scatter_single

    def all_to_all_single(
        self, out: Tensor, x: Tensor, output_rows: Any, input_rows: Any, *rest: Any, **named: Any
    ) -> Finished:
        rows = [*map(int, output_rows)], [*map(int, input_rows)]
        options = _options(c10d.AllToAllOptions, *rest, **named)
        return self._run(Collectives.all_to_all_single, _plain(out), _plain(x), options, *rows)

    # The names in older versions of torch.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, *rest: Any, **named: Any) -> Finished:
        options = _options(c10d.BarrierOptions, *rest, **named)
        work = Running([], self._shared.barrier(timeout=_own_timeout(options)))
        if not options.asyncOp:
            work.wait()
        return work

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Finished:
        tensor = _message("send", tensors)
        return Running([tensor], self._shared.send(tensor, peer, tag))

    def recv(self, tensors: Any, peer: int | None, tag: int = 0) -> Finished:
        tensor = _message("recv", tensors)
        return Running([tensor], self._shared.recv(tensor, peer, tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Finished:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self._shared.set_timeout(seconds(timeout))
        self._timeout = timeout

    def shutdown(self) -> None:
        self._shared.shutdown()

    def abort(self) -> None:
        self._shared.abort()

    def getBackendName(self) -> str:
        return "unicomm"

    # torch keeps these in a C++ backend, which a Python group lacks.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")] + [torch.device("cuda")] * torch.cuda.is_available()

    def _get_backend(self, device: Any) -> ProcessGroup:
        return self

    def _start_coalescing(self, device: Any) -> None:
        self._shared.begin_batch()

    def _end_coalescing(self, device: Any) -> Finished:
        return Coalesced([], self._shared.end_batch())

    def _run(
        self,
        collective: Collective,
        outputs: list[Tensor],
        inputs: list[Tensor],
        options: Any,
        *args: Any,
    ) -> Finished:
        timeout = _own_timeout(options)
        if options.asyncOp:
            return Running(
                outputs, self._shared.start(collective, outputs, inputs, *args, timeout=timeout)
            )
        self._shared.call(collective, outputs, inputs, *args, timeout=timeout)
        return Finished(outputs)


def _own_timeout(options: Any) -> float | None:
    return seconds(options.timeout) if options.timeout > _NO_TIME else None


def _message(op: str, tensors: Any) -> Tensor:
    found = _plain(tensors)
    if len(found) != 1 or found[0].layout != torch.strided or found[0].is_meta:
        raise ValueError(f"{op}: expected one dense tensor with data")
    return found[0]
