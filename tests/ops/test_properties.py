"""Seeded random calls. Hypothesis draws and shrinks here, and the ranks run each example."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dense
import unicomm as uc
from moe_layer import check_layer
from ranks import WORLD, Team
from tensors import FLOATS, LAYOUTS

floats = st.sampled_from(FLOATS)
numbers = st.sampled_from([*FLOATS, "int8", "uint8", "int16", "int32", "int64"])
lengths = st.sampled_from([1, 2, 3, 0, 7, 33])
shapes = st.lists(lengths, min_size=1, max_size=3)


def lists(elements, length):
    return st.lists(elements, min_size=length, max_size=length)


def replaced(shape, dim, length):
    shape = list(shape)
    shape[dim] = length
    return shape


def dims(shape):
    return st.integers(-len(shape), len(shape) - 1)


@pytest.fixture
def for_all(pool):
    """Runs `body` on examples of `arguments(draw, size)`, with a random layout for each rank."""

    def run(framework, body, arguments):
        examples = 60 if pool.device == "cpu" else 10

        @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
        @given(st.data())
        def example(data):
            size = data.draw(st.integers(1, WORLD))
            layouts = data.draw(lists(st.sampled_from(LAYOUTS), size))
            pool.run(
                body, Team(framework, size), {"layouts": layouts, **arguments(data.draw, size)}
            )

        example()

    return run


def test_reductions_and_gathers(for_all, framework):
    def arguments(draw, size):
        shape, dtype = draw(shapes), draw(numbers)
        op = draw(st.sampled_from(["sum", "max", "min", "prod"] + ["avg"] * (dtype in FLOATS)))
        sizes = draw(lists(lengths, size))
        return {"shape": shape, "dim": draw(dims(shape)), "sizes": sizes, "dtype": dtype, "op": op}

    def body(me, layouts, shape, dim, sizes, dtype, op):
        parts, layout = me.each(replaced(shape, dim, sum(sizes)), dtype), layouts[me.rank]
        x, total = me.mine(parts, layout), dense.reduce(parts, op)
        shares, options = (
            dense.cut(total, sizes, dim),
            {"dim": dim, "sizes": sizes, "group": me.exact},
        )
        me.assert_same(uc.reduce_scatter(x, op=op, **options), shares[me.rank])
        me.assert_same(uc.all_gather(me.mine(shares, layout), **options), total)
        me.assert_same(uc.all_reduce(x, op=op, out=x, group=me.exact), total)

    for_all(framework, body, arguments)


def test_all_to_all(for_all, framework):
    def arguments(draw, size):
        shape = draw(shapes)
        split_dim, concat_dim = (draw(dims(shape)) % len(shape) for _ in range(2))
        rows = lists(lengths, size)
        table = draw(lists(rows, size)) if split_dim == concat_dim else [draw(rows)] * size
        own = [replaced(shape, concat_dim, length) for length in draw(rows)]
        return {
            "shapes": [replaced(s, split_dim, sum(row)) for s, row in zip(own, table, strict=True)],
            "table": table,
            "dtype": draw(numbers),
            "split_dim": split_dim,
            "concat_dim": concat_dim,
        }

    def body(me, layouts, shapes, table, dtype, **dims):
        parts = [me.random(shape, dtype) for shape in shapes]
        x = me.mine(parts, layouts[me.rank])
        found = uc.all_to_all(x, send_sizes=table[me.rank], **dims, group=me.group)
        cuts = (dense.cut(p, row, dims["split_dim"]) for p, row in zip(parts, table, strict=True))
        me.assert_same(found, np.concatenate([cut[me.rank] for cut in cuts], dims["concat_dim"]))

    for_all(framework, body, arguments)


def test_matmuls(for_all, framework):
    def arguments(draw, size):
        return {"leading": draw(shapes), "matrix": draw(lists(lengths, 2)), "dtype": draw(floats)}

    def body(me, layouts, leading, matrix, dtype):
        a = me.each([me.size * leading[0], *leading[1:2], matrix[0]], dtype)
        b = me.each(matrix, dtype)
        operands = me.mine(a, layouts[me.rank]), me.mine(b, layouts[me.rank - 1])
        expected = dense.wide(np.concatenate(a)) @ dense.wide(b[me.rank])
        me.assert_close(uc.all_gather_matmul(*operands, group=me.group), expected, dtype)
        products = [dense.wide(left) @ dense.wide(right) for left, right in zip(a, b, strict=True)]
        found, scale = (
            uc.matmul_reduce_scatter(*operands, group=me.group),
            np.max(np.abs(products), initial=0),
        )
        me.assert_close(found, dense.cut(sum(products), me.size)[me.rank], dtype, scale=scale)

    for_all(framework, body, arguments)


def test_moe(for_all, framework):
    def arguments(draw, size):
        experts, top_k = size * draw(st.integers(1, 3)), draw(st.integers(1, 4))
        ids = draw(lists(st.lists(lists(st.integers(-1, experts - 1), top_k), max_size=6), size))
        dtype, spare = draw(floats), draw(st.none() | st.integers(0, 2))
        return {
            "ids": [np.array(table, np.int64).reshape(-1, top_k) for table in ids],
            "width": draw(lengths),
            "dtype": dtype,
            "experts": experts,
            "layout": draw(st.sampled_from(["expert", "rank"])),
            "quant": None if dtype == "float64" else draw(st.sampled_from([None, "mxfp8"])),
            "max_tokens": None if spare is None else max(map(len, ids)) + spare,
        }

    def body(me, layouts, ids, width, dtype, **options):
        x, weights = (
            [me.random([len(t), width], dtype) for t in ids],
            [me.random(t.shape) for t in ids],
        )
        check_layer(me, x, ids, weights, **options, strides=layouts[me.rank])

    for_all(framework, body, arguments)
