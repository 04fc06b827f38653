"""An implementation sees only the options that it declares, and a plugin's kernels may be few."""

from types import SimpleNamespace

import numpy as np
import pytest

import dense
from unicomm._contracts.spec import CPU, FLOAT32
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm._registry.plugins import registry
from unicomm._registry.steps import SCHEMAS, options_of
from unicomm.plugin import Kernels, KernelsLoader, Param, Spec

pytestmark = pytest.mark.cpu_only

GREEDY = """
    import os
    from unicomm.plugin import ANY, Implementation, hookimpl

    UNDERSTANDS = eval(os.environ.get("UNDERSTANDS", "{}"))
    OPS = "all_reduce", "reduce_scatter", "all_gather", "all_gather_matmul", "matmul_reduce_scatter"
    built = []

    def build(call, connection):
        built.append(call.op)
        return call.portable()

    @hookimpl
    def unicomm_implementations():
        return [
            Implementation(op, "shm", "greedy", build, priority=200, understands=UNDERSTANDS)
            for op in OPS
        ]
"""
CALLS = """
    from vendor_plugin import built
    x, seen = np.ones((2, 130), np.float32), {}
    pairs = {"mxfp8": uc.mxfp8_quantize(x), "fp8": uc.fp8_quantize(x)}

    def note(name, op, /, *args, **options):
        built.clear()
        getattr(uc, op)(*args, **options)
        reason = uc.explain(op, *args, **options).declined.get("shm.greedy")
        seen.setdefault(name, []).append([list(built), reason])

    note("plain", "all_reduce", x)
    note("plain", "all_gather", x, dim=1)
    note("plain", "all_gather_matmul", x, x, trans_b=True)
    note("max", "all_reduce", x, op="max")
    for quant in ("mxfp8", "mxfp8_ceil", "fp8", "fp8_pow2"):
        note(quant, "all_reduce", x, quant=quant)
        note(quant, "reduce_scatter", x, quant=quant)
    for name, q in pairs.items():
        note(name, "all_gather", q)
    note("fp8", "all_gather_matmul", pairs["fp8"], pairs["mxfp8"], trans_b=True)
    note("as b", "matmul_reduce_scatter", x, pairs["fp8"], trans_b=True)
    for op in ("all_gather_matmul", "matmul_reduce_scatter"):
        note("trans_a", op, x[None], x, trans_a=True)
        note("trans_a", op, pairs["mxfp8"], x, trans_a=True)
        note("trans_a", op, x, pairs["mxfp8"], trans_a=True)
    report(uc.init().rank, seen)
"""


def reasons(calls):
    return [reason and reason.removeprefix("it does not take ") for _, reason in calls]


def test_an_implementation_that_declares_nothing_gets_the_plain_calls_and_steps(jobs):
    for seen in jobs.ranks(2, CALLS, PYTHONPATH=jobs.plugin(GREEDY)):
        assert all(built and reason is None for built, reason in seen["plain"])
        assert reasons(seen["max"]) == ["op='max'"]
        assert reasons(seen["mxfp8"]) == ["quant='mxfp8'"] * 2 + ["format='MXFP8'"]
        assert reasons(seen["fp8"]) == ["quant='fp8'"] * 2 + ["format='FP8'"] * 2
        assert not any(built for name in ("mxfp8", "fp8") for built, _ in seen[name])
        # The product is plain, so its step is one that the plugin knows.
        assert seen["as b"] == [[["reduce_scatter"], "it does not take format='FP8'"]]
        assert set(reasons(seen["trans_a"])) == {"token_major=True"}


def test_an_implementation_gets_the_values_that_it_declares(jobs):
    understands = '{"quant": ["fp8"], "format": ANY, "token_major": [True]}'
    for seen in jobs.ranks(2, CALLS, UNDERSTANDS=understands, PYTHONPATH=jobs.plugin(GREEDY)):
        for name in ("plain", "fp8", "as b", "trans_a"):
            assert all(built and reason is None for built, reason in seen[name])
        assert reasons(seen["fp8_pow2"]) == ["quant='fp8_pow2'"] * 2


def test_an_implementation_that_differs_between_ranks_is_used_by_none(jobs):
    def each(rank):
        return {"UNDERSTANDS": ['{"op": ["max"]}', "{}"][rank]}

    for rank, seen in enumerate(jobs.ranks(2, CALLS, each=each, PYTHONPATH=jobs.plugin(GREEDY))):
        assert seen["max"] == [[[], f"it understands other options on rank {1 - rank}"]]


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
    ("op", "inputs", "params", "options"),
    [
        ("moe_dispatch", [MATRIX] * 3, {"num_experts": 4, "align": 1, "zero_fill": True}, {}),
        ("moe_dispatch", [MATRIX] * 3, {"quant": "fp8", "align": 8}, {"quant": "fp8", "align": 8}),
        ("moe_dispatch", [MATRIX] * 3, {"zero_fill": False}, {"zero_fill": False}),
        ("moe_dispatch", [MATRIX] * 4, {}, {"any_x": True}),
        ("moe_dispatch", [CUBE, MATRIX, MATRIX], {}, {"any_x": True}),
        ("moe_combine", [MATRIX] * 2, {"biased": True}, {"biased": True}),
        ("moe_combine", [CUBE], {}, {"layout": "padded"}),
        ("collect_rows", [MATRIX], {"layout": "rank", "weighted": True}, {"layout": "rank"}),
    ],
)
def test_the_options_of_moe_calls(op, inputs, params, options):
    assert dict(options_of(SimpleNamespace(op=op, inputs=inputs, params=params))) == options


def test_a_new_parameter_is_an_option(monkeypatch):
    monkeypatch.setitem(SCHEMAS["broadcast"], "tree", Param(False))
    call = SimpleNamespace(op="broadcast", params={"src": 1, "tree": True})
    assert dict(options_of(call)) == {"tree": True}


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
