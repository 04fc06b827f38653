"""How ranks agree to use a fused op of the vendor.

Whether one fits depends also on what ranks do not share: their frameworks, a matmul's inner
dimension, the ids of a dispatch. So a call that passes the shared checks starts with a vote among
the hosts, and runs the portable form unless all ranks agree. No vote waits for a device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

from unicomm.plugin import Call, Implementation, Runner, env_flag

from . import _cann
from ._communicator import Communicator

Check = Callable[[Call], str | None]

_owners: weakref.WeakValueDictionary[str, Communicator] = weakref.WeakValueDictionary()


def voted(
    op: str,
    name: str,
    build: Callable[[Call, Communicator, bool], Runner],
    shared: Check,
    own: Check,
) -> tuple[Implementation, Implementation]:
    """The fused op, and the form for a rank that only its `own` facts make decline.

    Either takes part in the vote, so ranks may differ in which they choose. `build` learns whether
    this rank is willing.
    """

    def objection(call: Call) -> str | None:
        if not env_flag("UNICOMM_ASCEND_FUSED", default=True):
            return "UNICOMM_ASCEND_FUSED=0 leaves it out"
        return own(call)

    def runner(call: Call, communicator: Communicator) -> Runner:
        return build(call, communicator, objection(call) is None)

    return (
        Implementation(op, "hccl", name, runner, lambda call: shared(call) or objection(call), 60),
        Implementation(op, "hccl", "unfused", runner, shared, 50),
    )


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
