"""Finds values from outside that do not make one model, which no mark on a parameter can show.

A file or a seed may be the same on all ranks or differ, and only the ranks together know which.
The wrong choice leaves every rank with the same part, or with another value of a whole parameter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import unicomm as uc
from unicomm.plugin import Tensor

from .toolkit import Array, Toolkit

_LENGTH = 64
#: Whole parameters may differ by rounding, as in a group that mixes frameworks.
_TOLERANCE = 0.01
_WAY_OUT = "Set the parameters with reset_parameters(), from_dense() or load_full_state_dict()"


class Samples(NamedTuple):
    #: A tensor on the layer's device.
    like: Tensor
    #: Of a parameter that differs between ranks, and of one that must not.
    divided: Array
    whole: Array
    #: Whether the ranks are meant to hold the same values, as copies of one expert are.
    may_repeat: bool = False


def sample(kit: Toolkit, tensor: Tensor | None, most: int = _LENGTH) -> Array:
    """The first values in memory, which one seed makes the same for any shape. NaN pads them."""
    values = np.full(_LENGTH, np.nan, np.float32)
    if tensor is not None and kit.has_values(tensor):
        first = kit.to_numpy(tensor.detach().flatten()[: min(most, _LENGTH)])
        values[: len(first)] = first
    return values


def of_experts(
    kit: Toolkit, like: Tensor, matrices: Sequence[Tensor | None], whole: Tensor | None
) -> Samples:
    """From a matrix of each of this rank's first experts."""
    first, *others = (sample(kit, matrix) for matrix in matrices)
    are_copies = any(first.tobytes() == other.tobytes() for other in others)
    return Samples(like, first, sample(kit, whole), are_copies)


def find_problem(kit: Toolkit, group: uc.Group, mine: Samples, vouched: bytes) -> str | None:
    """Collective. `vouched` is the sample of the last values that came from a dense layer."""
    flags = np.array([mine.divided.tobytes() != vouched, mine.may_repeat], np.float32)
    row = kit.from_numpy(np.concatenate([mine.divided, mine.whole, flags])[None], mine.like)
    rows = kit.to_numpy(uc.all_gather(row, group=group))
    divided, whole, changed, may_repeat = np.split(rows, [_LENGTH, 2 * _LENGTH, -1], 1)
    if changed.any() and not may_repeat.any() and _is_one_draw(divided):
        return (
            "every rank holds the same values in place of its own part of the layer. Values "
            f"drawn under one seed, or one rank's checkpoint, do that. {_WAY_OUT}"
        )
    whole = np.nan_to_num(whole, posinf=0, neginf=0)
    if np.ptp(whole, axis=0).max() > _TOLERANCE * np.abs(whole).max():
        return (
            "the ranks disagree on a parameter that each holds whole. An initialiser, or a dense "
            f"layer, under different seeds does that. {_WAY_OUT}"
        )
    return None


def _is_one_draw(samples: Array) -> bool:
    """Constants and patterns, such as zeros or the identity, repeat rightly."""
    values = samples[0][~np.isnan(samples[0])]
    looks_random = len(np.unique(values)) > max(len(values) // 2, 1)
    return looks_random and all(np.array_equal(row, samples[0], equal_nan=True) for row in samples)
