"""A plugin sees only the calls that its version of the API knew, and its kernels still serve."""

from types import SimpleNamespace

import numpy as np
import pytest

import dense
from unicomm._contracts.hooks import API_VERSION
from unicomm._contracts.spec import CPU, FLOAT32
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm._registry.plugins import registry
from unicomm._registry.steps import beyond_api
from unicomm.plugin import Kernels, KernelsLoader, Spec

pytestmark = pytest.mark.cpu_only

GREEDY = """
    import os
    from unicomm.plugin import Implementation, hookimpl

    if "GREEDY_API" in os.environ:
        UNICOMM_API = int(os.environ["GREEDY_API"])
    OPS = "all_reduce", "reduce_scatter", "all_gather", "all_gather_matmul", "matmul_reduce_scatter"
    built = []

    def build(call, connection):
        built.append(call.op)
        return call.portable()

    @hookimpl
    def unicomm_implementations():
        return [Implementation(op, "shm", "greedy", build, priority=200) for op in OPS]
"""
CALLS = """
    from vendor_plugin import built
    x, seen = np.ones((2, 130), np.float32), {}
    pairs = {"mxfp8": uc.mxfp8_quantize(x), "fp8": uc.fp8_quantize(x)}

    def note(name, op, *args, **options):
        built.clear()
        getattr(uc, op)(*args, **options)
        reason = uc.explain(op, *args, **options).declined.get("shm.greedy")
        seen.setdefault(name, []).append([list(built), reason])

    for quant in ("mxfp8", "mxfp8_ceil", "fp8", "fp8_pow2"):
        note(quant, "all_reduce", x, quant=quant)
        note(quant, "reduce_scatter", x, quant=quant)
    for name, q in pairs.items():
        note(name, "all_gather", q)
        note(name, "all_gather_matmul", q, pairs["mxfp8"], trans_b=True)
    note("as b", "matmul_reduce_scatter", x, pairs["fp8"], trans_b=True)
    for op in ("all_gather_matmul", "matmul_reduce_scatter"):
        note("trans_a", op, x[None], x, trans_a=True)
        note("trans_a", op, pairs["mxfp8"], x, trans_a=True)
        note("trans_a", op, x, pairs["mxfp8"], trans_a=True)
    report(uc.init().rank, seen)
"""


@pytest.mark.parametrize("apis", [(None, None), (2, 1)], ids=["default", "one_rank_is_older"])
def test_a_plugin_for_api_1_gets_no_newer_call_or_step(jobs, apis):
    folder = jobs.plugin(GREEDY)
    for seen in jobs.ranks(2, CALLS, each=lambda r: {"GREEDY_API": apis[r]}, PYTHONPATH=folder):
        assert all(built and reason is None for built, reason in seen.pop("mxfp8"))
        # The product is plain, so its step is one that the plugin knows.
        reason = "its plugin has UNICOMM_API = 1, and FP8 needs 2"
        assert seen.pop("as b") == [[["reduce_scatter"], reason]]
        for built, reason in seen.pop("trans_a"):
            assert built in (["all_gather"], ["reduce_scatter"])
            assert reason.endswith("trans_a on a 3-D or quantised operand needs 2")
        assert "quant='mxfp8_ceil' needs 2" in seen["mxfp8_ceil"][0][1]
        for calls in seen.values():
            assert all(not built and "UNICOMM_API = 1" in reason for built, reason in calls)


def test_a_plugin_for_api_2_gets_them_all(jobs):
    for seen in jobs.ranks(2, CALLS, GREEDY_API=2, PYTHONPATH=jobs.plugin(GREEDY)):
        assert all(built and reason is None for calls in seen.values() for built, reason in calls)


def test_ranks_must_agree_on_whether_a_matmul_has_fp8(jobs):
    body = """
        rank, x = uc.init().rank, np.ones((2, 4), np.float32)
        b = uc.fp8_quantize(x) if rank else x
        report(rank, caught(uc.all_gather_matmul, x, b, trans_b=True))
    """
    for error in jobs.ranks(2, body):
        assert error["type"] == "MismatchError"
        assert "with FP8" in error["text"]


MATRIX, CUBE = Spec((2, 4), FLOAT32, CPU), Spec((2, 4, 4), FLOAT32, CPU)


@pytest.mark.parametrize(
    ("op", "inputs", "params", "used"),
    [
        ("moe_dispatch", [MATRIX] * 3, {"quant": "mxfp8", "align": 1, "zero_fill": True}, None),
        ("moe_dispatch", [MATRIX] * 3, {"quant": "fp8"}, "quant='fp8'"),
        ("moe_dispatch", [MATRIX] * 3, {"layout": "padded"}, 'layout="padded"'),
        ("moe_dispatch", [MATRIX] * 3, {"align": 8}, "align=8"),
        ("moe_dispatch", [MATRIX] * 3, {"zero_fill": False}, "zero_fill=False"),
        ("moe_dispatch", [MATRIX] * 4, {}, "an x that is not one matrix"),
        ("moe_dispatch", [CUBE, MATRIX, MATRIX], {}, "an x that is not one matrix"),
        ("moe_combine", [MATRIX] * 2, {}, None),
        ("moe_combine", [MATRIX] * 2, {"biased": True}, "a bias"),
        ("moe_combine", [CUBE], {}, "a y that is not a matrix"),
    ],
)
def test_what_api_2_added_to_moe(op, inputs, params, used):
    params = {"layout": "expert", "quant": None} | params
    call = SimpleNamespace(op=op, inputs=inputs, params=params)
    assert beyond_api(call, 1) == (used and f"its plugin has UNICOMM_API = 1, and {used} needs 2")
    assert beyond_api(call, 2) is None


def test_the_built_in_plugins_are_for_the_latest_api():
    assert {*map(registry().api_of, registry().implementations)} == {API_VERSION}


@pytest.mark.sizes(1)
@pytest.mark.frameworks("torch", "paddle")
def test_kernels_without_fp8_get_it_from_the_framework(me):
    def unused(*args):
        raise AssertionError("FP8 needs none of the vendor's kernels")

    released = type("Released", (Kernels,), dict.fromkeys(Kernels.__abstractmethods__, unused))
    x = me.random([3, 130])
    data, scales = dense.quantize_fp8(x)
    given, *q, back = map(me.tensor, (x, *map(np.zeros_like, (data, scales, x))))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("UNICOMM_KERNELS", raising=False)
        patch.setitem(registry().kernels, "cpu", KernelsLoader("cpu", released))
        kernels = kernels_for.__wrapped__(framework_of(given), CPU)
    assert type(kernels) is released
    kernels.quantize_fp8(given, False, *q)
    kernels.dequantize_fp8(*q, 1, 1, back)
    me.assert_same(q[0], data)
    me.assert_same(q[1], scales)
    me.assert_same(back, dense.dequantize_fp8(data, scales))
