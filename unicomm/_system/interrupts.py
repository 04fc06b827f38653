"""Tells a signal handler's doings from those of the code that it has interrupted.

Python runs a handler between any two instructions, so every `except` clause may catch a handler's
exception. One that goes on without raising must first call `reraise_interrupt`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes twenty times as long
import dis
import functools
import inspect
import sys
import threading
from types import CodeType, FrameType, TracebackType

#: kernels/core/turn.h has the same.
_OWN_MODULES = "unicomm.", "unicomm_", "_unicomm_"
_SIGNALS = sorted(_signal.valid_signals())
_NO_NEXT_STEP = "RERAISE", "RAISE_", "RETURN_", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"

#: The code of every handler that has been seen installed.
_handlers: set[CodeType] = set()


def is_interrupt(error: BaseException) -> bool:
    """Whether a caught exception is Ctrl-C or an exit, or has come out of a signal handler."""
    return not isinstance(error, Exception) or came_from_handler(error)


def came_from_handler(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        frame = trace.tb_next.tb_frame
        # An import takes its own frames out of the traceback, and a handler may have come from one.
        if _is_handler(frame, frame.f_back or trace.tb_frame):
            return True
        trace = trace.tb_next
    return False


def reraise_interrupt(error: BaseException) -> None:
    """Raises a caught exception again if it came from Ctrl-C or a signal handler.

    Call it in every `except` clause that carries on.
    """
    if is_interrupt(error):
        raise error


class ignoring:
    """`contextlib.suppress`, except for an exception that a signal handler has raised."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return isinstance(error, self._kinds) and not is_interrupt(error)


def is_unwinding() -> bool:
    """Whether an exception is on its way through this thread, or has ended the program.

    One is on its way in a `finally` block, in the exit of a `with`, and in an `except` block that
    can only end by raising. An exit with status 0 is no exception, nor is a generator's closing.
    """
    return unwinding() is not None


def unwinding() -> BaseException | None:
    _, error, trace = sys.exc_info()
    if trace and not isinstance(error, GeneratorExit) and not _may_carry_on(trace.tb_frame):
        return None if isinstance(error, SystemExit) and not error.code else error
    return None if threading.main_thread().is_alive() else getattr(sys, "last_value", None)


def _may_carry_on(frame: FrameType) -> bool:
    """Of the frame that holds an exception. Only its bytecode tells `finally` from `except`."""
    steps = [*dis.get_instructions(frame.f_code)]
    index_at = {step.offset: index for index, step in enumerate(steps)}
    now = index_at[max(offset for offset in index_at if offset <= frame.f_lasti)]
    if steps[now].opname == "WITH_EXCEPT_START":
        return False
    ahead, seen = [now], set()
    while ahead:
        if (index := ahead.pop()) in seen:
            continue
        seen.add(index)
        step = steps[index]
        if step.opname == "POP_EXCEPT":
            return True
        if step.opcode in dis.hasjrel + dis.hasjabs and not step.opname.startswith("SETUP_"):
            ahead.append(index_at[step.argval])
        if not step.opname.startswith(_NO_NEXT_STEP) and index + 1 < len(steps):
            ahead.append(index + 1)
    return False


def is_in_handler(since: FrameType | None) -> bool:
    """Whether a signal handler has been entered between that frame and this one."""
    frame = sys._getframe()
    while frame is not since and (caller := frame.f_back):
        if _is_handler(frame, caller):
            return True
        frame = caller
    return False


def note_handlers() -> None:
    """Learns the installed handlers now, as one may remove itself before it does anything else."""
    for handler in filter(callable, map(_signal.getsignal, _SIGNALS)):
        while isinstance(handler, functools.partial):
            handler = handler.func
        handler = inspect.unwrap(handler)  # a decorator's own code serves other functions too
        if code := getattr(handler, "__code__", None) or getattr(
            handler.__call__, "__code__", None
        ):
            _handlers.add(code)


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """It is installed as one, or has got the frame that it interrupts, as Python passes that."""
    if frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        return False
    code, values = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount]
    arguments = [values.get(name) for name in names]
    if code.co_flags & inspect.CO_VARARGS:
        names += (code.co_varnames[code.co_argcount + code.co_kwonlyargcount],)
        rest = values.get(names[-1])
        arguments += rest if isinstance(rest, tuple) else ()
    if any(argument is caller for argument in arguments):
        return True
    note_handlers()
    # One that has removed itself and deleted its arguments is known by that. Nothing else that
    # unicomm calls has no use for its last two.
    has_deleted = bool(names) and not any(name in values for name in names[-2:])
    is_called_by_us = caller.f_globals.get("__name__", "").startswith(_OWN_MODULES)
    return code in _handlers or (has_deleted and is_called_by_us and len(names) in (2, 3))
