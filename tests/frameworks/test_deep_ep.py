"""The DeepEP hooks, called as Megatron-Core and PaddleNLP call them, against a dense MoE."""

import copy
import functools
import importlib
import itertools
from unittest import mock

import numpy as np
import pytest

import dense_modules as modules
import unicomm as uc
from dense import arrivals, uneven
from dense_modules import HIDDEN, assert_acts_alike, part
from moe_layer import random_routing

pytestmark = pytest.mark.frameworks("torch", "paddle", "mixed")


def hooks(me):
    return importlib.import_module(f"unicomm_{me.framework}.deep_ep")


def dispatch(me, x, ids, probs, experts):
    """Tokens, ids, probabilities, counts and the handle."""
    if me.framework == "paddle":
        x, probs, states = hooks(me).fused_dispatch(x, ids, probs, experts, me.group)
        counts = states["tokens_per_expert"]
        assert isinstance(counts, list)
        assert counts.tolist() == counts.numpy().tolist() == counts
        assert counts.sum().item() == sum(counts)
        return x, states["dispatched_indices"], probs, counts, states["handle"]
    hooks(me).set_deepep_num_sms(20)
    x, ids, probs, counts, handle = hooks(me).fused_dispatch(
        x, ids, probs, experts, me.group, async_finish=True, allocate_on_comm_stream=True
    )
    assert (counts.device.type, counts.dtype) == ("cpu", me.kit.dtype("int64"))
    return x, ids, probs, counts.tolist(), handle


def combine(me, x, handle):
    if me.framework == "paddle":
        return hooks(me).fused_combine(x, me.group, handle)
    x, event = hooks(me).fused_combine(
        x, me.group, handle, async_finish=True, allocate_on_comm_stream=True
    )
    assert event is None
    return x


def run_experts(me, experts, x, ids, probs, counts):
    """Sorts the rows by expert, and adds each weighted result back to its row."""
    fw, table = me.kit.module, me.numpy(ids)
    slots = np.concatenate([np.flatnonzero(table == e) for e in range(len(experts))])
    rows = slots // table.shape[1]
    batches = fw.index_select(x, 0, me.tensor(rows)).split(counts)
    y = fw.concat([expert(batch) for expert, batch in zip(experts, batches, strict=True)])
    y = y * fw.index_select(probs.flatten(), 0, me.tensor(slots)).unsqueeze(-1)
    # Paddle's backward passes fail on an empty constant, so the zeros come from x.
    added = {"dim": 0, "source": y} if me.framework == "torch" else {"axis": 0, "value": y}
    return fw.index_add(0 * x, index=me.tensor(rows), **added)


def test_a_layer_on_the_hooks_matches_a_dense_one(me):
    experts, sizes = 4 * me.size, uneven(me.size)
    for shunned in [(1,), range(4 * (me.size > 1))]:  # an idle expert, and an idle rank
        dense = modules.moe(me, experts, 3, normalize=False, shunned=shunned)
        twin = copy.deepcopy(dense)
        mine = [*twin.experts][4 * me.rank :][:4]

        def layer(x, gate=twin.gate, mine=mine):
            probs, ids = me.kit.module.nn.functional.softmax(gate(x), -1).topk(3)
            *arrived, handle = dispatch(me, x, ids, probs, experts)
            return combine(me, run_experts(me, mine, *arrived), handle)

        x, grad = (me.random([sum(sizes), HIDDEN]) for _ in range(2))
        tokens = functools.partial(part, me, axis=0, sizes=sizes)
        assert_acts_alike(me, layer, dense, x, grad, tokens, tokens)
        router = uc.all_reduce(twin.gate.bias.grad, group=me.group)
        me.assert_close(router, me.numpy(dense.gate.bias.grad), scale=10)
        for expert, original in zip(mine, [*dense.experts][4 * me.rank :], strict=False):
            for found, expected in zip(expert.parameters(), original.parameters(), strict=True):
                me.assert_close(found.grad, me.numpy(expected.grad), scale=10)


@pytest.mark.sizes(3)
def test_results_have_deep_eps_order_and_types(me):
    for id_type, dtype in itertools.product(("int32", "int64"), ("bfloat16", "float32")):
        ids, probs = random_routing(me, uneven(me.size), 3, 6, id_type)
        x = [me.random([len(table), 8], dtype) for table in ids]
        expected = arrivals(ids, probs, 6, "rank", me.rank)
        rows, found_ids, found_probs, counts, handle = dispatch(
            me, me.mine(x, "transposed"), me.mine(ids), me.mine(probs), 6
        )
        me.assert_same(rows, np.concatenate(x)[expected.tokens])
        me.assert_same(found_ids, expected.ids.astype("int64"))
        me.assert_same(found_probs, expected.weights)
        assert counts == expected.counts.tolist()
        visits = np.array([len({e // 2 for e in row if e >= 0}) for row in ids[me.rank]])
        me.assert_close(combine(me, rows, handle), x[me.rank] * visits[:, None], dtype)


@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(1)
def test_previous_event(me):
    x, ids = me.tensor(me.random([2, 4])), me.tensor(np.zeros((2, 1), "int64"))
    args = x, ids, me.tensor(me.random([2, 1])), 1, me.group
    *_, handle = dispatch(me, *args[:4])
    for hook, given in (
        (hooks(me).fused_dispatch, args),
        (hooks(me).fused_combine, (x, me.group, handle)),
    ):
        pending, empty = mock.Mock(), mock.Mock(event=None)  # as DeepEP's EventOverlap
        hook(*given, previous_event=pending)
        hook(*given, empty)
        hook(*given, True)
        pending.current_stream_wait.assert_called_once_with()
        empty.current_stream_wait.assert_not_called()
        with pytest.raises(TypeError, match=f"{hook.__name__}: previous_event must be an event"):
            hook(*given, "soon")
