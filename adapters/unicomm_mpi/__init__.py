"""Lets unicomm adopt mpi4py communicators."""

from __future__ import annotations

import sys
from typing import Any

from unicomm.plugin import NativeGroup, hookimpl


@hookimpl
def unicomm_adopt(native: Any) -> NativeGroup | None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(native, mpi.Comm):
        return None
    if native == mpi.COMM_NULL or native.Is_inter():
        raise ValueError("adopt: the Comm must be an intracommunicator that holds this rank")

    def all_gather(data: bytes) -> bytes:
        everyone = bytearray(len(data) * native.size)
        native.Allgather(data, everyone)
        return bytes(everyone)

    return NativeGroup(native, native.rank, native.size, all_gather)
