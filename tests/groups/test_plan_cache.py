"""New token counts make plans without end. They must neither pile up nor push out those in use."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from unicomm._call.plan import Plan

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def plans():
    """A weak reference to each plan that is made. The collector is off, so cycles would show."""
    made, construct = [], Plan.__init__

    def record(self, *args):
        construct(self, *args)
        made.append(weakref.ref(self))

    gc.disable()
    with mock.patch.object(Plan, "__init__", record):
        yield made
    gc.enable()


@pytest.fixture
def reduce():
    with uc.Group("plans", 0, 1, 10, False) as group:

        def call(tokens):
            x = np.arange(tokens, dtype=np.float32)
            np.testing.assert_array_equal(uc.all_reduce(x, group=group), x)

        yield call


def alive(plans):
    return sum(plan() is not None for plan in plans)


def test_plans_that_are_used_once_do_not_pile_up_or_displace_one_in_use(plans, reduce):
    reduce(1), reduce(1)
    for tokens in range(2, 5000):
        reduce(tokens)
    assert alive(plans) < 100
    assert plans[0]() is not None


def test_a_model_with_many_shapes_plans_each_at_most_twice(plans, reduce):
    for _ in range(4):
        for tokens in range(1, 501):
            reduce(tokens)
    assert 500 <= len(plans) <= 1000


def test_a_full_cache_drops_one_plan_at_a_time(plans, reduce):
    for tokens in range(1, 1025):
        reduce(tokens), reduce(tokens)
    for tokens in range(1025, 1100):
        reduce(tokens), reduce(tokens), reduce(tokens)
        assert alive(plans) == 1024
    reduce(1)


@pytest.mark.sizes(2)
@pytest.mark.frameworks("numpy")
def test_new_row_counts_need_no_new_checks_or_choices(me):
    def step(tokens):
        x, ids = np.arange(2.0 * tokens).reshape(tokens, 2), np.arange(tokens)[:, None] % 2
        d = uc.moe_dispatch(x, ids, np.ones((tokens, 1)), 2, group=group)
        assert (uc.moe_combine(d.x, d.handle, weights=d.topk_weights) == x).all()
        sends = [tokens - 1, 1] if me.rank == 0 else [1, tokens - 1]
        rows = uc.all_to_all(x + me.rank, send_sizes=sends, recv_sizes=sends, group=group)
        expected = [[*x[:-1], x[0] + 1], [x[-1], *(x[1:] + 1)]][me.rank]
        assert (rows == expected).all()

    with me.group.split(0) as group:
        step(2)
        with mock.patch.object(Plan, "__init__", side_effect=AssertionError):
            for tokens in range(3, 9):
                step(tokens)
        x, weights = np.ones((3, 2)), np.ones((3, 1))
        with pytest.raises(ValueError, match="topk_ids must have shape"):
            uc.moe_dispatch(x, np.zeros((4, 1), int), weights, 2, group=group)
        for sends, recvs in (([1, 1], [1, 1]), ([4, -1], [4, -1]), ([1, 2], [2, 1])):
            with pytest.raises(ValueError, match="_sizes"):
                uc.all_to_all(x, send_sizes=sends, recv_sizes=recvs, group=group)
