"""Paddle tensors and process groups for unicomm."""

from __future__ import annotations

import sys

from unicomm.plugin import Framework, FrameworkLoader, NativeGroup, hookimpl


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
