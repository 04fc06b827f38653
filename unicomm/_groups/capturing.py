"""`Group.capturing`: backends note the tensors of captured calls, and then register them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._contracts.errors import UnsupportedError
from .._system.interrupts import reraise_interrupt
from .owner import CallOwner


@contextlib.contextmanager
def capturing(owner: CallOwner) -> Iterator[None]:
    owner.require_open()
    planners = [planner for planner in (owner.planner, owner.planner.on_host) if planner]
    outer = owner.planner.peers.notes_graphs

    def register() -> None:
        owner.planner.peers._barrier()  # it names a rank that is late or in another call
        try:
            with owner.planner.peers._setting_up():  # a backend may pass many descriptors
                for planner in planners:
                    for connection, _ in planner.connections.values():
                        connection.register_graphs()
        except UnsupportedError as error:  # which all ranks have agreed on
            reraise_interrupt(error)
            owner.settle()
            raise

    try:
        for planner in planners:
            planner.peers.notes_graphs = True
        yield
    except Exception as error:
        reraise_interrupt(error)
        owner.queue.count_refusal("capturing", error)
        raise
    finally:
        for planner in planners:
            planner.peers.notes_graphs = outer
    owner.collective("capturing", str, register)
