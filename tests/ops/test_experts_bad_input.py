"""What spare experts, `moe_borrow` and `moe_mlp` refuse before anything is sent."""

import numpy as np
import pytest

import unicomm as uc
from test_moe_bad_input import dispatch, ones, refused

pytestmark = [pytest.mark.sizes(2)]


def mlp(me, gate_up=(2, 6, 8), down=(2, 8, 3), ids=((0, 3), (1, 2)), group=None, **options):
    weights = (ones(me, *w) if isinstance(w, tuple) else w for w in (gate_up, down))
    tokens = options.pop("x", ones(me, 2, 8)), me.tensor(np.array(ids)), ones(me, 2, 2)
    return uc.moe_mlp(*tokens, *weights, **options, group=group or me.group)


def test_spares(me):
    for options, error, pattern in (
        ({"spare_experts": -1}, ValueError, "spare_experts must be 0 or more, not -1"),
        ({"spare_experts": 1.0}, TypeError, "spare_experts must be an integer"),
        ({"spare_experts": 1, "layout": "rank"}, ValueError, 'spare_experts=1 needs the "expert"'),
        ({"spare_experts": 2**15}, ValueError, "4 experts and spare_experts=32768 .* the limit"),
    ):
        with refused(me, error, f"moe_dispatch: {pattern}"):
            dispatch(me, **options)


def test_borrow(me):
    w, plain, handle = ones(me, 2, 5), dispatch(me).handle, dispatch(me, spare_experts=1).handle
    for arguments, error, pattern in (
        ((w, plain), ValueError, "the handle is from a dispatch without spare_experts"),
        ((w, None), TypeError, "handle must come from moe_dispatch"),
        (((), handle), ValueError, "w must hold at least one tensor"),
        (((w, ones(me, 4, 5)), handle), ValueError, r"w\[1\] must have shape \[2, ...\]"),
        ((ones(me), handle), ValueError, r"w must have shape \[2, ...\]"),
    ):
        with refused(me, error, f"moe_borrow: {pattern}"):
            uc.moe_borrow(*arguments)


def test_mlp(me):
    mlp(me)  # calls that differ from a known one only in their rows take a shorter check
    for options, error, pattern in (
        ({"gate_up": (2, 5, 8)}, ValueError, r"gate_up must have shape \[L, 2 \* I, 8\]"),
        ({"gate_up": (2, 8, 6)}, ValueError, r"gate_up must have shape .*, not \[2, 8, 6\]"),
        ({"gate_up": (0, 6, 8)}, ValueError, "gate_up must have shape .* with L above 0"),
        ({"down": (2, 3, 8)}, ValueError, r"down must have shape \[2, 8, 3\] to match gate_up"),
        ({"down": (1, 8, 3)}, ValueError, r"down must have shape \[2, 8, 3\]"),
        ({"down": ones(me, 2, 8, 3, dtype="float16")}, TypeError, "down is float16, but like x"),
        ({"x": ones(me, 3, 8)}, ValueError, r"topk_ids must have shape \[3, K\]"),
        ({"down": None}, TypeError, "down must be a tensor"),
        ({"x": ones(me, 1, 2, 8)}, ValueError, r"x must have shape \[T, H\]"),
        ({"x": ones(me, 2, 8, dtype="int32")}, TypeError, "x is int32"),
        ({"activation": "relu"}, ValueError, "activation must be one of 'silu', 'gelu'"),
        ({"ids": [[0, 4], [1, 2]]}, ValueError, "topk_ids holds 4, but with num_experts=4"),
        ({"ids": [[0, 1]]}, ValueError, r"topk_ids must have shape \[2, K\]"),
        ({"max_tokens": 1}, ValueError, "x has 2 tokens, more than max_tokens=1"),
        ({"spare_experts": -2}, ValueError, "spare_experts must be 0 or more"),
    ):
        with refused(me, error, f"moe_mlp: {pattern}"):
            mlp(me, **options)


@pytest.mark.frameworks("numpy")
def test_ranks_that_disagree(me):
    local, spares = 2 + me.rank, 1 + me.rank
    for call, pattern in (
        (lambda g: mlp(me, (local, 6, 8), (local, 8, 3), group=g), r"float32\[3, 6, 8\]"),
        (lambda g: mlp(me, spare_experts=spares, group=g), "spare_experts=2"),
        (lambda g: dispatch(me, spare_experts=spares, group=g), "spare_experts=2"),
        (lambda g: dispatch(me, presum=me.rank == 1, group=g), "presum=True"),
    ):
        with me.group.split(0) as group, pytest.raises(uc.MismatchError, match=pattern):
            call(group)


@pytest.mark.frameworks("torch")
def test_a_second_derivative_of_the_layer_raises(me):
    x = me.tensor(np.ones((2, 8), np.float32), grad=True)
    (grad,) = me.kit.module.autograd.grad(mlp(me, x=x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"moe_mlp: .*no second derivatives"):
        grad.sum().backward()
