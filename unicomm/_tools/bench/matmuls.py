"""The fused matmuls, beside a collective and a GEMM, and beside the GEMM alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .arrays import NumPyArrays
from .libraries import Call, Declined, Library
from .report import BARE_GEMM
from .timing import Case, Variant, matches


def matmul_case(
    op: str,
    shape: Sequence[int],
    world: uc.Group,
    arrays: NumPyArrays,
    libraries: Sequence[Library],
) -> Case:
    rank, size = world.rank, world.size
    m, k, n = math.ceil(shape[0] / size) * size, shape[1], shape[2]
    gathers = op == "all_gather_matmul"

    def data(seed: int, *shape: int) -> Any:
        return np.random.default_rng(seed).integers(-2, 3, shape, np.int8).astype(np.float32)

    left, right = data(0 if gathers else rank, m, k), data(size + rank, k, n)
    whole, b, product = arrays.tensor(left), arrays.tensor(right), left @ right
    if gathers:
        a, expected = arrays.tensor(np.split(left, size)[rank]), product
    else:
        terms = (np.split(data(p, m, k), size)[rank] @ data(size + p, k, n) for p in range(size))
        a, expected = whole, sum(terms)
    tolerance = float(arrays.limits.eps) * size

    def checker(expected: Any) -> Callable[[Tensor, int], bool]:
        return lambda result, calls: matches(arrays.values(result), expected, tolerance)

    # The fused op allocates its result, so the others allocate theirs, and what lies between.
    def unfused(library: Library, variant: int) -> Tensor:
        if gathers:
            gathered = arrays.empty(m, k)
            library.variants("all_gather", a, gathered)[variant]()
            return arrays.matmul(gathered, b)
        out = arrays.empty(m // size, n)
        library.variants("reduce_scatter", arrays.matmul(a, b), out)[variant]()
        return out

    nbytes = m * (k if gathers else n) * arrays.itemsize
    case = Case(op, f"{m}x{k}x{n}", nbytes, nbytes * (size - 1) / size)
    fused: Call = partial(getattr(uc, op), a, b, group=world)
    case.contenders["unicomm"] = [Variant(fused, checker(expected))]
    for library in libraries:
        name = "unfused" if library.name == "unicomm" else library.name
        try:
            count = len(library.variants("all_gather" if gathers else "reduce_scatter", a, a))
        except Declined as reason:
            case.declined[name] = str(reason)
            continue
        calls = [partial(unfused, library, variant) for variant in range(count)]
        case.contenders[name] = [Variant(call, checker(expected)) for call in calls]
    case.contenders[BARE_GEMM] = [Variant(partial(arrays.matmul, whole, b), checker(product))]
    return case
