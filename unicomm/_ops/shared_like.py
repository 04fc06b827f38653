"""Tensors that peers can reach directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._call.run import run
from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Op, Site
from .._contracts.spec import Spec, Tensor
from .._registry.steps import portable


def shared_like(x: Tensor, *, group: Any = None) -> Tensor:
    """Allocates a tensor in memory that the group's ranks share. Every rank must call it.

    The `cuda` backend can then run collectives on the tensor, or a dense view of it, without
    a staging copy. `moe_combine` reads one in the same way. Where sharing would gain nothing, it
    is an ordinary tensor. Allocate once and reuse it: the memory is held until the group closes.

    Args:
        x: Gives the shape, dtype, device and framework. Its values are not read.
        group: The ranks that share it. By default, `init()`.

    Returns:
        An uninitialised tensor like `x`.

    Gradient:
        None.

    Raises:
        TypeError: `x` is not a tensor.

    Examples:
        >>> buffer = uc.shared_like(np.empty(2))
        >>> buffer[:] = rank + 1
        >>> uc.all_reduce(buffer, out=buffer)
        array([3., 3.])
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
