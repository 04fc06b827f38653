"""torch.distributed inside the pool's ranks."""

import contextlib
import importlib.metadata
import importlib.util
import os
from datetime import timedelta

from ranks import TIMEOUT_SECONDS


def has_torch(*version):
    """Whether torch is of that version or later. It does not import torch."""
    if importlib.util.find_spec("torch") is None:
        return False
    return tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) >= version


@contextlib.contextmanager
def initialized(me, folder, backend="unicomm"):
    """Gives torch and torch.distributed, with the team as the default group."""
    import torch
    import torch.distributed as dist

    importlib.import_module("unicomm_torch.c10d")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(folder / backend))
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.size, timeout=timeout)
    try:
        yield torch, dist
        dist.barrier()
    except BaseException:
        dist.distributed_c10d._abort_process_group()
        raise
    dist.destroy_process_group()


def each(me, shape, dtype="float32"):
    """A tensor for each rank, of small whole numbers, so that every reduction is exact."""
    import torch

    def one():
        values = torch.tensor(me.rng.integers(-3, 4, shape))
        if "complex" in dtype:
            values = values + 1j * torch.tensor(me.rng.integers(-3, 4, shape))
        return (values > 0 if dtype == "bool" else values).to(getattr(torch, dtype)).to(me.device)

    return [one() for _ in range(me.size)]


def same(found, expected):
    import torch

    __tracebackhide__ = True
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
