"""Unpatched Megatron-Core trains a small MoE GPT through each of its DeepEP dispatchers.

    pip install ".[cuda]" ./adapters/deep_ep megatron-core==0.21.0    # Python 3.12 or newer
    torchrun --nproc-per-node 2 examples/megatron/train.py

Nothing here names unicomm: Megatron imports `deep_ep`. Each run must give the losses and the
weights of Megatron's own `alltoall` dispatcher on NCCL. The ranks may share one GPU.
"""

import os

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling would take longer than training

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

STEPS, BATCH, LENGTH, VOCABULARY, EXPERTS = 5, 4, 32, 128, 8
DISPATCHERS = {
    "alltoall": {"moe_token_dispatcher_type": "alltoall"},
    "deepep": {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"},
    "deepepv2": {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepepv2"},
}


def join() -> None:
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL lets ranks share a GPU only if each seems to be a host.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())


def build(dispatcher: str) -> DistributedDataParallel:
    torch.manual_seed(dist.get_rank())  # the ranks' experts differ
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=96,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        num_moe_experts=EXPERTS,
        moe_router_topk=2,
        moe_router_dtype="fp32",
        expert_model_parallel_size=dist.get_world_size(),
        **DISPATCHERS[dispatcher],
    )
    layer = get_gpt_layer_local_spec(num_experts=EXPERTS)
    gpt = GPTModel(config, layer, VOCABULARY, LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    model.broadcast_params()
    return model


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def train(dispatcher: str) -> tuple[list[float], dict[str, torch.Tensor]]:
    """This rank's losses, and how far each of its weights has moved."""
    model = build(dispatcher)
    settings = OptimizerConfig(optimizer="sgd", lr=0.2, weight_decay=0.0)
    optimizer = get_megatron_optimizer(settings, [model])
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1)).cuda()
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(LENGTH).repeat(BATCH, 1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    losses, before = [], weights_of(model)
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(tokens, positions, future, labels=labels).mean()
        loss.backward()
        model.finish_grad_sync()
        optimizer.step()
        losses.append(loss.item())
    if dist.get_rank() == 0:
        print(f"{dispatcher:>8}:", *(f"{loss:.5f}" for loss in losses), flush=True)
    return losses, {name: weight - before[name] for name, weight in weights_of(model).items()}


def main() -> None:
    join()
    expected_losses, expected_moves = train("alltoall")
    for dispatcher in ("deepep", "deepepv2"):
        losses, moves = train(dispatcher)
        torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
        for name, move in expected_moves.items():
            if not (moves[name] - move).norm() <= 0.01 * move.norm():
                raise SystemExit(f"{dispatcher} has trained {name} differently")
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
