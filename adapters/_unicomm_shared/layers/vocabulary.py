"""The two ends of a language model whose vocabulary is divided among the ranks."""

from __future__ import annotations

import operator
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor, divided_cross_entropy, refuse

from . import parts, replicas, ties
from .base import Sliced, group_of
from .toolkit import Toolkit

#: Options of the frameworks' Embedding that depend on rows of other ranks, or change the gradient.
_REFUSED_OPTIONS = ("max_norm", "scale_grad_by_freq", "sparse")


class Embedding(Sliced):
    _torch_axis = 0

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sequence_parallel: bool = False,
        group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """Collective. The sizes are those of the whole layer.

        Every rank passes the same ids, and gets all their rows, or with `sequence_parallel` its
        share of dim 0. To tie it to a column layer, set `head.weight = embedding.weight`. There is
        no `max_norm`, `scale_grad_by_freq` or `sparse`.
        """
        self._join(group, sequence_parallel)
        self._divide(num_embeddings, embedding_dim, padding_idx)
        shape = [self._cut.stop - self._cut.start, self.embedding_dim]
        self.weight = self._kit.new_parameter(shape, device, dtype)
        self.reset_parameters()
        self._kit.announce(self)

    @classmethod
    def from_dense(
        cls, dense: Any, *, sequence_parallel: bool = False, group: Any = None
    ) -> Embedding:
        """Copies this rank's rows from an Embedding that all ranks hold alike."""
        self = cls.__new__(cls)
        self._join(group, sequence_parallel)
        self._require_bare("dense", dense, "Embedding")

        def option(name: str) -> Any:
            return getattr(dense, name, getattr(dense, f"_{name}", None))  # Paddle's are private

        for name in filter(option, _REFUSED_OPTIONS):
            raise ValueError(self._message(f"dense has {name}={option(name)}, which it lacks"))
        rows, width = dense.weight.shape
        self._divide(rows, width, option("padding_idx"))
        self.weight = ties.part_of(self, dense, "weight")
        self.training = dense.training
        self._vouch()
        self._kit.announce(self)
        return self

    def reset_parameters(self) -> None:
        """Collective. Draws from N(0, 1). The padding's row is zero."""
        self._draw(self, self._agree_on_seed(self.weight), self._kit.fill_normal)
        if (padding := self._own_padding()) is not None:
            with parts.locally(), self._kit.namespace.no_grad():
                self.weight[(*self._cut.where[:-1], padding)] = 0
        self._vouch()

    def forward(self, ids: Tensor) -> Tensor:
        kit, xp = self._kit, self._kit.namespace
        kit.verify(self)
        if problem := _stray_id(kit, "ids", ids, self.num_embeddings):
            raise IndexError(self._message(problem))
        is_mine, index = _own_index(kit, ids, self._cut.start, self._cut.stop, self.num_embeddings)
        weight = self.weight.T if self._is_transposed else self.weight
        rows = kit.embedding(index, weight, self._own_padding())
        rows = xp.where(is_mine.unsqueeze(-1), rows, xp.zeros_like(rows))
        if self.sequence_parallel:
            return uc.reduce_scatter(rows, group=self.group)
        return replicas.sum_parts(kit, self.group, rows)

    def extra_repr(self) -> str:
        return self._describe("num_embeddings", "embedding_dim", "padding_idx")

    def _divide(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None) -> None:
        rows = self.num_embeddings = self._count("num_embeddings", num_embeddings)
        self.embedding_dim = self._count("embedding_dim", embedding_dim)
        if padding_idx is not None and not -rows <= operator.index(padding_idx) < rows:
            raise ValueError(self._message(f"padding_idx={padding_idx} is not among {rows} rows"))
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self._divide_weight("num_embeddings", rows, 0)

    def _own_padding(self) -> int | None:
        if self.padding_idx is not None and self._cut.start <= self.padding_idx < self._cut.stop:
            return self.padding_idx - self._cut.start
        return None


def cross_entropy(
    kit: Toolkit, logits: Tensor, target: Tensor, ignore_index: int, group: Any
) -> Tensor:
    xp, group = kit.namespace, group if isinstance(group, uc.Group) else group_of(group)
    name = "vocab_parallel_cross_entropy"
    if not logits.ndim or not logits.shape[-1] or [*target.shape] != [*logits.shape[:-1]]:
        shapes = f"{list(logits.shape)} and {list(target.shape)}"
        refuse(group, name, f"logits and target must be [..., V/W] and [...], not {shapes}")
    if target.is_floating_point():
        refuse(group, name, f"target must hold integers, not {target.dtype}")
    # The widths stay on the device, so that the host never waits for it.
    width = xp.full([1], logits.shape[-1], dtype=xp.int64, device=logits.device)
    widths = uc.all_gather(width, group=group) if group.size > 1 else width
    target = kit.cast(target, xp.int64)
    if kit.is_free_to_read(target):
        counted = xp.where(target != ignore_index, target, xp.zeros_like(target))
        if problem := _stray_id(kit, "target", counted, widths.sum()):
            raise IndexError(f"{name}: {problem}")
    return divided_cross_entropy(logits, target, widths, ignore_index, group=group)


def _stray_id(kit: Toolkit, name: str, ids: Tensor, total: Any) -> str | None:
    if 0 in ids.shape or not kit.is_free_to_read(ids):
        return None
    for value in (int(ids.min()), int(ids.max())):
        if not 0 <= value < int(total):
            return f"{name} holds {value}, but the vocabulary is 0 to {int(total) - 1}"
    return None


def _own_index(kit: Toolkit, ids: Tensor, start: Any, stop: Any, total: Any) -> tuple[Any, Any]:
    """Which ids are this rank's, and an index into its rows for each id.

    An id that is no rank's stays out of range, for the device's own check to find.
    """
    xp = kit.namespace
    is_mine, is_stray = (ids >= start) & (ids < stop), (ids < 0) | (ids >= total)
    zeros = xp.zeros_like(ids)
    return is_mine, xp.where(is_mine, ids - start, xp.where(is_stray, zeros + total, zeros))
