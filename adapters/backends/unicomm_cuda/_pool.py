"""The framework's memory that a group sets aside for tensors that its peers map."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Gpu, checked
from unicomm.plugin import Call, MemoryPool, PoolSegment, Tensor, reraise_interrupt

_SETTING = "UNICOMM_SHARED_MEMORY_MB"
_MOST_BYTES, _MOST_OF_DEVICE = 4 << 30, 1 / 16
#: Staging fewer rows costs the device less time than the pool costs the host.
LEAST_BYTES = 16 << 20


class Pool:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        #: The pool grows no further than this. A `with` block that began below may overshoot it.
        self.limit = _limit(gpu)
        self._memory: MemoryPool | None = None
        self._segments: Sequence[PoolSegment] = ()
        self._may_have_grown = False
        self._is_retired = self.limit == 0
        #: The most bytes of rows so far, as a guess at what a `with` block allocates.
        self._expected = 0
        #: The framework lets one thread at a time allocate from a pool, and not in a nested way.
        self._in_use = threading.Lock()

    def expect(self, call: Call, nbytes: int) -> bool:
        """Notes rows that an op moves, and tells whether such belong in the pool."""
        if nbytes < LEAST_BYTES or call.size == 1 or self._is_retired:
            return False
        self._expected = max(self._expected, nbytes)
        if self._memory is None:
            self._pointer = call.framework.pointer
            self._memory = call.framework.memory_pool(call.device)
        return self._memory is not None

    def allocate(self, allocate: Callable[[], list[Tensor]], nbytes: int) -> list[Tensor]:
        """Tensors of `nbytes` together: from the pool if it has room, and else ordinary ones."""
        with self._turn() as memory:
            if memory and (self._may_grow(nbytes) or self._has_free(nbytes)):
                try:
                    with memory.allocating():
                        tensors = allocate()
                except memory.exhausted as error:  # only outside a pool is the cache freed first
                    reraise_interrupt(error)
                    self.limit = min(self.limit, max(self._reserved(), 1))
                else:
                    if not all(self._is_known(self._pointer(tensor)) for tensor in tensors):
                        self._refreshed()
                    return tensors
        return allocate()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The sizes that will be asked for are unknown, and no allocation may fail for the pool."""
        with self._turn() as memory, contextlib.ExitStack() as stack:
            if memory and self._has_room_for_more():
                stack.callback(setattr, self, "_may_have_grown", True)
                stack.enter_context(memory.allocating())
            yield

    def holds(self, address: int) -> bool:
        if not self._is_known(address) and (self._may_have_grown or self._in_use.locked()):
            self._refreshed()
        return self._is_known(address)

    def retire(self) -> None:
        """After a failure a late peer may still write to results, so none of them is used again."""
        self._is_retired = True

    def close(self) -> None:
        """Tensors that are still alive keep their memory."""
        self._is_retired, self._memory, self._segments = True, None, ()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[MemoryPool | None]:
        """The framework's pool, if this thread may allocate from it now."""
        with contextlib.ExitStack() as stack:
            memory = None if self._is_retired else self._memory
            # A graph has memory of its own, which is lent as it is.
            if memory and not memory.is_capturing() and self._in_use.acquire(blocking=False):
                stack.callback(self._in_use.release)
                yield memory
            else:
                yield None

    def _has_room_for_more(self) -> bool:
        nbytes = max([self._expected, *(segment.nbytes for segment in self._refreshed())])
        if any(segment.largest_free >= nbytes for segment in self._segments):
            return True
        with self._gpu:
            return self._may_grow(nbytes) and checked(cu.cuMemGetInfo())[0] >= 2 * nbytes

    def _is_known(self, address: int) -> bool:
        return any(0 <= address - segment.address < segment.nbytes for segment in self._segments)

    def _refreshed(self) -> Sequence[PoolSegment]:
        if memory := self._memory:
            self._may_have_grown = False
            self._segments = memory.segments()
        return self._segments

    def _reserved(self) -> int:
        return sum(segment.nbytes for segment in self._segments)

    def _may_grow(self, nbytes: int) -> bool:
        return self._reserved() + nbytes <= self.limit

    def _has_free(self, nbytes: int) -> bool:
        return any(segment.largest_free >= nbytes for segment in self._refreshed())


def _limit(gpu: Gpu) -> int:
    if not (text := os.environ.get(_SETTING, "").strip()):
        return min(_MOST_BYTES, int(checked(cu.cuDeviceTotalMem(gpu.handle)) * _MOST_OF_DEVICE))
    if not text.isdecimal():
        raise ValueError(f"{_SETTING} must be a whole number of MiB, or 0 for none, not {text!r}")
    return int(text) << 20
