"""All-to-all against slicing and joining in one process."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import Array, Parts
from ..rank import Rank
from ..tensors import random_bits


def exchanged(
    me: Rank, parts: Parts, split_dim: int = 0, concat_dim: int = 0, sizes: Any = None
) -> Array:
    sizes = sizes or [me.size] * me.size
    slices = [dense.cut(part, cut, split_dim) for part, cut in zip(parts, sizes, strict=True)]
    return np.concatenate([pieces[me.rank] for pieces in slices], concat_dim)


@case()
def every_pair_of_dims(me: Rank) -> None:
    parts = me.each([me.size * 2, me.size, me.size * 3], "bfloat16")
    x = me.mine(parts, me.layout)
    for split_dim in (0, 1, -1):
        for concat_dim in (0, -2, 2):
            found = uc.all_to_all(x, split_dim=split_dim, concat_dim=concat_dim, group=me.group)
            me.assert_same(found, exchanged(me, parts, split_dim, concat_dim))
    me.assert_same(x, parts[me.rank])


@case()
def every_size(me: Rank) -> None:
    for rows, columns, concat_dim in (
        (0, 3, 0),
        (2, 0, 1),
        (1, 1, 0),
        (311, 701, 0),
        (311, 701, 1),
    ):
        parts = me.each([me.size * rows, columns])
        found = uc.all_to_all(me.mine(parts), concat_dim=concat_dim, group=me.group)
        me.assert_same(found, exchanged(me, parts, 0, concat_dim))


@case(dim=[0, 1], longest=[3, 30000])
def uneven(me: Rank, dim: int, longest: int) -> None:
    table = me.rng.integers(0, longest, (me.size, me.size))
    table[1:2] = 0
    sizes = table.tolist()
    parts = [me.random((sum(row), 5) if dim == 0 else (5, sum(row))) for row in sizes]
    options = {"split_dim": dim, "concat_dim": dim, "send_sizes": sizes[me.rank], "group": me.group}
    for recv_sizes in (None, table[:, me.rank].tolist()):
        found = uc.all_to_all(me.mine(parts), recv_sizes=recv_sizes, **options)
        me.assert_same(found, exchanged(me, parts, dim, dim, sizes))


@case()
def uneven_across_two_dims(me: Rank) -> None:
    heads, tokens = dense.uneven(me.size), me.by_rank([2, 4, 0, 1])
    parts = [me.random([count, sum(heads), 3]) for count in tokens]
    for recv_sizes in (None, tokens):
        found = uc.all_to_all(
            me.mine(parts), split_dim=1, send_sizes=heads, recv_sizes=recv_sizes, group=me.group
        )
        me.assert_same(found, exchanged(me, parts, 1, 0, [heads] * me.size))


@case(container=[tuple, list])
def several_tensors_of_mixed_dtypes(me: Rank, container: type) -> None:
    kinds = {"uint8": [3], "float64": [], "bool": [0], "bfloat16": [7, 9001], "complex64": [1]}
    sizes = me.rng.integers(0, 4, (me.size, me.size)).tolist()
    tensors = [
        [random_bits(me.rng, [sum(row), *shape], dtype) for row in sizes]
        for dtype, shape in kinds.items()
    ]
    x = container(map(me.mine, tensors))
    results = uc.all_to_all(x, send_sizes=sizes[me.rank], group=me.group)
    assert type(results) is tuple
    for found, parts in zip(results, tensors, strict=True):
        me.assert_same(found, exchanged(me, parts, sizes=sizes))


@case()
def out(me: Rank) -> None:
    first, second = me.each([me.size, 80_001]), me.each([me.size, 2], "int64")
    x = me.mine(first)
    assert uc.all_to_all(x, out=x, group=me.group) is x
    me.assert_same(x, exchanged(me, first))
    out = x, me.mine(second, "stepped")
    assert uc.all_to_all((me.mine(first), me.mine(second)), out=out, group=me.group) is out
    me.assert_same(out[0], exchanged(me, first))
    me.assert_same(out[1], exchanged(me, second))
