"""Argument checks that several ops share. The caller adds the op's name to their messages."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from .._contracts.framework import Framework
from .._contracts.spec import FLOATS, DType, Spec, Tensor
from .._groups.group import Group
from .._registry.frameworks import framework_of
from .._registry.plugins import registry
from .._system.interrupts import reraise_interrupt


def describe(
    names: Sequence[str], tensors: Sequence[Tensor], group: Group | None = None
) -> tuple[Framework, list[Spec]]:
    """The framework and specs of a call's tensors, which must share it and one device."""
    found = [describe_one(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    framework, first = found[0]
    for name, (other, spec) in zip(names, found, strict=True):
        require_same_place(name, other, spec, names[0], framework, first)
    if group is not None:
        group._owner.require_device(names[0], first.device)
    return framework, [spec for _, spec in found]


def require_same_place(
    name: str, framework: Framework, spec: Spec, other: str, expected: Framework, like: Spec
) -> None:
    if framework is not expected:
        raise TypeError(f"{name} is a {framework.name} tensor, but {other} is {expected.name}")
    if spec.device != like.device:
        raise ValueError(f"{name} is on {spec.device}, but {other} is on {like.device}")


def describe_one(name: str, tensor: Tensor) -> tuple[Framework, Spec]:
    framework = framework_of(tensor)
    if framework is None:
        known = ", ".join(registry().frameworks)
        raise TypeError(f"{name} must be a tensor ({known}), not {type(tensor).__name__}")
    try:
        return framework, framework.spec(tensor)
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} {error}") from None


def lengths(name: str, values: Any) -> tuple[int, ...] | None:
    """A list or tensor of lengths, frozen so that it can be part of a plan's key."""
    if values is None:
        return None
    try:
        return tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} must be a list of integers, not {values!r}") from None


def require_lengths(name: str, values: Sequence[int], size: int) -> None:
    if len(values) != size or min(values) < 0:
        raise ValueError(
            f"{name} must hold a length of 0 or more for each of the {size} ranks, "
            f"not {list(values)}"
        )


def dimension(name: str, dim: int, operand: str, spec: Spec) -> int:
    if not -len(spec.shape) <= dim < len(spec.shape):
        raise ValueError(f"{name}={dim} is out of range for {operand} {spec}")
    return dim % len(spec.shape)


def split(
    operand: str,
    spec: Spec,
    dim: int,
    size: int,
    name: str = "",
    sizes: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """Each rank's length along `dim`: the given `sizes`, or equal ones."""
    length = spec.shape[dim]
    if sizes is None:
        if length % size:
            raise ValueError(
                f"{operand} {spec} has length {length} along dim {dim}, "
                f"which is not divisible by the {size} ranks"
            )
        return (length // size,) * size
    require_lengths(name, sizes, size)
    if sum(sizes) != length:
        raise ValueError(
            f"{name}={list(sizes)} add up to {sum(sizes)}, "
            f"but {operand} {spec} has length {length} along dim {dim}"
        )
    return tuple(sizes)


def require_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_dtype(name: str, spec: Spec, dtypes: Sequence[DType] = FLOATS, why: str = "") -> None:
    if spec.dtype not in dtypes:
        raise TypeError(f"{name} is {spec.dtype}, but{why} it must be {_either(dtypes)}")


def require_shape(name: str, spec: Spec, fits: bool, expected: str) -> None:
    if not fits:
        raise ValueError(f"{name} must have shape {expected}, not {list(spec.shape)}")


def float_dtype(name: str, value: object, framework: Framework) -> DType:
    found = value if isinstance(value, str) else framework.dtype_name(value)
    for dtype in FLOATS:
        if dtype.name == found:
            return dtype
    raise TypeError(
        f"{name} must be {_either(FLOATS)}, as a name or a {framework.name} dtype, not {value!r}"
    )


def keywords(**values: object) -> str:
    """`, dim=0, sizes=[1, 2]` for a call's text, without the values that are None."""
    shown = {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}
    return "".join(f", {name}={value}" for name, value in shown.items() if value is not None)


def _either(dtypes: Sequence[DType]) -> str:
    *others, last = map(str, dtypes)
    return f"{', '.join(others)} or {last}" if others else last
