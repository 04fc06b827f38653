"""PyTorch tensors and process groups for unicomm."""

from __future__ import annotations

import importlib.util
import sys

from unicomm.plugin import Framework, FrameworkLoader, NativeGroup, Network, Rendezvous, hookimpl


def _load() -> Framework:
    from ._framework import Torch

    return Torch()


@hookimpl
def unicomm_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("torch", _load)]


@hookimpl
def unicomm_adopt(native: object) -> NativeGroup | None:
    if "torch.distributed" not in sys.modules:
        return None
    from ._groups import describe

    return describe(native)


@hookimpl
def unicomm_network(rendezvous: Rendezvous) -> Network | None:
    if rendezvous.kind != "torch" or importlib.util.find_spec("torch") is None:
        return None
    from ._gloo import launched

    return launched(rendezvous)


@hookimpl
def unicomm_store(rendezvous: Rendezvous) -> Network | None:
    if rendezvous.kind != "torch" or importlib.util.find_spec("torch") is None:
        return None
    from ._gloo import standalone

    return standalone(rendezvous)


@hookimpl
def unicomm_world() -> object | None:
    dist = sys.modules.get("torch.distributed")
    # Another thread may be importing it, and some builds lack it.
    world = getattr(getattr(dist, "group", None), "WORLD", None)
    if dist is None or world is None or world.size() == 1:
        return None
    return None if dist.get_backend() == "fake" else world  # which only pretends to have peers
