"""Starts any op without waiting for it."""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from .._call.checks import lengths
from .._call.request import Request
from .._contracts.arguments import named
from .._contracts.errors import CommError
from .._contracts.framework import Framework
from .._contracts.op import Op
from .._contracts.spec import CPU
from .._groups.group import Group
from .._groups.resolving import resolve
from .._groups.world import default_group
from .._queue.operands import fixed, leaves, must_run_at_once, place_of
from .._queue.work import Work
from .._registry.plugins import registry
from .._system.interrupts import ignoring, is_interrupt, reraise_interrupt
from .all_to_all import all_to_all
from .collectives import all_gather, all_reduce, broadcast, reduce_scatter
from .send_recv import recv, send, start_message

T = TypeVar("T")

_PACKAGE = __name__.partition(".")[0]
#: Lengths may be given as a tensor, but it does not say where the op runs.
_LENGTHS = frozenset({"sizes", "send_sizes", "recv_sizes"})
_NO_OPERANDS = _LENGTHS | {"group"}
#: Each only returns what `run` does. With a `Starter` as its group, that is a work or None.
_COLLECTIVES: set[object] = {all_reduce, all_gather, reduce_scatter, broadcast, all_to_all}


def start(op: Callable[..., T], /, *args: Any, **kwargs: Any) -> Work[T]:
    """Starts `op(*args, **kwargs)`, so that the caller can compute while it communicates.

    On a device the op runs on the group's own stream, and on CPU on the group's thread. It keeps
    its place among the group's calls. Leave its inputs unchanged, and its `out` unread, until
    `wait`. docs/speed.md says what it promises.

    In a CUDA graph `done()` is always false, and the inputs' memory may be reused after `wait`. A
    collective that is started from a `torch.cuda.ExternalStream` runs on that stream, outside a
    capture. If such a stream waits for an op from another one, it must outlive the results.

    There is no overlap under `torch.compile` or a tracer, and on CPU under a dispatch mode, or
    under checkpointing if the op saves tensors. Paddle runs a fused matmul's GEMMs on the caller's
    stream, and on a custom device the whole op.

    Args:
        op: Any op that communicates, such as `unicomm.all_reduce`, or a plugin's op.
        *args: The op's arguments.
        **kwargs: The op's keywords, `group` among them.

    Returns:
        A work. `work.wait()` gives the op's result or raises its failure, and `work.done()` polls.

    Gradient:
        That of the op, with the grad mode and autocast that held at `start`. If a leaf is also used
        elsewhere, torch may warn that its gradient crosses streams.

    Raises:
        TypeError: `op` is not an op, or an argument has the wrong type.
        ValueError: The op refuses an argument.

    Examples:
        >>> work = uc.start(uc.all_reduce, np.ones(2))
        >>> meanwhile = np.arange(2.0) ** 2
        >>> work.wait() + meanwhile
        array([2., 3.])
    """
    if not (is_collective := type(op) is FunctionType and op in _COLLECTIVES) and not is_op(op):
        raise TypeError(f"start: op must be one of unicomm's ops or a plugin's, not {op!r}")
    if type(group := kwargs.get("group")) is not Group:
        group = group_of(group, _operands(args, kwargs))
    queue = group._owner.queue
    try:
        asks_for_sizes = "send_sizes" in kwargs and kwargs.get("recv_sizes") is None
        if queue.starter and is_collective and not asks_for_sizes:
            kwargs["group"] = queue.starter
            if work := op(*args, **kwargs):
                return work  # type: ignore[return-value]
        kwargs["group"] = group
        return _start_in_python(group, functools.partial(op, *args, **kwargs))
    except BaseException as error:
        if is_interrupt(error):
            queue.abandon("start", error)
        raise


def _start_in_python(group: Group, call: functools.partial[T]) -> Work[T]:
    if call.func is send or call.func is recv:
        return start_message(group, call)
    operands, name = _operands(call.args, call.keywords), getattr(call.func, "__name__", "start")
    framework, device = place_of(operands)
    if framework is None:  # the call only has to say what is wrong
        return _start_on_cpu(group, name, call, None, operands)
    if must_run_at_once(framework, device, operands):
        return group._owner.queue.make(name, call)
    if device != CPU:
        return group._owner.start_on_device(name, call, framework, device, operands)
    return _start_on_cpu(group, name, _with_fixed_arguments(call), framework, operands)


def _operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return leaves([*args, *[kwargs[name] for name in kwargs if name not in _NO_OPERANDS]])


def is_op(function: object) -> bool:
    if type(function) is FunctionType and _is_built_in_op(function):
        return True
    return any(function is added.function for added in registry().ops.values())


@functools.lru_cache
def _is_built_in_op(function: Callable[..., Any]) -> bool:
    is_public = getattr(sys.modules[_PACKAGE], function.__name__, None) is function
    communicates = "group" in inspect.signature(function).parameters
    is_op = function.__globals__["__name__"].startswith(f"{_PACKAGE}._ops.")
    return is_public and is_op and communicates


def group_of(given: object, operands: list[Any]) -> Group:
    """Without `group=`, an argument that has a `_group`, such as a handle, names it."""
    if given is None:
        given = next((each._group for each in operands if hasattr(each, "_group")), None)
    if type(given) is Group:
        return given
    return default_group() if given is None else resolve(given)


def _with_fixed_arguments(call: functools.partial[T]) -> functools.partial[T]:
    """The call returns the very tensors in `out`, so those get no aliases."""
    keywords = {name: fixed(value, name != "out") for name, value in call.keywords.items()}
    for name in _LENGTHS.intersection(keywords):
        with ignoring(TypeError):  # the call's own checks refuse it
            keywords[name] = lengths(name, keywords[name])
    return functools.partial(call.func, *fixed(call.args, True), **keywords)


def _start_on_cpu(
    group: Group,
    name: str,
    call: functools.partial[T],
    framework: Framework | None,
    operands: list[Any],
) -> Work[T]:
    """A bad argument raises now, and its refusal keeps the call's place in the order."""
    queue, fast_path, request = group._owner.queue, group._owner.fast_path, None
    if queue.ended:
        raise CommError(queue.ended)
    try:
        request = Request.of(call, group)
        if request and not fast_path.knows(request.op, request.args, request.out):
            request.check()
    except CommError as error:  # the call itself meets it again, for `wait` to raise
        reraise_interrupt(error)
    except Exception as error:
        reraise_interrupt(error)
        if request:
            name = request.op.name
            queue.start(name, functools.partial(queue.count_refusal, name, copy.copy(error)))
            raise named(name, error) from error.__cause__
    if request is None or framework is None:  # in earnest, the function raises its own error
        return queue.make(name, call)
    modes = framework.thread_state([x for x in operands if isinstance(x, framework.tensor_type)])
    if modes.saves_in_order and type(request.op).saved is not Op.saved:
        return queue.make(name, call)
    in_context = functools.partial(contextvars.copy_context().run, call)
    return queue.start(request.op.name, in_context, modes)
