"""What touches a divided parameter, its gradient or its state gives the dense result or raises."""

import copy
import functools
import gc
import weakref
from unittest import mock

import numpy as np
import pytest

import dense_modules as modules
import unicomm as uc
from dense_modules import HIDDEN, assert_same_model, divided, layers, part, seed
from process_groups import initialized

pytestmark = [pytest.mark.frameworks("torch", "paddle"), pytest.mark.sizes(2)]
torch_only, paddle_only = pytest.mark.frameworks("torch"), pytest.mark.frameworks("paddle")


def refused(way):
    return pytest.raises(RuntimeError, match=f"unicomm layer.*{way}.*locally")


def models(me, slices=True):
    """A dense model and its parallel copy, in which only the experts may be divided."""
    up, down = modules.linear(me, HIDDEN, 7), modules.linear(me, 7, HIDDEN)
    dense = modules.sequence(me, up, down, modules.moe(me, 3, 3))
    model = divided(me, dense, me.group)
    if not slices:
        model[0], model[2] = copy.deepcopy(up), copy.deepcopy(down)
    return dense, model


def backward(me, *models):
    x = me.tensor(me.random([5, HIDDEN]))
    for model in models:
        model(x).square().mean().backward()


def assert_steps_alike(me, make, slices=True):
    pair = dense, model = models(me, slices)
    optimizers = [make([p for p in each.parameters() if p.ndim == 2]) for each in pair]
    for _ in range(2):
        backward(me, *pair)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_model(me, model, dense)


@torch_only
def test_torchs_optimizers(me):
    optim = me.kit.module.optim
    elementwise = {
        **dict.fromkeys((optim.ASGD, optim.Adadelta, optim.Rprop), ()),
        **dict.fromkeys((optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax), (("eps", 0.01),)),
        **dict.fromkeys((optim.NAdam, optim.RAdam, optim.RMSprop), (("eps", 0.01),)),
        optim.SGD: {"momentum": 0.9, "weight_decay": 0.1},
    }
    for kind, options in elementwise.items():
        can_fuse = kind in (optim.Adam, optim.AdamW, optim.SGD)
        for form in [{"foreach": False}, {"foreach": True}, *[{"fused": True}] * can_fuse]:
            assert_steps_alike(me, functools.partial(kind, lr=0.01, **dict(options), **form))
    for make in (optim.Adafactor, functools.partial(optim.Adafactor, foreach=True)):
        assert_steps_alike(me, make, slices=False)
        with refused("AdamW"):
            assert_steps_alike(me, make)
    assert_steps_alike(me, functools.partial(optim.Muon, lr=1e-4), slices=False)
    with refused("AdamW"):
        assert_steps_alike(me, functools.partial(optim.Muon, nesterov=False))
    for slices in (False, True):
        _, model = models(me, slices)
        with refused("AdamW"):
            optim.LBFGS(model.parameters()).step(lambda: backward(me, model) or 1.0)  # noqa: B023


@paddle_only
def test_paddles_optimizers(me):
    paddle = me.kit.module

    def make(kind, **options):
        return lambda parameters: kind(0.01, parameters=parameters, **options)

    optimizers, by_norm = paddle.optimizer, paddle.nn.ClipGradByNorm(0.01)
    assert_steps_alike(me, make(optimizers.SGD, grad_clip=paddle.nn.ClipGradByValue(0.01)))
    for each, way in [
        (make(optimizers.Lamb, epsilon=0.01), "AdamW"),
        (make(optimizers.SGD, grad_clip=by_norm), "ClipGradByGlobalNorm"),
        (lambda them: optimizers.SGD(0.01, [{"params": them, "grad_clip": by_norm}]), "Global"),
    ]:
        assert_steps_alike(me, each, slices=False)
        with refused(way):
            assert_steps_alike(me, each)
    with refused("AdamW"):
        optimizers.LBFGS(parameters=models(me, False)[1].parameters()).step(lambda: 1.0)


@paddle_only
def test_paddles_other_ways_to_step(me):
    paddle = me.kit.module
    sgd, lamb = (
        functools.partial(kind, 0.01) for kind in (paddle.optimizer.SGD, paddle.optimizer.Lamb)
    )
    assert_steps_alike(me, lambda them: paddle.incubate.LookAhead(sgd(parameters=them), k=2))
    with refused("AdamW"):
        assert_steps_alike(me, lambda them: paddle.incubate.LookAhead(lamb(parameters=them)))
    pair = dense, model = models(me)
    backward(me, *pair)

    def step(make, each):
        make(parameters=each.parameters()).apply_gradients([(p, p.grad) for p in each.parameters()])

    with refused("AdamW"):
        step(lamb, model)
    step(sgd, dense), step(sgd, model)
    assert_same_model(me, model, dense)


@paddle_only
def test_a_whole_parameter_may_have_the_name_of_a_divided_one(me):
    paddle, (_, model), whole = me.kit.module, models(me), modules.linear(me, HIDDEN, 3, False)
    whole.weight.name = model[0].weight.name  # as under `unique_name.guard`
    backward(me, whole)
    before, grad = me.numpy(whole.weight).copy(), me.numpy(whole.weight.grad).copy()
    clipper = paddle.nn.ClipGradByGlobalNorm(0.01)
    paddle.optimizer.SGD(100.0, whole.parameters(), grad_clip=clipper).step()
    me.assert_close(whole.weight, before - grad / np.linalg.norm(grad), scale=10)


def test_clipping_only_the_experts_counts_all_of_them(me):
    dense, model = models(me)
    backward(me, dense, model)
    norm = np.sqrt(sum(np.square(me.numpy(p.grad)).sum() for p in dense[4].experts.parameters()))
    me.assert_close(layers(me).clip_grad_norm_(model[4].experts, 1), norm, scale=10 * norm)
    with pytest.raises(ValueError, match="one rank's experts"):
        layers(me).full_state_dict(model[4].experts)


@torch_only
def test_a_renamed_slice_does_not_pass_for_a_whole_parameter(me):
    from torch.nn.utils import parametrize, prune

    nn, tanh = layers(me), me.kit.module.nn.Tanh()
    for change in (prune.identity, lambda *at: parametrize.register_parametrization(*at, tanh)):
        stacked = nn.GatedExperts(HIDDEN, 3, 2, group=me.group, device=me.device)
        for layer, name in [
            (stacked, "down"),
            *((models(me)[1][0], n) for n in ("weight", "bias")),
        ]:
            change(layer, name)
            for tool in (nn.full_state_dict, functools.partial(nn.clip_grad_norm_, max_norm=1)):
                with pytest.raises(TypeError, match=f"its {name} is computed"):
                    tool(layer)


@torch_only
def test_a_slice_may_be_compared_cast_and_wrapped_again(me):
    torch, (dense, model) = me.kit.module, models(me)
    for use in (
        lambda t: torch.max(t, -t, out=torch.empty_like(t)),
        lambda t: t.min(other=t.arctan()),
        lambda t: (9 * t).int(),
        lambda t: t.greater(0).long(),
    ):
        found = use(model[0].weight.detach())
        me.assert_close(found.float(), part(me, me.numpy(use(dense[0].weight.detach()).float()), 0))
        for reduce in (torch.max, lambda t: t.min(0)):
            with refused("full_state_dict"):
                reduce(found)
    model[0].weight = torch.nn.Parameter(former := model[0].weight)
    backward(me, dense, model)
    assert former.grad is None
    me.assert_close(model[0].weight.grad, part(me, me.numpy(dense[0].weight.grad), 0))


def test_the_frameworks_clipping_by_norm_is_refused_and_by_value_is_right(me):
    utils = me.kit.module.nn.utils
    for slices in (False, True):
        dense, model = models(me, slices)
        backward(me, dense, model)
        with refused("clip_grad_norm_"):
            utils.clip_grad_norm_(model.parameters(), 0.01)
        for each in (dense, model):
            utils.clip_grad_value_(each.parameters(), 0.01)
    me.assert_close(model[0].bias.grad, part(me, me.numpy(dense[0].bias.grad), 0))
    with layers(me).locally():
        norm = utils.clip_grad_norm_([model[0].bias], np.inf)
    me.assert_close(norm, np.linalg.norm(me.numpy(model[0].bias.grad)))


def test_an_overflow_on_one_rank_makes_every_scaler_skip_the_step(me):
    fw = me.kit.module

    def make_scaler():
        if me.framework == "torch":
            return fw.amp.GradScaler(me.device, 4.0)
        tracer = mock.Mock()  # on a CPU, Paddle turns it off
        with mock.patch("paddle.amp.grad_scaler._dygraph_tracer", return_value=tracer):
            scaler = fw.amp.GradScaler(init_loss_scaling=4.0)
        scaler._scale = scaler._scale.reshape([])  # for its `float`, which a new NumPy refuses
        return scaler

    for slices in (False, True):
        pair = dense, model = models(me, slices)
        x, scales = me.tensor(me.random([5, HIDDEN])), []
        for each in pair:
            if me.framework == "torch":
                optimizer = fw.optim.SGD(each.parameters(), 0.5, fused=slices)
            else:
                optimizer = fw.optimizer.SGD(0.5, each.parameters())
            scaler = make_scaler()
            for overflows in (True, False):
                scaler.scale(each(x).square().mean()).backward()
                if overflows and (each is dense or me.rank == 1):
                    [*each.parameters()][-1].grad.detach().fill_(np.inf)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad() if me.framework == "torch" else optimizer.clear_grad()
            scales.append(scaler._scale.item())
        assert scales == [2, 2]
        assert_same_model(me, model, dense)


def test_an_initialiser_draws_the_dense_layers_values_or_is_refused(me):
    fw, (dense, model) = me.kit.module, models(me)
    if me.framework == "torch":
        init = fw.nn.init
        right = init.kaiming_uniform_, init.normal_, lambda weight: weight.data.uniform_(-2, 1)
        wrong = init.kaiming_normal_, init.xavier_uniform_, init.orthogonal_, init.eye_
    else:
        init, wrong = fw.nn.initializer, ()
        right = init.KaimingNormal(), init.XavierUniform(), init.Orthogonal()
    for initialise in right:
        for each in (dense, model):
            seed(me, 1)
            initialise(each[0].weight), initialise(each[2].weight)
        assert_same_model(me, model, dense)
    for initialise in wrong:
        with refused("load_full_state_dict"):
            initialise(model[2].weight)
    assert_same_model(me, model, dense)


@torch_only
def test_the_mark_follows_gradients_copies_and_new_parameters(me):
    torch, nn, (_, model) = me.kit.module, layers(me), models(me)
    x, seen = me.tensor(me.random([5, HIDDEN])), []
    model[0].weight.register_hook(seen.append)
    (grad,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    master = model[0].weight.detach().clone().double().requires_grad_()
    (master * 2).backward(torch.ones(master.shape, device=me.device))
    moved = copy.deepcopy(model).to("meta").to_empty(device=me.device)
    assigned = copy.deepcopy(model)
    assigned.load_state_dict(assigned.state_dict(), assign=True)
    others = moved[0].weight, assigned[0].weight, model.state_dict()["0.weight"]
    for tensor in (grad, *seen, master.grad, grad.T.flatten(), 2 * grad + 1, *others):
        for use in (torch.linalg.vector_norm, lambda t: t[0], lambda t: t.isfinite().all()):
            with refused("full_state_dict"):
                use(tensor)
    with refused("full_state_dict"):  # a tied head by hand, whose input would lack a gradient
        torch.nn.functional.linear(x, model[0].weight)
    assert type(nn.local(grad)) is torch.Tensor
    assert nn.local(grad).data_ptr() == grad.data_ptr()

    _, model = models(me, slices=False)
    for expert in model[4].experts.values():
        expert.requires_grad_(False).append(modules.linear(me, HIDDEN, HIDDEN))
    backward(me, model)
    with refused("full_state_dict"):
        torch.nn.utils.parameters_to_vector(model.parameters())
    with refused("full_state_dict"):  # data parallelism by hand reduces this next
        torch._utils._flatten_dense_tensors([p.grad for p in model.parameters() if p.requires_grad])
    with refused("full_state_dict"):
        sum(p.grad.norm() ** 2 for p in model.parameters() if p.requires_grad)


def test_exports_of_one_ranks_part_are_refused_and_the_way_on_works(me, tmp_path):
    safetensors = pytest.importorskip(f"safetensors.{me.framework}")
    nn, path = layers(me), str(tmp_path / str(me.rank))
    for slices in (False, True):
        dense, model = models(me, slices)
        with refused("full_state_dict"):
            safetensors.save_file(dict(model.state_dict()), path)
        with refused("full_state_dict"):
            safetensors.save_file(dict(model.state_dict(keep_vars=False)), path)
        if me.framework == "torch":
            with refused("full_state_dict"):
                safetensors.save_file({"w": copy.copy([*model.parameters()][-1])}, path)
        else:
            host = me.kit.module.CPUPlace()  # as `cpu()` does on a GPU
            with refused("full_state_dict"):
                safetensors.save_file({"w": [*model.parameters()][-1]._copy_to(host, True)}, path)
        with nn.locally():
            safetensors.save_file(dict(model.state_dict()), path)
        blank, _ = models(me)
        nn.load_full_state_dict(blank, nn.full_state_dict(model))
        for name, tensor in dense.state_dict().items():
            me.assert_same(blank.state_dict()[name], me.numpy(tensor))


def test_unicomms_own_ops_take_no_part_for_a_copy(me):
    dense, model = models(me)
    backward(me, dense, model)
    bias, expected = model[0].bias, part(me, me.numpy(dense[0].bias.grad), 0)
    with me.group.split(0) as same_ranks, me.group.split(me.rank) as replicas:
        for op in (uc.all_reduce, uc.broadcast):
            with refused("ranks that hold the same part"):
                op(bias.grad, group=same_ranks)
            me.assert_close(
                op(bias.grad.detach(), out=bias.grad.detach(), group=replicas), expected
            )
        first = layers(me).local(bias.grad)[:3]
        me.assert_close(uc.broadcast(first, group=same_ranks), me.numpy(dense[0].bias.grad)[:3])


def test_nor_do_repeated_or_started_calls(me):
    weight = layers(me).ColumnParallelLinear(4, 8, group=me.group, device=me.device).weight
    layers(me).local(weight).sum().backward()
    ones = np.ones(weight.shape, np.float32)
    with me.group.split(0) as group:
        for _ in range(3):
            uc.all_reduce(me.tensor(ones), group=group)
        for way in (uc.all_reduce, functools.partial(uc.start, uc.all_reduce)):
            with refused("ranks that hold the same part"):
                way(weight.grad, group=group)
        with layers(me).locally():
            work = uc.start(uc.all_reduce, weight.grad, group=group)
        me.assert_same(work.wait(), 2 * ones)


@torch_only
def test_peft_adapters_train_and_export(me):
    import peft

    torch, nn = me.kit.module, layers(me)
    config = peft.LoraConfig(r=3, target_modules=["0", "2"], init_lora_weights=False)
    seed(me, 0)
    dense = peft.get_peft_model(modules.mlp(me, False)[0], config)
    model, exported = copy.deepcopy(dense), copy.deepcopy(dense)
    column, row = nn.ColumnParallelLinear.from_dense, nn.RowParallelLinear.from_dense
    for layer, kind, for_a, for_b in [
        (model.base_model.model[0], column, {"gather_output": True}, {}),
        (model.base_model.model[2], row, {}, {"input_is_parallel": False}),
    ]:
        layer.base_layer = kind(layer.base_layer, group=me.group)
        layer.lora_A["default"] = kind(layer.lora_A["default"], group=me.group, **for_a)
        layer.lora_B["default"] = kind(layer.lora_B["default"], group=me.group, **for_b)
    for _ in range(2):
        backward(me, dense, model)
        for each in (dense, model):
            torch.optim.SGD(each.parameters(), 0.01).step()
    with refused("full_state_dict"):
        model.merge_adapter()
    nn.load_full_state_dict(exported, nn.full_state_dict(model))
    x = me.tensor(me.random([2, HIDDEN]))
    me.assert_close(exported.merge_and_unload()(x), me.numpy(dense(x)), scale=30)


@torch_only
def test_torch_distributed_takes_no_part_for_a_copy(me, tmp_path):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.optim import ZeroRedundancyOptimizer

    full = states.StateDictOptions(full_state_dict=True)
    with initialized(me, tmp_path) as (torch, dist):
        for slices in (False, True):
            dense, model = models(me, slices)
            backward(me, model)
            last, optimizer = [*model.parameters()][-2], torch.optim.Adam(model.parameters())
            optimizer.step()
            for call in (
                lambda: dist.all_reduce(last.grad),  # noqa: B023
                lambda: dist.broadcast(last.data, 0),  # noqa: B023
                lambda: functional.all_reduce(last.grad, "sum", dist.group.WORLD),  # noqa: B023
                lambda: ZeroRedundancyOptimizer([last], torch.optim.SGD).step(),  # noqa: B023
                lambda: ZeroRedundancyOptimizer([last], torch.optim.SGD, None, True),  # noqa: B023
            ):
                with refused("ranks that hold the same part"):
                    call()
            with refused("load_full_state_dict"):
                states.get_model_state_dict(model, options=full)
            with refused("load_full_state_dict"):
                states.get_optimizer_state_dict(model, optimizer, options=full)

        dense, model = modules.mlp(me, False)
        everyone = [torch.empty_like(model[0].weight) for _ in range(2)]
        dist.all_gather(everyone, model[0].weight.detach())
        for gathered in (torch.cat(everyone), uc.all_gather(model[0].weight, group=me.group)):
            me.assert_same(gathered, me.numpy(dense[0].weight))


@torch_only
def test_a_compiled_optimizer_and_clipping(me):
    def make(parameters):
        optimizer = me.kit.module.optim.SGD(parameters, 0.1, 0.9, foreach=True)
        optimizer.step = me.kit.module.compile(optimizer.step, backend="aot_eager")
        return optimizer

    assert_steps_alike(me, make)
    clip = me.kit.module.compile(me.kit.module.nn.utils.clip_grad_norm_, backend="eager")
    backward(me, model := models(me, slices=False)[1])
    with refused("clip_grad_norm_"):
        clip([*model.parameters()], 1.0)


def test_from_dense_loses_no_hook_and_no_tie(me):
    nn, fw, options = layers(me), me.kit.module, {"group": me.group}
    column = functools.partial(nn.ColumnParallelLinear.from_dense, gather_output=True, **options)
    for change in (fw.nn.utils.spectral_norm, fw.nn.utils.weight_norm):
        with pytest.raises(ValueError, match="has a hook or a parametrization"):
            column(change(modules.linear(me, 4, 4)))
        with refused(""):
            backward(me, change(column(modules.linear(me, HIDDEN, 4))))

    dense = modules.sequence(me, *(modules.linear(me, HIDDEN, HIDDEN) for _ in range(2)))
    dense[2].weight = dense[0].weight
    first, second = (modules.sequence(me, column(dense[0]), column(dense[2])) for _ in range(2))
    assert first[0].weight is first[2].weight is not second[0].weight is second[2].weight
    backward(me, dense, first)
    axis = int(me.framework == "paddle")
    me.assert_close(first[0].weight.grad, part(me, me.numpy(dense[0].weight.grad), axis))

    dense[0] = column(dense[0])
    with pytest.raises(ValueError, match="divides it differently"):
        nn.RowParallelLinear.from_dense(dense[2], **options)
    with pytest.raises(RuntimeError, match="tied to that of a Linear, which is still whole"):
        backward(me, dense)

    moe = modules.moe(me, 2, 1)
    moe.experts[1][0] = moe.experts[0][0]
    with pytest.raises(ValueError, match="share a trainable parameter"):
        nn.ExpertParallelMoE.from_dense(moe, **options)
    moe.experts = modules.module_class(me)()
    moe.experts.gate_up_proj = fw.nn.Conv1d(2, 2, 2).weight
    with pytest.raises(TypeError, match=r"stacked weights.*GatedExperts"):
        nn.ExpertParallelMoE.from_dense(moe, **options)


def test_from_dense_keeps_tied_biases_routers_and_experts(me):
    nn, options = layers(me), {"group": me.group, "sequence_parallel": False}
    first, second = (modules.linear(me, HIDDEN, HIDDEN) for _ in range(2))
    second.bias = first.bias
    moes = [modules.moe(me, 4, 2) for _ in range(3)]
    moes[1].gate, moes[2].experts = moes[0].gate, moes[0].experts
    dense = modules.sequence(me, first, second, *moes)
    column = functools.partial(nn.ColumnParallelLinear.from_dense, gather_output=True, **options)
    divide = functools.partial(nn.ExpertParallelMoE.from_dense, **options)
    model = modules.sequence(me, column(first), column(second), *map(divide, moes))
    backward(me, dense, model)
    for each in (dense, model):
        if me.framework == "torch":
            me.kit.module.optim.SGD(each.parameters(), 0.5).step()
        else:
            me.kit.module.optimizer.SGD(0.5, each.parameters()).step()
    modules.assert_same_model(me, model, dense)

    with pytest.raises(RuntimeError, match="tied to that of a Linear, which is still whole"):
        backward(me, modules.sequence(me, divide(moes[0]), moes[2]))
    held = divide(moes[0])
    moes[1].experts[3] = moes[0].experts[0]
    with pytest.raises(ValueError, match=f"a {type(held).__name__} that divides it differently"):
        divide(moes[1])
    moes[0].register_forward_pre_hook(lambda module, inputs: None)
    with pytest.raises(ValueError, match="dense has a hook"):
        divide(moes[0])


@pytest.mark.parametrize("kind", ["linear", "moe"])
def test_a_module_in_two_places_stays_one_or_is_refused(me, kind):
    nn, options = layers(me), {"group": me.group, "sequence_parallel": False}
    if kind == "linear":
        shared = modules.linear(me, HIDDEN, HIDDEN)
        divide = functools.partial(
            nn.ColumnParallelLinear.from_dense, gather_output=True, **options
        )
    else:
        shared = modules.moe(me, 4, 2)
        divide = functools.partial(nn.ExpertParallelMoE.from_dense, **options)

    dense = modules.sequence(me, shared, shared)
    model = copy.deepcopy(dense)
    model[0] = divide(model[0])
    with pytest.raises(RuntimeError, match="which is still whole"):
        backward(me, model)
    model[2] = divide(model[2])
    gc.collect()  # the dense module is gone
    with pytest.raises(RuntimeError, match="call from_dense once"):
        backward(me, model)

    model[2] = model[0]
    backward(me, dense, model)
    found, whole = (next(iter(each.parameters())).grad for each in (model, dense))
    axis = int(me.framework == "paddle")
    expected = part(me, me.numpy(whole), axis) if kind == "linear" else me.numpy(whole)
    me.assert_close(found, expected, scale=10)

    student, teacher = divide(shared), divide(shared)
    for parameter in (*teacher.parameters(), *shared.parameters()):
        parameter.requires_grad = False
    backward(me, modules.sequence(me, student, teacher, shared))


def test_experts_that_expect_their_own_tokens_beside_layers_that_share_them(me):
    nn, moe = layers(me), modules.moe(me, 4, 2)
    dense = modules.linear(me, HIDDEN, HIDDEN)
    column = nn.ColumnParallelLinear.from_dense(dense, gather_output=True, group=me.group)
    model = modules.sequence(me, column, nn.ExpertParallelMoE.from_dense(moe, group=me.group))
    with pytest.raises(ValueError, match="If the ranks hold the same tokens"):
        backward(me, model)
    model[2].mean = True
    backward(me, modules.sequence(me, dense, moe), model)
    me.assert_close(model[2].router.weight.grad, me.numpy(moe.gate.weight.grad), scale=10)


def test_the_first_pass_leaves_its_callers_variables_alone(me):
    dense = modules.linear(me, HIDDEN, 4)

    class Trainer:
        def frees(self):
            checkpoint = np.zeros(1)
            reference = weakref.ref(checkpoint)
            backward(me, layers(me).ColumnParallelLinear.from_dense(dense, group=me.group))
            del checkpoint
            return reference() is None

        def keeps(self, rate):
            settings = locals()
            backward(me, layers(me).ColumnParallelLinear.from_dense(dense, group=me.group))
            return settings["rate"]

    assert Trainer().frees()
    assert Trainer().keeps(3) == 3


@paddle_only
def test_a_second_backward_pass_raises(me):
    x, (_, model) = me.tensor(me.random([2, HIDDEN]), grad=True), models(me)
    ids, gates = me.tensor([[0], [1]]), me.tensor(me.random([2, 1]), grad=True)
    for forward in (
        lambda: uc.all_reduce(x * 2, group=me.group),
        lambda: uc.moe_dispatch(x, ids, gates, 2, group=me.group).topk_weights,
        lambda: model(x),
    ):
        loss = forward().sum()
        loss.backward(retain_graph=True)
        with pytest.raises((RuntimeError, OSError), match="only once"):
            loss.backward()
