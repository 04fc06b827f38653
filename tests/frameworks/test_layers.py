"""The parallel layers against the framework's own dense ones."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import numpy as np
import pytest

import dense_modules as modules
import unicomm as uc
from dense import uneven
from dense_modules import HIDDEN, assert_acts_alike, cut, layers, mlp, new_layers, part, seed

pytestmark = pytest.mark.frameworks("torch", "paddle", "mixed")
alone = pytest.mark.frameworks("torch", "paddle")
BOTH = (False, True)


def arrays(me, module):
    return {name: me.numpy(tensor) for name, tensor in module.state_dict().items()}


def assert_same_gradient(me, parameter, original, axis=None, precision=None, scale=None):
    assert me.kit.needs_grad(parameter) == me.kit.needs_grad(original)
    if not me.kit.needs_grad(original):
        assert parameter.grad is None
        return
    whole = me.numpy(original.grad)
    scale = scale or float(np.abs(whole).max())
    expected, dtype = part(me, whole, axis), whole.dtype.name
    me.assert_close(parameter.grad, expected, dtype, precision=precision, scale=scale)


def assert_linear_gradients(me, layer, dense, precision=None):
    column = isinstance(layer, layers(me).ColumnParallelLinear)
    axis = int(column != (me.framework == "torch"))
    assert_same_gradient(me, layer.weight, dense.weight, axis, precision)
    assert (layer.bias is None) == (dense.bias is None)
    if dense.bias is not None:
        assert_same_gradient(me, layer.bias, dense.bias, 0 if column else None, precision)


def assert_moe_gradients(me, layer, dense, precision=None):
    originals = dict(dense.named_parameters())
    # The router's gradient is a difference of terms as large as the experts' gradients.
    scale = max(float(p.grad.abs().max()) for p in originals.values() if p.grad is not None)
    for name, parameter in layer.named_parameters():
        original = originals[name.replace("router", "gate")]
        assert_same_gradient(me, parameter, original, precision=precision, scale=scale)


def check_mlp(me, dense, parallel, dtype="float32", precision=None):
    x, grad = me.random([2 * me.size, 3, HIDDEN]), me.random([2 * me.size, 3, 5])
    tokens = cut(me, 0 if parallel[0].sequence_parallel else None)
    assert_acts_alike(me, parallel, dense, x, grad, tokens, tokens, dtype, precision)
    for index in (0, 2):
        assert_linear_gradients(me, parallel[index], dense[index], precision)


@pytest.mark.sizes(1, 2, 3)
def test_linear_layers_match_the_dense_one(me):
    nn = layers(me)
    cases = ([2 * me.size], False), ([me.size, 3], True), ([me.size, 0], True)
    combinations = itertools.product(BOTH, BOTH, BOTH, cases, [(12, 24), (7, 11)])
    for column, split, whole, (lead, bias), (inputs, outputs) in combinations:
        dense = modules.linear(me, inputs, outputs, bias, "float64")
        options = {"sequence_parallel": split, "group": me.group}
        tokens, features = cut(me, 0 if split else None), cut(me, None if whole else -1)
        if column:
            layer = nn.ColumnParallelLinear.from_dense(dense, gather_output=whole, **options)
        else:
            layer = nn.RowParallelLinear.from_dense(dense, input_is_parallel=not whole, **options)
        cuts = (tokens, features) if column else (features, tokens)
        x, grad = me.random([*lead, inputs], "float64"), me.random([*lead, outputs], "float64")
        assert layer.weight.is_contiguous()
        assert_acts_alike(me, layer, dense, x, grad, *cuts, "float64")
        assert_linear_gradients(me, layer, dense)


@pytest.mark.sizes(3)
def test_an_mlp_accumulates_gradients_and_keeps_parameters_frozen(me):
    for split, frozen in itertools.product(BOTH, [(), (0, 3), (1, 2), (0, 1, 2, 3)]):
        dense, parallel = mlp(me, split, frozen=frozen)
        check_mlp(me, dense, parallel)
        check_mlp(me, dense, parallel)


@pytest.mark.sizes(2)
def test_inputs_need_no_gradient(me):
    for split in BOTH:
        dense, parallel = mlp(me, split, frozen=(0, 1))
        x, tokens = me.random([4, HIDDEN]), cut(me, 0 if split else None)
        dense(me.tensor(x)).square().sum().backward()
        parallel(me.tensor(tokens(x))).square().sum().backward()
        assert_linear_gradients(me, parallel[2], dense[2])


@alone
@pytest.mark.sizes(2)
def test_a_block_under_recomputation_with_results_changed_in_place(me):
    def block(up, down, moe, x):
        y = down(up(x).tanh())
        y.add_(x)
        return moe(y).add_(x)

    nn = layers(me)
    for split, reentrant in itertools.product(BOTH, BOTH):
        up, down = modules.linear(me, HIDDEN, 8), modules.linear(me, 8, HIDDEN, bias=False)
        dense_moe, options = modules.moe(me, 4, 2), {"sequence_parallel": split, "group": me.group}
        column = nn.ColumnParallelLinear.from_dense(up, **options)
        row = nn.RowParallelLinear.from_dense(down, **options)
        moe = nn.ExpertParallelMoE.from_dense(dense_moe, **options)
        parallel = functools.partial(block, column, row, moe)
        recomputed = functools.partial(me.kit.recompute, parallel, reentrant=reentrant)
        x, grad = me.random([4, HIDDEN]), me.random([4, HIDDEN])
        dense, tokens = functools.partial(block, up, down, dense_moe), cut(me, 0 if split else None)
        assert_acts_alike(me, recomputed, dense, x, grad, tokens, tokens)
        assert_linear_gradients(me, column, up)
        assert_moe_gradients(me, moe, dense_moe)


def test_moe_matches_the_dense_one(me):
    experts = max(4, 2 * me.size)  # on three ranks, the router's weight is square
    for split, normalize, lead in itertools.product(BOTH, BOTH, ([], [3])):
        # With `lead`, no token goes to rank 0's experts; without, none to the last expert.
        dense = modules.moe(me, experts, 2, normalize, (0, 1) if lead else (experts - 1,))
        layer = layers(me).ExpertParallelMoE.from_dense(
            dense, sequence_parallel=split, group=me.group
        )
        assert len(layer.experts) == experts // me.size
        sizes = uneven(me.size)
        for length in [sum(sizes)] if split else [7, 1, 0]:
            x, grad = (me.random([length, *lead, HIDDEN]) for _ in range(2))
            tokens = cut(me, 0 if split else None, sizes=sizes)
            assert_acts_alike(me, layer, dense, x, grad, tokens, tokens)
            assert_moe_gradients(me, layer, dense)


@pytest.mark.sizes(3)
def test_experts_that_do_not_divide(me):
    for split, (experts, counts) in itertools.product(BOTH, [(4, [2, 1, 1]), (8, [3, 3, 2])]):
        dense = modules.moe(me, experts, 3)
        layer = layers(me).ExpertParallelMoE.from_dense(
            dense, sequence_parallel=split, group=me.group
        )
        first = sum(counts[: me.rank])
        assert [*layer.experts.keys()] == [str(first + e) for e in range(counts[me.rank])]
        x, grad = me.random([30, HIDDEN]), me.random([30, HIDDEN])
        tokens = cut(me, 0 if split else None)
        assert_acts_alike(me, layer, dense, x, grad, tokens, tokens)
        assert_moe_gradients(me, layer, dense)


@alone
@pytest.mark.sizes(2)
def test_an_expert_may_change_its_input_in_place(me):
    class Doubling(modules.module_class(me)):
        def forward(self, x):
            return x.add_(x) if self.in_place else x + x

    dense, double = modules.moe(me, 4, 2), Doubling()
    for number, expert in enumerate([*dense.experts]):
        dense.experts[number] = me.kit.module.nn.Sequential(double, expert)
    double.in_place = True
    layer = layers(me).ExpertParallelMoE.from_dense(dense, group=me.group)
    double.in_place = False
    x, grad = me.random([8, HIDDEN]), me.random([8, HIDDEN])
    assert_acts_alike(me, layer, dense, x, grad, cut(me, 0), cut(me, 0))
    assert_moe_gradients(me, layer, dense)


@pytest.mark.sizes(2)
def test_moe_keeps_parameters_frozen(me):
    for split, frozen in itertools.product(BOTH, ("gate", "gate.weight", "experts", "experts.1")):
        dense = modules.moe(me, 4, 2, shunned=[2])
        for name, parameter in dense.named_parameters():
            parameter.requires_grad = not name.startswith(frozen)
        layer = layers(me).ExpertParallelMoE.from_dense(
            dense, sequence_parallel=split, group=me.group
        )
        x, tokens = me.random([3, HIDDEN]), cut(me, 0 if split else None, sizes=uneven(2))
        dense(me.tensor(x)).square().sum().backward()
        layer(me.tensor(tokens(x))).square().sum().backward()
        assert_moe_gradients(me, layer, dense)


@pytest.mark.sizes(2)
def test_moe_takes_another_routing_rule(me):
    class LastExpert(layers(me).ExpertParallelMoE):
        def route(self, logits):
            return me.tensor(np.full((len(logits), 1), 3)), logits[:, 3:]

    dense, x = modules.moe(me, 4, 1), me.mine(me.each([5, HIDDEN]))
    expected = dense.experts[3](x) * dense.gate(x)[:, 3:]
    me.assert_close(LastExpert.from_dense(dense, group=me.group)(x), me.numpy(expected))


@alone
@pytest.mark.sizes(3)
def test_a_balancing_loss_has_the_dense_gradient_under_every_convention(me):
    softmax = me.kit.module.nn.functional.softmax

    class Balanced(layers(me).ExpertParallelMoE):
        def route(self, logits):
            self.load = softmax(logits, -1).sum(0)
            return super().route(logits)

    for split, mean in [(False, None), (False, True), (True, False), (True, True)]:
        dense, array = modules.moe(me, 4, 2), me.random([6, HIDDEN])
        x, tokens = me.tensor(array, grad=True), cut(me, 0 if split else None)
        (dense(x).square().sum() + softmax(dense.gate(x), -1).sum(0).square().sum()).backward()

        layer = Balanced.from_dense(dense, sequence_parallel=split, mean=mean, group=me.group)
        loss = layer(mine := me.tensor(tokens(array), grad=True)).square().sum()
        if split:  # the ranks' losses add up to the dense one, or have it as their mean
            loss += uc.all_reduce(layer.load, group=me.group).square().sum() / me.size
        else:
            loss += layer.load.square().sum()
        factor = me.size if split and mean else 1
        (loss * factor).backward()
        assert_moe_gradients(me, layer, dense)
        me.assert_close(mine.grad / factor, tokens(me.numpy(x.grad)), scale=30)


@alone
@pytest.mark.sizes(2)
def test_low_rank_adapters_that_are_divided_like_their_base(me):
    class Adapted(modules.module_class(me)):
        def __init__(self, base, a, b):
            super().__init__()
            self.base, self.a, self.b = base, a, b

        def forward(self, x):
            return self.base(x) + self.b(self.a(x))

    def adapted(inputs, outputs):
        base = modules.linear(me, inputs, outputs)
        for parameter in base.parameters():
            parameter.requires_grad = False
        return Adapted(
            base, modules.linear(me, inputs, 3, False), modules.linear(me, 3, outputs, False)
        )

    column = functools.partial(layers(me).ColumnParallelLinear.from_dense, group=me.group)
    row = functools.partial(layers(me).RowParallelLinear.from_dense, group=me.group)
    for split in BOTH:
        up, down, sp = adapted(HIDDEN, 7), adapted(7, 5), {"sequence_parallel": split}
        model = modules.sequence(
            me,
            Adapted(column(up.base, **sp), column(up.a, gather_output=True, **sp), column(up.b)),
            Adapted(row(down.base, **sp), row(down.a), row(down.b, input_is_parallel=False, **sp)),
        )
        x, grad, tokens = me.random([4, HIDDEN]), me.random([4, 5]), cut(me, 0 if split else None)
        assert_acts_alike(me, model, modules.sequence(me, up, down), x, grad, tokens, tokens)
        for found, dense in ((model[0], up), (model[2], down)):
            for name in ("base", "a", "b"):
                assert_linear_gradients(me, getattr(found, name), getattr(dense, name))


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_autocast(me):
    for split in BOTH:
        dense, parallel = mlp(me, split)
        dense_moe = modules.moe(me, 2, 2)  # with a choice, rounding could change it
        moe = layers(me).ExpertParallelMoE.from_dense(
            dense_moe, sequence_parallel=split, group=me.group
        )
        autocast = me.kit.module.autocast(me.device, me.kit.dtype("bfloat16"))
        for module in (parallel, moe):
            module.forward = autocast(module.forward)
        check_mlp(me, dense, parallel, "bfloat16", "bfloat16")
        x, grad, tokens = (
            me.random([8, HIDDEN]),
            me.random([8, HIDDEN]),
            cut(me, 0 if split else None),
        )
        assert_acts_alike(me, moe, dense_moe, x, grad, tokens, tokens, "bfloat16", "bfloat16")
        assert_moe_gradients(me, moe, dense_moe, "bfloat16")


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_linear_layers_compile_into_one_graph(me):
    for split in BOTH:
        dense, parallel = mlp(me, split)
        parallel.forward = me.kit.module.compile(
            parallel.forward, fullgraph=True, backend="aot_eager"
        )
        check_mlp(me, dense, parallel)


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_second_derivatives(me):
    def penalize(model, x):
        x = me.tensor(x, grad=True)
        (slope,) = me.kit.module.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad

    nn = layers(me)
    for split, whole in itertools.product(BOTH, BOTH):
        up, down = modules.linear(me, HIDDEN, 7), modules.linear(me, 7, HIDDEN)
        dense_moe, options = modules.moe(me, 3, 2), {"sequence_parallel": split, "group": me.group}
        column = nn.ColumnParallelLinear.from_dense(up, gather_output=whole, **options)
        row = nn.RowParallelLinear.from_dense(down, input_is_parallel=not whole, **options)
        moe = nn.ExpertParallelMoE.from_dense(dense_moe, **options)
        x, tokens = me.random([4, HIDDEN]), cut(me, 0 if split else None)
        expected = me.numpy(penalize(modules.sequence(me, up, down, dense_moe), x))
        found = penalize(modules.sequence(me, column, row, moe), tokens(x))
        me.assert_close(found, tokens(expected), scale=10 * np.abs(expected).max())
        assert_linear_gradients(me, column, up)
        assert_linear_gradients(me, row, down)
        assert_moe_gradients(me, moe, dense_moe)


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
def test_fused_layers_follow_paddles_amp(me):
    paddle, (dense, parallel) = me.kit.module, mlp(me, True)
    x, grad = me.random([4, HIDDEN]), me.random([4, 12])
    with contextlib.ExitStack() as amp:  # on a CPU, Paddle refuses to turn it on
        amp.enter_context(mock.patch.object(paddle, "is_autocast_enabled", return_value=True))
        amp.enter_context(mock.patch.object(paddle, "get_autocast_dtype", return_value="bfloat16"))
        cuts = cut(me, 0), cut(me, -1)
        assert_acts_alike(me, parallel[0], dense[0], x, grad, *cuts, "bfloat16", "bfloat16")
    assert_linear_gradients(me, parallel[0], dense[0], "bfloat16")


@alone
@pytest.mark.sizes(4)
def test_new_weights_differ_between_shards_and_agree_between_replicas(me):
    def distinct(array):
        copies = me.numpy(uc.all_gather(me.tensor(array[None]), group=me.group))
        return [[np.array_equal(a, b) for a in copies].index(True) for b in copies]

    with me.group.split(me.rank // 2) as pair:
        for number in (7, 7 + me.rank % 2):  # the ranks of a group need not be seeded alike
            seed(me, number)
            state, again = arrays(me, new_layers(me, pair)), arrays(me, new_layers(me, pair))
            first, second = (f"2.experts.{2 * pair.rank + e}.weight" for e in range(2))
            for name in ("0.weight", "0.bias", "1.weight", first, second):
                assert distinct(state[name]) == [0, 1, 0, 1], name
            for name in ("1.bias", "2.router.weight"):
                assert distinct(state[name]) == [0, 0, 0, 0], name
            assert not np.array_equal(state[first], state[second])
            assert not np.array_equal(state["0.weight"], again["0.weight"])
            after = distinct(me.numpy(me.kit.module.rand([4], device=me.device)))
            assert after == [0, 0, 0, 0] or any(distinct(np.array([number])))
    assert 0.049 < np.abs(state["1.weight"]).max() <= 400**-0.5  # of the whole layer's inputs


@alone
@pytest.mark.sizes(2)
def test_dtypes_state_dicts_and_copies(me):
    for dtype in ("bfloat16", me.kit.dtype("float64")):
        found = {tensor.dtype for tensor in new_layers(me, me.group, dtype=dtype).parameters()}
        assert found == {me.kit.dtype("bfloat16") if isinstance(dtype, str) else dtype}
    model, other = new_layers(me, me.group), new_layers(me, me.group)
    experts = [f"2.experts.{2 * me.rank + e}" for e in range(2)]
    names = [f"{module}.{name}" for module in ("0", "1", *experts) for name in ("weight", "bias")]
    assert {*model.state_dict()} == {*names, "2.router.weight"}
    if me.framework == "paddle":  # its optimizers file their state by name
        assert len({parameter.name for parameter in model.parameters()}) == len(names) + 1
    assert "in_features=400, out_features=6" in repr(model)

    x, twin = me.mine(me.each([3, HIDDEN])), copy.deepcopy(model)
    y = me.numpy(model(x))
    assert not np.allclose(me.numpy(other(x)), y)
    modules.load(me, other, model.state_dict())
    me.assert_close(other(x), y)
    twin(x).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    if me.framework == "torch":
        for parameter in twin.parameters():  # torch.optim takes seconds to import
            parameter.data -= parameter.grad
    else:
        me.kit.module.optimizer.Adam(0.1, parameters=twin.parameters()).step()
    before, after = arrays(me, model), arrays(me, twin)
    assert not any(np.array_equal(before[name], after[name]) for name in names[:4])
    me.assert_close(model(x), y)


@alone
@pytest.mark.sizes(1)
def test_from_dense_copies_and_draws_nothing(me):
    dense = modules.linear(me, 4, 4)
    dense.eval()
    seed(me, 1)
    layer = layers(me).RowParallelLinear.from_dense(dense, group=me.group)
    drawn = me.kit.module.rand([3]).tolist()
    seed(me, 1)
    assert drawn == me.kit.module.rand([3]).tolist()
    assert not layer.training
    before = arrays(me, dense)
    layer.reset_parameters()
    for name, array in arrays(me, layer).items():
        me.assert_same(dense.state_dict()[name], before[name])
        assert not np.array_equal(array, before[name])


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_layer_can_start_on_the_meta_device(me):
    with me.kit.module.device("meta"):
        moe = layers(me).ExpertParallelMoE(
            8, 4, 2, lambda: me.kit.module.nn.Linear(8, 8), group=me.group
        )
    seed(me, 0)
    moe.to_empty(device=me.device).reset_parameters()
    weights = layers(me).full_state_dict(moe)
    assert len({weights[f"experts.{number}.weight"].tobytes() for number in range(4)}) == 4
    assert all(0 < np.abs(array).max() <= 8**-0.5 for array in weights.values())
    me.assert_same(uc.broadcast(moe.router.weight, group=me.group), weights["router.weight"])

    layer = layers(me).RowParallelLinear(8, 3, group=me.group, device="meta")
    assert layer.weight.is_meta
    layer.to_empty(device=me.device).reset_parameters()
    assert 0 < np.abs(me.numpy(layer.weight)).max() <= 8**-0.5
    me.assert_same(uc.broadcast(layer.bias, group=me.group), me.numpy(layer.bias))


@alone
@pytest.mark.sizes(2)
def test_seeds_that_repeat_the_experts_or_part_the_whole_parameters_are_refused(me):
    def initialize(parameter):
        if me.framework == "torch":
            parameter.data.normal_()
        else:
            me.kit.module.nn.initializer.KaimingUniform()(parameter)

    x = me.mine(me.each([2, HIDDEN]))
    for same_seed, chosen, problem in [
        (True, "2.experts", "ExpertParallelMoE: every rank holds the same values"),
        (False, "1.bias", "RowParallelLinear: the ranks disagree"),
        (False, "2.router", "ExpertParallelMoE: the ranks disagree"),
    ]:
        for is_wrong in BOTH:
            model = new_layers(me, me.group)
            seed(me, 0 if same_seed == is_wrong else me.rank)
            for name, parameter in model.named_parameters():
                if name.startswith(chosen):
                    initialize(parameter)
            if not is_wrong:
                model(x)
                continue
            for _ in range(2):
                with pytest.raises(RuntimeError, match=f"{problem}.*load_full_state_dict"):
                    model(x)


@alone
@pytest.mark.sizes(2)
def test_one_ranks_state_on_all_is_refused_but_a_dense_layer_may_repeat_itself(me):
    nn, dense, x = layers(me), modules.linear(me, HIDDEN, 8), me.tensor(me.random([2, HIDDEN]))
    state = {name: np.concatenate([a[:4]] * 2) for name, a in nn.full_state_dict(dense).items()}
    nn.load_full_state_dict(dense, state)
    layer = nn.ColumnParallelLinear.from_dense(dense, gather_output=True, group=me.group)
    me.assert_close(layer(x), me.numpy(dense(x)))
    modules.load(me, layer, modules.linear(me, HIDDEN, 4).state_dict())
    with pytest.raises(RuntimeError, match="one rank's checkpoint"):
        layer(x)
    nn.load_full_state_dict(layer, {name: 2 * array for name, array in state.items()})
    me.assert_close(layer(x), 2 * me.numpy(dense(x)))
    modules.load(me, layer, {name: 0 * tensor for name, tensor in layer.state_dict().items()})
    me.assert_close(layer(x), np.zeros((2, 8)))


@pytest.mark.frameworks("torch")
@pytest.mark.sizes(2)
def test_a_compiled_layer_is_verified_too(me):
    layer = layers(me).ColumnParallelLinear(HIDDEN, 8, group=me.group, device=me.device)
    layer.load_state_dict(modules.linear(me, HIDDEN, 4).state_dict())
    with pytest.raises(RuntimeError, match="every rank holds the same values"):
        me.kit.module.compile(layer, backend="eager")(me.tensor(me.random([2, HIDDEN])))


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
def test_paddles_global_initializer_and_lazy_guard(me):
    paddle = me.kit.module
    initializers = paddle.nn.initializer
    initializers.set_global_initializer(initializers.KaimingUniform(), initializers.Constant(3))
    try:
        with paddle.LazyGuard():
            model = new_layers(me, me.group)
    finally:
        initializers.set_global_initializer(None)
    for parameter in model.parameters():
        parameter.initialize()
    model(me.mine(me.each([2, HIDDEN])))
    state = layers(me).full_state_dict(model)
    assert all((array == 3).all() for name, array in state.items() if "bias" in name)
    assert 0.99 < np.abs(state["1.weight"]).max() / (6 / 400) ** 0.5 <= 1  # of all 400 inputs
    assert np.abs(state["2.router.weight"]).max() > HIDDEN**-0.5
    assert len({state[f"2.experts.{number}.weight"].tobytes() for number in range(4)}) == 4


@alone
@pytest.mark.sizes(2)
def test_bad_input(me):
    nn, fw = layers(me), me.kit.module
    column, row, moe = nn.ColumnParallelLinear, nn.RowParallelLinear, nn.ExpertParallelMoE
    shared, short, unsure = (modules.moe(me, 4, 2) for _ in range(3))
    shared.shared_expert, short.gate = modules.linear(me, 2, 2), modules.linear(me, HIDDEN, 6)
    del unsure.top_k

    class Scaled(fw.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for error, text, build, *args in [
        (ValueError, "ColumnParallelLinear: out_features=1 is fewer than the 2", column, 4, 1),
        (ValueError, "in_features=1 is fewer", row.from_dense, fw.nn.Linear(1, 4)),
        (ValueError, "in_features must be at least 1, not 0", row, 0, 4),
        (TypeError, "out_features must be an integer, not 4.0", row, 4, 4.0),
        (TypeError, f"dense must be a {me.framework}.nn.Linear", row.from_dense, Scaled(4, 4)),
        (ValueError, "num_experts=1 is fewer", moe, 4, 1, 1, fw.nn.Tanh),
        (ValueError, "top_k=3 exceeds num_experts=2", moe, 4, 2, 3, fw.nn.Tanh),
        (TypeError, "make_expert must build a module", moe, 4, 2, 1, fw.nn.Tanh()),
        (TypeError, "must have a `router` or `gate`", moe.from_dense, fw.nn.Tanh()),
        (ValueError, "more than a router and experts: shared_expert", moe.from_dense, shared),
        (ValueError, "scores 6 experts, but dense has 4", moe.from_dense, short),
        (TypeError, "top_k must be an integer, not None", moe.from_dense, unsure),
    ]:
        with pytest.raises(error, match=text):
            build(*args, group=me.group)
    layer = row(8, 4, sequence_parallel=True, group=me.group, device=me.device)
    with pytest.raises(ValueError, match=r"RowParallelLinear: x must be \[..., 4\], not \[2, 8\]"):
        layer(me.tensor(me.random([2, 8])))
    with pytest.raises(ValueError, match="divisible"):
        layer(me.tensor(me.random([3, 4])))
    layer = moe(4, 2, 1, fw.nn.Tanh, group=me.group, device=me.device)
    layer.router = Scaled(4, 2)
    with pytest.raises(TypeError, match=f"the router must be a {me.framework}.nn.Linear"):
        layer(me.tensor(me.random([3, 4])))
