"""Counts that arrive damaged must fail a dispatch before they size or index anything."""

import numpy as np
import pytest

import unicomm as uc
from unicomm._ops.moe.routes_direct import DirectRoutes, _Dispatcher
from unicomm._ops.moe.routes_exchange import ExchangeRoutes

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.one_host,
    pytest.mark.fails_group,
    pytest.mark.frameworks("numpy"),
    pytest.mark.sizes(2),
]


def dispatch(me, max_tokens=None):
    """Each rank sends each rank 3 tokens in 6 slots."""
    ids = np.tile(np.arange(4), (3, 1))
    x, weights = me.random([3, 8]), me.random([3, 4])
    return uc.moe_dispatch(x, ids, weights, 4, max_tokens=max_tokens, group=me.group)


@pytest.mark.parametrize(
    ("tokens", "slots", "max_tokens", "message"),
    [
        (-1, 6, None, "-1 tokens in 6 slots from rank 1"),
        (2**40, 2**40, None, f"{2**40} tokens in {2**40} slots from rank 1"),
        (3, 2, None, "3 tokens in 2 slots from rank 1"),
        (3, 13, None, "3 tokens in 13 slots from rank 1"),
        (4, 6, 3, "4 tokens in 6 slots from rank 1"),
        (3, 3, None, "9 slots, but the ids that arrived fill 12"),
    ],
)
def test_counts_of_an_exchange(me, tokens, slots, max_tokens, message):
    construct = ExchangeRoutes.__init__

    def with_damage(self, sender, ids):
        def exchange_then_damage(inputs, outputs):
            sender.exchange_counts(inputs, outputs)
            outputs[0][2:, 1] = tokens, slots

        damaged = sender.resized(sender.call)
        damaged.exchange_counts = exchange_then_damage
        construct(self, damaged, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExchangeRoutes, "__init__", with_damage)
        with pytest.raises(uc.CommError, match=message):
            dispatch(me, max_tokens)


@pytest.mark.parametrize(
    ("counts", "message"), [([3, -3, 6], "-3 tokens on rank 1"), ([3, 3, 25], "25 rows from 6")]
)
def test_counts_of_a_direct_step(me, counts, message):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DirectRoutes, "plan", lambda call: _Dispatcher(call, batched=False))
        patch.setattr(_Dispatcher, "_count", lambda self, ids: np.array(counts))
        with pytest.raises(uc.CommError, match=message):
            dispatch(me)
