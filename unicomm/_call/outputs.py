"""Checks a caller's `out=`, and decides whether an op may write to it directly."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .._contracts.framework import Framework
from .._contracts.spec import Spec, Tensor
from .checks import describe_one, require_same_place

if TYPE_CHECKING:
    from .plan import Plan

#: An address, the length of each run of bytes, and the stride and length of each dim of runs.
_Layout = tuple[int, int, Sequence[tuple[int, int]]]


def admit_out(plan: Plan, tensors: Sequence[Tensor], targets: list[Tensor], state: Any) -> bool:
    """Whether all the tensors in `out` are dense and clear of the inputs."""
    framework, specs = plan.framework, plan.call.outputs
    direct, sizes = True, []
    if state is not None and not specs:
        specs = plan.op._late_outputs(plan.call, state)
        direct = getattr(plan.runner, "fills_outputs", False)  # a plugin's only appends
    for index, target in enumerate(_targets(targets, len(specs))):
        spec, size, key = plan.known_outs.get(index, (None, 0, None))
        is_known = spec == specs[index] and type(target) is type(tensors[0])
        if not is_known or framework.key(target) != key:
            require_target("out", framework, target, spec := specs[index])
            plan.known_outs[index] = spec, (size := spec.nbytes), framework.key(target)
        sizes.append(size)
        if not framework.is_dense(target):
            require_distinct_elements("out", framework, target)
            direct = False
        else:
            start = framework.pointer(target)
            # A strided input is copied before anything is written, so it cannot be overtaken.
            for tensor, nbytes in zip(tensors, plan.input_bytes, strict=True):
                first = framework.pointer(tensor)
                if first < start + size and start < first + nbytes:
                    direct = direct and plan.op.in_place and first == start
    if len(targets) > 1:
        _require_disjoint(framework, targets, sizes)
    return direct


def admit_unsized_out(framework: Framework, out: Any, results: Sequence[tuple[Spec, int]]) -> None:
    """Checks all that can be known while each result's length along its given dim is not."""
    targets = _targets(out, len(results))
    for target, (result, dim) in zip(targets, results, strict=True):
        require_target("out", framework, target, result, dim)
        require_distinct_elements("out", framework, target)
    _require_disjoint(framework, targets, [framework.spec(target).nbytes for target in targets])


def require_target(
    name: str, framework: Framework, target: Tensor, expected: Spec, *free_dims: int
) -> None:
    owner, spec = describe_one(name, target)
    require_same_place(name, owner, spec, "the input", framework, expected)
    if spec != expected and spec.text(*free_dims) != expected.text(*free_dims):
        kind = ValueError if spec.dtype == expected.dtype else TypeError
        raise kind(f"{name} is {spec}, but the result is {expected.text(*free_dims)}")
    if not framework.is_writable(target):
        raise ValueError(f"{name} is read-only")


def require_distinct_elements(name: str, framework: Framework, target: Tensor) -> None:
    spec, strides = framework.spec(target), framework.strides(target)
    steps = sorted((abs(stride), n) for stride, n in zip(strides, spec.shape, strict=True) if n > 1)
    if 0 in spec.shape or not steps:
        return
    if steps[0][0] == 0:
        raise ValueError(f"{name} is expanded (a stride is 0), so its elements share memory")
    extent = spec.dtype.itemsize
    for dim, (stride, length) in enumerate(steps):
        # Dims that interleave may still miss each other. If not, one hits the first inner block.
        if stride < extent:
            inner, itemsize = steps[:dim], spec.dtype.itemsize
            first = framework.pointer(target)
            if _share_memory(
                (first, itemsize, inner), (first + stride, itemsize, [*inner, (stride, length - 1)])
            ):
                raise ValueError(
                    f"{name} {spec} has strides of {list(strides)} bytes, "
                    "so its elements share memory"
                )
        extent += stride * (length - 1)


def listed(out: Any) -> list[Tensor]:
    return [*out] if isinstance(out, (tuple, list)) else [out]


def _targets(out: Any, count: int) -> list[Tensor]:
    targets = listed(out)
    if len(targets) != count:
        raise ValueError(f"out holds {len(targets)} tensors, but the result has {count}")
    return targets


def _require_disjoint(
    framework: Framework, targets: Sequence[Tensor], nbytes: Sequence[int]
) -> None:
    def layout(target: Tensor, length: int) -> _Layout:
        if framework.is_dense(target):
            return framework.pointer(target), length, []
        spec = framework.spec(target)
        steps = zip(framework.strides(target), spec.shape, strict=True)
        return framework.pointer(target), spec.dtype.itemsize, [s for s in steps if s[1] > 1]

    layouts = {i: layout(target, nbytes[i]) for i, target in enumerate(targets) if nbytes[i]}
    for first, second in combinations(layouts, 2):
        if _share_memory(layouts[first], layouts[second]):
            raise ValueError(f"out[{first}] and out[{second}] share memory")


def _share_memory(a: _Layout, b: _Layout) -> bool:
    if not (a[2] or b[2]):
        return a[0] < b[0] + b[1] and b[0] < a[0] + a[1]
    import numpy as np

    def view(address: int, run: int, steps: Sequence[tuple[int, int]]) -> Any:
        """NumPy only compares the addresses, so they may be a device's."""
        strides, shape = zip(*steps, (1, run), strict=True)
        interface = {"data": (address, True), "shape": shape, "strides": strides, "typestr": "|u1"}
        return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **interface}))

    return bool(np.shares_memory(view(*a), view(*b)))
