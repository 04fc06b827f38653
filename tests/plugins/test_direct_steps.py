"""The matmul and MoE cases, through the steps that otherwise only GPU backends have."""

from pathlib import Path

import numpy as np
import pytest

import unicomm as uc
from jobs import Jobs
from ranks import Pool, Team
from unicomm._conformance.cases import CASES
from unicomm._conformance.moe_layer import check_layer, random_routing

pytestmark = pytest.mark.cpu_only

SIZE = 3
OVERLAP, DIRECT = {"gather_ahead", "scatter_behind"}, {"spread_rows", "collect_rows"}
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
        "mxfp8.matmuls[a]": {"scatter_behind"},
        "mxfp8.matmuls[ab]": {"scatter_behind"},
    }
    for name, steps in run_cases(direct_pool, framework, cases).items():
        assert steps == fewer.get(name, OVERLAP), name


def test_moe(direct_pool, framework):
    cases = [case for case in CASES if case.family == "moe"]
    for name, steps in run_cases(direct_pool, framework, cases).items():
        assert steps == ({"spread_rows"} if name == "moe.dispatch_moves_any_dtype" else DIRECT), (
            name
        )


@pytest.mark.frameworks("torch", "paddle", "mixed")
def test_gradients(direct_pool, framework):
    def gradients(*parts):
        return [case for case in named(*parts) if case.family == "gradients"]

    matmuls = gradients("all_gather_matmul", "matmul_reduce_scatter")
    for name, steps in run_cases(direct_pool, framework, matmuls).items():
        # Each op is the other's backward pass, unless an operand needs no gradient.
        assert steps == OVERLAP if "every_op" in name else steps & OVERLAP, name
    moe = gradients("[moe", "repeated_expert", "gates", "unused_rows", "[expert-3]", "[rank-3]")
    for name, steps in run_cases(direct_pool, framework, moe).items():
        assert steps >= {"spread_rows"} if "gates" in name else steps == DIRECT, name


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
    assert "spread_rows: shm.direct" in uc.explain("moe_dispatch", *args, group=me.group)


@pytest.mark.parametrize("layout", ["expert", "rank"])
def test_padding_to_max_tokens(direct_pool, framework, layout):
    direct_pool.run(fewer_tokens_than_the_limit, Team(framework, SIZE), {"layout": layout})
