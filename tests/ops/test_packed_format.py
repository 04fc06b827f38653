"""A format with two elements in a byte needs only its own class and its entries in the tables."""

import contextlib
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from unicomm._contracts.spec import FLOAT32, UINT8
from unicomm._ops import formats

pytestmark = [pytest.mark.frameworks("numpy"), pytest.mark.sizes(2), pytest.mark.cpu_only]

BLOCK = 4
Int4 = namedtuple("Int4", "data scales")


class Packed(formats.Format):
    def specs(self, spec):
        data, scales = super().specs(spec)
        return data.resized(len(data.shape) - 1, data.shape[-1] // 2), scales

    def elements(self, data):
        return data.resized(len(data.shape) - 1, data.shape[-1] * 2)


def quantize(x, round_up, data, scales):
    """Exact for the integers 0 to 15, which are all that the tests use."""
    codes = x.reshape(-1).astype(np.uint8)
    data.reshape(-1)[:], scales[...] = codes[::2] | codes[1::2] << 4, 1


def dequantize(data, scales, parts, divisor, out):
    blocks = np.stack([data & 15, data >> 4], -1).reshape(parts, -1, BLOCK)
    out[...] = (blocks * scales.reshape(parts, -1, 1)).sum(0).reshape(out.shape) / divisor


def packed(x):
    rows, width = x.shape
    q = Int4(np.empty((rows, width // 2), np.uint8), np.empty((rows, width // BLOCK), np.float32))
    quantize(x, False, *q)
    return q


@contextlib.contextmanager
def int4_group(me):
    kernels = (lambda _: quantize), (lambda _: quantize), (lambda _: dequantize)
    format = Packed("Int4", Int4, BLOCK, [UINT8, FLOAT32], True, False, *kernels)
    with (
        mock.patch.dict(formats.FORMATS, Int4=format),
        mock.patch.dict(formats._BY_TYPE, {Int4: format}),
        mock.patch.dict(formats._BY_QUANT, int4=formats.Quantization("int4", format, False)),
        mock.patch.object(formats, "QUANTS", (*formats.QUANTS, "int4")),
        me.group.split(0) as group,
    ):
        yield group


def integers(me, *shape):
    return [*me.rng.integers(0, 8, (me.size, *shape)).astype(np.float32)]


def assert_holds(me, q, expected):
    assert type(q) is Int4
    for found, wanted in zip(q, packed(expected), strict=True):
        me.assert_same(found, wanted)


def test_it_travels(me):
    x = integers(me, 2, 16)
    mine, sizes = x[me.rank], [12, 4]
    with int4_group(me) as group:
        assert_holds(me, uc.all_gather(packed(mine), group=group), np.concatenate(x))
        uneven = uc.all_gather(packed(mine[:, : sizes[me.rank]]), dim=1, sizes=sizes, group=group)
        assert_holds(me, uneven, np.hstack([x[0][:, :12], x[1][:, :4]]))
        d = uc.moe_dispatch(packed(mine), np.array([[0], [1]]), np.ones((2, 1)), 2, group=group)
        assert_holds(me, d.x, np.stack([part[me.rank] for part in x]))
        me.assert_same(uc.all_reduce(mine, quant="int4", group=group), sum(x))
        share = uc.reduce_scatter(mine, dim=1, quant="int4", group=group)
        me.assert_same(share, np.hsplit(sum(x), 2)[me.rank].copy())


def test_it_is_an_operand(me):
    a, b, (tall, _) = integers(me, 4, 8), integers(me, 3, 8), integers(me, 4, 3)
    own_a, own_b = packed(a[me.rank]), packed(b[me.rank])
    with int4_group(me) as group:
        options = {"out_dtype": "float32", "group": group}
        product = uc.all_gather_matmul(own_a, own_b, trans_b=True, **options)
        me.assert_same(product, np.concatenate(a) @ b[me.rank].T)
        product = uc.all_gather_matmul(own_a, tall, trans_a=True, **options)
        me.assert_same(product, np.hstack(a).T @ tall)
        share = uc.matmul_reduce_scatter(own_a, b[me.rank], trans_b=True, **options)
        me.assert_same(share, np.vsplit(a[0] @ b[0].T + a[1] @ b[1].T, 2)[me.rank])
