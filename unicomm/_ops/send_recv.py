"""Send and receive. They involve two ranks, so they count per pair and not in the group's calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from .._call.checks import describe
from .._call.outputs import require_distinct_elements, require_target
from .._call.plan import Plan
from .._call.request import ASKING, Asked, Request
from .._call.run import run_request
from .._contracts.arguments import integer, named
from .._contracts.backend import Call, Runner
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.op import Checked, Op, Site, Tensors
from .._contracts.spec import CPU, UINT8, Spec, Tensor
from .._groups.group import Group
from .._groups.resolving import resolve
from .._planning import crosscheck
from .._planning.planner import Planner
from .._queue.lanes import Lane
from .._queue.work import Work
from .._system.interrupts import reraise_interrupt

T = TypeVar("T")


def send(x: Tensor, dst: int, *, group: Any = None) -> None:
    """Sends `x` to rank `dst`, which calls `recv`. A pair's messages arrive in order.

    On CPU it returns once the last byte is in the pair's buffer, which holds 512 KiB in a group of
    up to 32 ranks. On a GPU it waits for its `recv`. So do not let two ranks, or a ring of ranks,
    all send first. If a pair's latest message is still queued after the timeout, the group fails
    and names the partner.

    Args:
        x: Any shape and dtype.
        dst: Another rank of the group.
        group: By default, `init()`. Its other ranks make no call.

    Gradient:
        None.

    Raises:
        ValueError: `dst` is this rank, or is not in the group.

    Examples:
        >>> if rank == 0:
        ...     uc.send(np.arange(3), dst=1)
        ... else:
        ...     message = uc.recv(np.empty(3, np.int64), src=0)
    """
    _SEND.run(group, (x, dst), None)


def recv(out: Tensor, src: int, *, group: Any = None) -> Tensor:
    """Fills `out` with the next message from rank `src`.

    Args:
        out: A writable tensor with the shape and dtype of the one that was sent.
        src: Another rank of the group.
        group: By default, `init()`. Its other ranks make no call.

    Returns:
        `out`.

    Gradient:
        None.

    Raises:
        ValueError: `src` is this rank, or is not in the group.

    Examples:
        >>> inbox = np.zeros(3, np.int64)
        >>> if rank == 0:
        ...     uc.recv(inbox, src=1)
        ... else:
        ...     uc.send(np.arange(3), dst=0)
        array([0, 1, 2])
    """
    _RECV.run(group, (out, src), out)
    return out


class _Message(Op):
    """Its call takes the turn of a lane, and its runner gets the message's number there."""

    differentiable = False
    peer_name: str

    def run(self, group: Any, args: tuple[Tensor, int], out: Tensor) -> None:
        if group is ASKING:
            raise Asked(self, args, out, None)
        group = resolve(group)
        lane = self.lane(group, args[1])
        lane.message(run_request, Request(self, group, args, out, None), lane)

    def lane(self, group: Group, peer: int) -> Lane:
        """A message with no peer has no lane to count in."""
        group._owner.require_open()
        try:
            return group._owner.lanes.of(self.name, self._other_rank(peer, group.rank, group.size))
        except (TypeError, ValueError) as error:
            raise named(self.name, error) from None

    def bind(self, tensor: Tensor, peer: int) -> Any:
        return (tensor,), (integer(self.peer_name, peer),)

    def check(self, site: Site, inputs: Sequence[Spec], peer: int) -> Checked:
        params = {"peer": self._other_rank(peer, site.rank, site.size)}
        return Checked(inputs if self is _RECV else [], params, str(inputs[0]))

    def result(self, call: Call, outputs: Tensors) -> None:
        return None

    def describe(self, tensor: Tensor, group: Group) -> tuple[Framework, Spec]:
        """The checks for a tensor that may have no data."""
        framework, (spec,) = describe(self.operands, [tensor], group)
        if self is _RECV:
            require_target("out", framework, tensor, spec)
            require_distinct_elements("out", framework, tensor)
        return framework, spec

    def _shown(self, request: Request, lane: Lane) -> None:
        (tensor,), operators = request.tensors, request.operators
        assert operators
        with operators.stand_ins():
            lane.checked(self.name, self.describe, tensor, request.group)
        lane.turn.settle()
        as_operator(operators, self.name, tensor, lane.peer, request.group)

    def _explained(self, plan: Plan) -> tuple[Call, None]:
        return self._step(plan.call, plan.call._planner), None

    def _runner(self, plan: Plan) -> Runner:
        owner, peer = plan.group._owner, plan.call.params["peer"]
        # CPU backends have been connected since the group began.
        planner = owner.planner if plan.on_cpu else owner.pair_planner(peer)
        step, lane = self._step(plan.call, planner), owner.lanes.of(self.name, peer)
        move, spec = step._planner.runner(step), plan.call.inputs[0]
        if not plan.on_cpu and planner.capabilities.checks:
            compare = partial(crosscheck.compare_message, planner.peers, self.name)
            move = crosscheck.after(lambda: compare(f"message {lane.count}, {spec}"), move)
        if self is _SEND:
            return lambda inputs, outputs: move([inputs[0], lane.count], outputs)
        return lambda inputs, outputs: move([lane.count], outputs)

    def _step(self, call: Call, planner: Planner) -> Call:
        """A peer on this host is reached without the network."""
        near, peer = planner.on_host, call.params["peer"]
        if near and peer in near.peers.names and near.reaches(call.device):
            planner = near
        params = {"peer": planner.peers.names.index(peer)}
        inputs = call.inputs if self is _SEND else []
        return planner.call(self.name, inputs, call.outputs, params, call.framework)

    def _other_rank(self, peer: int, rank: int, size: int) -> int:
        name, peer = self.peer_name, integer(self.peer_name, peer)
        if not 0 <= peer < size or peer == rank:
            raise ValueError(f"{name}={peer} is not another rank (this is {rank} of {size})")
        return peer


class _Send(_Message):
    name, peer_name = "send", "dst"


class _Recv(_Message):
    """Its tensor is its input, which gives the spec, and also its `out`."""

    name, peer_name, operands = "recv", "src", ("out",)
    in_place = takes_strides = True

    def _bytes(self, of_inputs: Sequence[int]) -> int:
        return 0


_SEND, _RECV = _Send(), _Recv()


def start_message(group: Group, call: partial[T]) -> Work[T]:
    """Starts a call of `send` or `recv`, after the earlier messages of its lane."""
    request = Request.of(call, group)
    assert request
    assert isinstance(request.op, _Message)
    op, lane = request.op, request.op.lane(group, request.args[1])
    try:
        request.bind()
        (tensor,), operators = request.tensors, request.operators
        if operators and operators.is_tracing([tensor]):
            raise UnsupportedError(f"a started {op.name} cannot be traced: call {op.name} itself")
        framework, spec = op.describe(tensor, group)
    except (TypeError, ValueError, UnsupportedError) as error:
        reraise_interrupt(error)
        lane.start(op.name, partial(lane.count_refusal, op.name, error))
        raise named(op.name, error) from None
    if spec.device != CPU:
        start = lane.start_on_device
        return lane.turn.take_settled(
            op.name, start, op.name, call, framework, spec.device, [tensor]
        )
    given = request.args[0] if operators or op is _RECV else framework.alias(tensor)
    call = partial(call.func, given, lane.peer, group=group)
    modes, works = framework.thread_state([]), list[Work[T]]()

    def start_now(*unused: object) -> Tensors:
        works.append(lane.start(op.name, call, modes))
        return []

    if operators is None:
        start_now()
    else:  # as direct calls, two ranks' messages could wait for each other
        operators.ordered(op.name, start_now, [tensor], [])
    if not works:
        problem = f"a dispatch mode has skipped a started {op.name}: call {op.name} itself"
        raise UnsupportedError(problem)
    return works[0]


def as_operator(operators: Operators, op: str, tensor: Tensor, peer: int, group: Group) -> Tensor:
    """A message as tools see it. A tracer's has no data, so it counts when its graph runs."""
    with operators.stand_ins():
        try:
            framework, spec = (_SEND if op == "send" else _RECV).describe(tensor, group)
        except (TypeError, ValueError) as error:
            raise named(op, error) from None
    nothing = spec.like([0], UINT8)

    def sent(tensors: Tensors, shapes: object) -> Tensors:
        send(tensors[0], peer, group=group)
        return [framework.empty(nothing)]

    def received(tensors: Tensors, shapes: object) -> Tensors:
        return [recv(framework.empty(framework.spec(tensors[0])), peer, group=group)]

    if op == "send":
        return operators.ordered(op, sent, [tensor], [nothing])[0]
    operators.write(tensor, *operators.ordered(op, received, [tensor], [spec]))
    return tensor
