"""Steps into and out of a tensor that every rank holds alike.

Such a replica counts as one tensor, and each rank holds its whole gradient. The ops count it once
for each rank, so their own backward passes would give W times too much.
"""

from __future__ import annotations

from collections.abc import Sequence

import unicomm as uc
from unicomm.plugin import Tensor

from .toolkit import Step, Toolkit


def _unchanged(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


def use_in_parts(kit: Toolkit, group: uc.Group, x: Tensor) -> Tensor:
    """The replica `x`, for work of which each rank does a part. Its gradient is summed."""
    return kit.with_backward(_unchanged, lambda grad: (uc.all_reduce(grad, group=group),), x)[0]


def apply_to_parts(
    kit: Toolkit, group: uc.Group, x: Tensor, *parameters: Tensor | None
) -> Sequence[Tensor | None]:
    """This rank's tokens `x`, and replicated parameters for them, whose gradients are summed.

    `x` passes through so that the sums precede earlier layers' backward passes. As a branch of
    their own, torch and Paddle would run them at different times.
    """
    given = [x, *parameters]
    live = [i for i, tensor in enumerate(given) if tensor is not None and tensor.requires_grad]

    def total(grad: Tensor) -> Tensor:
        if grad.ndim == 2 and kit.out_dim:  # a group may mix frameworks: weights travel [out, in]
            return uc.all_reduce(grad.T, group=group).T.contiguous()
        return uc.all_reduce(grad, group=group)

    def backward(*grads: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(live, grads, strict=True)
        return tuple(total(grad) if i else grad for i, grad in pairs)

    if any(live):  # not `x` alone
        results = kit.with_backward(_unchanged, backward, *[given[i] for i in live])
        for i, result in zip(live, results, strict=True):
            given[i] = result
    return given


def sum_parts(kit: Toolkit, group: uc.Group, x: Tensor) -> Tensor:
    """The sum over ranks as a replica. Its gradient is each term's."""
    return kit.with_backward(lambda x: (uc.all_reduce(x, group=group),), _unchanged, x)[0]


def take_part(kit: Toolkit, group: uc.Group, x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """This rank's slice of the replica `x`."""
    return kit.with_backward(*_cut_and_join(group, dim, sizes), x)[0]


def join_parts(kit: Toolkit, group: uc.Group, x: Tensor, dim: int, sizes: list[int]) -> Tensor:
    """The ranks' slices joined into a replica."""
    cut, join = _cut_and_join(group, dim, sizes)
    return kit.with_backward(join, cut, x)[0]


def _cut_and_join(group: uc.Group, dim: int, sizes: list[int]) -> tuple[Step, Step]:
    return (
        lambda x: (x.split(sizes, dim)[group.rank],),
        lambda x: (uc.all_gather(x, dim=dim, sizes=sizes, group=group),),
    )
