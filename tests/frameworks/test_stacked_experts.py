"""`GatedExperts` and the style `ExpertParallel`, against a module that runs every expert."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest

import dense_modules as modules
from dense_modules import HIDDEN, cut, layers, part
from process_groups import initialized

pytestmark = pytest.mark.frameworks("torch", "paddle")
torch_only = pytest.mark.frameworks("torch")


def parameter(me, shape):
    values = me.tensor(me.random(shape) / np.float32(shape[-1] ** 0.5))
    if me.framework == "torch":
        return me.kit.module.nn.Parameter(values)
    made = me.kit.module.create_parameter(shape, "float32")
    made.set_value(values)
    return made


def stacked(
    me, count=4, activation="silu", limit=None, change=lambda experts, x, weights: (x, weights)
):
    fw = me.kit.module

    class Stacked(modules.module_class(me)):
        def forward(self, x, ids, weights):
            y, (x, weights) = 0, change(self, x, weights)
            for expert in range(self.num_experts):
                gate, up = (x @ self.gate_up_proj[expert].T).chunk(2, -1)
                active = self.act_fn(gate) * (up if limit is None else up.clip(-limit, limit))
                share = fw.where(ids == expert, weights, fw.zeros_like(weights)).sum(-1)
                y = y + share.unsqueeze(-1) * (active @ self.down_proj[expert].T)
            return y

    experts = Stacked()
    experts.num_experts, experts.act_fn = count, getattr(fw.nn.functional, activation)
    experts.gate_up_proj = parameter(me, [count, 10, HIDDEN])
    experts.down_proj = parameter(me, [count, HIDDEN, 5])
    return experts


def block(me, experts):
    class Block(modules.module_class(me)):
        def forward(self, x):
            weights, ids = me.kit.module.nn.functional.softmax(self.router(x), -1).topk(2)
            return x + self.experts(x, ids, weights)

    dense = Block()
    dense.router, dense.experts = modules.linear(me, HIDDEN, experts.num_experts), experts
    return dense


def with_gated_experts(me, dense, **options):
    model = copy.deepcopy(dense)
    model.experts = layers(me).GatedExperts.from_dense(dense.experts, group=me.group, **options)
    return model


def styled(dense, mesh, **options):
    from torch.distributed.tensor.parallel import parallelize_module

    from unicomm_torch.parallel import ExpertParallel

    return parallelize_module(copy.deepcopy(dense), mesh, {"experts": ExpertParallel(**options)})


@pytest.mark.sizes(1, 3)
def test_the_layer_equals_the_dense_experts(me):
    nn = layers(me)
    for activation, options, shape in [
        ("silu", {}, [7, HIDDEN]),
        ("gelu", {"spare_experts": 1, "max_tokens": 8, "mean": True}, [2, 4, HIDDEN]),
    ]:
        dense = block(me, stacked(me, 6, activation))
        model = copy.deepcopy(with_gated_experts(me, dense, **options))
        x, grad, tokens = me.random(shape), me.random(shape), cut(me, -2)
        modules.assert_acts_alike(me, model, dense, x, grad, tokens, tokens)
        divisor = me.size if options else 1
        for name, whole in dense.experts.named_parameters():
            found = nn.local(getattr(model.experts, name).grad)
            me.assert_close(found, part(me, me.numpy(whole.grad), 0) / divisor, scale=30)
        state = nn.full_state_dict(model)
        assert state.keys() == dense.state_dict().keys()
        me.assert_same(dense.experts.down_proj, state["experts.down_proj"])


@pytest.mark.sizes(2)
def test_new_experts_do_not_depend_on_the_ranks(me):
    nn, states = layers(me), []
    with me.group.split(me.rank) as alone:
        for group in (me.group, alone):
            modules.seed(me, 1)
            device = None if me.device == "cpu" else me.device
            layer = nn.GatedExperts(HIDDEN, 5, 4, group=group, device=device)
            states.append(nn.full_state_dict(layer))
    np.testing.assert_equal(*states)
    gate_up, down = states[0]["gate_up"], states[0]["down"]
    assert (gate_up.shape, down.shape) == ((4, 10, HIDDEN), (4, HIDDEN, 5))
    assert len(np.unique(gate_up)) == gate_up.size
    assert 0.9 < abs(gate_up).max() * HIDDEN**0.5 <= 1


@pytest.mark.sizes(2)
def test_the_layer_refuses_what_it_would_change(me):
    kind = layers(me).GatedExperts
    biased = stacked(me)
    biased.bias = parameter(me, [4, HIDDEN])
    dropout = me.kit.module.nn.functional.dropout
    dropping = stacked(me, change=lambda self, x, w: (dropout(x, training=self.training), w))
    dropping.eval()
    quantising = stacked(me, change=lambda self, x, w: ((x * 64).round() / 64, w))
    for dense, text in [
        (dropping, "its forward is not that of moe_mlp"),
        (quantising, "its forward is not that of moe_mlp"),
        (stacked(me, limit=7), "its forward is not that of moe_mlp"),
        (stacked(me, activation="relu"), "its activation"),
        (biased, "must hold only .* not .*bias"),
    ]:
        with pytest.raises(TypeError, match=f"GatedExperts: .*{text}.*moe_dispatch"):
            kind.from_dense(dense, group=me.group)
    (hooked := stacked(me)).register_forward_pre_hook(lambda module, inputs: None)
    with pytest.raises(ValueError, match="dense has a hook"):
        kind.from_dense(hooked, group=me.group)
    with pytest.raises(TypeError, match="GatedExperts"):
        layers(me).ExpertParallelMoE.from_dense(block(me, stacked(me)), top_k=2, group=me.group)
    with pytest.raises(ValueError, match="num_experts=3 is not divisible by the 2 ranks"):
        kind(HIDDEN, 5, 3, group=me.group)
    with pytest.raises(ValueError, match="spare_experts must be at least 0, not -1"):
        kind(HIDDEN, 5, 4, spare_experts=-1, group=me.group)
    with pytest.raises(ValueError, match="activation must be one of silu, gelu, gelu_tanh"):
        kind(HIDDEN, 5, 4, activation="relu", group=me.group)


@pytest.mark.sizes(2)
def test_tied_stacks_stay_tied(me):
    dense = modules.sequence(me, block(me, stacked(me)), block(me, stacked(me)))
    dense[2].experts.down_proj = dense[0].experts.down_proj
    model = modules.sequence(me, *(with_gated_experts(me, dense[n]) for n in (0, 2)))
    x, grad, tokens = me.random([4, HIDDEN]), me.random([4, HIDDEN]), cut(me, 0)
    modules.assert_acts_alike(me, model, dense, x, grad, tokens, tokens)
    wanted = part(me, me.numpy(dense[0].experts.down_proj.grad), 0)
    me.assert_close(layers(me).local(model[2].experts.down_proj.grad), wanted, scale=30)


def assert_whole_gradients(me, model, dense, names=None):
    for name, whole in dense.named_parameters():
        if names is None or name.startswith(names):
            grad = model.get_parameter(name).grad
            grad = grad.full_tensor() + 0 if hasattr(grad, "full_tensor") else grad
            me.assert_close(grad, me.numpy(whole.grad), scale=30)


@torch_only
@pytest.mark.sizes(2)
def test_the_style_with_any_stacked_experts(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    with initialized(me, tmp_path) as (torch, _), me.group.split(me.rank) as alone:
        mesh = init_device_mesh(me.device, (2,))
        for kind, own_tokens in itertools.product(("plain", "clamped", "ours"), (True, False)):
            dense = block(me, stacked(me, limit=0.5 if kind == "clamped" else None))
            if kind == "ours":
                dense.experts = layers(me).GatedExperts.from_dense(dense.experts, group=alone)
            model = copy.deepcopy(styled(dense, mesh, sequence_parallel=own_tokens))
            tokens = cut(me, 0 if own_tokens else None)
            for count in (5, 1):  # one token leaves a rank with none
                x, grad = me.random([count, HIDDEN]), me.random([count, HIDDEN])
                with torch.profiler.profile() as profile:
                    modules.assert_acts_alike(me, model, dense, x, grad, tokens, tokens)
                names = {event.name for event in profile.events()}
                assert ("unicomm.moe_dispatch" in names) == (kind == "clamped")
            assert_whole_gradients(me, model, dense, "experts" if own_tokens else None)
            assert model.experts.num_experts == 4
        with pytest.raises(ValueError, match="spare_experts is for experts that moe_mlp can"):
            styled(block(me, stacked(me, limit=0.5)), mesh, spare_experts=1)
        with pytest.raises(ValueError, match="3 experts are not divisible by the 2 ranks"):
            styled(block(me, stacked(me, 3)), mesh)
        dense.experts = modules.linear(me, 4, 4)
        with pytest.raises(TypeError, match="stacked by expert along dim 0"):
            styled(dense, mesh)


@torch_only
@pytest.mark.sizes(2)
def test_the_style_refuses_what_it_would_change(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    with initialized(me, tmp_path):
        mesh, x = init_device_mesh(me.device, (2,)), me.tensor(me.random([3, HIDDEN]))
        for count in (2, 4):
            experts = stacked(me, count, change=lambda self, x, w: (x, w / w.sum(-1, keepdim=True)))
            with pytest.raises(TypeError, match="as when it normalises the weights"):
                styled(block(me, experts), mesh)(x)
        experts.scales = me.tensor(me.random([4]))
        with pytest.raises(TypeError, match="scales has an entry for each expert"):
            styled(block(me, experts), mesh)

        model = styled(block(me, stacked(me)), mesh)
        parallelize_module(model.router, mesh, ColwiseParallel(output_layouts=Replicate()))
        with pytest.raises(ValueError, match="same tokens, pass sequence_parallel=False"):
            model(x)


@torch_only
@pytest.mark.sizes(4)
def test_a_reentrant_checkpoint_whose_result_is_changed_in_place(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils.checkpoint import checkpoint

    with initialized(me, tmp_path) as (torch, _):
        everyone = init_device_mesh(me.device, (4,))
        mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("copies", "ep"))

        class Model(torch.nn.Module):
            def mix(self, x, ids, weights):
                return self.experts(x, ids, weights).add_(x)

            def forward(self, x):
                weights, ids = self.router(x).softmax(-1).topk(2)
                if self.is_reentrant:
                    return checkpoint(self.mix, x, ids, weights, use_reentrant=True)
                return self.mix(x, ids, weights)

        for is_style, is_reentrant, tokens in itertools.product(
            *[(True, False)] * 2, ([3], [2, 3])
        ):
            dense, x = Model(), me.tensor(me.random([4, *tokens, HIDDEN]))
            dense.router, dense.experts = modules.linear(me, HIDDEN, 4), stacked(me)
            dense.is_reentrant = is_reentrant
            model = styled(dense, mesh["ep"]) if is_style else copy.deepcopy(dense)
            if not is_style:
                model.experts = layers(me).GatedExperts.from_dense(dense.experts, group=mesh["ep"])
            fully_shard(model.experts, mesh=mesh["copies"])
            fully_shard(model, mesh=everyone)(x[me.rank]).square().mean().backward()
            dense(x).square().mean().backward()
            assert_whole_gradients(me, model, dense, None if is_style else "router")


@torch_only
@pytest.mark.sizes(2)
def test_styles_under_ddp_look_for_it_once(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.nn.parallel import DistributedDataParallel

    with initialized(me, tmp_path):
        mesh, x = init_device_mesh(me.device, (2,)), me.tensor(me.random([2, 3, HIDDEN]))
        dense = modules.sequence(me, block(me, stacked(me)), block(me, stacked(me)))
        model = modules.sequence(me, styled(dense[0], mesh), styled(dense[2], mesh))
        model(x[me.rank])
        model._ddp_params_and_buffers_to_ignore = [n for n in model.state_dict() if "experts" in n]
        wrapper = DistributedDataParallel(model)
        wrapper(x[me.rank]).square().mean().backward()
        dense(x).square().mean().backward()
        assert_whole_gradients(me, model, dense)
        with mock.patch.object(wrapper, "modules", wraps=wrapper.modules) as walk:
            wrapper(x[me.rank])
        assert not walk.called


@torch_only
@pytest.mark.sizes(2)
def test_both_compile(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    with initialized(me, tmp_path) as (torch, _):
        dense, mesh = block(me, stacked(me)), init_device_mesh(me.device, (2,))
        x, grad, tokens = me.random([4, HIDDEN]), me.random([4, HIDDEN]), cut(me, 0)
        for model in (
            styled(dense, mesh, max_tokens=2),
            with_gated_experts(me, dense, max_tokens=2),
        ):
            compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
            modules.assert_acts_alike(me, compiled, dense, x, grad, tokens, tokens)


@torch_only
@pytest.mark.sizes(4)
def test_under_fsdp_both_get_the_mean_loss_gradient(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with initialized(me, tmp_path) as (torch, _):
        everyone = init_device_mesh(me.device, (4,))
        mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("copies", "ep"))
        for way in ("left out", "copies", "own divisor", "copies left out", "layer"):
            dense, x = block(me, stacked(me)), me.tensor(me.random([4, 3, HIDDEN]))
            if way == "layer":
                model = with_gated_experts(me, dense)
            else:
                model = styled(dense, everyone if way == "left out" else mesh["ep"])
            model(x[me.rank])  # before it can see a wrapper
            if way in ("copies", "own divisor"):
                fully_shard(model.experts, mesh=mesh["copies"])
                if way == "own divisor":
                    model.experts.set_gradient_divide_factor(4)
                    model.experts.set_force_sum_reduction_for_comms(True)
                fully_shard(model, mesh=everyone)
            else:
                fully_shard(model, mesh=everyone, ignored_params={*model.experts.parameters()})
            if way == "copies left out":
                with pytest.raises(ValueError, match="nothing averages their gradients"):
                    model(x[me.rank])
                continue
            model(x[me.rank]).square().mean().backward()
            dense(x).square().mean().backward()
            assert_whole_gradients(me, model, dense, "router" if way == "layer" else None)
            if way == "layer":
                found = layers(me).local(model.experts.down_proj.grad)
                torch.testing.assert_close(found, dense.experts.down_proj.grad[me.rank, None])


@torch_only
@pytest.mark.sizes(2)
def test_the_style_keeps_tied_stacks_or_stops_training(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import parallelize_module

    from unicomm_torch.parallel import ExpertParallel

    dense = modules.sequence(me, block(me, stacked(me)), block(me, stacked(me)))
    dense[2].experts.down_proj = dense[0].experts.down_proj
    x, style = me.tensor(me.random([5, HIDDEN])), ExpertParallel(sequence_parallel=False)
    with initialized(me, tmp_path):
        mesh = init_device_mesh(me.device, (2,))
        both, one = (
            parallelize_module(copy.deepcopy(dense), mesh, {path: style})
            for path in ("*.experts", "0.experts")
        )
        for model in (dense, both):
            model(x).sum().backward()
        found = both[2].experts.down_proj.grad.full_tensor() + 0
        me.assert_close(found, me.numpy(dense[0].experts.down_proj.grad), scale=30)
        with pytest.raises(RuntimeError, match="down_proj was tied to another module's"):
            one(x).sum().backward()
