"""Each library's collectives, bound to their buffers so that a timed call does nothing else."""

from __future__ import annotations

import importlib
import math
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .arrays import NumPyArrays

Call = Callable[[], Any]


class Declined(Exception):
    """The library cannot run this case."""


class Library(Protocol):
    name: str
    version: str

    def variants(self, op: str, x: Tensor, out: Tensor) -> list[Call]:
        """The equivalent ways to run a collective. For all_reduce, `out` is `x`."""


@runtime_checkable
class Peer(Library, Protocol):
    def exchange_rows(
        self, x: Tensor, out: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> None:
        """An all-to-all with a number of rows for each rank."""


class Unicomm:
    name, version = "unicomm", uc.__version__

    def __init__(self, world: uc.Group) -> None:
        self._world = world

    def variants(self, op: str, x: Tensor, out: Tensor) -> list[Call]:
        function, world = getattr(uc, op), self._world
        return [lambda: function(x, out=out, group=world)]


class Mpi:
    def __init__(self, arrays: NumPyArrays) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._arrays, self.comm = arrays, self._mpi.COMM_WORLD
        self.name, version = self._mpi.get_vendor()
        self.version = ".".join(map(str, version))

    def variants(self, op: str, x: Tensor, out: Tensor) -> list[Call]:
        mpi, comm, dtype = self._mpi, self.comm, self._arrays.dtype_name
        kind = {"float32": mpi.FLOAT, "float64": mpi.DOUBLE}.get(dtype)
        if kind is None and "reduce" in op:
            raise Declined(f"standard MPI cannot add {dtype}")
        source, target = ([mpi.buffer(self._arrays.memory(t)), kind or mpi.BYTE] for t in (x, out))
        if op == "all_reduce":
            return [partial(comm.Allreduce, mpi.IN_PLACE, target)]
        if op == "reduce_scatter":
            counts = [math.prod(out.shape)] * comm.size
            return [
                partial(comm.Reduce_scatter_block, source, target),
                partial(comm.Reduce_scatter, source, target, counts),
            ]
        return [partial(comm.Allgather if op == "all_gather" else comm.Alltoall, source, target)]

    def exchange_rows(
        self, x: Tensor, out: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> None:
        # Counting in rows keeps the counts within MPI's 32 bits.
        row = self._mpi.BYTE.Create_contiguous(x.shape[1] * x.itemsize).Commit()
        memory = self._arrays.memory
        self.comm.Alltoallv([memory(x), sent, row], [memory(out), received, row])
        row.Free()


class Gloo:
    name = "Gloo"

    def __init__(self, world: uc.Group, folder: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._torch = importlib.import_module("torch")
        self._dist, self._size = importlib.import_module("torch.distributed"), world.size
        if not (self._dist.is_available() and self._dist.is_gloo_available()):
            raise Declined("this build of torch has no Gloo")
        self.version = f"of torch {self._torch.__version__}"
        store = self._dist.FileStore(str(folder / "gloo"), world.size)
        self._dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)

    def variants(self, op: str, x: Tensor, out: Tensor) -> list[Call]:
        dist, torch, size = self._dist, self._torch, self._size
        if op == "all_reduce":
            return [partial(dist.all_reduce, x)]
        if op == "all_to_all":
            return [partial(dist.all_to_all_single, out, x)]
        # Gloo's own gather and scatter copy more than they must: an all-to-all can be faster.
        if op == "all_gather":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return [
                partial(gather, out, x),
                lambda: dist.all_to_all_single(out, torch.cat([x] * size)),
            ]
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        parts = torch.empty_like(x)

        def exchange_and_add() -> None:
            dist.all_to_all_single(parts, x)
            torch.sum(parts.view(size, *out.shape), 0, out=out)

        return [partial(scatter, out, x), exchange_and_add]

    def exchange_rows(
        self, x: Tensor, out: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> None:
        self._dist.all_to_all_single(out, x, received, sent)

    def close(self) -> None:
        self._dist.destroy_process_group()


class PaddleGloo:
    """Called on its process group, which spares it the time that paddle.distributed adds."""

    name = "Gloo"
    _STORE_SECONDS = 600

    def __init__(self, world: uc.Group, arrays: NumPyArrays) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.putenv("PADDLE_TRAINER_ID", str(world.rank))  # Paddle's C++ makes no group without it
        self._arrays, self._rank, core = arrays, world.rank, arrays.xp.base.core
        if not hasattr(core, "ProcessGroupGloo"):
            raise Declined("this build of Paddle has no Gloo")
        self.version, self._sum = f"of {arrays.name}", core.ReduceOp.SUM
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            (port,) = uc.broadcast(np.array(probe.getsockname()[1:]), src=0, group=world).tolist()
        self._store = core.TCPStore("127.0.0.1", port, world.rank == 0, 0, self._STORE_SECONDS)
        self._group = core.ProcessGroupGloo.create(self._store, world.rank, world.size, 0)

    def variants(self, op: str, x: Tensor, out: Tensor) -> list[Call]:
        group, dtype = self._group, self._arrays.dtype_name
        if op == "all_to_all":
            raise Declined("Paddle's has no all-to-all")
        if self._arrays.itemsize == 2:
            raise Declined(f"Paddle's does not handle {dtype}")
        if op == "all_reduce":
            return [partial(group.all_reduce, x, self._sum, True)]
        if op == "all_gather":
            return [partial(group.all_gather_into_tensor, out, x, True)]

        def reduce_and_cut() -> None:  # it has no reduce-scatter either
            total, rows = x.clone(), out.shape[0]
            group.all_reduce(total, self._sum, True)
            out.copy_(total[self._rank * rows : (self._rank + 1) * rows], True)

        return [reduce_and_cut]
