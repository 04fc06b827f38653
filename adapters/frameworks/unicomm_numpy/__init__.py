"""NumPy arrays for unicomm."""

from __future__ import annotations

from unicomm.plugin import Framework, FrameworkLoader, hookimpl


def _load() -> Framework:
    from ._framework import NumPy

    return NumPy()


@hookimpl
def unicomm_frameworks() -> list[FrameworkLoader]:
    return [FrameworkLoader("numpy", _load)]
