"""Keeps unicomm's files and sockets off the standard streams' numbers, and makes room for them."""

from __future__ import annotations

import os
import resource

from .interrupts import ignoring

_STANDARD_STREAMS = (0, 1, 2)


def fill_standard_streams() -> None:
    """Opens /dev/null on those that are closed. Call it before making a descriptor.

    Else the next descriptor takes such a number, and a library's log line lands in a socket or in
    shared memory. Moving ours afterwards would miss those that mmap, Gloo and NCCL make.
    """
    while not all(map(_is_open, _STANDARD_STREAMS)):
        descriptor = os.open(os.devnull, os.O_RDWR)  # it takes the lowest free number
        if descriptor in _STANDARD_STREAMS:
            os.set_inheritable(descriptor, True)
        else:  # another thread has taken that number
            os.close(descriptor)


def raise_descriptor_limit() -> None:
    """To the hard limit, as NCCL does: between hosts, every group has a socket for each peer."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _is_open(descriptor: int) -> bool:
    with ignoring(OSError):
        os.fstat(descriptor)
        return True
    return False
