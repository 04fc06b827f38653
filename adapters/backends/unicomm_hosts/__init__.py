"""The `gloo` and `mpi` backends, for CPU tensors across hosts. They differ only in their wire."""

from __future__ import annotations

import importlib.util
import sys

from unicomm.plugin import Backend, Connection, Device, Implementation, Peers, hookimpl

from . import _all_reduce, _transfers

#: By engine: the packages, any of which carries it.
_ENGINES = {"gloo": ("torch", "paddle"), "mpi": ("mpi4py",)}
_UNDERSTOOD = {"op": ("avg", "max", "min", "prod")}


class _Carried(Backend):
    device_type = "cpu"

    def __init__(self, name: str) -> None:
        self.name = name

    def unavailable(self) -> str | None:
        packages = _ENGINES[self.name]
        if any(sys.modules.get(name) or importlib.util.find_spec(name) for name in packages):
            return None
        return f"it needs {' or '.join(packages)}"

    def unfit(self, peers: Peers) -> str | None:
        if peers.wire is None:
            return "the ranks are on one host"
        return None if peers.wire.engine == self.name else f"the hosts met by {peers.wire.engine}"

    def connect(self, peers: Peers, device: Device) -> Connection:
        assert peers.wire
        return _transfers.Wired(peers.wire)


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [_Carried(engine) for engine in _ENGINES]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    return [
        Implementation(op, engine, name, build, declines, 10, understands=_UNDERSTOOD)
        for engine in _ENGINES
        for op, name, build, declines in (
            ("all_reduce", "by_host", _all_reduce.by_host, _all_reduce.declines),
            ("exchange_bytes", "exchange", _transfers.exchange_bytes, lambda call: None),
            ("send", "send", _transfers.send, lambda call: None),
            ("recv", "recv", _transfers.recv, lambda call: None),
        )
    ]
