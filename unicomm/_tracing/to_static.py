"""Tells the Paddle adapter when `paddle.jit.to_static` first meets one of unicomm's functions.

Both of Paddle's translators consult the attribute that is set here. So an eager call pays nothing,
and a translated function may be the first to use unicomm.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from .._registry.frameworks import load_framework


class _Options:
    def need_transform(self, mode: Any) -> bool:
        """The bytecode translator then breaks its graph. The source one leaves the call alone."""
        load_framework("paddle")
        return bool(mode.name == "SOT")

    def need_capture_control_flow(self) -> bool:
        return False


def mark(values: Iterable[object]) -> None:
    for function in filter(inspect.isfunction, values):
        vars(function)["___jit_transform_options___"] = _Options()
