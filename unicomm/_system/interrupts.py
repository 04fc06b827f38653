"""Tells a signal handler's doings from those of the code that it has interrupted.

Python runs a handler between any two instructions, so every `except` clause may catch a handler's
exception. One that goes on without raising must first call `reraise_interrupt`.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType, TracebackType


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


def is_in_handler(since: FrameType | None) -> bool:
    """Whether a signal handler has been entered between that frame and this one."""
    frame = sys._getframe()
    while frame is not since and (caller := frame.f_back):
        is_own = frame.f_globals.get("__name__", "").startswith(("unicomm.", "unicomm_"))
        if not is_own and _is_handler(frame, caller):  # looking at a frame's values is slow
            return True
        frame = caller
    return False


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A handler is known by its arguments: Python passes it the frame that it interrupts."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if isinstance(rest, tuple) else ()
    return any(argument is caller for argument in arguments)
