"""Every CUDA kernel compiles. This needs NVRTC but no GPU."""

import pytest

from unicomm.plugin import DType

pytestmark = pytest.mark.cpu_only

BUILDS = [
    ("sm_80", DType("float16", 2), 2, 64),
    ("sm_90", DType("bfloat16", 2), 8, 16),
    ("sm_90", DType("float64", 8), 1, 64),
    ("sm_100", DType("float32", 4), 5, 64),
    ("sm_120", DType("bfloat16", 2), 2, 32),
    ("sm_120", DType("int8", 1), 3, 32),
]
FLOAT_MODULES = [
    ("experts", {}, b"activate_backward"),
    ("rmsnorm", {"VECTORS": 1, "CLUSTER": 1}, b"two_shot_plain"),
    ("rmsnorm_backward", {"VECTORS": 2}, b"sum_weight_parts"),
    ("softmax", {}, b"cross_entropy_backward"),
    ("helix", {}, b"helix_merge"),
    ("moe_combine", {}, b"combine"),
    ("moe_combine", {"SHAPE": "8,32,1,7168,0,0,0,0,0,0,0", "SLOT_ID": "i64"}, b"combine"),
    ("moe_combine_decode", {}, b"combine"),
]
QUANTIZING_MODULES = [
    ("moe_dispatch", {"WEIGHS": 1}, b"dispatch"),
    ("moe_dispatch", {"FORMAT": "fp8", "BATCHED": 1}, b"dispatch"),
    ("moe_dispatch_decode", {"FORMAT": "mxfp8"}, b"dispatch"),
]
#: By architecture: variants that take long to compile, and so are built for only one.
VARIANTS = {
    "sm_80": [("quantized", {"FORMAT": "mxfp8", "GATHERS": 0, "DIVISOR": 2}, b"staged_plain")],
    "sm_90": [("rmsnorm", {"VECTORS": 1, "CLUSTER": 4}, b"push_plain")],
    "sm_120": [("quantized", {"FORMAT": "fp8_summand", "GATHERS": 1, "DIVISOR": 1}, b"to_owners")],
}
HALF_MODULES = [("rmsnorm", {"VECTORS": 1, "CLUSTER": 1, "FORMAT": "fp8"}, b"push")]


@pytest.mark.parametrize(("architecture", "dtype", "ranks", "blocks"), BUILDS, ids=str)
def test_modules_compile(architecture, dtype, ranks, blocks, tmp_path, monkeypatch):
    from unicomm_cuda import _layout, _moe_layout
    from unicomm_cuda._compile import compile_module, element_macros

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    macros = {**element_macros(dtype), **_layout.macros(ranks, blocks), **_moe_layout.MACROS}
    for module, more, kernel in [
        *(FLOAT_MODULES if "float" in dtype.name else ()),
        *(QUANTIZING_MODULES if dtype.name in ("float16", "bfloat16", "float32") else ()),
        *(HALF_MODULES if dtype.itemsize == 2 else ()),
        *(VARIANTS.get(architecture, ()) if "float" in dtype.name else ()),
        ("moe_dispatch", {}, b"dispatch"),
        (
            "moe_dispatch_decode",
            {"SHAPE": "8,32,0,1,0,0,0,1,14336,0,0,0,2,1,4,14336,0,0,0,0"},
            b"dispatch",
        ),
        ("moe_gate", {}, b"gate"),
        ("overlap", {"TERMS": ranks}, b"add_terms"),
        ("all_reduce", {}, b"two_shot_plain"),
        ("exchange", {"REDUCES": 0}, b"exchange"),
        ("exchange", {"REDUCES": 1}, b"exchange"),
        ("exchange", {"REDUCES": 0, "CHOSEN": 1}, b"exchange"),
        ("arithmetic", {}, b"reduce"),
        ("routing", {}, b"place_ids"),
        ("spares", {}, b"plan_loans"),
    ]:
        assert b".text." + kernel in compile_module(module, {**macros, **more}, architecture)


def test_an_architecture_that_nvrtc_does_not_know_is_a_reason(tmp_path, monkeypatch):
    from unicomm_cuda._compile import compile_problem

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compile_problem("sm_90") is None
    assert "NVRTC cannot compile empty.cu for sm_990" in compile_problem("sm_990")


def test_an_arena_stays_within_the_memory_budget():
    from unicomm_cuda import _layout

    assert _layout.ARENA_BYTES <= 64 << 20
