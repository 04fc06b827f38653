"""Tells a group of errors that arise outside its ops, by raising them inside one."""

from __future__ import annotations

import contextlib
import functools
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NoReturn

import torch

import unicomm as uc
from unicomm.plugin import Worker

_PATIENCE_SECONDS = 1.0


def refuse(group: uc.Group, message: str) -> NoReturn:
    """Raises ValueError. The call counts, so that no peer pairs its own with the next one."""

    class Refused:
        def __index__(self) -> int:
            raise ValueError(message)

    with contextlib.suppress(ValueError):
        uc.broadcast(None, src=Refused(), group=group)  # type: ignore[arg-type]
    raise ValueError(message)


def fail(group: uc.Group, error: uc.CommError) -> None:
    """Ends every wait on the group with `error`, on all ranks and devices."""

    class Failing(torch.Tensor):  # type: ignore[misc]
        def is_contiguous(self) -> bool:
            raise error

    # A message does not queue behind a blocked collective, only behind its own direction.
    tensor, peer = torch.empty(1, device="cpu").as_subclass(Failing), (group.rank + 1) % group.size
    attempts = []
    for op in (uc.send, uc.recv):
        worker = Worker()
        attempts.append(worker.submit(functools.partial(op, tensor, peer, group=group)))
        worker.close()
    wait(attempts, _PATIENCE_SECONDS, FIRST_COMPLETED)
