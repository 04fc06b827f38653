"""A plugin for test_conformance.py: the example's backend, and variants with one fault each."""

import ctypes
import dataclasses
import threading

import unicomm_pipes as pipes

from unicomm import UnsupportedError
from unicomm.plugin import Implementation, Region, hookimpl


def rerouted(change):
    def build(call, connection):
        params = {"routes": [change(route) for route in call.params["routes"]]}
        return pipes.exchange_bytes(dataclasses.replace(call, params=params), connection)

    return build


def reversed_ranks(route):
    alike = len({region.nbytes for region in route.recv}) == 1
    return route._replace(recv=route.recv[::-1]) if alike else route


def without_tail(route):
    """Of a large region, only whole words of 16 bytes travel."""

    def cut(regions):
        return [
            Region(r.offset, 1, r.nbytes & (~15 if r.nbytes > 4096 else ~0), 0) for r in regions
        ]

    return route._replace(send=cut(route.send), recv=cut(route.recv))


def mishap(call, connection):
    """Rank 1 crashes on bfloat16 and hangs on float16."""
    if call.rank == 1 and call.inputs[0].dtype.name == "bfloat16":
        ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: leave no core file
        ctypes.string_at(0)
    if call.rank == 1 and call.inputs[0].dtype.name == "float16":
        threading.Event().wait()
    return pipes.exchange_bytes(call, connection)


MESSAGES = {"send": pipes.message, "recv": pipes.message}
BUILDERS = {
    "reversed": {"exchange_bytes": rerouted(reversed_ranks), **MESSAGES},
    "tailless": {"exchange_bytes": rerouted(without_tail), **MESSAGES},
    # It claims the strided exchange, and takes every region for a contiguous one.
    "strideless": {"exchange": pipes.exchange_bytes, **MESSAGES},
    "mishaps": {"exchange_bytes": mishap, **MESSAGES},
    "mute": {"exchange_bytes": pipes.exchange_bytes},
    "absent": {"exchange_bytes": pipes.exchange_bytes},
    "refusing": {"exchange_bytes": pipes.exchange_bytes},
}


class Variant(pipes.PipesBackend):
    def __init__(self, name):
        self.name = name

    def unavailable(self):
        return "its driver is missing" if self.name == "absent" else None

    def connect(self, peers, device):
        if self.name == "refusing":
            raise UnsupportedError("its self-test has failed")
        return super().connect(peers, device)


@hookimpl
def unicomm_backends():
    return [*pipes.unicomm_backends(), *map(Variant, BUILDERS)]


@hookimpl
def unicomm_implementations():
    return pipes.unicomm_implementations() + [
        Implementation(op, name, op, build)
        for name, builders in BUILDERS.items()
        for op, build in builders.items()
    ]
