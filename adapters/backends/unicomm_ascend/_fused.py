"""What the vendor's fused ops have in common: their offers, and the conditions of them all."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Collection
from typing import Any

from unicomm.plugin import Call, Implementation, Runner, env_flag

from . import _cann
from ._communicator import Communicator

Check = Callable[[Call], str | None]

_LEAST_CANN = 8, 5

_owners: weakref.WeakValueDictionary[str, Communicator] = weakref.WeakValueDictionary()


def offers(
    op: str,
    build: Callable[[Call, Communicator], Runner],
    shared: Check,
    own: Check,
    **understands: Collection[Any],
) -> tuple[Implementation, Implementation]:
    """The fused op, and the form for a rank that only its `own` facts make decline.

    Both have one runner, which agrees with the peers'. So ranks may differ in which they choose.
    """

    def declines(call: Call) -> str | None:
        return shared(call) or declines_process() or own(call)

    return (
        Implementation(op, "hccl", "fused", build, declines, 60, understands=understands),
        Implementation(op, "hccl", "unfused", build, shared, 50, understands=understands),
    )


def declines_process() -> str | None:
    if not env_flag("UNICOMM_ASCEND_FUSED", default=True):
        return "UNICOMM_ASCEND_FUSED=0 leaves it out"
    return declines_version(_LEAST_CANN)


def declines_version(least: tuple[int, int]) -> str | None:
    if (found := _cann.version()) and found >= least:
        return None
    older = "{}.{}".format(*found) if found else "one that does not tell its version"
    return f"it needs CANN {least[0]}.{least[1]} or later, not {older}"


@functools.cache
def note_fallback(op: str, reason: str) -> None:
    """Logs, once, a reason that `explain` cannot see."""
    logging.getLogger("unicomm").info("%s is not fused: %s", op, reason)


def declines_hardware(call: Call, sizes: dict[str, Collection[int]]) -> str | None:
    """`sizes` has the documented group sizes of each generation that has the op."""
    generation = _cann.generation()
    if generation not in sizes:
        return f"it needs an NPU of generation {listed(sizes)}, not {generation}"
    if call.size not in sizes[generation]:
        return f"on {generation} it takes {listed(sizes[generation])} ranks, not {call.size}"
    return None


def is_free(purpose: str, communicator: Communicator) -> bool:
    """Whether no other open group has claimed ops that a process may use on one group only."""
    owner = _owners.get(purpose)
    return owner is None or owner is communicator or owner.closed


def claim(purpose: str, communicator: Communicator) -> None:
    _owners[purpose] = communicator


def listed(values: Collection[Any]) -> str:
    *most, last = map(str, values)
    if isinstance(values, range):
        return f"{most[0]} to {last}"
    return f"{', '.join(most)} or {last}" if most else last
