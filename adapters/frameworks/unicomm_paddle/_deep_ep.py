"""Puts unicomm's `deep_ep` where Paddle's callers import it."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import _deep_ep_module, _fleet_deep_ep


def provide() -> None:
    """It replaces Paddle's own module, for whatever imports it from now on."""
    _attach(importlib.import_module("paddle.distributed.communication"), _deep_ep_module)
    fleet_ops = _fleet_ops()
    vars(fleet_ops)["is_deep_ep_available"] = lambda: True
    _attach(fleet_ops, _fleet_deep_ep)


def _attach(package: ModuleType, deep_ep: ModuleType) -> None:
    sys.modules[f"{package.__name__}.deep_ep"] = vars(package)["deep_ep"] = deep_ep


def _fleet_ops() -> ModuleType:
    """PaddleFormers takes `deep_ep` from this package, which exists only for GPUs."""
    name = "paddlefleet_ops"
    try:
        return importlib.import_module(name)
    except ImportError:  # also if it is installed, and finds no GPU's libraries
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name])["__getattr__"] = _lacking_library
        return sys.modules[name]


def _lacking_library(name: str) -> Callable[[], bool]:
    """The real package has an `is_..._available` for each library that it may hold."""
    if name.startswith("is_") and name.endswith("_available"):
        return lambda: False
    raise AttributeError(f"paddlefleet_ops is not installed, and unicomm provides no {name}")
