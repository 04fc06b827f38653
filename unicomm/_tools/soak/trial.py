"""One op of a soak on one rank: its random arguments, its calls, and what was wrong with them."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import ml_dtypes
import numpy as np

from ... import Group, start
from ..._conformance.dense import Array
from ..._ops.moe.handle import Handle
from .board import Board, Phase

DType = np.dtype[Any]
Shape = Sequence[int]

NARROW_FLOATS = [np.dtype(kind) for kind in (np.float32, ml_dtypes.bfloat16, np.float16)]
FLOATS = [*NARROW_FLOATS, np.dtype(np.float64)]
NUMBERS = [*FLOATS, *FLOATS, *map(np.dtype, ("int8", "uint8", "int16", "int32", "int64"))]
MOVABLE = [*NUMBERS, np.dtype(np.complex64), np.dtype(ml_dtypes.float8_e4m3fn)]

# A prime, so that data misplaced by a buffer's length never looks right.
_PERIOD = 65_521
_NEW_SIGNATURES = 0.05
_SIGNATURES_PER_OP = 12
_SHARE_STARTED = 0.05
_OPS_BETWEEN_RENEWALS = 8192
#: Shares of the ops, and their bytes as powers of 2. The last two exceed shm's buffers.
_SIZE_SHARES = (0.92, 0.074, 0.0055, 0.0005)
_SIZE_POWERS = ((0, 12), (12, 16), (16, 20.5), (20.5, 23))
#: A waiting peer spins, then yields for 2 ms, then sleeps, and looks for failures every 20 ms.
_BUSY_DELAY = 0.04, 50e-6
_SLEEPING_DELAYS = ((0.00005, 50e-3), (0.0005, 8e-3), (0.005, 1e-3))


@functools.cache
def _period(dtype: DType, values: str) -> Array:
    rng = np.random.default_rng(0)
    if values == "bits" or dtype.kind in "iu":
        return np.frombuffer(rng.bytes(_PERIOD * dtype.itemsize), dtype)
    drawn = rng.integers(-2, 3, _PERIOD) if values == "whole" else rng.standard_normal(_PERIOD)
    result = drawn.astype(dtype)
    if values == "real":
        result[result == 0] = 1  # max and min may keep either of two zeros
    return result


@functools.lru_cache(64)
def _pool(dtype: DType, values: str, periods: int) -> Array:
    return np.tile(_period(dtype, values), periods)


class Trial:
    """The seed and the op's number fix every draw, so each rank knows its peers' inputs."""

    def __init__(self, seed: int, number: int, board: Board, group: Group, members: list[int]):
        self.number, self.board = number, board
        self.faults: list[str] = []
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self._inputs: list[tuple[Array, Array]] = []
        self.move_to(group, members)
        key = seed << 64 | number
        #: Draws that all ranks share and that change with every op.
        self.data = Random(key << 16)
        #: This rank's own draws.
        self.own = Random(key << 16 | 1 << 15 | members[group.rank])
        #: Draws that all ranks share and that make up a signature. Most ops repeat an earlier one.
        self.form = self.data
        if self.data.random() >= _NEW_SIGNATURES:
            key -= number % _OPS_BETWEEN_RENEWALS
            self.form = Random(key << 16 | 1 << 14 | self.data.randrange(_SIGNATURES_PER_OP))

    def move_to(self, group: Group, members: list[int]) -> None:
        """`members` are the group's ranks by their numbers in the job."""
        self.group, self.members, self.rank, self.size = group, members, group.rank, group.size

    def maybe(self, share: float) -> bool:
        return self.form.random() < share

    def count(self, dtype: DType) -> int:
        """A number of elements: mostly small, and often at or beside a power of 2."""
        if self.maybe(0.02):
            return 0
        power = self.form.uniform(*self.form.choices(_SIZE_POWERS, _SIZE_SHARES)[0])
        if self.maybe(0.3):
            return max(0, (1 << round(power)) // dtype.itemsize + self.form.randint(-1, 1))
        return math.ceil(2**power / dtype.itemsize)

    def shape(self, count: int, dims: int = 0) -> list[int]:
        """About `count` elements in `dims` dimensions, by default 1 to 3."""
        shape = []
        for _ in range((dims or self.form.randint(1, 3)) - 1):
            shape.append(int(max(count, 1) ** self.form.random()))
            count //= shape[-1]
        shape.insert(self.form.randint(0, len(shape)), count)
        return shape

    def lengths(self, mean: int) -> list[int]:
        """An uneven length for each rank, with zeros among them."""
        return [0 if self.maybe(0.2) else self.form.randint(0, 2 * mean) for _ in self.members]

    def array(self, shape: Shape, dtype: DType, values: str = "real") -> Array:
        """Shared by all ranks and not to be written. `values` is real, whole (-2 to 2) or bits."""
        count, start = math.prod(shape), self.data.getrandbits(32) % _PERIOD
        pool = _pool(dtype, values, 2 << (count // _PERIOD).bit_length())
        return pool[start : start + count].reshape(shape)

    def each(self, shape: Shape, dtype: DType, values: str = "real") -> list[Array]:
        return [self.array(shape, dtype, values) for _ in self.members]

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """With strides and an alignment of this rank's own choosing."""
        layout = self.own.getrandbits(5)
        if layout > 3 or not shape:
            return np.empty(shape, dtype)
        if layout == 0:
            return np.empty(shape, dtype, order="F")
        if layout == 1:
            return np.empty(shape, dtype)[::-1]
        if layout == 2:
            return np.empty([*shape[:-1], 2 * shape[-1]], dtype)[..., ::2]
        spare = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
        return np.ndarray(shape, dtype, spare.data, self.own.randrange(64))

    def given(self, array: Array) -> Array:
        """A copy to pass to an op, which must not change it."""
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        self._inputs.append((copy, array))
        return copy

    def call(
        self, op: Callable[..., Any], /, *args: Any, phase: Phase = Phase.OP, **options: Any
    ) -> Any:
        self._calls.append((op.__name__, args, options))
        self.board.enter(phase, op.__name__)
        result = op(*args, **options)
        self.board.leave()
        return result

    def run(self, op: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Each rank chooses for itself whether to call the op directly or to start it."""
        self.dawdle()
        if self.own.random() >= _SHARE_STARTED:
            return self.call(op, *args, group=self.group, **options)
        work = self.call(start, op, *args, group=self.group, **options)
        self.dawdle()
        return self.call(work.wait)

    def collective(
        self, op: Callable[..., Any], mine: Array, expected: Array, /, **options: Any
    ) -> None:
        """Runs and checks an op that takes `out`, now and then with one, or in place."""
        x, choice = self.given(mine), self.own.random()
        if choice < 0.2 and x.shape == expected.shape:
            options["out"] = self._inputs.pop()[0]
        elif choice < 0.4:
            options["out"] = self.empty(expected.shape, expected.dtype)
        found = self.run(op, x, **options)
        self.require(found is options.get("out", found), "the result is not `out`")
        self.same(found, expected)

    def dawdle(self) -> None:
        chance = self.own.random()
        if chance > _BUSY_DELAY[0]:
            return
        for share, longest in _SLEEPING_DELAYS:
            if chance < share:
                return time.sleep(self.own.uniform(0, longest))
        end = time.perf_counter() + self.own.uniform(0, _BUSY_DELAY[1])
        while time.perf_counter() < end:
            pass

    def require(self, holds: bool, fault: str) -> None:
        # Raising would put this rank's calls out of step with its peers'.
        if not holds:
            self.faults.append(fault)

    def same(self, found: Array, expected: Array, name: str = "the result") -> None:
        if self._fits(found, expected, expected.dtype, name) and (
            found.tobytes() != expected.tobytes()
        ):
            bits = f"V{found.itemsize}"
            self._differs(found, expected, found.view(bits) != expected.view(bits), name)

    def close(self, found: Array, expected: Array, dtype: DType, tolerance: float = 0) -> None:
        if self._fits(found, expected, dtype, "the result"):
            wide = found.astype(expected.dtype)
            if tolerance:
                right = np.abs(wide - expected) <= tolerance * (1 + np.abs(expected))
            else:
                right = wide == expected
            if not right.all():
                self._differs(found, expected, ~right, "the result")

    def check_inputs(self) -> None:
        for copy, array in self._inputs:
            self.same(copy, array, "an input after the call")

    def describe(self) -> str:
        calls = []
        for name, args, options in self._calls:
            named = (f"{key}={_show(value)}" for key, value in options.items())
            calls.append(f"{name}({', '.join([*map(_show, args), *named])})")
        return "; ".join(calls)

    def _fits(self, found: Array, expected: Array, dtype: DType, name: str) -> bool:
        if found.dtype == dtype and found.shape == expected.shape:
            return True
        self.faults.append(f"{name} is {_show(found)}, not {dtype}{list(expected.shape)}")
        return False

    def _differs(self, found: Array, expected: Array, wrong: Array, name: str) -> None:
        index = tuple(np.argwhere(wrong)[0].tolist())
        self.faults.append(
            f"{name} differs in {wrong.sum()} of {wrong.size} elements, "
            f"first at {list(index)}: {found[index]}, not {expected[index]}"
        )


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        strides = "" if value.flags.c_contiguous else f" with strides {value.strides}"
        alignment = "" if value.flags.aligned else " unaligned"
        return f"{value.dtype}{list(value.shape)}{strides}{alignment}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_show, value))})"
    if callable(value):
        return str(value.__name__)
    return "handle" if isinstance(value, Handle) else str(value)
