"""What takes the place of Paddle's ProcessGroup. Roots and peers are ranks of the group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

import unicomm as uc
from _unicomm_shared.process_group import Collectives, Communicator
from unicomm.plugin import Tensor, Work

from .. import _private
from .task import Task
from .toolkit import TOOLKIT, alias

Tensors = Tensor | Sequence[Tensor]

_FLOATS = frozenset({paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64})


_FINISHED = Task()


def _on_calc_stream(method: Callable[..., Task]) -> Callable[..., Task]:
    def twin(self: ProcessGroup, *args: Any, **kwargs: Any) -> Task:
        return method(self, *args, **kwargs, sync_op=True)

    return twin


class ProcessGroup:
    def __init__(self, communicator: Communicator, native: Any) -> None:
        """`native` is Paddle's own group of these ranks, on a device."""
        self._communicator, self.native = communicator, native
        #: In a batch: the messages that are waited for at its end.
        self._postponed: list[Work[None]] | None = None
        #: In a batch: its tasks, as dropping a receive's would wait for a send that is yet to come.
        self._batched: list[Task] = []
        #: The last of each queue of started calls.
        self._latest: dict[tuple[object, ...], Work[None]] = {}
        ops = _private.reduce_ops.original
        self._op_names = {ops.SUM: "sum", ops.AVG: "avg", ops.MAX: "max", ops.MIN: "min"}
        self._op_names[ops.PRODUCT] = "prod"

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self  # a copied model keeps talking to the same ranks

    def name(self) -> str:
        return "UNICOMM"

    def rank(self) -> int:
        return self._communicator.rank

    def size(self) -> int:
        return self._communicator.size

    def all_reduce(self, tensor: Tensor, op: Any = None, sync_op: bool = False) -> Task:
        """A dense float tensor takes a short way, as it makes most calls and the smallest."""
        if not (sync_op and _is_dense_float(tensor)):
            return self._run(sync_op, Collectives.all_reduce, tensor, [], self._op(op))
        group = self._communicator.order(TOOLKIT.framework.device(tensor).type != "cpu").group
        with TOOLKIT.unrecorded():
            flat = TOOLKIT.flat(alias(tensor))
            uc.all_reduce(flat, op=self._op(op), out=flat, group=group)
        return _FINISHED

    def reduce(self, tensor: Tensor, dst: int, op: Any = None, sync_op: bool = False) -> Task:
        return self._run(sync_op, Collectives.reduce, tensor, [], self._op(op), dst)

    def broadcast(self, tensor: Tensor, src: int, sync_op: bool = False) -> Task:
        return self._run(sync_op, Collectives.broadcast, tensor, [], src)

    def all_gather(self, out: Tensors, x: Tensor, sync_op: bool | None = None) -> Task:
        if sync_op is None:  # an older form, which has its input first and one output
            return self.all_gather_into_tensor(x, out, False)
        return self._run(sync_op, Collectives.all_gather, out, x)

    def all_gather_into_tensor(self, out: Tensor, x: Tensor, sync_op: bool) -> Task:
        return self._run(sync_op, Collectives.all_gather_single, out, x)

    def all_gather_partial(
        self, out: Tensor, x: Tensor, parts: int, index: int, sync_op: bool = False
    ) -> Task:
        return self.all_gather_into_tensor(out, _part(x, parts, index), sync_op)

    def reduce_scatter(self, out: Tensor, inputs: Tensors, op: Any, sync_op: bool) -> Task:
        return self._run(sync_op, Collectives.reduce_scatter, out, inputs, self._op(op))

    def reduce_scatter_tensor(self, out: Tensor, x: Tensor, op: Any, sync_op: bool) -> Task:
        return self._run(sync_op, Collectives.reduce_scatter_single, out, x, self._op(op))

    def all_to_all(self, outputs: Tensors, inputs: Tensors, sync_op: bool) -> Task:
        return self._run(sync_op, Collectives.all_to_all, outputs, inputs)

    def all_to_all_tensor(self, out: Tensor, x: Tensor, sync_op: bool = False) -> Task:
        return self.all_to_all_single(out, x, [], [], sync_op)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], in_rows: Sequence[int], sync_op: bool
    ) -> Task:
        rows = [*map(int, out_rows)], [*map(int, in_rows)]
        return self._run(sync_op, Collectives.all_to_all_single, out, x, *rows)

    def scatter(self, out: Tensor, inputs: Tensors, src: int, sync_op: bool) -> Task:
        given = inputs if self.rank() == src else []  # Paddle gives the others placeholders
        return self._run(sync_op, Collectives.scatter, out, given, src)

    def scatter_tensor(self, out: Tensor, x: Tensor, src: int, sync_op: bool) -> Task:
        return self._run(sync_op, Collectives.scatter_single, out, x, src)

    def gather(
        self, x: Tensor, outputs: Tensors, dst: int, sync_op: bool, use_calc_stream: bool = False
    ) -> Task:
        return self._run(sync_op, Collectives.gather, outputs if self.rank() == dst else [], x, dst)

    def barrier(self, device_id: int = -1) -> Task:
        """Paddle's own have also met when they return, so programs may drop the task."""
        self._communicator.barrier(on_device=device_id >= 0).wait()
        return _FINISHED

    def send(self, tensor: Tensor, dst: int, sync_op: bool = False) -> Task:
        dense = TOOLKIT.framework.dense(alias(tensor))
        if (
            dense.place.is_cpu_place() and not sync_op
        ):  # with Gloo the caller may write to it at once
            dense = dense.clone()
        return self._message(sync_op, self._communicator.send(dense, dst), dense)

    def recv(self, tensor: Tensor, src: int, sync_op: bool = False) -> Task:
        target = alias(tensor)
        if not (target.place.is_cpu_place() or target.is_contiguous()):
            raise ValueError("recv: a tensor on a device must be contiguous")
        return self._message(sync_op, self._communicator.recv(target, src), target)

    def send_partial(
        self, tensor: Tensor, dst: int, parts: int, index: int, sync_op: bool = False
    ) -> Task:
        return self.send(_part(tensor, parts, index), dst, sync_op)

    def recv_partial(
        self, tensor: Tensor, src: int, parts: int, index: int, sync_op: bool = False
    ) -> Task:
        if not tensor.is_contiguous():
            raise ValueError("recv: a tensor that is received in parts must be contiguous")
        return self.recv(_part(tensor, parts, index), src, sync_op)

    def all_gather_on_calc_stream(self, outputs: Tensors, x: Tensor) -> Task:
        return self.all_gather(outputs, x, True)

    all_reduce_on_calc_stream = _on_calc_stream(all_reduce)
    reduce_on_calc_stream = _on_calc_stream(reduce)
    broadcast_on_calc_stream = _on_calc_stream(broadcast)
    all_gather_into_tensor_on_calc_stream = _on_calc_stream(all_gather_into_tensor)
    all_gather_partial_on_calc_stream = _on_calc_stream(all_gather_partial)
    reduce_scatter_on_calc_stream = _on_calc_stream(reduce_scatter)
    reduce_scatter_tensor_on_calc_stream = _on_calc_stream(reduce_scatter_tensor)
    all_to_all_on_calc_stream = _on_calc_stream(all_to_all)
    all_to_all_tensor_on_calc_stream = _on_calc_stream(all_to_all_tensor)
    all_to_all_single_on_calc_stream = _on_calc_stream(all_to_all_single)
    scatter_on_calc_stream = _on_calc_stream(scatter)
    scatter_tensor_on_calc_stream = _on_calc_stream(scatter_tensor)
    send_on_calc_stream = _on_calc_stream(send)
    recv_on_calc_stream = _on_calc_stream(recv)
    send_partial_on_calc_stream = _on_calc_stream(send_partial)
    recv_partial_on_calc_stream = _on_calc_stream(recv_partial)

    # Older names that Paddle itself still calls.
    allreduce, alltoall = all_reduce, all_to_all_tensor

    def eager_connect(self, *args: Any, **kwargs: Any) -> None:
        """Paddle's own group would connect now instead of at its first call. This one has."""

    eager_connect_ring_exchange = eager_connect

    def get_comm_name(self, rank: int) -> Any:
        """The vendor's fused ops take it, and run on Paddle's own communicator."""
        if self.native is None:
            raise uc.UnsupportedError("get_comm_name: a group on CPU has no communicator")
        return self.native.get_comm_name(rank)

    def get_stream(self, *args: Any) -> None:
        raise uc.UnsupportedError("a group on unicomm has several streams, and lends out none")

    set_outer_wait = get_stream

    def shutdown(self) -> None:
        raise uc.UnsupportedError(
            "a group on unicomm cannot be shut down and restarted; destroy it and make a new one"
        )

    restart = shutdown

    def wait_for_started(self) -> None:
        """For a program that drops its tasks, and calls `paddle.distributed.wait` instead."""
        while self._latest:
            self._latest.popitem()[1].wait()

    def _start_coalescing(self) -> None:
        self._postponed = []
        self._communicator.begin_batch()

    def _end_coalescing(self, tasks: Sequence[Task] = ()) -> None:
        postponed, self._postponed = self._postponed, None
        self._communicator.end_batch()
        for work in postponed or []:
            work.wait()
        self._batched.clear()

    def _message(self, sync_op: bool, work: Work[None], tensor: Tensor) -> Task:
        if sync_op and self._postponed is None:
            work.wait()
            return _FINISHED
        if sync_op and self._postponed is not None:  # both sides of a pipeline send first
            self._postponed.append(work)
        task = self._task(work, [tensor])
        if self._postponed is not None:
            self._batched.append(task)
        return task

    def _task(self, work: Work[None], tensors: list[Tensor]) -> Task:
        on_cpu = tensors[0].place.is_cpu_place()
        self._latest[(work.name, *work.peers, on_cpu)] = work
        needs_wait = on_cpu and work.name != "send"
        return Task(work, tensors if needs_wait else (), self._communicator.timeout)

    def _run(
        self,
        sync_op: bool,
        call: Callable[..., None],
        outputs: Tensors,
        inputs: Tensors,
        *args: Any,
    ) -> Task:
        written, read = _aliases(outputs), _aliases(inputs)
        if sync_op or not (written or read):
            self._communicator.call(call, written, read, *args)
            return _FINISHED
        work = self._communicator.start(call, written, read, *args)
        return self._task(work, written + read)

    def _op(self, op: Any) -> str:
        return "sum" if op is None else self._op_names[op]


def _is_dense_float(x: Any) -> bool:
    is_plain = isinstance(x, paddle.Tensor) and x.is_dense() and not x.is_dist()
    return bool(is_plain and x.dtype in _FLOATS and x.is_contiguous())


def _aliases(tensors: Tensors) -> list[Tensor]:
    return [*map(alias, tensors)] if isinstance(tensors, (list, tuple)) else [alias(tensors)]


def _part(tensor: Tensor, parts: int, index: int) -> Tensor:
    """A tensor-parallel rank's share of what crosses between the stages of a pipeline."""
    flat = TOOLKIT.flat(alias(tensor))
    each, rest = divmod(flat.shape[0], parts)
    if rest or not 0 <= index < parts:
        raise ValueError(f"{flat.shape[0]} elements have no part {index} of {parts} equal ones")
    return flat[index * each : (index + 1) * each]
