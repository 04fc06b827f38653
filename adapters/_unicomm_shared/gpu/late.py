"""Offers an implementation without importing it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from unicomm.plugin import Call, Runner


def late(module: str, function: str) -> Callable[[Call, Any], Runner]:
    """A builder whose module, which needs the optional packages, is imported when it is chosen."""

    def build(call: Call, connection: Any) -> Runner:
        bare = getattr(importlib.import_module(module), function)(call, connection)
        runner: Runner = connection.releasing_stream(bare)
        return runner

    return build
