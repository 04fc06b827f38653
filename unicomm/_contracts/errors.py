"""The errors that communication can raise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class CommError(RuntimeError):
    """Base of unicomm's errors.

    Attributes:
        ranks: The ranks at fault, by their numbers in the group, where they are known.
        job_ranks: The ranks at the root of the failure, by their numbers in the job. A rank that
            is only waiting for another, in any group, is not among them.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
        self.job_ranks: list[int] = []
        #: The fields of a `Root` for each.
        self._roots: list[Any] = []


class UnsupportedError(CommError):
    """No backend can run the call. The group stays usable."""


class MismatchError(CommError):
    """Ranks disagree on the op, its arguments or its place in the sequence of calls."""


class PeerLostError(CommError):
    """A rank has exited, closed the group or abandoned a call."""


class CommTimeoutError(CommError):
    """A live rank did not arrive in time."""


_KINDS = {
    kind.__name__: kind for kind in (MismatchError, PeerLostError, CommTimeoutError, CommError)
}


def encode(error: CommError) -> list[Any]:
    """The JSON form in which an error reaches the other ranks."""
    return [type(error).__name__, str(error), error.ranks, error.job_ranks, error._roots]


def decode(
    kind: str, message: str, ranks: list[int], job_ranks: list[int], roots: list[Any]
) -> CommError:
    error = _KINDS.get(kind, CommError)(message, ranks)
    error.job_ranks, error._roots = job_ranks, roots
    return error


def blamed_cause(error: BaseException | None) -> CommError | None:
    """The error itself, or one that it has come from, which names the ranks at its root."""
    seen = set()  # a program may chain its exceptions in a circle
    while error is not None and id(error) not in seen:
        if isinstance(error, CommError) and error._roots:
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def late_to_join(ranks: list[int], timeout: float) -> CommTimeoutError:
    return CommTimeoutError(f"{name_ranks(ranks)} did not join within {timeout:g} s", ranks)


def unequal_sizes(sender: int, sent: int, receiver: int, expected: int) -> MismatchError:
    return MismatchError(
        f"ranks disagree on the sizes of an exchange: rank {sender} sends {sent} bytes "
        f"to rank {receiver}, which expects {expected}",
        {sender, receiver},
    )
