"""torch's reduce ops and dtypes, in terms of unicomm's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

import unicomm as uc
from unicomm.plugin import Tensor, refuse

_PLAIN = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.MAX: "max",
    ReduceOp.MIN: "min",
    ReduceOp.PRODUCT: "prod",
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_LOGICAL = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def reduce(
    group: uc.Group, out: Tensor, x: Tensor, op: Any, sizes: Sequence[int] | None = None
) -> None:
    """Fills `out` with the reduction of `x`, or with this rank's part by `sizes`. Both are flat."""
    kind, dtype = op.op, x.dtype
    name = _PLAIN.get(kind)
    if name and dtype in _FLOATS:
        _plain(group, out, x, name, sizes)
    elif out.dtype != dtype:
        refuse(group, "reduction", f"the output is {out.dtype}, but the input is {dtype}")
    elif dtype.is_complex and kind in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PREMUL_SUM):
        pairs = out.new_empty((len(out), 2), dtype=dtype.to_real())
        parts = torch.view_as_real(x.resolve_conj()).reshape(-1)
        reduce(group, pairs.view(-1), parts, op, sizes and [2 * size for size in sizes])
        out.copy_(torch.view_as_complex(pairs))
    elif kind == ReduceOp.PREMUL_SUM and dtype in _FLOATS:
        _plain(group, out, (x * op.__getstate__()[1]).to(dtype), "sum", sizes)
    elif dtype.is_floating_point and name:  # 8 bits
        wide = out.new_empty(out.shape, dtype=torch.float32)
        _plain(group, wide, x.float(), name, sizes)
        out.copy_(wide)
    elif dtype.is_floating_point or dtype.is_complex:
        refuse(group, "reduction", f"ReduceOp.{kind.name} does not take {dtype}")
    elif kind in _BITWISE:
        if sizes is None:
            parts = uc.all_gather(x, group=group)
        else:
            each = [sizes[group.rank]] * group.size
            parts = uc.all_to_all(x, send_sizes=sizes, recv_sizes=each, group=group)
        out.copy_(functools.reduce(_BITWISE[kind], parts.view(group.size, len(out))))
    elif dtype == torch.bool and name in _LOGICAL:
        _plain(group, out.view(torch.uint8), x.view(torch.uint8), _LOGICAL[name], sizes)
    elif dtype == torch.bool or not name:
        refuse(group, "reduction", f"ReduceOp.{kind.name} does not take {dtype}")
    elif name == "avg":
        _plain(group, out, x, "sum", sizes)
        out.div_(group.size, rounding_mode="trunc")
    else:
        _plain(group, out, x, name, sizes)


def sum_sparse(group: uc.Group, x: Tensor, op: Any) -> None:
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


def _plain(group: uc.Group, out: Tensor, x: Tensor, op: str, sizes: Sequence[int] | None) -> None:
    if sizes is None:
        uc.all_reduce(x, op=op, out=out, group=group)
    else:
        uc.reduce_scatter(x, sizes=sizes, op=op, out=out, group=group)
