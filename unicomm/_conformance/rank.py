"""One rank's view of a case."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._contracts.spec import Tensor
from .._groups.group import Group
from .._ops.formats.fp8 import FP8
from .._ops.formats.mxfp8 import MXFP8
from .dense import Array, Parts, quantize_as
from .tensors import LAYOUTS, TOLERANCE, kit_for, random_array


class Team(NamedTuple):
    framework: str
    size: int

    def __str__(self) -> str:
        return f"{self.framework}-W{self.size}"


def modules_of(framework: str) -> tuple[str, ...]:
    """Rank r uses entry r, counting round."""
    return ("torch", "paddle") if framework == "mixed" else (framework,)


class Rank:
    """What a case knows. `rng` gives every rank the same numbers, so each knows all inputs."""

    def __init__(
        self, rank: int, team: Team, device: str, groups: Mapping[tuple[int, bool], Group]
    ) -> None:
        """`groups` are by size and by whether they are deterministic."""
        self.rank, self.size, self.device = rank, team.size, device
        modules = modules_of(team.framework)
        self.framework = modules[rank % len(modules)]
        self.kit = kit_for(self.framework, device)
        self.tensor, self.numpy = self.kit.tensor, self.kit.numpy
        self.rng = np.random.default_rng(team.size)
        self._groups, self.used = groups, set[tuple[int, bool]]()
        #: One of `LAYOUTS`, and not that of the next rank.
        self.layout = LAYOUTS[rank % len(LAYOUTS)]

    @property
    def group(self) -> Group:
        return self._use(False)

    @property
    def exact(self) -> Group:
        """A deterministic group, which keeps unicomm's order of summation on every backend."""
        return self._use(True)

    def random(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        return random_array(self.rng, shape, dtype)

    def each(self, shape: Sequence[int], dtype: str = "float32") -> list[Array]:
        """A random array for each rank."""
        return [self.random(shape, dtype) for _ in range(self.size)]

    def by_rank(self, values: Sequence[int]) -> list[int]:
        """A value for each rank, counting round."""
        return [values[rank % len(values)] for rank in range(self.size)]

    def spreads(self, lengths: Sequence[int]) -> list[list[int]]:
        """`by_rank`. Two ranks also get the rest, as a 0 leaves one of them with everything."""
        return [self.by_rank(lengths[start:]) for start in ((0, 2) if self.size == 2 else (0,))]

    def mine(self, arrays: Parts, layout: str = "dense", grad: bool = False) -> Tensor:
        return self.tensor(arrays[self.rank], layout, grad)

    def quantized(self, array: Array, quant: str = "mxfp8") -> MXFP8 | FP8:
        pair = FP8 if quant.startswith("fp8") else MXFP8
        return pair(*map(self.tensor, quantize_as(quant, array)))

    def assert_same(self, tensor: Tensor, expected: Any) -> None:
        """The framework, device, dtype, shape and every bit."""
        __tracebackhide__ = True
        found, expected = self.numpy(tensor), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (
            f"got {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
        )
        if found.tobytes() != expected.tobytes():
            left, right = (
                np.frombuffer(a.tobytes(), np.uint8).reshape(a.size, -1) for a in (found, expected)
            )
            wrong = np.flatnonzero((left != right).any(1))
            raise AssertionError(
                f"{len(wrong)} elements of {found.dtype}{found.shape} differ, from {wrong[:5]}: "
                f"{found.ravel()[wrong[:5]]}, not {expected.ravel()[wrong[:5]]}"
            )

    def assert_close(
        self,
        tensor: Tensor,
        expected: Any,
        dtype: str = "float32",
        *,
        precision: str | None = None,
        scale: float | None = None,
    ) -> None:
        """Within a few roundings to `precision` of `scale`, by default the largest value."""
        __tracebackhide__ = True
        found, expected = self.numpy(tensor), np.asarray(expected, np.float64)
        assert (found.dtype.name, found.shape) == (dtype, expected.shape), (
            f"got {found.dtype}{found.shape}, not {dtype}{expected.shape}"
        )
        scale = np.abs(expected).max(initial=0) if scale is None else scale
        bound = TOLERANCE[precision or dtype] * scale
        if (precision or dtype) in ("float16", "bfloat16"):
            # A backend may round after each rank. Five roundings cover four ranks, and further
            # ones are independent, so their error grows with the root of their number.
            bound *= max(self.size / 4, 1) ** 0.5
        np.testing.assert_allclose(found.astype(np.float64), expected, 0, bound, equal_nan=False)

    def _use(self, deterministic: bool) -> Group:
        self.used.add((self.size, deterministic))
        return self._groups[self.size, deterministic]
