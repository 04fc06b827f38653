"""What happens when a call ends with an exception, or is made from inside another.

A call is *in flight* from the moment it has its turn until it settles: until it has been refused,
or this rank has done its part. Meanwhile peers may be waiting for it, and shared buffers may hold
half of it. So whatever ends it early or comes in between fails the group.
"""

from __future__ import annotations

from functools import partial
from types import FrameType

from .._contracts.errors import CommError, MismatchError, PeerLostError
from .._health.monitor import Monitor, as_report
from .._system.interrupts import is_in_handler, is_interrupt
from .._system.native import Turn
from .unseen import UnseenErrors

_MAX_MESSAGE_CHARACTERS = 1000


def new_turn(monitor: Monitor, unseen: UnseenErrors) -> Turn:
    # Native code reports this if `abandon` is itself interrupted.
    last_resort = PeerLostError(f"rank {monitor.rank} was interrupted in a call", [monitor.rank])
    admit_nested, on_error = partial(_admit_nested, monitor), partial(_on_error, monitor, unseen)
    return Turn(monitor.call_log, admit_nested, on_error, as_report(last_resort))


def abandon(monitor: Monitor, op: str, error: BaseException) -> None:
    """Fails the group over an exception in the middle of `op`."""
    if not isinstance(error, CommError) or is_interrupt(error):
        message = f"rank {monitor.rank} left {op} with {type(error).__name__}: {error}"
        error = PeerLostError(message[:_MAX_MESSAGE_CHARACTERS], [monitor.rank])
    monitor.fail_if_open(error)


def _on_error(
    monitor: Monitor,
    unseen: UnseenErrors,
    op: object,
    error: BaseException,
    in_flight: bool,
    is_outermost: bool,
) -> None:
    # After an interrupt the program cannot know whether the call has counted, so it cannot go on.
    if in_flight or is_interrupt(error):
        abandon(monitor, _name(op), error)
    if is_outermost:  # else a started call's work may keep it
        unseen.note_seen()


def _admit_nested(
    monitor: Monitor, op: object, outer: object, in_flight: bool, outer_frame: FrameType | None
) -> None:
    """A settled call may make others, as a backward pass does. A signal handler may not.

    The peers are going to make the refused call, and would pair it with this rank's next one. So
    refusing is not enough.
    """
    if in_flight or is_in_handler(since=outer_frame):
        message = (
            f"rank {monitor.rank} called {_name(op)} in the middle of {_name(outer)}, as a signal "
            "handler might. Have the handler set a flag, and make the call afterwards."
        )
        raise monitor.fail_if_open(MismatchError(message, [monitor.rank]))


def _name(op: object) -> str:
    """The fast path passes the op itself, as reading its name would cost every call."""
    return str(getattr(op, "name", op))
