"""Lets unicomm adopt mpi4py communicators, and reach other hosts through MPI."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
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

    network = functools.partial(_over, native)
    is_predefined = native in (mpi.COMM_WORLD, mpi.COMM_SELF)  # these are never freed
    on_free = None if is_predefined else functools.partial(_on_free, native)
    return NativeGroup(
        native,
        native.rank,
        native.size,
        all_gather,
        network,
        on_destroy=on_free,
        job_rank=mpi.COMM_WORLD.rank,
    )


@hookimpl
def unicomm_world() -> object | None:
    """For a process manager that tells only MPI how many ranks there are."""
    return _unannounced_world()


@functools.cache
def _unannounced_world() -> object | None:
    is_managed = "PMI_ID" in os.environ or "PMIX_RANK" in os.environ
    sizes = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
    is_step = "PMIX_RANK" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ
    if not is_managed or is_step or any(name in os.environ for name in sizes):
        return None
    if importlib.util.find_spec("mpi4py") is None:
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None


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


def _on_free(comm: Any, callback: Callable[[], None]) -> None:
    if comm.Get_attr(_callbacks_key()) is None:
        comm.Set_attr(_callbacks_key(), [])
    comm.Get_attr(_callbacks_key()).append(callback)


@functools.cache
def _callbacks_key() -> int:
    """Of an attribute, which MPI deletes with its communicator and does not copy to another."""
    from mpi4py import MPI

    def run(comm: Any, key: int, callbacks: list[Callable[[], None]]) -> None:
        for callback in callbacks:
            callback()

    key: int = MPI.Comm.Create_keyval(delete_fn=run)
    return key


def _over(comm: Any) -> Network:
    from ._network import MpiNetwork

    return MpiNetwork(comm)
