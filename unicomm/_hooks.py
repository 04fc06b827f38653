"""The hooks of a plugin: a module named by an entry point in the group `unicomm`."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from ._backend import Backend, Implementation
from ._framework import FrameworkLoader, NativeGroup
from ._kernels import KernelsLoader
from ._network import Network, Rendezvous

hookspec = pluggy.HookspecMarker("unicomm")
hookimpl = pluggy.HookimplMarker("unicomm")


@hookspec
def unicomm_frameworks() -> Iterable[FrameworkLoader]:
    """The frameworks that the plugin adds."""
    return ()


@hookspec
def unicomm_backends() -> Iterable[Backend]:
    """The backends that the plugin adds."""
    return ()


@hookspec
def unicomm_implementations() -> Iterable[Implementation]:
    """Implementations of ops, on this plugin's backends or another's."""
    return ()


@hookspec
def unicomm_kernels() -> Iterable[KernelsLoader]:
    """Local kernels for a device type."""
    return ()


@hookspec(firstresult=True)
def unicomm_adopt(native: object) -> NativeGroup | None:
    """Describes another library's process group, or returns None if it is not this plugin's."""


@hookspec(firstresult=True)
def unicomm_network(rendezvous: Rendezvous) -> Network | None:
    """Reaches a job that spans hosts, or returns None if the kind is not this plugin's."""
