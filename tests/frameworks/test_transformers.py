"""transformers' MoE models with their experts divided, against one process."""

import pytest

from process_groups import initialized

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.cpu_only, pytest.mark.one_host]

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 12, "head_dim": 8, **BALANCED},
    "mixtral": {"num_local_experts": 4, "hidden_act": "gelu_pytorch_tanh", **BALANCED},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 12,
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim"], 8),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 4),
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, **BALANCED},
}


def tiny(kind):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config)


def check_training(me, folder, kind, **sizes):
    import transformers
    from transformers.distributed import DistributedConfig

    import unicomm_torch.transformers  # noqa: F401

    transformers.logging.disable_progress_bar()
    torch, auto = me.kit.module, transformers.AutoModelForCausalLM
    dense = tiny(kind)
    dense.save_pretrained(own := folder / f"dense{me.rank}")
    steps = [me.tensor(me.rng.integers(0, 32, [sizes.get("fsdp_size", 1), 1, n])) for n in (7, 2)]
    with initialized(me, folder) as (_, dist):
        config = DistributedConfig(ep_implementation="unicomm", **sizes)
        model = auto.from_pretrained(own, distributed_config=config).train()
        optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (model, dense)]
        for batches in steps:
            mine = me.rank // sizes.get("tp_size", 1)
            losses = torch.stack([dense(ids, labels=ids).loss for ids in batches])
            with torch.profiler.profile() as profile:
                loss = model(batches[mine], labels=batches[mine]).loss
            op = "moe_dispatch" if kind == "gpt_oss" else "moe_mlp"
            assert [event.name for event in profile.events()].count(f"unicomm.{op}") == 2
            torch.testing.assert_close(loss, losses[mine], rtol=1e-4, atol=1e-4)
            loss.backward()
            losses.mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for count in (5, 1):  # as in decoding
            with torch.no_grad():
                logits = [m(steps[0][mine, :, :count]).logits for m in (model, dense)]
            torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
        model.save_pretrained(folder / "trained")
        dist.barrier()
    trained = auto.from_pretrained(folder / "trained").state_dict()
    torch.testing.assert_close(trained, dense.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", MODELS)
def test_under_fsdp(me, tmp_path, kind):
    check_training(me, tmp_path, kind, fsdp_size=2, ep_size=2)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_ranks_that_share_a_batch(me, tmp_path, kind):
    check_training(me, tmp_path, kind, tp_size=2, ep_size=2, tp_plan={})


@pytest.mark.sizes(4)
@pytest.mark.parametrize(
    "sizes", [{"fsdp_size": 4, "ep_size": 2}, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}], ids=str
)
def test_experts_over_other_ranks_than_the_batch(me, tmp_path, sizes):
    check_training(me, tmp_path, "mixtral", **sizes)


@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("kind", "way"), [("deepseek_v3", "style"), ("gpt_oss", "style"), ("qwen3_moe", "layer")]
)
def test_the_style_and_the_layer_under_fsdp(me, tmp_path, kind, way):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import parallelize_module

    from unicomm_torch import nn
    from unicomm_torch.parallel import ExpertParallel

    dense, model, batches = tiny(kind), tiny(kind), me.tensor(me.rng.integers(0, 32, [2, 1, 7]))
    with initialized(me, tmp_path) as (torch, _):
        mesh = init_device_mesh("cpu", (2,))
        for layer in model.model.layers:
            if way == "style":
                parallelize_module(layer.mlp.experts, mesh, ExpertParallel())
            else:
                layer.mlp.experts = nn.GatedExperts.from_dense(layer.mlp.experts, group=mesh)
        experts = {p for name, p in model.named_parameters() if ".experts." in name}
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, ignored_params=experts)
        model(batches[me.rank], labels=batches[me.rank]).loss.backward()
        torch.stack([dense(ids, labels=ids).loss for ids in batches]).mean().backward()
        for module in (model, dense):
            torch.optim.SGD(module.parameters(), 0.1, foreach=False).step()
        trained = {name: torch.tensor(array) for name, array in nn.full_state_dict(model).items()}
    torch.testing.assert_close(trained, dense.state_dict(), rtol=1e-4, atol=1e-4)
