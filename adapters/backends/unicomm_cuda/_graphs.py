"""Lets captured collectives use ordinary tensors where they lie.

A graph's tensors keep their addresses, but peers can map them only after the capture. So a captured
launch names an entry of a table in the arena. The entry holds zeros, which make the kernel stage,
until `register` writes where each peer has mapped the tensors.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os

import numpy as np
from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Allocation, CudaError, Gpu, checked
from unicomm.plugin import Peers

from . import _mapping
from ._layout import GRAPH_ENTRIES, GRAPH_ENTRY_BYTES, MAX_RANKS
from ._mapping import Piece

_log = logging.getLogger("unicomm")

#: The pieces under one tensor. Tensors with the same pieces share a mapping.
Span = tuple[Piece, ...]


class GraphTensors:
    def __init__(self, peers: Peers, gpu: Gpu, table: int) -> None:
        self._peers, self._gpu, self._table = peers, gpu, table
        self._registered = 0
        #: The entries after those, by the addresses of x and out and their length.
        self._noted: dict[tuple[int, int, int], int] = {}
        #: What peers hold of this rank's memory, and this rank of each peer's, by owners' numbers.
        self._lent: dict[int, Span] = {}
        self._borrowed: list[dict[int, Allocation]] = [{} for _ in range(peers.size)]
        self._numbers = itertools.count()

    def entry(self, x: int, out: int, nbytes: int) -> int:
        """The address of a captured call's entry, or 0 once the table is full."""
        index = self._registered + len(self._noted)
        if index < GRAPH_ENTRIES:
            self._noted.setdefault((x, out, nbytes), self._table + index * GRAPH_ENTRY_BYTES)
        return self._noted.get((x, out, nbytes), 0)

    def register(self) -> None:
        """Collective. A tensor that some peer cannot map goes on being staged."""
        noted, first = self._noted, self._registered
        self._noted, self._registered = {}, first + len(noted)
        tensors = [(address, nbytes) for x, out, nbytes in noted for address in (x, out)]
        with self._gpu:
            checked(cu.cuCtxSynchronize())  # a replay must not read an entry that is half written
            self._return_freed_spans()
            spans = [_span_under(*tensor) for tensor in tensors]
            seen_at = self._exchange([*dict.fromkeys(filter(None, spans))])
        words = np.zeros((len(tensors), MAX_RANKS), np.uint64)
        for row, (address, _), span in zip(words, tensors, spans, strict=True):
            if span in seen_at:
                row[: self._peers.size] = [at + address - span[0].address for at in seen_at[span]]
        if tensors:
            with self._gpu.private_stream() as stream:
                target = self._table + first * GRAPH_ENTRY_BYTES
                checked(cu.cuMemcpyHtoDAsync(target, words.ctypes.data, words.nbytes, stream))
        in_place = sum(span in seen_at for span in spans)
        _log.info("peers have mapped %d of %d captured tensors", in_place, len(tensors))

    def close(self) -> None:
        for mappings in self._borrowed:
            mappings.clear()

    def _return_freed_spans(self) -> None:
        """Collective. A peer's mapping keeps memory in use after its owner has freed it."""
        freed = [number for number, span in self._lent.items() if _is_freed(span)]
        for number in freed:
            del self._lent[number]
        for mappings, numbers in zip(self._borrowed, self._peers.gather(freed), strict=True):
            for number in numbers:
                mappings.pop(number, None)

    def _exchange(self, spans: list[Span]) -> dict[Span, list[int]]:
        """Collective. For each span that all peers have mapped: its address on each rank."""
        peers = self._peers
        if all(peers.in_process):
            return {span: [span[0].address] * peers.size for span in spans}
        offers = []
        for span in spans:
            try:
                handle = _handle_of(span)
            except CudaError as error:
                _log.info("a captured tensor cannot be shared: %s", error)
            else:
                self._lent[number := next(self._numbers)] = span
                offers.append((number, span, handle))
        addresses = [
            [
                self._borrow(owner, number, tuple(Piece(*piece) for piece in pieces), handle)
                for number, pieces, handle in offered
            ]
            for owner, offered in enumerate(peers.gather(offers))
        ]
        by_span = zip(*(mapped[peers.rank] for mapped in peers.gather(addresses)), strict=True)
        return {span: [*at] for (_, span, _), at in zip(offers, by_span, strict=True) if all(at)}

    def _borrow(self, owner: int, number: int, span: Span, handle: str | None) -> int:
        """Collective. The address of the owner's span in this process, or 0."""
        peers = self._peers
        with contextlib.ExitStack() as open_files:
            descriptors = []
            for piece in () if handle else span:
                given = None
                if owner == peers.rank:
                    open_files.callback(os.close, given := _mapping.export_descriptor(piece))
                descriptors.append(peers.share_descriptor(owner, given))
                open_files.callback(os.close, descriptors[-1])
            if peers.in_process[owner]:
                return span[0].address
            try:
                if handle:
                    mapped = _mapping.map_handle(self._gpu, handle)
                else:
                    mapped = _mapping.map_descriptors(self._gpu, span, descriptors)
            except CudaError as error:
                _log.info("rank %d's tensor cannot be mapped: %s", peers.names[owner], error)
                return 0
        self._borrowed[owner][number] = mapped
        return mapped.address


def _span_under(address: int, nbytes: int) -> Span:
    """Empty if the tensor has gone with its graph, or is allocated by the graph as it runs."""
    try:
        return _mapping.pieces_under(address, nbytes)
    except CudaError:
        return ()


def _is_freed(span: Span) -> bool:
    """Whether any of its pieces is. Every tensor that shares a span lies on all of them."""
    return _span_under(span[0].address, sum(piece.nbytes for piece in span)) != span


def _handle_of(span: Span) -> str | None:
    """None if its pieces travel as descriptors. Raises if they can travel in neither way."""
    try:
        for piece in span:
            os.close(_mapping.export_descriptor(piece))
    except CudaError:
        if len(span) > 1:
            raise
        return _mapping.export_handle(span[0].address)
    return None
