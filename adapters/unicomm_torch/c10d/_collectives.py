"""torch's collectives, in terms of unicomm's. As in torch, only counts of elements must agree.

Each takes the group, the tensors that it writes, those that it reads, and torch's options.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import unicomm as uc
from unicomm.plugin import Tensor, refuse

from . import _reductions

Tensors = list[Tensor]


def allreduce(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "all_reduce", outputs, 1)
    allreduce_coalesced(group, outputs, inputs, options)


def allreduce_coalesced(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    for x in outputs:
        if x.is_sparse:
            _reductions.sum_sparse(group, x, options.reduceOp)
        else:
            flat = x.flatten()
            _reductions.reduce(group, flat, flat, options.reduceOp)
            _write_back(x, flat)


def reduce(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "reduce", outputs, 1)
    flat = outputs[0].flatten()
    sizes = _at_root(group, "reduce", options, len(flat))
    _reductions.reduce(group, flat[: sizes[group.rank]], flat, options.reduceOp, sizes)
    if group.rank == options.rootRank:
        _write_back(outputs[0], flat)


def broadcast(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "broadcast", outputs, 1)
    flat, root = outputs[0].flatten(), options.rootRank
    uc.broadcast(flat, src=root, out=flat, group=group)
    if group.rank != root:
        _write_back(outputs[0], flat)


def allgather(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    """The outputs are by rank, then by input."""
    _require_count(group, "all_gather", outputs, group.size * len(inputs))
    for index, x in enumerate(inputs):
        parts = outputs[index :: len(inputs)]
        _require_dtype(group, "all_gather", parts, x)
        _deal(uc.all_gather(x.flatten(), sizes=_counts(parts), group=group), parts)


def all_gather_single(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "all_gather", outputs, len(inputs))
    for out, x in zip(outputs, inputs, strict=True):
        flat = out.flatten()
        if 0 <= x.data_ptr() - flat.data_ptr() < flat.nbytes:
            x = x.clone()  # FSDP gathers in place; unicomm would copy the whole result
        uc.all_gather(x.flatten(), out=flat, group=group)
        _write_back(out, flat)


def reduce_scatter(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "reduce_scatter", outputs, 1)
    _require_count(group, "reduce_scatter", inputs, group.size)
    _require_dtype(group, "reduce_scatter", inputs, outputs[0])
    _scatter_reduction(group, outputs[0], _join(inputs), _counts(inputs), options)


def reduce_scatter_single(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "reduce_scatter", outputs, len(inputs))
    for out, x in zip(outputs, inputs, strict=True):
        _scatter_reduction(group, out, x.flatten(), [out.numel()] * group.size, options)


def gather(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "gather", inputs, 1)
    sends = _at_root(group, "gather", options, inputs[0].numel())
    _require_count(group, "gather", outputs, group.size * (group.rank == options.rootRank))
    _require_dtype(group, "gather", outputs, inputs[0])
    recvs = _counts(outputs) or [0] * group.size
    flat = inputs[0].flatten()
    _deal(uc.all_to_all(flat, send_sizes=sends, recv_sizes=recvs, group=group), outputs)


def gather_single(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    if group.rank != options.rootRank:
        return gather(group, [], inputs, options)
    flat = outputs[0].flatten()
    gather(group, [*flat.tensor_split(group.size)], inputs, options)
    _write_back(outputs[0], flat)


def scatter(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "scatter", outputs, 1)
    flat = outputs[0].flatten()
    recvs = _at_root(group, "scatter", options, len(flat))
    _require_count(group, "scatter", inputs, group.size * (group.rank == options.rootRank))
    sends = _counts(inputs) or [0] * group.size
    x = _join(inputs or [flat[:0]])
    uc.all_to_all(x, send_sizes=sends, recv_sizes=recvs, out=flat, group=group)
    _write_back(outputs[0], flat)


def alltoall(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    _require_count(group, "all_to_all", inputs, group.size)
    _require_dtype(group, "all_to_all", outputs + inputs, inputs[0])
    sends, recvs = _counts(inputs), _counts(outputs)
    _deal(uc.all_to_all(_join(inputs), send_sizes=sends, recv_sizes=recvs, group=group), outputs)


def all_to_all_single(
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    group: uc.Group,
    outputs: Tensors,
    inputs: Tensors,
    options: Any,
) -> None:
    def counts(name: str, x: Tensor, rows: Sequence[int]) -> list[int]:
        total = len(x) if x.ndim else 1
        split = rows or [total // group.size] * group.size
        if sum(split) != total:
            into = f"the sizes {list(rows)}" if rows else f"{group.size} equal parts"
            refuse(group, "all_to_all", f"the {name}'s {total} rows do not split into {into}")
        return [count * x.shape[1:].numel() for count in split]

    (out,), (x,) = outputs, inputs
    flat = out.flatten()
    sends, recvs = counts("input", x, input_rows), counts("output", out, output_rows)
    uc.all_to_all(x.flatten(), send_sizes=sends, recv_sizes=recvs, out=flat, group=group)
    _write_back(out, flat)


def barrier(group: uc.Group, outputs: Tensors, inputs: Tensors, options: Any) -> None:
    group.check()  # as on NCCL, the group's device work has ended afterwards
    group.barrier()


def _scatter_reduction(
    group: uc.Group, out: Tensor, x: Tensor, sizes: list[int], options: Any
) -> None:
    flat = out.flatten()
    if sum(sizes) != len(x) or sizes[group.rank] != len(flat):
        counts = f"an input of {len(x)} elements in {group.size} parts"
        refuse(group, "reduce_scatter", f"{counts} does not give an output of {len(flat)}")
    _reductions.reduce(group, flat, x, options.reduceOp, sizes)
    _write_back(out, flat)


def _write_back(out: Tensor, flat: Tensor) -> None:
    if flat is not out and flat.data_ptr() != out.data_ptr():  # `flatten` has made a copy
        out.copy_(flat.view(out.shape))


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _join(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _deal(flat: Tensor, outputs: Tensors) -> None:
    for out, part in zip(outputs, flat.split(_counts(outputs)), strict=True):
        out.copy_(part.view(out.shape))


def _at_root(group: uc.Group, op: str, options: Any, count: int) -> list[int]:
    root = options.rootRank
    if not 0 <= root < group.size:
        refuse(group, op, f"the root {root} is not a rank of a group of {group.size}")
    return [count * (rank == root) for rank in range(group.size)]


def _require_count(group: uc.Group, op: str, tensors: Tensors, count: int) -> None:
    if len(tensors) != count:
        refuse(group, op, f"expected a list of {count} tensors, not {len(tensors)}")


def _require_dtype(group: uc.Group, op: str, tensors: Tensors, like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            refuse(group, op, f"the tensors mix {like.dtype} and {tensor.dtype}")
