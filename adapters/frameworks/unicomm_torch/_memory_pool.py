"""A private pool of torch's caching allocator on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from unicomm.plugin import MemoryPool, PoolSegment


class TorchMemoryPool(MemoryPool):
    exhausted = torch.OutOfMemoryError

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        with torch.cuda.device(ordinal):
            self._pool = torch.cuda.MemPool()

    def allocating(self) -> AbstractContextManager[object]:
        return torch.cuda.use_mem_pool(self._pool, self._ordinal)  # type: ignore[no-any-return]

    def segments(self) -> Sequence[PoolSegment]:
        stream = torch.cuda.current_stream(self._ordinal).cuda_stream

        def largest_free(segment: dict[str, Any]) -> int:
            blocks = segment["blocks"] if segment["stream"] == stream else ()
            return max((each["size"] for each in blocks if each["state"] == "inactive"), default=0)

        return [
            PoolSegment(segment["address"], segment["total_size"], largest_free(segment))
            for segment in self._pool.snapshot()
        ]

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())
