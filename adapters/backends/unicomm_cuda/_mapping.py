"""Maps another process's device memory into this one. The GPU's context must be current.

Memory from cuMemAlloc travels as an IPC handle. Memory that an allocator has mapped piece by piece,
as torch does with `expandable_segments`, travels as a file descriptor for each piece.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Allocation, Gpu, checked

_SERIAL = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
_AS_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class Piece(NamedTuple):
    """What the driver has allocated or mapped in one go."""

    address: int
    nbytes: int
    #: Tells it from later pieces at the same address.
    serial: int


def piece_at(address: int) -> Piece:
    first, nbytes = checked(cu.cuMemGetAddressRange(address))
    return Piece(int(first), int(nbytes), serial_at(address))


def serial_at(address: int) -> int:
    """Of the piece that is there now, or -1."""
    error, serial = cu.cuPointerGetAttribute(_SERIAL, address)
    return -1 if error else int(serial)


@contextlib.contextmanager
def beside_captures(gpu: Gpu) -> Iterator[None]:
    """Makes the context current, and lets this thread's calls leave graph captures unharmed."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with gpu:
        mode = checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)


def pieces_under(address: int, nbytes: int) -> tuple[Piece, ...]:
    pieces = [piece_at(address)]
    while (end := pieces[-1].address + pieces[-1].nbytes) < address + nbytes:
        pieces.append(piece_at(end))
    return tuple(pieces)


def export_handle(address: int) -> str:
    handle = checked(cu.cuIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE).hex()


def map_handle(gpu: Gpu, handle: str) -> Allocation:
    """Fails where the two GPUs have no peer access."""
    theirs = cu.CUipcMemHandle()
    ctypes.memmove(theirs.getPtr(), bytes.fromhex(handle), cu.CU_IPC_HANDLE_SIZE)
    lazily = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    address = int(checked(cu.cuIpcOpenMemHandle(theirs, lazily)))
    return Allocation(gpu, address, cu.cuIpcCloseMemHandle)


def export_descriptor(piece: Piece) -> int:
    memory = checked(cu.cuMemRetainAllocationHandle(piece.address))
    try:
        return int(checked(cu.cuMemExportToShareableHandle(memory, _AS_DESCRIPTOR, 0)))
    finally:
        cu.cuMemRelease(memory)


def map_descriptors(gpu: Gpu, pieces: Sequence[Piece], descriptors: Sequence[int]) -> Allocation:
    """Side by side, as their owner has them."""
    nbytes = sum(piece.nbytes for piece in pieces)
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = int(gpu.handle)
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    with contextlib.ExitStack() as undo:
        first = int(checked(cu.cuMemAddressReserve(nbytes, 0, 0, 0)))
        undo.callback(cu.cuMemAddressFree, first, nbytes)
        for piece, descriptor in zip(pieces, descriptors, strict=True):
            address = first + piece.address - pieces[0].address
            memory = checked(cu.cuMemImportFromShareableHandle(descriptor, _AS_DESCRIPTOR))
            try:
                checked(cu.cuMemMap(address, piece.nbytes, 0, memory, 0))
            finally:
                cu.cuMemRelease(memory)  # the mapping keeps it
            undo.callback(cu.cuMemUnmap, address, piece.nbytes)
        checked(cu.cuMemSetAccess(first, nbytes, [access], 1))
        unmap = undo.pop_all().close
    return Allocation(gpu, first, lambda address: unmap())
