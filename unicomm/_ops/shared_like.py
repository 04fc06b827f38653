"""Tensors that peers can reach directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Op, Site
from .._contracts.spec import Spec, Tensor
from .._engine.run import run
from .._registry.steps import portable


def shared_like(x: Tensor, *, group: Any = None) -> Tensor:
    """Collective: an uninitialised tensor like `x`, in memory that the group's ranks share.

    The `cuda` backend all-reduces from and into it, or a dense view of it, without staging. Where
    sharing would gain nothing it is an ordinary tensor. Allocate once and reuse: the memory is held
    until the group closes.
    """
    return run(_SHARED_LIKE, group, (x,))


class _SharedLike(Op):
    name = "shared_like"
    takes_strides = True
    differentiable = False

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        return Checked([], {}, str(inputs[0]))


@portable("shared_like")
def _ordinary(call: Call) -> Runner:
    return lambda inputs, outputs: outputs.append(call.framework.empty(call.inputs[0]))


_SHARED_LIKE = _SharedLike()
