"""torch's reduce ops, and the two that only torch has: a scaled sum, and a sparse one."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed import ReduceOp

import unicomm as uc
from _unicomm_shared.process_group import Collectives
from unicomm.plugin import Tensor, refuse

Tensors = list[Tensor]

#: By the hash of a ReduceOp, which is the number of its kind. It is the fastest way to read that.
NAMES = {
    hash(ReduceOp(getattr(ReduceOp, name.upper()))): name.replace("product", "prod")
    for name in ("sum", "avg", "max", "min", "product", "band", "bor", "bxor")
}


def all_reduce(order: Collectives, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    order.require_count("all_reduce", outputs, 1)
    all_reduce_coalesced(order, outputs, inputs, op)


def all_reduce_coalesced(order: Collectives, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    for x in outputs:
        if x.is_sparse:
            _sum_sparse(order.group, x, op)
        else:
            order.all_reduce([x], *_terms(order, [x], op))


def reduce(order: Collectives, outputs: Tensors, inputs: Tensors, op: Any, root: int) -> None:
    order.reduce(outputs, *_terms(order, outputs, op), root)


def reduce_scatter(order: Collectives, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    order.reduce_scatter(outputs, *_terms(order, inputs, op))


def reduce_scatter_single(order: Collectives, outputs: Tensors, inputs: Tensors, op: Any) -> None:
    order.reduce_scatter_single(outputs, *_terms(order, inputs, op))


def _terms(order: Collectives, inputs: Tensors, op: Any) -> tuple[Tensors, str]:
    """What to reduce, and how."""
    if name := NAMES.get(hash(op)):
        return inputs, name
    kind = op.op
    for x in inputs:
        is_scalable = (x.is_floating_point() or x.is_complex()) and x.itemsize > 1
        if kind != ReduceOp.PREMUL_SUM or not is_scalable:
            refuse(order.group, "reduction", f"ReduceOp.{kind.name} does not take {x.dtype}")
    _, factor = op.__getstate__()
    return [(x * factor).to(x.dtype) for x in inputs], "sum"


def _sum_sparse(group: uc.Group, x: Tensor, op: Any) -> None:
    if op.op != ReduceOp.SUM:
        refuse(group, "reduction", f"a sparse tensor takes only ReduceOp.SUM, not {op.op.name}")
    mine = x.coalesce()
    indices, values = mine.indices(), mine.values()
    told = uc.all_gather(indices.new_tensor([[len(values), *x.shape]]), group=group).tolist()
    if len(shapes := {tuple(row[1:]) for row in told}) > 1:
        raise ValueError(f"the ranks' sparse tensors have the shapes {sorted(shapes)}")
    sizes = [row[0] for row in told]
    indices = uc.all_gather(indices, dim=1, sizes=sizes, group=group)
    values = uc.all_gather(values, sizes=sizes, group=group)
    total = torch.sparse_coo_tensor(indices, values, x.shape, check_invariants=False).coalesce()
    # The copy gives `x` new indices and values, which autograd refuses if made in inference mode.
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        x.copy_(total)
