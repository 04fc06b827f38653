"""The logits swap, and Helix against softmax attention over all keys."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import unicomm as uc

from .. import dense
from ..case import case
from ..dense import Array
from ..rank import Rank
from ..tensors import FLOATS


@case([(1, 1, 1), (2, 3, 5), (0, 2, 4), (9, 2, 16001)])
def swap_batch_vocab(me: Rank, requests: int, tokens: int, vocab: int) -> None:
    logits = me.random([me.size * requests * tokens, me.size * vocab], "bfloat16")
    shard = me.mine(dense.cut(logits, me.size, 1), me.layout)
    found = uc.swap_batch_vocab(shard, tokens_per_request=tokens, group=me.group)
    me.assert_same(found, dense.cut(logits, me.size)[me.rank])


@case()
def helix_all_to_all(me: Rank) -> None:
    for leading, width, count in (([], 3, 2), ([3, 2], 9, 4), ([0], 4, 2), ([1100], 129, 2)):
        inputs = me.each([*leading, me.size, width], "float16"), me.each([*leading, me.size, count])
        results = uc.helix_all_to_all(*(me.mine(p, me.layout) for p in inputs), group=me.group)
        for found, parts in zip(results, inputs, strict=True):
            me.assert_same(found, np.stack([part[..., me.rank, :] for part in parts], -2))


@case(dtype=("bfloat16", "float16"), sizes=[1, 3], any_size=True)
def helix_all_to_all_with_lists(me: Rank, dtype: str) -> None:
    for _ in range(3):  # a repeated call must read the lists again
        outputs, stats = me.each([me.size, 2, 5], dtype), me.each([me.size, 2, 2])
        lists = [[*map(me.tensor, parts[me.rank])] for parts in (outputs, stats)]
        results = uc.helix_all_to_all(*lists, group=me.group)
        for found, parts in zip(results, (outputs, stats), strict=True):
            assert type(found) is list
            for tensor, part in zip(found, parts, strict=True):
                me.assert_same(tensor, part[me.rank])
    whole = me.tensor(stats[me.rank].swapaxes(0, 1).copy())
    found, whole = uc.helix_all_to_all(tuple(lists[0]), whole, group=me.group)
    me.assert_same(found[-1], outputs[-1][me.rank])
    me.assert_same(whole, np.stack([part[me.rank] for part in stats], 1))


def attend(logits: Array, values: Array) -> tuple[Array, Array, Array]:
    """The output over these keys, the largest logit and the sum of exponentials."""
    largest = logits.max(-1, initial=-np.inf)
    weights = np.exp(logits - largest[..., None])
    mass = weights.sum(-1)
    with np.errstate(invalid="ignore"):  # no keys
        return weights @ values / mass[..., None], largest, mass


@case(dtype=FLOATS)
def helix_merge_is_full_attention(me: Rank, dtype: str) -> None:
    keys = me.spreads(dense.uneven(4))[-1]  # two ranks both have keys, or nothing is merged
    logits = me.random([5, 2, me.size, sum(keys)], "float64") * 3 + 200  # exp(200) overflows
    values = me.random([sum(keys), 37], "float64")
    shard = dense.cut(logits, keys, -1)[me.rank], dense.cut(values, keys)[me.rank]
    output, largest, mass = attend(*shard)
    expected = attend(logits, values)[0][..., me.rank, :]
    with np.errstate(divide="ignore"):
        lse = largest + np.log(mass)
    for pair in ((largest, mass), (lse, np.ones_like(lse))):
        stats = me.tensor(np.stack(pair, -1).astype(np.float32))
        found = uc.helix_merge(me.tensor(output.astype(dtype)), stats, group=me.group)
        # A float32 logit near 200 is itself only good to 1e-5.
        scale = np.abs(values).max() * (2 if dtype in ("float32", "float64") else 1)
        precision = "float32" if dtype == "float64" else dtype
        me.assert_close(found, expected, dtype, precision=precision, scale=scale)


@case(
    {
        "empty shard": ((5, np.nan), ((0, 1), (-np.inf, 0)), 5),
        "no mass": ((5, np.inf), ((0, 1), (900, 0)), 5),
        "no logit": ((np.nan, 5), ((-np.inf, 1), (-900, 2)), 5),
        "all empty": ((np.nan, np.nan), ((-np.inf, 0), (3, 0)), 0),
        "log base": ((0, 4), ((np.log(1), 1), (np.log(3), 1)), 3),
    },
    sizes=[2],
)
def helix_merge_by_hand(
    me: Rank, outputs: Sequence[float], stats: Sequence[Sequence[float]], expected: float
) -> None:
    partial, pair = (
        np.array([[outputs[me.rank]]] * 2, np.float32),
        np.array([stats[me.rank]] * 2, np.float32),
    )
    me.assert_close(uc.helix_merge(me.tensor(partial), me.tensor(pair), group=me.group), [expected])


@case(sizes=[2])
def helix_merge_of_nothing(me: Rank) -> None:
    for batch, width in ((0, 4), (3, 0)):
        partial, stats = me.random([batch, 2, width]), np.ones((batch, 2, 2), np.float32)
        found = uc.helix_merge(me.tensor(partial), me.tensor(stats), group=me.group)
        me.assert_same(found, np.zeros((batch, width), np.float32))
