"""Offers an implementation without importing it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from unicomm.plugin import Call, Runner


def late(module: str, function: str) -> Callable[[Call, Any], Runner]:
    """A builder whose module, which needs the optional packages, is imported when it is chosen."""

    def build(call: Call, connection: Any) -> Runner:
        runner: Runner = getattr(importlib.import_module(module), function)(call, connection)
        return runner

    return build
