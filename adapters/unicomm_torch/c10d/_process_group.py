"""The ProcessGroup. torch calls its methods from Python and from C++."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import unicomm as uc
from unicomm.plugin import Outcome, Tensor, enqueue, together

from .._eager import never_traced
from . import _collectives
from ._device_messages import DeviceMessages
from ._joining import join, seconds, unused_part
from ._messages import Messages
from ._work import Batch, Finished, Running, Transfer

Collective = Callable[[uc.Group, list[Tensor], list[Tensor], Any], None]

_COLLECTIVE = "a torch.distributed collective"
_NO_TIME = timedelta()
_THREAD_EXIT_SECONDS = 1.0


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


def _in_place(collective: Collective, kind: Any) -> Callable[..., Finished]:
    def method(self: ProcessGroup, tensors: Any, *rest: Any, **named: Any) -> Finished:
        options = rest[0] if rest and type(rest[0]) is kind else _options(kind, *rest, **named)
        return self._run(collective, _plain(tensors), [], options)

    return method


def _out_of_place(collective: Collective, kind: Any) -> Callable[..., Finished]:
    def method(self: ProcessGroup, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> Finished:
        options = rest[0] if rest and type(rest[0]) is kind else _options(kind, *rest, **named)
        return self._run(collective, _plain(outputs), _plain(inputs), options)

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
        self._messages = Messages(self._group, own, seconds(timeout))
        self._device_messages = DeviceMessages(self._messages, own, rank, world_ranks)
        #: The latest asynchronous collective.
        self._latest: Outcome[None] | None = None
        self._batch: list[Finished] | None = None
        self._ended: uc.CommError | None = None
        #: They close the groups that `uc.adopt` has made beside this one.
        self._when_closed: list[Callable[[], None]] = []
        # Before unicomm closes its groups. A thread that is still inside torch aborts the exit.
        self._at_exit = Finalize(None, self._leave, exitpriority=10)

    allreduce = _in_place(_collectives.allreduce, c10d.AllreduceOptions)
    allreduce_coalesced = _in_place(
        _collectives.allreduce_coalesced, c10d.AllreduceCoalescedOptions
    )
    reduce = _in_place(_collectives.reduce, c10d.ReduceOptions)
    broadcast = _in_place(_collectives.broadcast, c10d.BroadcastOptions)
    allgather = allgather_coalesced = _out_of_place(_collectives.allgather, c10d.AllgatherOptions)
    reduce_scatter = _out_of_place(_collectives.reduce_scatter, c10d.ReduceScatterOptions)
    gather = _out_of_place(_collectives.gather, c10d.GatherOptions)
    gather_single = _out_of_place(_collectives.gather_single, c10d.GatherOptions)
    scatter = _out_of_place(_collectives.scatter, c10d.ScatterOptions)
    alltoall = _out_of_place(_collectives.alltoall, c10d.AllToAllOptions)
    all_gather_single = _out_of_place(_collectives.all_gather_single, c10d.AllgatherOptions)
    all_gather_single_coalesced = all_gather_single
    reduce_scatter_single = _out_of_place(
        _collectives.reduce_scatter_single, c10d.ReduceScatterOptions
    )
    reduce_scatter_single_coalesced = reduce_scatter_single

    def all_to_all_single(
        self, out: Tensor, x: Tensor, output_rows: Any, input_rows: Any, *rest: Any, **named: Any
    ) -> Finished:
        rows = [*map(int, output_rows)], [*map(int, input_rows)]
        collective = functools.partial(_collectives.all_to_all_single, *rows)
        options = _options(c10d.AllToAllOptions, *rest, **named)
        return self._run(collective, _plain(out), _plain(x), options)

    # The names in older versions of torch.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, *rest: Any, **named: Any) -> Finished:
        options = _options(c10d.BarrierOptions, *rest, **named)
        return self._run(_collectives.barrier, [], [], options)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Finished:
        tensor = self._message("send", tensors, peer)
        if self._stays_on_device(tensor, peer, tag):
            outcome = self._device_messages.transfer(tensor, self.rank(), peer, self._timeout)
        else:
            outcome = self._messages.send(tensor, peer, tag)
        return self._started(Running(f"send to rank {peer}", [tensor], Transfer(outcome), [peer]))

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Finished:
        tensor = self._message("recv", tensors, peer)
        if self._stays_on_device(tensor, peer, tag):
            outcome = self._device_messages.transfer(tensor, peer, self.rank(), self._timeout)
        else:
            outcome = self._messages.recv(tensor, peer, tag).outcome
        return self._started(Running(f"recv from rank {peer}", [tensor], Transfer(outcome), [peer]))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Finished:
        tensor = self._message("recv", tensors, self.rank())
        if tensor.is_cuda and tag == 0:
            raise uc.UnsupportedError("recv: a CUDA tensor needs a source, or a tag other than 0")
        receive = self._messages.recv(tensor, None, tag)
        return self._started(Running("recv", [tensor], Transfer(receive.outcome), receive.source))

    def set_timeout(self, timeout: timedelta) -> None:
        for group in (self._group, *self._device_messages.groups()):
            uc.adopt(group, timeout=seconds(timeout))
        self._timeout, self._messages.timeout = timeout, seconds(timeout)

    def shutdown(self) -> None:
        if not self._ended:
            for outcome in self._unfinished():
                outcome.wait()
            self._device_messages.finish(seconds(self._timeout))
            self._close(uc.CommError("the process group has been destroyed"))

    def abort(self) -> None:
        if not self._ended:
            error = uc.PeerLostError(f"rank {self.rank()} aborted the group", [self.rank()])
            for group in (self._group, *self._device_messages.groups()):
                group.abort()
            self._close(error)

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
        self._batch = []

    def _end_coalescing(self, device: Any) -> Finished:
        works, self._batch = self._batch, None
        return Batch(works or [])

    def _run(
        self, collective: Collective, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Finished:
        if self._ended:
            raise self._ended
        calls = functools.partial(self._call, collective, outputs, inputs, options)
        if not options.asyncOp:
            together(self._group, _COLLECTIVE, calls)
            return Finished(outputs)
        work = enqueue(self._group, _COLLECTIVE, calls, outputs + inputs)
        self._latest = work.outcome
        return self._started(Running(_COLLECTIVE, outputs, work))

    def _call(
        self, collective: Collective, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> None:
        if self._ended:  # while the call was queued
            raise self._ended
        own_timeout = options.timeout > _NO_TIME
        if own_timeout:
            uc.adopt(self._group, timeout=seconds(options.timeout))
        try:
            with torch._C._InferenceMode(True):  # which may write to any tensor, on any thread
                collective(self._group, outputs, inputs, options)
        finally:
            if own_timeout and not self._ended:
                uc.adopt(self._group, timeout=seconds(self._timeout))

    def _started(self, work: Finished) -> Finished:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _message(self, op: str, tensors: Any, peer: int) -> Tensor:
        if self._ended:
            raise self._ended
        found = _plain(tensors)
        if len(found) != 1 or found[0].layout != torch.strided or found[0].is_meta:
            raise ValueError(f"{op}: expected one dense tensor with data")
        if not 0 <= peer < self.size():
            raise ValueError(f"{op}: {peer} is not a rank of a group of {self.size()}")
        return found[0]

    def _stays_on_device(self, tensor: Tensor, peer: int, tag: int) -> bool:
        """Only the host can match tags."""
        return tensor.is_cuda and tag == 0 and peer != self.rank()

    def _unfinished(self) -> list[Outcome[Any]]:
        """The last of each queue of calls that a peer may be waiting for."""
        sends = *self._messages.latest_sends.values(), *self._device_messages.delayed_sends()
        return [outcome for outcome in (self._latest, *sends) if outcome and not outcome.done()]

    def _leave(self) -> None:
        """The program may be ending with an error, so nothing is waited out."""
        deadline = time.monotonic() + _THREAD_EXIT_SECONDS
        if not all(outcome.wait(deadline - time.monotonic()) for outcome in self._unfinished()):
            self.abort()
        else:
            self._device_messages.finish(_THREAD_EXIT_SECONDS)
            self.shutdown()

    def _close(self, error: uc.CommError) -> None:
        self._ended = error
        self._at_exit.cancel()
        self._messages.end(error)
        self._group.close()
        for part in (self._device_messages, self._messages):
            part.close(_THREAD_EXIT_SECONDS)
        while self._when_closed:
            self._when_closed.pop()()
