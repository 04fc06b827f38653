"""Starts any op without waiting for it. It knows an op only by its public function."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .._call.run import Intercepted, rehearse
from .._call.watching import must_run_at_once
from .._contracts.arguments import named
from .._contracts.errors import CommError
from .._contracts.op import Op
from .._contracts.spec import CPU
from .._groups.group import Group
from .._groups.resolving import resolve
from .._groups.side_stream import leaves
from .._groups.turns import abandon
from .._groups.work import BackloggedWork, MadeWork, Work
from .._groups.wrapping import place_of
from .._registry.plugins import registry
from .._system.interrupts import is_interrupt, reraise_interrupt
from .send_recv import recv, send, start_message

T = TypeVar("T")

_PACKAGE = __name__.partition(".")[0]
#: Lengths may be given as a tensor, but it does not say where the op runs.
_NO_OPERANDS = frozenset({"group", "sizes", "send_sizes", "recv_sizes"})


def start(op: Callable[..., T], /, *args: Any, **kwargs: Any) -> Work[T]:
    """Starts `op(*args, **kwargs)`, so that the caller can compute while it communicates.

    On a device the op runs on the group's own stream, and on CPU on the group's thread. It keeps
    its place among the group's calls. Leave its inputs unchanged, and its `out` unread, until
    `wait`. docs/overlap.md has the details.

    Args:
        op: Any op that communicates, such as `unicomm.all_reduce`, or a plugin's op.
        *args: The op's arguments.
        **kwargs: The op's keywords, `group` among them.

    Returns:
        A work. `work.wait()` gives the op's result or raises its failure, and `work.done()` polls.

    Gradient:
        That of the op.

    Raises:
        TypeError: `op` is not an op, or an argument has the wrong type.
        ValueError: The op refuses an argument.

    Examples:
        >>> work = uc.start(uc.all_reduce, np.ones(2))
        >>> meanwhile = np.arange(2.0) ** 2
        >>> work.wait() + meanwhile
        array([2., 3.])
    """
    if not is_op(op):
        raise TypeError(f"start: op must be one of unicomm's ops or a plugin's, not {op!r}")
    keywords = (value for name, value in kwargs.items() if name not in _NO_OPERANDS)
    operands = leaves((*args, *keywords))
    if (given := kwargs.get("group")) is None:
        given = next((handle._group for handle in filter(_is_handle, operands)), None)
    group = kwargs["group"] = resolve(given)
    group._owner.require_open()
    call = functools.partial(op, *args, **kwargs)
    try:
        if op is send or op is recv:
            return start_message(group, call, operands)
        return _start_collective(group, call, operands)
    except BaseException as error:
        if is_interrupt(error):  # the program cannot know whether the call has counted
            abandon(group._owner.monitor, "start", error)
        raise


def is_op(function: object) -> bool:
    if inspect.isfunction(function) and _is_built_in_op(function):
        return True
    return any(function is added.function for added in registry().ops.values())


@functools.lru_cache
def _is_built_in_op(function: Callable[..., Any]) -> bool:
    is_public = getattr(sys.modules[_PACKAGE], function.__name__, None) is function
    communicates = "group" in inspect.signature(function).parameters
    return is_public and function.__module__.startswith(f"{_PACKAGE}._ops.") and communicates


def _is_handle(value: object) -> bool:
    return hasattr(value, "_group")


def _start_collective(group: Group, call: functools.partial[T], operands: list[Any]) -> Work[T]:
    owner, (framework, device) = group._owner, place_of(operands)
    if framework and must_run_at_once(framework, device, operands):
        return MadeWork(call)
    if framework and device != CPU:
        name = getattr(call.func, "__name__", "start")
        return owner.start_on_device(name, call, framework, device, operands)
    if (first := _first_call(call)) is None:
        return MadeWork(call)
    definition: Op = first[0]
    try:
        rehearse(group, *first)
    except CommError as error:  # the call itself meets it again, for `wait` to raise
        reraise_interrupt(error)
    except Exception as error:
        reraise_interrupt(error)
        refusal = functools.partial(owner.count_refusal, definition.name, copy.copy(error))
        owner.start(definition.name, refusal)
        raise named(definition.name, error) from error.__cause__
    if framework is None:
        return MadeWork(call)
    state = framework.thread_state([x for x in operands if isinstance(x, framework.tensor_type)])
    if state.saves_in_order and type(definition).saved is not Op.saved:
        return MadeWork(call)
    return BackloggedWork(owner.start(definition.name, functools.partial(state.run, call)), state)


def _first_call(call: functools.partial[Any]) -> tuple[Op, Any, Any, Any] | None:
    """The op, arguments, `out` and state that the function passes to `run`, without running it.

    None if the function does not get there. Called in earnest, it then raises its own error.
    """
    try:
        call(group=Intercepted)
    except Intercepted as intercepted:
        return intercepted.first_call
    except Exception as error:
        reraise_interrupt(error)
    return None
