"""From torch 2.14 on, a backend inside torch's own ProcessGroup."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import unicomm as uc

from .._eager import never_traced
from . import _patches
from ._calls import Calls
from ._joining import seconds

IS_SUPPORTED = torch.__version__ >= "2.14"  # earlier, Python could not make one
_SHORTEST_SECONDS = 0.001

#: With TORCH_DISTRIBUTED_DEBUG=DETAIL torch keeps only the C++ part of a backend.
_open: set[Backend] = set()


@never_traced
class Backend(Calls, c10d.Backend):  # type: ignore[misc]
    """unicomm as a c10d backend, for a program that puts its process groups together itself."""

    supports_splitting = True

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        *,
        global_ranks: Sequence[int] | None = None,
    ) -> None:
        """Collective among the `size` ranks that share the store.

        `global_ranks` are their numbers in the job, whose rank 0 is taken to hold the store.
        """
        if not IS_SUPPORTED:
            raise uc.UnsupportedError(f"Backend needs torch 2.14, and this is {torch.__version__}")
        c10d.Backend.__init__(self, rank, size)
        _patches.patch_callers()
        _patches.patch_groups()
        self._join(store, rank, size, timeout, global_ranks)
        _open.add(self)
        self._when_closed.append(lambda: _open.discard(self))

    @property
    def options(self) -> Any:
        return c10d.Backend.Options("unicomm", self._timeout)

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        """A timeout always names all the late ranks."""
        timeout = options if isinstance(options, timedelta) else options.timeout
        limit = None if timeout < timedelta() else max(seconds(timeout), _SHORTEST_SECONDS)
        self._communicator.barrier(timeout=limit).wait()

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> Any:
        """Each rank passes the ranks of its own part, or of any part if it is in none."""
        if strays := [rank for rank in ranks if not 0 <= rank < self.size()]:
            raise ValueError(f"split_group: {strays} are not ranks of a group of {self.size()}")
        if self.rank() not in ranks:
            return c10d.Backend(_patches.NO_RANK, len(ranks))  # torch would crash on None
        place = store, ranks.index(self.rank()), len(ranks), options._timeout
        return Backend(*place, global_ranks=[self._global_ranks[rank] for rank in ranks])
