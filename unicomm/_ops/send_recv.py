"""Send and receive. They involve two ranks, so they count per pair and not in the group's calls."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from .._call.checks import describe
from .._call.outputs import require_distinct_elements, require_target
from .._call.run import Intercepted
from .._call.watching import intercept
from .._contracts.arguments import integer, named
from .._contracts.backend import Call, Runner
from .._contracts.compiler import Operators
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.op import Tensors
from .._contracts.spec import CPU, UINT8, Spec, Tensor
from .._groups.group import Group
from .._groups.lanes import Lane
from .._groups.resolving import resolve
from .._groups.work import BackloggedWork, Work
from .._groups.wrapping import place_of
from .._planning import crosscheck
from .._planning.planner import Planner
from .._system.interrupts import reraise_interrupt

T = TypeVar("T")

_OPERAND = {"send": "x", "recv": "out"}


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
    _transfer("send", "x", x, "dst", dst, group)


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
    _transfer("recv", "out", out, "src", src, group)
    return out


def start_message(group: Group, call: partial[T], operands: list[Any]) -> Work[T]:
    """Starts a call of `send` or `recv`, after the earlier messages of its lane."""
    try:
        call(group=Intercepted)
    except Intercepted as intercepted:
        op, (name, tensor, peer_name, peer) = intercepted.args
    lane, (framework, device) = _lane(op, peer_name, peer, group), place_of(operands)
    try:
        (ready,), operators = intercept([tensor])
        if operators and operators.is_tracing([ready]):
            raise UnsupportedError(f"a started {op} cannot be traced: call {op} itself")
        if device == CPU:
            framework, _ = _checked(op, group, name, ready)
    except (TypeError, ValueError, UnsupportedError) as error:
        reraise_interrupt(error)
        lane.backlog.add(op, partial(lane.message, _refused))
        raise named(op, error) from None
    assert framework
    if device != CPU:
        return group._owner.side_streams.start(framework, device, call, operands, lane.peer)
    works: list[Work[T]] = []

    def start(*unused: object) -> Tensors:
        works.append(BackloggedWork(lane.backlog.add(op, partial(state.run, call))))
        return []

    state = framework.thread_state([])
    if operators is None:
        start()
    else:  # as direct calls, two ranks' messages could wait for each other
        operators.ordered(op, start, [ready], [])
    if not works:
        raise UnsupportedError(f"a dispatch mode has skipped a started {op}: call {op} itself")
    return works[0]


def as_operator(operators: Operators, op: str, tensor: Tensor, peer: int, group: Group) -> Tensor:
    """A message as tools see it. A tracer's has no data, so it counts when its graph runs."""
    with operators.stand_ins():
        try:
            framework, spec = _checked(op, group, _OPERAND[op], tensor)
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


def message_call(op: str, planner: Planner, framework: Framework, spec: Spec, peer: int) -> Call:
    """`peer` is a rank of the group. One on this host is reached without the network."""
    near = planner.on_host
    if near and peer in near.peers.names and near.reaches(spec.device):
        planner = near
    peer = planner.peers.names.index(peer)
    specs = ([spec], []) if op == "send" else ([], [spec])
    return planner.call(op, *specs, {"peer": peer}, framework)


def other_rank(name: str, peer: int, group: Group) -> int:
    peer = integer(name, peer)
    if not 0 <= peer < group.size or peer == group.rank:
        raise ValueError(
            f"{name}={peer} is not another rank (this is {group.rank} of {group.size})"
        )
    return peer


def _transfer(op: str, name: str, tensor: Tensor, peer_name: str, peer: int, group: Any) -> None:
    if group is Intercepted:
        raise Intercepted(op, (name, tensor, peer_name, peer))
    group = resolve(group)
    lane = _lane(op, peer_name, peer, group)
    try:
        (ready,), operators = intercept([tensor])
        if operators:
            with operators.stand_ins():
                _checked(op, group, name, ready)
    except (TypeError, ValueError, UnsupportedError) as error:
        reraise_interrupt(error)
        lane.message(_refused)
        raise named(op, error) from None
    if operators:
        as_operator(operators, op, ready, lane.peer, group)
    else:
        lane.message(_check_and_move, group, name, ready)


def _refused(lane: Lane) -> None:
    """A refused message counts, or the next would take its place."""


def _lane(op: str, peer_name: str, peer: int, group: Group) -> Lane:
    group._owner.require_open()
    try:
        peer = other_rank(peer_name, peer, group)
    except (TypeError, ValueError) as error:
        raise named(op, error) from None
    return group._owner.lanes.of(op, peer)


def _checked(op: str, group: Group, name: str, tensor: Tensor) -> tuple[Framework, Spec]:
    framework, (spec,) = describe([name], [tensor], group)
    if op == "recv":
        require_target(name, framework, tensor, spec)
        require_distinct_elements(name, framework, tensor)
    return framework, spec


def _check_and_move(lane: Lane, group: Group, name: str, tensor: Tensor) -> None:
    try:
        framework, spec = _checked(lane.op, group, name, tensor)
    except (TypeError, ValueError, UnsupportedError) as error:
        lane.turn.settle()
        raise named(lane.op, error) from None
    group._owner.monitor.check()
    flags, flag = framework.profiler_flag
    end_span = framework.begin_span(f"unicomm.{lane.op}") if flags[flag] else None
    try:
        key = framework, spec
        runner = lane.plans.get(key) or lane.plans.add(key, _runner(group, lane, *key))
        if lane.op == "send":
            runner([framework.dense(tensor), lane.count], [])
            return
        target = tensor if framework.is_dense(tensor) else framework.empty(spec)
        runner([lane.count], [target])
        if target is not tensor:
            framework.copy(tensor, target)
        framework.mark_written(tensor)
    except UnsupportedError:
        lane.turn.settle()  # the peer finds it so too, and nothing has been sent
        raise
    finally:
        if end_span:
            end_span()


def _runner(group: Group, lane: Lane, framework: Framework, spec: Spec) -> Runner:
    # CPU backends have been connected since the group began.
    on_cpu = spec.device == CPU
    planner = group._owner.planner if on_cpu else group._owner.pair_planner(lane.peer)
    call = message_call(lane.op, planner, framework, spec, lane.peer)
    runner = call._planner.runner(call)
    if on_cpu or not planner.capabilities.checks:
        return runner
    return crosscheck.after(
        lambda: crosscheck.compare_message(planner.peers, lane.op, f"message {lane.count}, {spec}"),
        runner,
    )
