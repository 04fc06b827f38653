"""The matmul and MoE cases, through the steps that otherwise only GPU backends have."""

from pathlib import Path

import numpy as np
import pytest

import unicomm as uc
from jobs import Jobs
from ranks import Pool, Team
from unicomm._conformance.cases import CASES
from unicomm._conformance.moe_layer import check_layer, random_routing
from unicomm._contracts.spec import CPU
from unicomm._ops.moe import ids as moe_ids
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm.plugin import Call

pytestmark = pytest.mark.cpu_only

SIZE = 3
OVERLAP, DIRECT = {"gather_ahead", "scatter_behind"}, {"dispatch_rows", "collect_rows"}
PLUGIN = Path(__file__).parents[1] / "support/direct_steps.py"


@pytest.fixture(scope="module")
def direct_pool(tmp_path_factory):
    site = Jobs(tmp_path_factory.mktemp("direct")).plugin(PLUGIN.read_text())
    with Pool(size=SIZE, env={"PYTHONPATH": str(site)}) as pool:
        yield pool


def steps_of(me, case):
    from vendor_plugin import RUNS

    RUNS.clear()
    case.body(me, **case.arguments)
    return {*RUNS}


def run_cases(pool, framework, cases):
    """By case: the steps that it has run on every rank."""
    ran = {}
    for case in cases:
        if framework in case.frameworks:
            print(case.name)  # shown if it fails
            team = Team(framework, case.size_within(SIZE))
            ran[case.name] = set.intersection(*pool.run(steps_of, team, {"case": case}))
    assert ran
    return ran


def named(*parts):
    return [case for case in CASES if any(part in case.name for part in parts)]


def test_matmuls(direct_pool, framework):
    cases = [case for case in CASES if case.family == "matmul"] + named("mxfp8.matmuls")
    fewer = {
        "matmul.empty_operands[0-3-2]": set(),
        "matmul.empty_operands[2-0-3]": {"scatter_behind"},
        "matmul.empty_operands[2-3-0]": {"gather_ahead"},
        "matmul.bias_counts_once": {"scatter_behind"},
        "matmul.return_gathered": {"gather_ahead"},
        "matmul.several_weights[None-None]": {"gather_ahead"},
        "matmul.several_weights[None-fp8]": {"gather_ahead"},
        "matmul.several_weights[mxfp8-None]": set(),
        "matmul.several_weights[fp8-fp8]": set(),
        "matmul.several_weights_of_many_slots": {"gather_ahead"},
        "matmul.weight_gradient[quantised a]": {"scatter_behind"},
        "matmul.weight_gradient[quantised]": {"scatter_behind"},
        "matmul.weight_gradient[no tokens]": {"scatter_behind"},
        "mxfp8.matmuls[a]": {"scatter_behind"},
        "mxfp8.matmuls[ab]": {"scatter_behind"},
    }
    for name, steps in run_cases(direct_pool, framework, cases).items():
        assert steps == fewer.get(name, OVERLAP), name


def test_moe(direct_pool, framework):
    cases = [case for case in CASES if case.family == "moe"]
    for name, steps in run_cases(direct_pool, framework, cases).items():
        combines = name != "moe.dispatch_moves_any_dtype"
        assert steps >= (DIRECT if combines else {"dispatch_rows"}), name
        assert "spread_rows" in steps or "payloads" not in name, name


@pytest.mark.frameworks("torch", "numpy")
def test_spares_and_the_whole_layer(direct_pool, framework):
    cases = named("experts.spares_keep", "experts.layer[", "experts.layer_gradients[1-9]")
    cases += named("experts.nearly_even")
    for name, steps in run_cases(direct_pool, framework, cases).items():
        assert steps >= DIRECT, name


@pytest.mark.frameworks("torch", "paddle", "mixed")
def test_gradients(direct_pool, framework):
    def gradients(*parts):
        return [case for case in named(*parts) if case.family == "gradients"]

    matmuls = gradients("all_gather_matmul", "matmul_reduce_scatter")
    for name, steps in run_cases(direct_pool, framework, matmuls).items():
        # Each op is the other's backward pass, unless an operand needs no gradient.
        assert steps == OVERLAP if "every_op" in name else steps & OVERLAP, name
    moe = gradients(
        "moe_options", "[moe", "repeated_expert", "gates", "unused_rows", "[expert-3]", "[rank-3]"
    )
    for name, steps in run_cases(direct_pool, framework, moe).items():
        assert steps >= ({"dispatch_rows"} if "gates" in name else DIRECT | {"spread_rows"}), name


def fewer_tokens_than_the_limit(me, layout):
    from vendor_plugin import RUNS

    for tokens in ([0, 2, 5], [0, 0, 0], [4, 1, 0]):
        for top_k in (0, 2):
            RUNS.clear()
            ids, weights = random_routing(me, tokens, top_k, 6)
            x = [me.random([count, 8]) for count in tokens]
            check_layer(me, x, ids, weights, 6, layout, None, 5)
            assert {*RUNS} == DIRECT
    ids, weights = random_routing(me, [1] * SIZE, 2, 6)
    x = np.ones((1, 8), np.float32)
    args = me.tensor(x), me.mine(ids), me.mine(weights), 6, layout
    assert "dispatch_rows: shm.direct" in uc.explain("moe_dispatch", *args, group=me.group)


@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_padding_to_max_tokens(direct_pool, framework, layout):
    direct_pool.run(fewer_tokens_than_the_limit, Team(framework, SIZE), {"layout": layout})


def a_warm_call_is_one_step(me):
    from vendor_plugin import RUNS

    ids, weights = random_routing(me, [2] * SIZE, 2, 6)
    args = me.tensor(np.ones((2, 8), np.float32)), me.mine(ids), me.mine(weights), 6
    out, asked = me.tensor(np.zeros((2, 8), np.float32)), []
    with pytest.MonkeyPatch.context() as patch, me.group.split(0) as group:
        patch.setattr(moe_ids, "CPU", None)
        patch.setattr(type(kernels_for(framework_of(out), CPU)), "narrow_ids", None)
        step = Call.step
        patch.setattr(Call, "step", lambda *a, **k: asked.append(a[1]) or step(*a, **k))
        for _ in range(3):
            RUNS.clear()
            d = uc.moe_dispatch(*args, max_tokens=4, group=group)
            uc.moe_combine(d.x, d.handle, out=out)
            assert RUNS == {"dispatch_rows": 1, "collect_rows": 1}
            me.assert_same(out, np.float32((ids[me.rank] >= 0).sum(1, keepdims=True).repeat(8, 1)))
    assert [op for op in asked if op != "exchange"] == ["dispatch_rows", "collect_rows"]


def test_a_warm_call_builds_nothing_and_is_one_step(direct_pool, framework):
    direct_pool.run(a_warm_call_is_one_step, Team(framework, SIZE), {})
