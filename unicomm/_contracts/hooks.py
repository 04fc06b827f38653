"""The hooks of a plugin: a module named by an entry point in the group `unicomm`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from .backend import Backend, Call, Implementation, Runner
from .framework import FrameworkLoader, NativeGroup
from .kernels import KernelsLoader
from .network import Network, Rendezvous

if TYPE_CHECKING:
    from .op import Op

hookspec = pluggy.HookspecMarker("unicomm")
#: Marks a function of a plugin's module as the hook of the same name.
hookimpl = pluggy.HookimplMarker("unicomm")

#: Rises when the plugin API gains something. A plugin names the one it needs as `UNICOMM_API`.
API_VERSION = 3


@dataclass(frozen=True)
class NewOp:
    """An op that a plugin defines."""

    op: Op
    #: What users call. It takes `group=`, and passes that and `op` to `run`.
    function: Callable[..., Any]
    #: Its form in terms of other ops, for the backends that have no implementation of it.
    portable: Callable[[Call], Runner]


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
def unicomm_ops() -> Iterable[NewOp]:
    """The ops that the plugin adds."""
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


@hookspec(firstresult=True)
def unicomm_store(rendezvous: Rendezvous) -> Network | None:
    """Like `unicomm_network`, for `connect`: rank 0 holds a new store, whatever the launcher."""


@hookspec
def unicomm_world() -> object | None:
    """The library's group of all ranks, for `unicomm_adopt`, if it is initialised and has several.

    It is asked before calls on a default group of one, so it must be quick.
    """
