"""`call.step` gives parameters their defaults, and checks them."""

from types import SimpleNamespace

import numpy as np
import pytest

import unicomm as uc
from jobs import Jobs
from ranks import Pool, Team
from unicomm.plugin import Region, Route

pytestmark = pytest.mark.cpu_only

#: The op `build` has any function for its portable form, and `shm.acme` runs that when told to.
PLUGIN = """
    from unicomm.plugin import Checked, Implementation, NewOp, Op, Param, hookimpl, run

    class Build(Op):
        name = "build"

        def bind(self, tensors, *values):
            return tensors, values

        def operand_names(self, count, *values):
            return ["x"] * count

        def check(self, site, inputs, shapes, form, by_acme):
            outputs = [inputs[0].like(shape) for shape in shapes]
            return Checked(outputs, {"builder": form, "by_acme": by_acme}, "")

        def result(self, call, outputs):
            return outputs

    def positive(factor, step):
        if factor <= 0:
            raise ValueError(f"factor must be positive, not {factor}")
        return float(factor)

    class Scale(Op):
        name = "scale"
        step_params = {"offset": Param(), "factor": Param(2, positive)}

    def build(tensors, shapes, form, by_acme=False, *, group):
        return run(BUILD, group, (tensors, tuple(shapes), form, by_acme))

    def scale(call):
        def run(inputs, outputs):
            outputs[0][...] = inputs[0] * call.params["factor"] + call.params["offset"]
        return run

    def by_builder(call, connection=None):
        return call.params["builder"](call)

    def negate(call, connection):
        return lambda inputs, outputs: outputs[0].__setitem__(..., -inputs[0])

    def only_if(key):
        return lambda call: None if call.params.get(key) else "it was not asked for"

    BUILD = Build()

    @hookimpl
    def unicomm_ops():
        return [NewOp(BUILD, build, by_builder), NewOp(Scale(), None, scale)]

    @hookimpl
    def unicomm_implementations():
        return [
            Implementation("build", "shm", "acme", by_builder, only_if("by_acme")),
            Implementation("all_reduce", "shm", "negate", negate, only_if("negated"), 200),
            Implementation("acme_negate", "shm", "negate", negate),
        ]
"""
TEAM = Team("numpy", 2)


@pytest.fixture(scope="module")
def plugin_pool(tmp_path_factory):
    site = Jobs(tmp_path_factory.mktemp("steps")).plugin(PLUGIN)
    with Pool(size=TEAM.size, env={"PYTHONPATH": str(site)}) as pool:
        yield pool


def step(me, op, tensors, shapes, /, by_acme=False, **params):
    from vendor_plugin import build

    def form(call):
        return call.step(op, call.inputs, call.outputs, **params)

    return build(tensors, shapes, form, by_acme, group=me.group)


def defaults(me):
    x, (b, bias, weight) = me.each([4, 6]), (me.random(shape) for shape in ([6, 3], [3], [6]))
    mine, rank, total, joined = x[me.rank], me.rank, x[0] + x[1], np.concatenate(x)
    halves = [np.split(each, 2)[rank] for each in x]
    h = total + weight
    normed = h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight
    residual = np.tile(weight, (4, 1))
    shards = np.stack([each.reshape(2, 2, 6)[:, rank] for each in x], 1)
    stats = np.tile(np.float32([0, 1]), (2, 2, 1))
    for op, inputs, expected in (
        ("all_reduce", [mine], [total]),
        ("all_gather", [mine], [joined]),
        ("reduce_scatter", [mine], [np.split(total, 2)[rank]]),
        ("broadcast", [mine], [x[0]]),
        ("all_to_all", [mine], [np.concatenate(halves)]),
        ("swap_batch_vocab", [mine], [np.concatenate(halves, 1)]),
        ("helix_all_to_all", [mine.reshape(2, 2, 6), stats], [shards, stats]),
        ("helix_merge", [mine.reshape(2, 2, 6), stats], [shards.mean(1)]),
        ("all_reduce_rmsnorm", [mine, residual, weight], [normed, h]),
        ("all_gather_matmul", [mine, b, bias], [joined @ b + bias, joined]),
        ("matmul_reduce_scatter", [mine, b], [np.split(total @ b, 2)[rank]]),
    ):
        found = step(me, op, inputs, [each.shape for each in expected])
        for result, reference in zip(found, expected, strict=True):
            me.assert_close(result, reference)


def given_values(me):
    x = me.each([4, 6])
    mine, shape = [x[me.rank]], [(4, 6)]
    me.assert_same(*step(me, "all_reduce", mine, shape, op="max"), np.maximum(*x))
    me.assert_same(*step(me, "all_gather", mine, [(4, 12)], dim=-1), np.concatenate(x, 1))
    share = np.split(x[0] + x[1], [1])[me.rank]
    me.assert_same(*step(me, "reduce_scatter", mine, [share.shape], sizes=[1, 3]), share)
    columns = np.concatenate([np.split(each, 2, 1)[me.rank] for each in x])
    me.assert_same(*step(me, "all_to_all", mine, [(8, 3)], cuts=[(1, 0, None, None)]), columns)
    me.assert_same(*step(me, "scale", mine, shape, offset=1), mine[0] * 2 + 1)


def other_keys_and_steps(me):
    """A plugin may add keys of its own to a step, and offer steps that have no schema."""
    from vendor_plugin import build

    x = me.each([4])
    mine, shape = [x[me.rank]], [(4,)]

    def passing_on(call):
        return call.step("all_reduce", call.inputs, call.outputs, **call.params)

    me.assert_same(*build(mine, shape, passing_on, group=me.group), x[0] + x[1])
    noted = step(me, "all_reduce", mine, shape, op="sum", quant=None, negated=True)
    me.assert_same(*noted, -mine[0])
    me.assert_same(*step(me, "acme_negate", mine, shape, anything=1), -mine[0])


def steps_that_do_not_exist(me):
    from vendor_plugin import build

    x = np.ones(4, np.float32)
    text = "step allreduce, asked for by shm.acme for build: .*no such step.*mean 'all_reduce'"
    with pytest.raises(uc.UnsupportedError, match=text):
        step(me, "allreduce", [x], [(4,)], by_acme=True)
    found = {}

    def asking(call):
        for op in ("all_reduce", "all_gather", "gather_ahead", "absent"):
            outputs = [call.inputs[0].like([8])] if "gather" in op else call.inputs
            found[op] = call.has_step(op, call.inputs, outputs)
        return call.step("all_reduce", call.inputs, call.outputs)

    me.assert_same(*build([x], [(4,)], asking, group=me.group), x * 2)
    assert [op for op in found if found[op]] == ["all_reduce"]


@pytest.mark.parametrize(
    "body", [defaults, given_values, other_keys_and_steps, steps_that_do_not_exist]
)
def test_steps(plugin_pool, body):
    plugin_pool.run(body, TEAM)


def refused(me, op, params, kind, text):
    """In a group of one, as a rank that fails first would hide the other's error."""
    x = np.ones((4, 6), np.float32)
    for by_acme, asker in ((True, "shm.acme"), (False, "the portable form")):
        with me.group.split(me.rank) as alone, pytest.raises(kind) as caught:
            step(SimpleNamespace(group=alone), op, [x] * 3, [x.shape] * 3, by_acme, **params)
        assert str(caught.value).startswith(f"step {op}, asked for by {asker} for build: ")
        assert text in str(caught.value)


WHOLE, STRIDED = (Region(0, 1, 96, 96),), (Region(0, 4, 8, 24),)


@pytest.mark.parametrize(
    ("op", "params", "kind", "text"),
    [
        ("all_reduce", {"op": "mean"}, ValueError, "op must be one of 'sum', 'avg'"),
        ("all_reduce", {"op": "max", "quant": "mxfp8"}, ValueError, "with quant, op must be"),
        ("all_reduce", {"qaunt": None}, TypeError, "'qaunt', only op, quant; did you mean 'quant'"),
        ("broadcast", {"root": 0}, TypeError, "it has no parameter 'root', only src"),
        ("broadcast", {"src": 1}, ValueError, "src=1 is not a rank of a group of 1"),
        ("all_gather", {"format": "FP8"}, ValueError, "format='FP8' does not fit inputs of"),
        ("all_gather", {"dim": 2}, ValueError, "dim=2 is out of range for the output"),
        ("all_gather", {"sizes": [2, 2]}, ValueError, "sizes must hold a length"),
        ("all_gather", {"sizes": [5]}, ValueError, "sizes=[5] overrun dim 0"),
        ("reduce_scatter", {"sizes": [3]}, ValueError, "but the output is float32[4, 6]"),
        ("reduce_scatter", {"dim": "0"}, TypeError, "dim must be an integer"),
        ("exchange", {}, TypeError, "routes must be given"),
        ("exchange", {"routes": Route(0, 0, WHOLE, WHOLE)}, TypeError, "routes[0] must be a Route"),
        ("exchange", {"routes": [Route(0, 3, WHOLE, WHOLE)]}, ValueError, "target=3"),
        ("exchange", {"routes": [Route(0, 0, WHOLE, ())]}, ValueError, "a region for each of"),
        ("exchange_bytes", {"routes": [Route(0, 0, STRIDED, STRIDED)]}, ValueError, "is strided"),
        ("send", {}, TypeError, "peer must be given"),
        ("recv", {"peer": -1}, ValueError, "peer=-1 is not a rank"),
        ("all_to_all", {"cuts": [(0, 0, [3], None)] * 3}, ValueError, "cuts[0].send_sizes=[3]"),
        ("helix_merge", {"cuts": []}, ValueError, "cuts must be a list with one for each"),
        ("all_reduce_rmsnorm", {"eps": -1}, ValueError, "eps must be finite"),
        ("all_gather_matmul", {"form": "plain"}, TypeError, "form must come from"),
        ("all_gather_matmul", {"compute_dtype": "float32"}, TypeError, "compute_dtype must be"),
        ("matmul_reduce_scatter", {"partial": 1}, ValueError, "partial must be a Spec"),
        ("moe_dispatch", {}, TypeError, "num_experts must be given"),
        ("moe_dispatch", {"num_experts": 2, "layout": "row"}, ValueError, "layout must be one of"),
        ("moe_dispatch", {"num_experts": 2, "max_tokens": 3}, ValueError, "than max_tokens=3"),
        ("moe_dispatch", {"num_experts": 2, "align": 0}, ValueError, "align must be 1 or more"),
        ("spread_rows", {"num_experts": 2, "top_k": 1}, TypeError, "room must be given"),
        ("collect_rows", {}, TypeError, "num_experts must be given"),
        ("count_rows", {"num_experts": 2, "top_k": -1}, ValueError, "top_k must be 0 or more"),
        ("scale", {}, TypeError, "offset must be given"),
        ("scale", {"offset": 0, "factor": 0}, ValueError, "factor must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_parameter_is_named_with_its_step_and_who_asked(plugin_pool, op, params, kind, text):
    plugin_pool.run(refused, TEAM, {"op": op, "params": params, "kind": kind, "text": text})
