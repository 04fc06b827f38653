"""Paddle tensors and process groups for unicomm."""

from __future__ import annotations

import importlib.util
import sys

from unicomm.plugin import Framework, FrameworkLoader, NativeGroup, Network, Rendezvous, hookimpl


def install(*, any_version: bool = False) -> None:
    """Puts paddle.distributed, Fleet and Paddle's deep_ep on unicomm, before they are initialised.

    It replaces private parts of Paddle, so it raises UnsupportedError for a version that it does
    not know. With `any_version` it only checks that those parts exist. See docs/paddle.md.
    """
    from . import _distributed

    _distributed.install(any_version)


def _load() -> Framework:
    from ._framework import Paddle

    return Paddle()


@hookimpl
def unicomm_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("paddle", _load)]


@hookimpl
def unicomm_adopt(native: object) -> NativeGroup | None:
    if "paddle.distributed" not in sys.modules:
        return None
    from ._groups import describe

    return describe(native)


@hookimpl
def unicomm_network(rendezvous: Rendezvous) -> Network | None:
    if rendezvous.kind != "paddle" or importlib.util.find_spec("paddle") is None:
        return None
    from ._gloo import launched

    return launched(rendezvous.rank)


@hookimpl
def unicomm_store(rendezvous: Rendezvous) -> Network | None:
    if rendezvous.kind != "paddle" or importlib.util.find_spec("paddle") is None:
        return None
    from ._gloo import standalone

    return standalone(rendezvous)


@hookimpl
def unicomm_world() -> object | None:
    groups = sys.modules.get("paddle.distributed.communication.group")
    # Another thread may be importing it.
    if groups is None or not hasattr(groups, "is_initialized") or not groups.is_initialized():
        return None
    world = groups._get_global_group()
    return world if world.nranks > 1 else None
