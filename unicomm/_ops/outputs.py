"""Checks a caller's `out=`, and decides whether an op may write to it directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._framework import Framework
from .._spec import Spec, Tensor
from .checks import describe, require_same_place

if TYPE_CHECKING:
    from .base import Plan


def admit_out(plan: Plan, tensors: Sequence[Tensor], out: Any) -> tuple[list[Tensor], bool]:
    """The tensors in `out`, and whether all are dense and clear of the inputs."""
    framework, specs = plan.framework, plan.call.outputs
    targets = [*out] if isinstance(out, (tuple, list)) else [out]
    if len(targets) != len(specs):
        raise ValueError(f"out holds {len(targets)} tensors, but the result has {len(specs)}")
    direct = True
    written: dict[int, tuple[int, int]] = {}
    for index, target in enumerate(targets):
        if type(target) is not type(tensors[0]) or framework.key(target) != plan.out_keys[index]:
            require_target("out", framework, target, specs[index])
            plan.out_keys[index] = framework.key(target)
        if not framework.is_dense(target):
            require_distinct_elements("out", framework, target)
            direct = False
        else:
            start = framework.pointer(target)
            end = start + plan.output_bytes[index]
            for other, (first, last) in written.items():
                if max(first, start) < min(last, end):
                    raise ValueError(f"out[{other}] and out[{index}] share memory")
            written[index] = start, end
            # A strided input is copied before anything is written, so it cannot be overtaken.
            for tensor, nbytes in zip(tensors, plan.input_bytes, strict=True):
                first = framework.pointer(tensor)
                if first < end and start < first + nbytes:
                    direct = direct and plan.op.in_place and first == start
    return targets, direct


def require_target(name: str, framework: Framework, target: Tensor, expected: Spec) -> None:
    owner, (spec,) = describe([name], [target])
    require_same_place(name, owner, spec, "the input", framework, expected)
    if spec != expected:
        kind = ValueError if spec.dtype == expected.dtype else TypeError
        raise kind(f"{name} is {spec}, but the result is {expected}")
    if not framework.is_writable(target):
        raise ValueError(f"{name} is read-only")


def require_distinct_elements(name: str, framework: Framework, target: Tensor) -> None:
    shape, strides = framework.spec(target).shape, framework.strides(target)
    if any(stride == 0 and length > 1 for stride, length in zip(strides, shape, strict=True)):
        raise ValueError(f"{name} is expanded (a stride is 0), so its elements share memory")
