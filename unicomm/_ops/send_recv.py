"""Send and receive. They involve two ranks, so they count per pair and not in the group's calls."""

from __future__ import annotations

from typing import Any

from .._contracts.backend import Call
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.spec import CPU, Spec, Tensor
from .._engine.checks import describe
from .._engine.outputs import require_distinct_elements, require_target
from .._engine.run import Intercepted, named, remember
from .._groups.group import Group, integer
from .._groups.join import resolve
from .._planning import crosscheck
from .._planning.planner import Planner


def send(x: Tensor, dst: int, *, group: Any = None) -> None:
    """Sends `x` to rank `dst`. Messages between two ranks arrive in order."""
    _transfer("send", "x", x, "dst", dst, group)


def recv(out: Tensor, src: int, *, group: Any = None) -> Tensor:
    """Fills `out` with the next message from rank `src`, and returns it."""
    _transfer("recv", "out", out, "src", src, group)
    return out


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
    group._require_open()
    try:
        peer = other_rank(peer_name, peer, group)
    except (TypeError, ValueError) as error:
        raise named(op, error) from None

    with group._message_locks.of(op, peer):
        group._require_open()  # again, as another thread may have closed it since
        group._messages[op, peer] += 1  # a refused message counts, or the next would replace it
        try:
            framework, (spec,) = describe([name], [tensor], group)
            if op == "recv":
                require_target(name, framework, tensor, spec)
                require_distinct_elements(name, framework, tensor)
        except (TypeError, ValueError) as error:
            raise named(op, error) from None
        monitor, number = group._monitor, group._messages[op, peer]
        monitor.check()
        flags, flag = framework.profiler_flag
        end_span = framework.begin_span(f"unicomm.{op}") if flags[flag] else None
        try:
            key = op, peer, framework, spec
            runner = group._plans.get(key) or remember(group, key, _runner(group, *key))
            if op == "send":
                runner([framework.dense(tensor), number], [])
                return
            target = tensor if framework.is_dense(tensor) else framework.empty(spec)
            runner([number], [target])
            if target is not tensor:
                framework.copy(tensor, target)
            framework.mark_written(tensor)
        except BaseException as error:
            if not isinstance(error, UnsupportedError):
                monitor.abandon(op, error)
            raise
        finally:
            if end_span:
                end_span()


def _runner(group: Group, op: str, peer: int, framework: Framework, spec: Spec) -> Any:
    planner = group._planner
    if spec.device != CPU:  # CPU backends have been connected since the group began
        with group._message_locks.pairing:
            planner = group._pair(peer)
    call = message_call(op, planner, framework, spec, peer)
    runner = call._planner.runner(call)
    if planner.capabilities.checks and spec.device != CPU:
        return crosscheck.after(
            lambda: crosscheck.compare_message(
                planner.peers, op, f"message {group._messages[op, peer]}, {spec}"
            ),
            runner,
        )
    return runner
