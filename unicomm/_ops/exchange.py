"""The strided exchange that every data movement comes down to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from .._contracts.backend import Call, Region, Route, Runner
from .._contracts.framework import Framework
from .._contracts.params import Param
from .._contracts.spec import Spec, Tensor
from .._registry.steps import declare_step, portable
from .params import a_rank

#: Calls with new row counts make regions, and their own constructor is slow.
_region = tuple.__new__


def span(offset: int, nbytes: int) -> Region:
    return Region(offset if nbytes else 0, 1, nbytes, nbytes)


def spans(lengths: Iterable[int], unit: int = 1) -> tuple[Region, ...]:
    """Consecutive runs of so many units of bytes."""
    regions, offset = [], 0
    for length in lengths:
        nbytes = length * unit
        regions.append(_region(Region, (offset if nbytes else 0, 1, nbytes, nbytes)))
        offset += nbytes
    return tuple(regions)


def whole(spec: Spec, size: int) -> tuple[Region, ...]:
    return (span(0, spec.nbytes),) * size


def slices(spec: Spec, dim: int, lengths: Sequence[int]) -> tuple[Region, ...]:
    """The regions of consecutive slices of a dense tensor along `dim`, for a `Route`."""
    rows, unit = prod(spec.shape[:dim]), prod(spec.shape[dim + 1 :]) * spec.dtype.itemsize
    if rows == 1:
        return spans(lengths, unit)
    pitch = spec.shape[dim] * unit
    return tuple(
        Region(run.offset, rows, run.nbytes, pitch)
        if rows > 1 and 0 < run.nbytes < pitch
        else span(run.offset, rows * run.nbytes)
        for run in spans(lengths, unit)
    )


def exchange(
    call: Call,
    sources: Sequence[Spec],
    targets: Sequence[Spec],
    sends: Iterable[tuple[Region, ...]],
    recvs: Iterable[tuple[Region, ...]],
    knows_longest: bool = False,
) -> Runner:
    """A step that moves each source to the target at its index.

    `knows_longest` is a hint, given on all ranks or none: each route's longest region, sent or
    received, has the same length on every rank.
    """
    routes = [Route(i, i, *regions) for i, regions in enumerate(zip(sends, recvs, strict=True))]
    return call.step("exchange", sources, targets, routes=routes, knows_longest=knows_longest)


def _check_routes(routes: Any, step: Call) -> Sequence[Route]:
    if not isinstance(routes, Sequence):
        raise TypeError(f"routes must be a list of Routes, not {type(routes).__name__}")
    inputs, outputs = range(len(step.inputs)), range(len(step.outputs))
    for index, route in enumerate(routes):
        if not isinstance(route, Route):
            raise TypeError(f"routes[{index}] must be a Route, not {type(route).__name__}")
        has_picks = route.picks is None or route.picks in inputs
        if not (route.source in inputs and route.target in outputs and has_picks):
            raise ValueError(
                f"routes[{index}] has source={route.source}, target={route.target} and "
                f"picks={route.picks}, for {len(inputs)} inputs and {len(outputs)} outputs"
            )
        if not len(route.send) == len(route.recv) == step.size:
            raise ValueError(
                f"routes[{index}] must have a region for each of the {step.size} ranks, "
                f"not {len(route.send)} to send and {len(route.recv)} to receive"
            )
    return routes


def _check_contiguous_routes(routes: Any, step: Call) -> Sequence[Route]:
    checked = _check_routes(routes, step)
    for index, route in enumerate(checked):
        regions = (*route.send, *route.recv)
        has_gaps = any(r.rows > 1 and r.row_bytes not in (0, r.pitch) for r in regions)
        if has_gaps or route.picks is not None:
            raise ValueError(f"routes[{index}] is strided or picked, which needs the step exchange")
    return checked


# What every backend has, and so has no portable form.
declare_step("exchange_bytes", routes=Param(check=_check_contiguous_routes))
declare_step("send", peer=a_rank("peer"))
declare_step("recv", peer=a_rank("peer"))


@portable("exchange", routes=Param(check=_check_routes))
def _through_contiguous_bytes(call: Call) -> Runner:
    """For a backend with only `exchange_bytes`: packs what is strided and unpacks it afterwards."""
    framework = call.framework
    sources: list[Spec] = []
    targets: list[Spec] = []
    routes: list[Route] = []
    packers: list[Callable[[Sequence[Tensor]], Tensor]] = []
    scattered: list[Route | None] = []
    for index, route in enumerate(call.params["routes"]):
        source, send, pack = _packing(call, route)
        target, recv = call.outputs[route.target], route.recv
        scattered.append(route if _is_strided(recv) else None)
        if scattered[-1]:
            target, recv = _packed(target, recv)
        sources.append(source)
        targets.append(target)
        packers.append(pack)
        routes.append(Route(index, index, send, recv))
    move = call.step("exchange_bytes", sources, targets, routes=routes)
    if (routes, sources, targets) == ([*call.params["routes"]], [*call.inputs], [*call.outputs]):
        return move

    def run(inputs: Sequence[Tensor], outputs: list[Tensor]) -> None:
        landed = [
            framework.empty(spec) if staged else outputs[route.target]
            for spec, staged, route in zip(targets, scattered, call.params["routes"], strict=True)
        ]
        move([pack(inputs) for pack in packers], landed)
        for route, flat in zip(scattered, landed, strict=True):
            if route:
                _unpack(framework, outputs[route.target], flat, route.recv)

    return run


def _packing(
    call: Call, route: Route
) -> tuple[Spec, tuple[Region, ...], Callable[[Sequence[Tensor]], Tensor]]:
    """A contiguous form of a route's source: its spec, its regions, and how to make it."""
    framework, source = call.framework, call.inputs[route.source]
    if route.picks is not None:
        picks, kernels = route.picks, call.kernels
        taken = source.resized(0, max(region.offset + region.rows for region in route.send))

        def take(inputs: Sequence[Tensor]) -> Tensor:
            rows = framework.empty(taken)
            kernels.take_rows(inputs[route.source], inputs[picks], 1, 0, rows)
            return rows

        return taken, tuple(span(r.offset * r.pitch, r.nbytes) for r in route.send), take
    if not _is_strided(route.send):
        return source, route.send, lambda inputs: inputs[route.source]
    spec, regions = _packed(source, route.send)

    def pack(inputs: Sequence[Tensor]) -> Tensor:
        flat = framework.empty(spec)
        for strided, packed in _views(framework, inputs[route.source], flat, route.send):
            framework.copy(packed, strided)
        return flat

    return spec, regions, pack


def _unpack(framework: Framework, tensor: Tensor, flat: Tensor, regions: Sequence[Region]) -> None:
    views, used = [*_views(framework, tensor, flat, regions)], [r for r in regions if r.nbytes]
    *starts, end = accumulate((region.row_bytes for region in used), initial=0)
    is_tiled = [region.offset for region in used] == starts and len({r.rows for r in used}) == 1
    if is_tiled and used[0].rows * end == framework.spec(tensor).nbytes:
        matrix = framework.reshape(tensor, (used[0].rows, -1))
        framework.join_columns(matrix, [packed for _, packed in views])
    else:
        for strided, packed in views:
            framework.copy(strided, packed)


def _is_strided(regions: Sequence[Region]) -> bool:
    return any(region.rows > 1 for region in regions)


def _packed(spec: Spec, regions: Sequence[Region]) -> tuple[Spec, tuple[Region, ...]]:
    nbytes = [region.nbytes for region in regions]
    return spec.like([sum(nbytes) // spec.dtype.itemsize]), spans(nbytes)


def _views(
    framework: Framework, tensor: Tensor, flat: Tensor, regions: Sequence[Region]
) -> Iterable[tuple[Tensor, Tensor]]:
    """Each region of `tensor` as a matrix, with its place in `flat` in the same shape."""
    itemsize, start = framework.spec(tensor).dtype.itemsize, 0
    for region in regions:
        if region.nbytes:
            first, width = region.offset // itemsize, region.row_bytes // itemsize
            matrix = framework.reshape(tensor, (region.rows, -1))
            packed = flat[start : start + region.rows * width]
            yield matrix[:, first : first + width], framework.reshape(packed, (region.rows, width))
            start += region.rows * width
