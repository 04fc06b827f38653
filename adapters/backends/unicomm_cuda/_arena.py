"""Device memory that all ranks of a group map, and the state of the kernels that use it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Allocation, CudaError, checked
from _unicomm_shared.gpu.streams import StreamConnection, capture_of
from unicomm import CommError, MismatchError, UnsupportedError
from unicomm.plugin import Call, Device, DType, Peers, awake_seconds, reraise_interrupt

from . import _layout
from ._choices import defers_on_one_gpu
from ._compile import element_macros
from ._graphs import GraphTensors
from ._lending import Lender, Lent
from ._mapping import export_handle, map_handle
from ._modules import block_bytes, kernel
from ._pool import Pool
from ._topology import Topology

T = TypeVar("T")

# The words of Status in peers.cuh.
_ABORT, _TIMEOUT_NS, _LATE, _MISSIZED, _AWAITED, _WAITED_NS = range(6)
_LINGER_SECONDS = 1.0

#: The memory of failed groups that have graphs, whose replays must go on finding it.
_kept: list[object] = []


class Segment(NamedTuple):
    """One allocation on each rank, mapped by all."""

    nbytes: int
    #: By rank: its allocation, as this rank maps it.
    mapped: list[Allocation]
    #: By rank: the address at which it maps this rank's allocation.
    seen_at: list[int]


class Arena(StreamConnection):
    def __init__(self, peers: Peers, device: Device, topology: Topology) -> None:
        super().__init__(peers, device)
        self.topology = topology
        self._uuids = peers.gather(self.gpu.uuid)
        # Blocks of different ranks wait for each other, so all must be resident together.
        crowd = max(map(self._uuids.count, self._uuids))
        room = min(peers.gather(self.gpu.processors)) // crowd
        self.blocks: int = min(_layout.MAX_BLOCKS, 1 << max(room, 1).bit_length() - 1)
        self.bulk_blocks = min(self.blocks, _layout.MAX_BULK_BLOCKS)
        self.has_clusters = min(peers.gather(self.gpu.capability)) >= 90
        #: The most shared memory that a block may have on every rank.
        self.block_bytes: int = min(peers.gather(block_bytes(self.gpu)))
        #: The most ranks that share a GPU, and so its L2.
        self.crowd = crowd
        #: What a launch stages in a round: little enough to be read back from L2.
        self.round_bytes = 4 << 20 if crowd > 4 else 8 << 20
        words = _WAITED_NS + _layout.MAX_RANKS
        self._status, status_address = self.together(lambda: self.gpu.pinned_words(words))
        peers.count_waits(memoryview(self._status).cast("B").cast("q")[_WAITED_NS:])
        self.set_timeout(peers.timeout)
        self._drained = peers.share_memory(peers.size)
        self._segment = self.share(_layout.ARENA_BYTES)
        self.address = self._segment.mapped[peers.rank].address
        #: The memory behind `shared_like` tensors and `overlap_areas`.
        self.segments: list[Segment] = []
        self._overlap_areas: list[int] | None = None
        self.graphs = GraphTensors(peers, self.gpu, self.address + _layout.GRAPH_TABLE_AT)
        self.moe_launchers: dict[object, object] = {}
        self.pool = Pool(self.gpu)
        loans = self.together(lambda: self.gpu.pinned_words(_layout.LOANS * _layout.MAX_RANKS))
        self._lender = Lender(peers, self.gpu, *loans, self.address + _layout.LOANS_AT)
        self.arenas = [allocation.address for allocation in self._segment.mapped]
        #: The start of Peers in peers.cuh.
        self.peer_words = [*padded(self.arenas), status_address, peers.rank, self.address]
        self.together(self._clear)

    def together(self, step: Callable[[], T]) -> T:
        """Collective: runs a step, and declines on every rank if CUDA refuses it on any."""
        try:
            with self.gpu:
                value = step()
        except CudaError as error:
            self.peers.agree(str(error))
            raise
        self.peers.agree(None)
        return value

    def share(self, nbytes: int) -> Segment:
        """Collective."""
        peers = self.peers

        def allocate() -> tuple[Allocation, str]:
            allocation = self.gpu.allocate(nbytes)
            return allocation, "" if all(peers.in_process) else export_handle(allocation.address)

        mine, handle = self.together(allocate)
        offers = peers.gather([mine.address, handle])
        mapped = self.together(
            lambda: [
                mine if rank == peers.rank else self._map(rank, *offer)
                for rank, offer in enumerate(offers)
            ]
        )
        views = peers.gather([allocation.address for allocation in mapped])
        return Segment(nbytes, mapped, [view[peers.rank] for view in views])

    def overlap_areas(self) -> list[int]:
        """By rank, or none if some rank has no room for its own. Collective the first time."""
        if self._overlap_areas is None:
            try:
                segment = self.share(_layout.OVERLAP_BYTES)
            except UnsupportedError as error:
                reraise_interrupt(error)
                self._overlap_areas = []
            else:
                self.segments.append(segment)
                self._overlap_areas = [allocation.address for allocation in segment.mapped]
        return self._overlap_areas

    def seen_at(self, address: int, nbytes: int) -> list[int]:
        """Where each rank maps the bytes, if they are in a shared tensor; else zeros."""
        for segment in self.segments:
            offset = address - segment.seen_at[self.peers.rank]
            if 0 <= offset <= segment.nbytes - nbytes:
                return padded([base + offset for base in segment.seen_at])
        return padded([])

    def lent(self, address: int, stream: int) -> Lent:
        """How a kernel on this stream tells its peers where a tensor lies, if they may map it.

        They may map memory that stays where it is: the pool, shared tensors, and a graph's.
        """

        def stays() -> bool:
            is_shared = self.pool.holds(address) or any(self.seen_at(address, 1))
            return is_shared or (self.pool.limit > 0 and capture_of(stream) is not None)

        return self._lender.locate(address, stays)

    def shared_memory(self) -> contextlib.AbstractContextManager[None]:
        return self.pool.in_use()

    def function(self, module: str, dtype: DType, name: str, **more: object) -> Any:
        layout: Mapping[str, object] = _layout.macros(self.peers.size, self.blocks)
        macros = {**element_macros(dtype), **layout, **more}
        return kernel(self.gpu, module, macros, name, self._let_threads_catch_up)

    def defers_call(self, call: Call) -> str | None:
        return self.topology.leaves_to_nccl(call)

    def defers_implementation(self, name: str, call: Call) -> str | None:
        return None if self.topology.has_own_gpus else defers_on_one_gpu(name, call)

    def register_graphs(self) -> None:
        is_capturing = self._is_capturing()
        self.peers.agree(
            "capturing: its `with` must be outside the capture's" if is_capturing else None
        )
        try:
            self.graphs.register()
        except CudaError as error:
            raise CommError(f"registering the graphs' tensors failed: {error}") from None

    def copy_waits(self, address: int, stream: int) -> bool:
        source, nbytes = self.address + _layout.WAITED_AT, 8 * self.peers.size
        with self.gpu:
            checked(cu.cuMemcpyAsync(address, source, nbytes, stream))
        return True

    def set_timeout(self, seconds: float) -> None:
        self._status[_TIMEOUT_NS] = int(seconds * 1e9)

    def fault(self) -> CommError | None:
        self.set_timeout(self.peers.timeout)  # the user may have changed it
        if awaited := self._status[_AWAITED]:
            self._status[_AWAITED] = 0
            self.peers.note_wait([awaited - 1])
        if late := self._status[_LATE]:
            return self.peers.timeout_error([late - 1])
        if peer := self._status[_MISSIZED]:
            return MismatchError(
                f"ranks disagree on the sizes of an exchange: rank {peer - 1} sends another "
                f"length than rank {self.peers.rank} expects",
                [peer - 1, self.peers.rank],
            )
        return None

    def abort(self) -> None:
        self._status[_ABORT] = 1
        self.pool.retire()

    def close(self) -> None:
        peers, aborted = self.peers, self._status[_ABORT]
        self.abort()
        with contextlib.suppress(CudaError):
            self.drain()
        # A peer's kernel can still be reading this arena just after this rank's has ended.
        self._drained[peers.rank] = 1
        others = [rank for rank in range(peers.size) if not peers.in_process[rank]]
        start = time.monotonic()
        while not (aborted or all(self._drained[rank] for rank in others)):
            if awake_seconds(time.monotonic() - start) > _LINGER_SECONDS:
                break
            time.sleep(0.001)
        if aborted and self.has_graphs:
            mapped = [*self._segment.mapped], [*self.segments]
            _kept.append((self._status, mapped, self._lender.in_use()))
        self.moe_launchers.clear()
        self.segments.clear()
        self.graphs.close()
        self._lender.close()
        self.pool.close()
        self._segment.mapped.clear()
        self._drained.close()

    def _let_threads_catch_up(self) -> None:
        """Loading a module waits for the device, and meanwhile no other thread can launch.

        So if ranks are threads, this one's earlier kernels must not be waiting for theirs.
        """
        if sum(self.peers.in_process) > 1 and not self._is_capturing():
            self.drain(self.peers.check)

    def _is_capturing(self) -> bool:
        return self._current is not None and capture_of(self._current()) is not None

    def _map(self, rank: int, address: int, handle: str) -> Allocation:
        if self.peers.in_process[rank]:
            if self._uuids[rank] != self.gpu.uuid:
                raise CudaError("ranks that are threads of one process must use one GPU")
            return Allocation(self.gpu, address, lambda address: None)
        return map_handle(self.gpu, handle)

    def _clear(self) -> None:
        with self.gpu.private_stream() as stream:
            checked(cu.cuMemsetD8Async(self.address, 0, _layout.INBOX_AT, stream))
            tables = _layout.ARENA_BYTES - _layout.ROW_INBOX_MARKS_AT
            checked(
                cu.cuMemsetD8Async(self.address + _layout.ROW_INBOX_MARKS_AT, 0, tables, stream)
            )
            rows, words = self.address + _layout.ROW_INBOX_AT, 2 * _layout.ROW_INBOX_BYTES // 4
            checked(cu.cuMemsetD32Async(rows, _layout.ROW_INBOX_EMPTY, words, stream))
            inbox = self.address + _layout.INBOX_AT
            checked(cu.cuMemsetD8Async(inbox, 0xFF, _layout.INBOX_TOTAL, stream))


def padded(addresses: list[int]) -> list[int]:
    return addresses + [0] * (_layout.MAX_RANKS - len(addresses))
