"""The methods that torch calls, on the Backend and on the ProcessGroup of older versions alike."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

import unicomm as uc
from _unicomm_shared.process_group import Collectives, Communicator, counts_by_rows
from unicomm.plugin import Tensor, Work

from .._eager import never_traced
from .._framework import Torch
from . import _reductions
from ._arguments import FLOATS, NO_TIME, dense_alias, limit, message, options_from, plain
from ._joining import Meeting, seconds, world_around
from ._tally import Tally
from ._toolkit import TorchToolkit
from ._work import Finished, Running

_Method = Callable[..., Finished]

_FLOAT_OPS = {
    key: name for key, name in _reductions.NAMES.items() if name not in ("band", "bor", "bxor")
}
_is_graph_waiting = c10d._allow_inflight_collective_as_graph_input


def _in_place(collective: Callable[..., None], kind: Any, *fields: str) -> _Method:
    general = _out_of_place(collective, kind, *fields)

    def method(self: Calls, tensors: Any, *rest: Any, **named: Any) -> Finished:
        return general(self, tensors, (), *rest, **named)

    return method


def _out_of_place(collective: Callable[..., None], kind: Any, *fields: str) -> _Method:
    """`fields` are those of the options that the collective takes after its tensors."""

    def method(self: Calls, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> Finished:
        options = options_from(kind, rest, named)
        values = [_fixed(getattr(options, field)) for field in fields]
        return self._run(collective, plain(outputs), plain(inputs), values, options)

    return method


def _fixed(value: Any) -> Any:
    """A `ReduceOp` is a view of its options, which the caller may change and use again."""
    return value if type(value) is int else copy.copy(value)


def _flat(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else x.flatten()


def _without_result(call: Callable[[], object]) -> None:
    call()


def _in_inference_mode(call: Callable[[], object]) -> None:
    with torch.inference_mode():
        call()


def _address(tensor: Tensor) -> int:
    return int(tensor.data_ptr()) if torch._C._has_storage(tensor) else 0


class _Announced(threading.local):
    #: The addresses of the tensors that this thread's `batch_isend_irecv` has yet to pass.
    pointers: Sequence[int] = ()


@never_traced
class Calls:
    # With coalescing, `batch_isend_irecv` would give one handle for all its messages.
    supports_coalescing = supports_time_estimate = False
    bound_device_id: Any
    #: Whether torch leaves it to this class to tell `wait_tensor` of a started call.
    _registers_works = False

    def _join(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int] | None,
    ) -> None:
        self._global_ranks = [*(range(size) if global_ranks is None else global_ranks)]
        if not 0 <= rank < size:
            raise ValueError(f"{rank} is not a rank of a group of {size}")
        if len(self._global_ranks) != size:
            raise ValueError(f"global_ranks must hold {size} ranks, not {self._global_ranks}")
        meeting = Meeting(rank, self._global_ranks, world_around(rank, global_ranks), timeout)
        group = meeting.join(own := meeting.unused_part(store))
        toolkit, tally = TorchToolkit(Torch()), Tally(own, meeting.name, rank, size)
        self._communicator = Communicator(group, toolkit, seconds(timeout), tally)
        self._timeout = timeout
        #: The number of collectives so far, which TORCH_DISTRIBUTED_DEBUG=DETAIL compares.
        self._collectives = 0
        #: They close the groups that `uc.adopt` has made beside this one.
        self._when_closed = self._communicator.when_closed
        #: The results of the calls in a coalescing block.
        self._coalesced: list[Tensor] | None = None
        self._announced = _Announced()

    # Dense tensors take short ways, as they make most calls. Each makes the very call of unicomm's
    # that the general way would, since a peer's tensors may be strided.

    def allreduce(self, tensors: Any, *rest: Any, **named: Any) -> Finished:
        options = options_from(c10d.AllreduceOptions, rest, named)
        x, op = dense_alias(tensors), _FLOAT_OPS.get(hash(options.reduceOp))
        if x is None or op is None or x.dtype not in FLOATS or options.timeout > NO_TIME:
            return self._allreduce(tensors, options)
        flat = _flat(x)
        return self._run_op(options, x, uc.all_reduce, flat, op=op, out=flat)

    def broadcast(self, tensors: Any, *rest: Any, **named: Any) -> Finished:
        options, x = options_from(c10d.BroadcastOptions, rest, named), dense_alias(tensors)
        if x is None or options.timeout > NO_TIME:
            return self._broadcast(tensors, options)
        flat = _flat(x)
        return self._run_op(options, x, uc.broadcast, flat, src=options.rootRank, out=flat)

    def all_gather_single(self, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> Finished:
        options = options_from(c10d.AllgatherOptions, rest, named)
        out, x = dense_alias(outputs), dense_alias(inputs)
        if out is None or x is None or options.timeout > NO_TIME:
            return self._all_gather_singles(outputs, inputs, options)
        if 0 <= x.data_ptr() - out.data_ptr() < out.nbytes:  # the general way copies it first
            return self._all_gather_singles(outputs, inputs, options)
        return self._run_op(options, out, uc.all_gather, _flat(x), out=_flat(out))

    def reduce_scatter_single(
        self, outputs: Any, inputs: Any, *rest: Any, **named: Any
    ) -> Finished:
        options = options_from(c10d.ReduceScatterOptions, rest, named)
        out, x = dense_alias(outputs), dense_alias(inputs)
        op, size = _FLOAT_OPS.get(hash(options.reduceOp)), self._communicator.size
        if out is None or x is None or op is None or options.timeout > NO_TIME:
            return self._reduce_scatter_singles(outputs, inputs, options)
        if x.dtype not in FLOATS or x.numel() != size * out.numel():
            return self._reduce_scatter_singles(outputs, inputs, options)
        values = {"sizes": [out.numel()] * size, "op": op, "out": _flat(out)}
        return self._run_op(options, out, uc.reduce_scatter, _flat(x), **values)

    _allreduce = _in_place(_reductions.all_reduce, c10d.AllreduceOptions, "reduceOp")
    allreduce_coalesced = _in_place(
        _reductions.all_reduce_coalesced, c10d.AllreduceCoalescedOptions, "reduceOp"
    )
    allreduce_sparse = allreduce
    reduce = _in_place(_reductions.reduce, c10d.ReduceOptions, "reduceOp", "rootRank")
    _broadcast = _in_place(Collectives.broadcast, c10d.BroadcastOptions, "rootRank")
    allgather = allgather_coalesced = _out_of_place(Collectives.all_gather, c10d.AllgatherOptions)
    all_gather_single_coalesced = all_gather_single
    _all_gather_singles = _out_of_place(Collectives.all_gather_single, c10d.AllgatherOptions)
    reduce_scatter = _out_of_place(
        _reductions.reduce_scatter, c10d.ReduceScatterOptions, "reduceOp"
    )
    reduce_scatter_single_coalesced = reduce_scatter_single
    _reduce_scatter_singles = _out_of_place(
        _reductions.reduce_scatter_single, c10d.ReduceScatterOptions, "reduceOp"
    )
    gather = _out_of_place(Collectives.gather, c10d.GatherOptions, "rootRank")
    gather_single = _out_of_place(Collectives.gather_single, c10d.GatherOptions, "rootRank")
    scatter = _out_of_place(Collectives.scatter, c10d.ScatterOptions, "rootRank")
    alltoall = _out_of_place(Collectives.all_to_all, c10d.AllToAllOptions)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, output_rows: Any, input_rows: Any, *rest: Any, **named: Any
    ) -> Finished:
        rows = [*map(int, output_rows)], [*map(int, input_rows)]
        options = options_from(c10d.AllToAllOptions, rest, named)
        target, source, size = dense_alias(out), dense_alias(x), self._communicator.size
        if target is not None and source is not None and options.timeout <= NO_TIME:
            recvs, sends = map(counts_by_rows, (target, source), rows, (size, size))
            if recvs and sends:
                values = {"send_sizes": sends, "recv_sizes": recvs, "out": _flat(target)}
                return self._run_op(options, target, uc.all_to_all, _flat(source), **values)
        return self._run(Collectives.all_to_all_single, plain(out), plain(x), rows, options)

    # The names in older versions of torch.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, *rest: Any, **named: Any) -> Finished:
        """As with Gloo beside NCCL, it is a call on the device if the group is bound to one."""
        options = options_from(c10d.BarrierOptions, rest, named)
        on_device, timeout = self.bound_device_id is not None, limit(options.timeout)
        self._collectives += 1
        work = self._communicator.barrier(on_device=on_device, timeout=timeout)
        if not options.asyncOp:
            work.wait()
        return self._started([], work)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Finished:
        return self._message("send", self._communicator.send, tensors, peer, tag)

    def recv(self, tensors: Any, peer: int | None, tag: int = 0) -> Finished:
        return self._message("recv", self._communicator.recv, tensors, peer, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Finished:
        return self.recv(tensors, None, tag)

    def batch_isend_irecv(self, ops: Sequence[str], tensors: Any, peers: Sequence[int]) -> Finished:
        """torch_npu's own `dist.batch_isend_irecv` calls this."""
        self.start_coalescing()
        try:
            for op, tensor, peer in zip(ops, tensors, peers, strict=True):
                (self.send if op == "isend" else self.recv)([tensor], peer)
        finally:
            work = self.end_coalescing()
        return work

    def announce_batch(self, tensors: Sequence[Tensor]) -> None:
        """torch's own `batch_isend_irecv` goes on to make a plain call for each of them."""
        if self._coalesced is None:
            self._announced.pointers = [*map(_address, tensors)]
            self._communicator.begin_batch()

    def start_coalescing(self, device: Any = None) -> None:
        self._coalesced, self._announced.pointers = [], ()
        self._communicator.begin_batch()

    def end_coalescing(self, device: Any = None) -> Finished:
        results, self._coalesced = self._coalesced, None
        return Running(results or [], *self._communicator.end_batch())

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(seconds(timeout))
        self._timeout = timeout

    def shutdown(self) -> None:
        self._communicator.shutdown()

    def abort(self) -> None:
        self._communicator.abort()

    def getBackendName(self) -> str:
        return "unicomm"

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def _run_op(
        self, options: Any, result: Tensor, op: Callable[..., object], x: Tensor, /, **values: Any
    ) -> Finished:
        """`result` is an alias that autograd does not know, so no mode has to hide the write."""
        self._collectives += 1
        on_device, is_inference = not result.is_cpu, result.is_inference()
        order = self._communicator.order(on_device)
        if not (options.asyncOp or is_inference):
            op(x, group=order.group, **values)
            return Finished([result])
        if on_device and not is_inference:
            work = uc.start(op, x, group=order.group, **values)
            return self._collective([result], self._communicator.note_started(order, work))
        make = _in_inference_mode if is_inference else _without_result
        call = partial(make, partial(op, x, group=order.group, **values))
        if not options.asyncOp:
            call()
            return Finished([result])
        return self._collective([result], self._communicator.start_in(order, call, [result, x]))

    def _run(
        self,
        collective: Callable[..., None],
        outputs: list[Tensor],
        inputs: list[Tensor],
        values: Sequence[Any],
        options: Any,
    ) -> Finished:
        self._collectives += 1
        communicator, timeout = self._communicator, limit(options.timeout)
        if options.asyncOp:
            work = communicator.start(collective, outputs, inputs, *values, timeout=timeout)
            return self._collective(outputs, work)
        communicator.call(collective, outputs, inputs, *values, timeout=timeout)
        return Finished(outputs)

    def _message(
        self, op: str, start: Callable[..., Work[None]], tensors: Any, peer: int | None, tag: int
    ) -> Finished:
        announced, self._announced.pointers = self._announced.pointers, ()
        try:
            tensor = message(op, tensors)
            work = self._started([tensor], start(tensor, peer, tag))
            if announced and announced[0] == _address(tensor):  # else Ctrl-C has cut a batch short
                self._announced.pointers = announced[1:]
            return work
        finally:
            if announced and not self._announced.pointers:
                self._communicator.end_batch()

    def _collective(self, results: list[Tensor], work: Work[None]) -> Finished:
        running = self._started(results, work)
        if _is_graph_waiting():
            running.register(self._registers_works)
        return running

    def _started(self, results: list[Tensor], work: Work[None]) -> Running:
        if self._coalesced is not None:
            self._coalesced += results
        return Running(results, work)
