"""Tensors in memory that the group's ranks map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.core import Buffer

from unicomm import UnsupportedError
from unicomm.plugin import Call, Runner

from ._arena import Arena
from ._layout import VECTOR_BYTES


def shared_like(call: Call, arena: Arena) -> Runner:
    (spec,) = call.inputs

    def run(inputs: Sequence[Any], outputs: list[Any]) -> None:
        try:
            segment = arena.share(spec.nbytes + VECTOR_BYTES)
        except UnsupportedError:  # out of memory on some rank; the framework's cache may have room
            outputs.append(call.framework.empty(spec))
            return
        arena.segments.append(segment)
        mine = segment.mapped[call.rank]
        with arena.gpu:
            memory = Buffer.from_handle(mine.address, spec.nbytes, owner=mine)
            outputs.append(call.framework.wrap(memory, spec))

    return run
