"""Lets unicomm adopt mpi4py communicators, and reach other hosts through MPI."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from unicomm import UnsupportedError
from unicomm.plugin import NativeGroup, Network, Rendezvous, hookimpl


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

    return NativeGroup(native, native.rank, native.size, all_gather, lambda: _over(native))


@hookimpl
def unicomm_network(rendezvous: Rendezvous) -> Network | None:
    if rendezvous.kind != "mpi" or importlib.util.find_spec("mpi4py") is None:
        return None
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != rendezvous.size:
        raise UnsupportedError(
            f"init: the launcher started {rendezvous.size} ranks, but mpi4py's library, "
            f"{MPI.get_vendor()[0]}, sees {MPI.COMM_WORLD.size}; use that library's launcher"
        )
    return _over(MPI.COMM_WORLD)


def _over(comm: Any) -> Network:
    from ._network import MpiNetwork

    return MpiNetwork(comm)
