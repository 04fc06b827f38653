"""A process group's collectives, in terms of unicomm's. Only counts of elements must agree."""

from __future__ import annotations

import math
from collections.abc import Sequence

import unicomm as uc
from unicomm.plugin import Tensor, refuse

from .reductions import reduce
from .toolkit import Toolkit

Tensors = list[Tensor]


def counts_by_rows(x: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The elements in parts of so many rows, or else in equal ones. Empty if they do not fit."""
    total, *others = x.shape or (1,)
    split, each = rows or [total // size] * size, math.prod(others)
    return [count * each for count in split] if sum(split) == total else []


class Collectives:
    """Each takes the tensors that it writes, and then those that it only reads.

    `root` is a rank of the group. reductions.py lists the values of `op`.
    """

    def __init__(self, group: uc.Group, toolkit: Toolkit) -> None:
        self.group, self.toolkit, self._framework = group, toolkit, toolkit.framework
        self.rank, self.size = group.rank, group.size

    def all_reduce(self, outputs: Tensors, inputs: Tensors, op: str) -> None:
        """Of each input. Without inputs, of each output in place."""
        for out, x in zip(outputs, inputs or outputs, strict=True):
            flat = self.toolkit.flat(out)
            reduce(self.group, self._framework, flat, self._source(x, out, flat), op)
            self._write_back(out, flat)

    def reduce(self, outputs: Tensors, inputs: Tensors, op: str, root: int) -> None:
        """Of the one input, or in place. Only the root's output changes."""
        self.require_count("reduce", outputs, 1)
        out, x = outputs[0], (inputs or outputs)[0]
        flat = self.toolkit.flat(out)
        sizes = self._at_root("reduce", root, self.toolkit.count(out))
        source = self._source(x, out, flat)
        reduce(self.group, self._framework, flat[: sizes[self.rank]], source, op, sizes)
        if self.rank == root:
            self._write_back(out, flat)

    def broadcast(self, outputs: Tensors, inputs: Tensors, root: int) -> None:
        """In place."""
        self.require_count("broadcast", outputs, 1)
        flat = self.toolkit.flat(outputs[0])
        uc.broadcast(flat, src=root, out=flat, group=self.group)
        if self.rank != root:
            self._write_back(outputs[0], flat)

    def all_gather(self, outputs: Tensors, inputs: Tensors) -> None:
        """The outputs are by rank, then by input. They may be uneven."""
        self.require_count("all_gather", outputs, self.size * len(inputs))
        for index, x in enumerate(inputs):
            parts = outputs[index :: len(inputs)]
            self._require_dtype("all_gather", parts, x)
            flat, sizes = self.toolkit.flat(x), self._counts(parts)
            is_even = sizes == [flat.shape[0]] * self.size  # a peer may gather into one tensor
            gathered = uc.all_gather(flat, sizes=None if is_even else sizes, group=self.group)
            self._deal(gathered, parts)

    def all_gather_single(self, outputs: Tensors, inputs: Tensors) -> None:
        """One output for each input, which may be a part of it."""
        self.require_count("all_gather", outputs, len(inputs))
        pointer = self._framework.pointer
        for out, x in zip(outputs, inputs, strict=True):
            flat = self.toolkit.flat(out)
            is_inside = 0 <= pointer(x) - pointer(flat) < flat.shape[0] * flat.itemsize
            # Given an input inside its output, unicomm would copy the whole result.
            mine = self.toolkit.join([x]) if is_inside else self.toolkit.flat(x)
            uc.all_gather(mine, out=flat, group=self.group)
            self._write_back(out, flat)

    def reduce_scatter(self, outputs: Tensors, inputs: Tensors, op: str) -> None:
        """One output, and an input for each rank. They may be uneven."""
        self.require_count("reduce_scatter", outputs, 1)
        self.require_count("reduce_scatter", inputs, self.size)
        self._require_dtype("reduce_scatter", inputs, outputs[0])
        self._scatter_reduction(outputs[0], self.toolkit.join(inputs), self._counts(inputs), op)

    def reduce_scatter_single(self, outputs: Tensors, inputs: Tensors, op: str) -> None:
        """One output for each input."""
        self.require_count("reduce_scatter", outputs, len(inputs))
        for out, x in zip(outputs, inputs, strict=True):
            sizes = [self.toolkit.count(out)] * self.size
            self._scatter_reduction(out, self.toolkit.flat(x), sizes, op)

    def gather(self, outputs: Tensors, inputs: Tensors, root: int) -> None:
        """One input. The root has an output for each rank, and the others have none."""
        self.require_count("gather", inputs, 1)
        sends = self._at_root("gather", root, self.toolkit.count(inputs[0]))
        self.require_count("gather", outputs, self.size * (self.rank == root))
        self._require_dtype("gather", outputs, inputs[0])
        flat, recvs = self.toolkit.flat(inputs[0]), self._counts(outputs) or [0] * self.size
        gathered = uc.all_to_all(flat, send_sizes=sends, recv_sizes=recvs, group=self.group)
        self._deal(gathered, outputs)

    def gather_single(self, outputs: Tensors, inputs: Tensors, root: int) -> None:
        """Into the root's one output. The others' is ignored."""
        if self.rank != root:
            return self.gather([], inputs, root)
        flat = self.toolkit.flat(outputs[0])
        self.gather(self._equal_parts("gather", flat), inputs, root)
        self._write_back(outputs[0], flat)

    def scatter(self, outputs: Tensors, inputs: Tensors, root: int) -> None:
        """One output. The root has an input for each rank, and the others have none."""
        self.require_count("scatter", outputs, 1)
        flat = self.toolkit.flat(outputs[0])
        recvs = self._at_root("scatter", root, flat.shape[0])
        self.require_count("scatter", inputs, self.size * (self.rank == root))
        self._require_dtype("scatter", inputs, flat)
        sends = self._counts(inputs) or [0] * self.size
        x = self.toolkit.join(inputs) if inputs else flat[:0]
        uc.all_to_all(x, send_sizes=sends, recv_sizes=recvs, out=flat, group=self.group)
        self._write_back(outputs[0], flat)

    def scatter_single(self, outputs: Tensors, inputs: Tensors, root: int) -> None:
        """From the root's one input. The others' is ignored."""
        is_root = self.rank == root
        parts = self._equal_parts("scatter", self.toolkit.flat(inputs[0])) if is_root else []
        self.scatter(outputs, parts, root)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> None:
        """An output and an input for each rank. They may be uneven."""
        self.require_count("all_to_all", inputs, self.size)
        self._require_dtype("all_to_all", outputs + inputs, inputs[0])
        x, sends, recvs = self.toolkit.join(inputs), self._counts(inputs), self._counts(outputs)
        self._deal(uc.all_to_all(x, send_sizes=sends, recv_sizes=recvs, group=self.group), outputs)

    def all_to_all_single(
        self,
        outputs: Tensors,
        inputs: Tensors,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
    ) -> None:
        """One output and one input, with so many rows for each rank. Empty lists mean equally."""
        (out,), (x,) = outputs, inputs
        flat, source = self.toolkit.flat(out), self.toolkit.flat(x)
        sends = self._counts_by_rows("input", x, input_rows)
        recvs = self._counts_by_rows("output", out, output_rows)
        uc.all_to_all(source, send_sizes=sends, recv_sizes=recvs, out=flat, group=self.group)
        self._write_back(out, flat)

    def require_count(self, op: str, tensors: Tensors, count: int) -> None:
        if len(tensors) != count:
            refuse(self.group, op, f"expected a list of {count} tensors, not {len(tensors)}")

    def _require_dtype(self, op: str, tensors: Tensors, like: Tensor) -> None:
        for tensor in tensors:
            if tensor.dtype != like.dtype:
                refuse(self.group, op, f"the tensors mix {like.dtype} and {tensor.dtype}")

    def _scatter_reduction(self, out: Tensor, x: Tensor, sizes: list[int], op: str) -> None:
        flat = self.toolkit.flat(out)
        if sum(sizes) != x.shape[0] or sizes[self.rank] != flat.shape[0]:
            given = f"an input of {x.shape[0]} elements in {self.size} parts"
            problem = f"{given} does not give an output of {flat.shape[0]}"
            refuse(self.group, "reduce_scatter", problem)
        reduce(self.group, self._framework, flat, x, op, sizes)
        self._write_back(out, flat)

    def _source(self, x: Tensor, out: Tensor, flat_out: Tensor) -> Tensor:
        return flat_out if x is out else self.toolkit.flat(x)

    def _write_back(self, out: Tensor, flat: Tensor) -> None:
        """If `flat` is a copy."""
        framework = self._framework
        if flat is not out and framework.pointer(flat) != framework.pointer(out):
            framework.copy(out, framework.reshape(flat, out.shape))

    def _deal(self, flat: Tensor, outputs: Tensors) -> None:
        start = 0
        for out, count in zip(outputs, self._counts(outputs), strict=True):
            part = flat[start : start + count]
            self._framework.copy(out, self._framework.reshape(part, out.shape))
            start += count

    def _counts(self, tensors: Tensors) -> list[int]:
        return [*map(self.toolkit.count, tensors)]

    def _counts_by_rows(self, name: str, x: Tensor, rows: Sequence[int]) -> list[int]:
        if not (counts := counts_by_rows(x, rows, self.size)):
            into = f"the sizes {list(rows)}" if rows else f"{self.size} equal parts"
            problem = f"the {name}'s {x.shape[0] if x.shape else 1} rows do not split into {into}"
            refuse(self.group, "all_to_all", problem)
        return counts

    def _equal_parts(self, op: str, flat: Tensor) -> Tensors:
        each, rest = divmod(flat.shape[0], self.size)
        if rest:
            problem = f"{flat.shape[0]} elements do not split into {self.size} equal parts"
            refuse(self.group, op, problem)
        return [flat[rank * each : (rank + 1) * each] for rank in range(self.size)]

    def _at_root(self, op: str, root: int, count: int) -> list[int]:
        if not 0 <= root < self.size:
            refuse(self.group, op, f"the root {root} is not a rank of a group of {self.size}")
        return [count * (rank == root) for rank in range(self.size)]
