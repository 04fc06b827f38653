"""How things are divided among the ranks: in runs, of which the lower ranks' hold one more."""

from __future__ import annotations

from typing import NamedTuple


def sizes(total: int, ranks: int) -> list[int]:
    each, rest = divmod(total, ranks)
    return [each + (rank < rest) for rank in range(ranks)]


class Cut(NamedTuple):
    """Where a parameter lies in the dense layer's."""

    axis: int
    start: int
    stop: int
    total: int

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.total if dim == self.axis else n for dim, n in enumerate(shape))

    def offsets(self, ndim: int) -> tuple[int, ...]:
        return tuple(self.start if dim == self.axis else 0 for dim in range(ndim))

    @property
    def where(self) -> tuple[slice, ...]:
        return *[slice(None)] * self.axis, slice(self.start, self.stop)


def is_under_own_key(key: str, rank: int) -> bool:
    """Whether a checkpoint's key is in `{f"shard{rank}": state_dict}`, which keeps ranks apart."""
    return f"shard{rank}" in key.split(".")
