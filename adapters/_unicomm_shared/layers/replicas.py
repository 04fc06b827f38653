"""Steps into and out of a tensor that every rank holds alike.

Such a replica counts as one tensor, and each rank holds its whole gradient. The ops count it once
for each rank, so their own backward passes would give W times too much.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import unicomm as uc
from unicomm.plugin import Tensor

from .toolkit import Step, Toolkit


def _unchanged(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


def use_in_parts(kit: Toolkit, group: uc.Group, x: Tensor) -> Tensor:
    """The replica `x`, for work of which each rank does a part. Its gradient is summed."""
    return kit.with_backward(_unchanged, lambda grad: (uc.all_reduce(grad, group=group),), x)[0]


def apply_to_parts(
    kit: Toolkit, group: uc.Group, x: Tensor, *parameters: Tensor | None, divisor: int = 1
) -> Sequence[Tensor | None]:
    """This rank's tokens `x`, and replicated parameters for them, whose gradients are summed.

    `x` passes through so that the sums precede earlier layers' backward passes. As a branch of
    their own, torch and Paddle would run them at different times.
    """

    def total(grad: Tensor) -> Tensor:
        grad = grad if divisor == 1 else grad / divisor
        if grad.ndim == 2 and kit.out_dim:  # a group may mix frameworks: weights travel [out, in]
            return uc.all_reduce(grad.T, group=group).T.contiguous()
        return uc.all_reduce(grad, group=group)

    if not any(parameter is not None and parameter.requires_grad for parameter in parameters):
        return [x, *parameters]
    return _with_gradients(kit, [x, *parameters], [lambda grad: grad, *[total] * len(parameters)])


def as_mean(
    kit: Toolkit,
    ranks: int,
    compute: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    weights: Tensor,
) -> Tensor:
    """`compute(x, weights)`, for parameters in it that serve the losses of several `ranks`.

    They get the gradient of those losses' mean. The arguments get that of this rank's loss, as a
    data-parallel wrapper expects. Tokens are scaled, as they are smaller than the parameters.
    """
    if ranks == 1:
        return compute(x, weights)
    y = compute(*_with_gradients(kit, [x, weights], [lambda grad: grad * ranks] * 2))
    # Detached, or torch would take the result for a view, and refuse to change it in place.
    return kit.with_backward(lambda y: (y.detach(),), lambda grad: (grad / ranks,), y)[0]


def _with_gradients(
    kit: Toolkit, tensors: list[Tensor | None], changes: Sequence[Callable[[Tensor], Tensor]]
) -> list[Tensor]:
    """The same tensors, from one node that applies a change to each one's gradient."""
    live = [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]

    def backward(*grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(changes[i](grad) for i, grad in zip(live, grads, strict=True))

    if live:
        results = kit.with_backward(_unchanged, backward, *[tensors[i] for i in live])
        for i, result in zip(live, results, strict=True):
            tensors[i] = result
    return tensors


def sum_parts(kit: Toolkit, group: uc.Group, x: Tensor) -> Tensor:
    """The sum over ranks as a replica. Its gradient is each term's."""
    return kit.with_backward(lambda x: (uc.all_reduce(x, group=group),), _unchanged, x)[0]


def take_part(kit: Toolkit, group: uc.Group, x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """This rank's slice of the replica `x`."""
    return kit.with_backward(*_cut_and_join(group, dim, sizes), x)[0]


def take_rows(
    kit: Toolkit, group: uc.Group, replicas: Sequence[Tensor], sizes: list[int]
) -> list[Tensor]:
    """This rank's rows of each. One node gathers their gradients, in one order on every rank."""
    cut, join = _cut_and_join(group, 0, sizes)
    # In Paddle, ids claim to need a gradient.
    is_live = [tensor.requires_grad and tensor.is_floating_point() for tensor in replicas]
    live = [*itertools.compress(replicas, is_live)]
    taken = iter(kit.with_backward(cut, join, *live) if live else ())
    return [next(taken) if on else cut(x)[0] for x, on in zip(replicas, is_live, strict=True)]


def join_parts(kit: Toolkit, group: uc.Group, x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """The ranks' slices joined into a replica."""
    cut, join = _cut_and_join(group, dim, sizes)
    return kit.with_backward(join, cut, x)[0]


def _cut_and_join(group: uc.Group, dim: int, sizes: list[int]) -> tuple[Step, Step]:
    return (
        lambda *wholes: tuple(x.split(sizes, dim)[group.rank] for x in wholes),
        lambda *parts: tuple(uc.all_gather(x, dim=dim, sizes=sizes, group=group) for x in parts),
    )
