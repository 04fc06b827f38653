"""All-reduce, all-gather, reduce-scatter and broadcast against dense results."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..rank import Rank
from ..tensors import FLOATS, LAYOUTS, random_bits

SIGNED = ("int8", "int16", "int32", "int64")
OPAQUE = ("bool", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2")
# Each side of the switch to two-shot and of a 256 KiB slot, and many slots with a ragged end.
LENGTHS = (0, 1, 33, 4097, 65_536, 65_537, 700_001)


@case(dtype=FLOATS[:3])
def all_reduce_at_every_size(me: Rank, dtype: str) -> None:
    for length in LENGTHS:
        parts = me.each([length], dtype)
        x = me.mine(parts)
        me.assert_same(uc.all_reduce(x, group=me.exact), dense.reduce(parts))
        total, scale = sum(map(dense.wide, parts)), sum(abs(dense.wide(p)) for p in parts)
        me.assert_close(
            uc.all_reduce(x, group=me.group), total, dtype, scale=np.max(scale, initial=0)
        )
        me.assert_same(x, parts[me.rank])


@case(op=["sum", "avg", "max", "min", "prod"], sizes=[1, 3], any_size=True)
def reductions_of_floats(me: Rank, op: str) -> None:
    for dtype in FLOATS:
        parts = me.each([me.size * 5, 67], dtype)
        x, expected = me.mine(parts), dense.reduce(parts, op)
        me.assert_same(uc.all_reduce(x, op=op, group=me.exact), expected)
        me.assert_close(uc.all_reduce(x, op=op, group=me.group), expected, dtype)
        share = dense.cut(expected, me.size)[me.rank]
        me.assert_same(uc.reduce_scatter(x, op=op, group=me.exact), share)
        me.assert_close(uc.reduce_scatter(x, op=op, group=me.group), share, dtype)


@case(op=["sum", "max", "min", "prod"], sizes=[3], any_size=True)
def reductions_of_integers_wrap(me: Rank, op: str) -> None:
    for dtype in (*SIGNED, "uint8"):
        parts = me.each([me.size, 301], dtype)
        x, expected = me.mine(parts), dense.reduce(parts, op)
        me.assert_same(uc.all_reduce(x, op=op, group=me.group), expected)
        me.assert_same(uc.reduce_scatter(x, op=op, group=me.group), expected[me.rank, None])


@case(frameworks=["torch", "numpy"], sizes=[2], any_size=True)
def reductions_of_wide_unsigned_integers(me: Rank) -> None:
    for dtype in ("uint16", "uint32", "uint64"):
        for op in ("sum", "max"):
            parts = me.each([301], dtype)
            found = uc.all_reduce(me.mine(parts), op=op, group=me.group)
            me.assert_same(found, dense.reduce(parts, op))


@case(sizes=[3], any_size=True)
def nan_and_infinity_from_any_rank_reach_the_result(me: Rank) -> None:
    for dtype in ("float32", "bfloat16"):
        parts = me.each([max(me.size, 2), 3], dtype)
        for rank, part in enumerate(parts):
            part[rank] = np.nan, np.inf, -np.inf
        parts[0][1, 2] = np.inf
        for op in ("sum", "max", "min"):
            found = me.numpy(uc.all_reduce(me.mine(parts), op=op, group=me.exact))
            np.testing.assert_array_equal(dense.wide(found), dense.wide(dense.reduce(parts, op)))


@case(
    {"float32": ("float32", [1e8, 1, -1e8, 1], 1), "bfloat16": ("bfloat16", [256, 1, 1, 1], 260)},
    sizes=[4],
)
def order_of_summation(me: Rank, dtype: str, values: list[float], total: float) -> None:
    for length in (4, 1028, 600_004):
        x = me.tensor(np.full(length, values[me.rank], dtype))
        me.assert_same(uc.all_reduce(x, group=me.exact), np.full(length, total, dtype))
        me.assert_same(uc.reduce_scatter(x, group=me.exact), np.full(length // 4, total, dtype))


@case(sizes=[2])
def strided_in_place(me: Rank) -> None:
    values = np.arange(6, dtype=np.float32).reshape(3, 2) + 10 * me.rank
    x = me.tensor(values)
    column = x[:, 0]
    assert uc.all_reduce(column, out=column, group=me.group) is column
    values[:, 0] = 10, 14, 18
    me.assert_same(x, values)


@case()
def layouts_may_differ_between_ranks(me: Rank) -> None:
    for turn in range(len(LAYOUTS)):
        layout, out_layout = (LAYOUTS[(turn + n * me.rank + n) % 4] for n in (1, 2))
        parts = me.each([me.size * 3, 5, 7], "bfloat16")
        x, total = me.mine(parts, layout), dense.reduce(parts)
        for op, expected in (
            (uc.all_reduce, total),
            (uc.all_gather, np.concatenate(parts)),
            (uc.reduce_scatter, dense.cut(total, me.size)[me.rank]),
            (uc.broadcast, parts[0]),
        ):
            out = me.tensor(np.zeros_like(expected), out_layout)
            assert op(x, out=out, group=me.exact) is out
            me.assert_same(out, expected)
        me.assert_same(x, parts[me.rank])


@case()
def in_place(me: Rank) -> None:
    for length in (5, 300_001):
        parts = me.each([length])
        x = me.mine(parts)
        assert uc.all_reduce(x, out=x, group=me.exact) is x
        me.assert_same(x, dense.reduce(parts))
        x = me.mine(parts)
        assert uc.broadcast(x, src=me.size - 1, out=x, group=me.group) is x
        me.assert_same(x, parts[-1])


@case(sizes=[3], any_size=True)
def out_may_overlap_the_input(me: Rank) -> None:
    length = 90_000
    parts = me.each([me.size * length])
    own = slice(me.rank * length, (me.rank + 1) * length)
    x = me.mine(parts)
    uc.all_gather(x[own], out=x, group=me.group)
    me.assert_same(x, np.concatenate([dense.cut(p, me.size)[r] for r, p in enumerate(parts)]))
    x = me.mine(parts)
    uc.reduce_scatter(x, out=x[:length], group=me.exact)
    me.assert_same(x[:length], dense.reduce(parts)[own])
    x = me.mine(parts)
    uc.all_reduce(x[:-1], out=x[1:], group=me.exact)
    me.assert_same(x[1:], dense.reduce(parts)[:-1])


@case(sizes=[1, 2])
def results_alias_nothing(me: Rank) -> None:
    for op in (uc.all_reduce, uc.all_gather, uc.reduce_scatter, uc.broadcast, uc.all_to_all):
        x = me.tensor(np.ones(4, np.float32))
        first = op(x, group=me.group)
        kept = me.numpy(first)
        x[:] = 7
        assert (me.numpy(op(x, group=me.group)) == 7 * kept).all()
        me.assert_same(first, kept)


@case(sizes=[1, 3], any_size=True)
def scalars(me: Rank) -> None:
    parts = me.each([])
    me.assert_same(uc.all_reduce(me.mine(parts), group=me.exact), dense.reduce(parts))
    me.assert_same(uc.broadcast(me.mine(parts), group=me.group), parts[0])


@case(dim=[0, 1, -1])
def gather_and_scatter_along_any_dim(me: Rank, dim: int) -> None:
    def shape(length: int) -> list[int]:
        lengths = [2, 3, 5]
        lengths[dim] = length
        return lengths

    for sizes in (None, *me.spreads(dense.uneven(4))):
        lengths = sizes or [4] * me.size
        parts = [me.random(shape(length), "float16") for length in lengths]
        found = uc.all_gather(me.mine(parts), dim=dim, sizes=sizes, group=me.group)
        me.assert_same(found, np.concatenate(parts, dim))
        parts = me.each(shape(sum(lengths)))
        x, share = me.mine(parts), dense.cut(dense.reduce(parts), lengths, dim)[me.rank]
        me.assert_same(uc.reduce_scatter(x, dim=dim, sizes=sizes, group=me.exact), share)
        me.assert_close(uc.reduce_scatter(x, dim=dim, sizes=sizes, group=me.group), share)


@case(dim=[0, 1])
def messages_of_many_slots(me: Rank, dim: int) -> None:
    for sizes in me.spreads([701, 0, 3, 402]):
        parts = [me.random((n, 613) if dim == 0 else (613, n)) for n in sizes]
        joined = np.concatenate(parts, dim)
        me.assert_same(uc.all_gather(me.mine(parts), dim=dim, sizes=sizes, group=me.group), joined)
        parts = me.each(joined.shape)
        found = uc.reduce_scatter(me.mine(parts), dim=dim, sizes=sizes, group=me.exact)
        me.assert_same(found, dense.cut(dense.reduce(parts), sizes, dim)[me.rank])


@case(sizes=[2])
def empty_input(me: Rank) -> None:
    for sizes in ([0, 3], [0, 0]):
        parts = [me.random([length, 4]) for length in sizes]
        joined = np.concatenate(parts)
        me.assert_same(uc.all_gather(me.mine(parts), sizes=sizes, group=me.group), joined)
        found = uc.reduce_scatter(me.tensor(joined), sizes=sizes, group=me.group)
        me.assert_same(found, 2 * parts[me.rank])
    hollow = np.zeros((4, 0), np.float32)
    me.assert_same(uc.all_gather(me.tensor(hollow), group=me.group), hollow.repeat(2, 0))
    me.assert_same(uc.reduce_scatter(me.tensor(hollow), group=me.group), hollow[:2])
    me.assert_same(uc.broadcast(me.tensor(hollow), group=me.group), hollow)
    me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [2])


@case()
def broadcast_from_each_rank(me: Rank) -> None:
    for src in range(me.size):
        parts = me.each([[3, 300_001][src % 2]])
        x = me.mine(parts)
        me.assert_same(uc.broadcast(x, src=src, group=me.group), parts[src])
        me.assert_same(x, parts[me.rank])


@case(sizes=[2])
def moving_keeps_the_bits_of_every_dtype(me: Rank) -> None:
    for dtype in (*FLOATS, *SIGNED, "uint8", *OPAQUE):
        parts = [random_bits(me.rng, [6, 37], dtype) for _ in range(me.size)]
        x = me.mine(parts, "stepped" if me.rank else "dense")
        me.assert_same(uc.all_gather(x, dim=1, group=me.group), np.concatenate(parts, 1))
        me.assert_same(uc.broadcast(x, src=1, group=me.group), parts[1])


@case(sizes=[2])
def sizes_may_be_a_tensor(me: Rank) -> None:
    parts = [me.random([length, 2]) for length in (1, 2)]
    found = uc.all_gather(me.mine(parts), sizes=me.tensor([1, 2]), group=me.group)
    me.assert_same(found, np.concatenate(parts))


@case(sizes=[2])
def shared_like(me: Rank) -> None:
    parts = me.each([1000])
    x = uc.shared_like(me.mine(parts), group=me.exact)
    x[:] = me.mine(parts)
    me.assert_same(uc.all_reduce(x, out=x, group=me.exact), dense.reduce(parts))


@case(cpu_only=True, frameworks=["numpy", "paddle"], sizes=[2])
def negative_strides(me: Rank) -> None:
    parts = me.each([5, 3])
    me.assert_same(uc.all_reduce(me.mine(parts)[::-1], group=me.group), dense.reduce(parts)[::-1])


@case(frameworks=["torch"], sizes=[2])
def expanded_and_conjugated_views(me: Rank) -> None:
    parts = me.each([1, 3])
    found = uc.all_reduce(me.mine(parts).expand(4, 3), group=me.exact)
    me.assert_same(found, dense.reduce(parts).repeat(4, 0))
    parts = [part.astype(np.complex64) * (1 + 2j) for part in parts]
    me.assert_same(
        uc.all_gather(me.mine(parts).conj(), group=me.group), np.concatenate(parts).conj()
    )


@case(sizes=[2])
def two_threads_on_one_group_take_turns(me: Rank) -> None:
    group, x = me.group, me.tensor(np.full(70_000, me.rank + 1, np.float32))
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda _: uc.all_reduce(x, group=group), range(20)))
    for result in results:
        me.assert_same(result, np.full(70_000, 3, np.float32))
