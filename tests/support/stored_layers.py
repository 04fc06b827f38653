"""The model whose checkpoints are in released/663d920, and the program that stored them.

Its arguments are the framework and a folder. It runs on two ranks, under that framework's launcher.
"""

import importlib
import sys
import zlib

import numpy as np

SHAPES = {
    "0.weight": (9, 4),
    "1.weight": (7, 4),
    "1.bias": (7,),
    "2.weight": (4, 7),
    "2.bias": (4,),
    "3.router.weight": (4, 4),
    **{f"3.experts.{e}.weight": (4, 4) for e in range(4)},
    **{f"3.experts.{e}.bias": (4,) for e in range(4)},
}
#: The dense model's, with a Linear's weight as `[out, in]`.
WEIGHTS = {
    name: (np.arange(np.prod(shape), dtype=np.float32) + zlib.crc32(name.encode()) % 999).reshape(
        shape
    )
    for name, shape in SHAPES.items()
}
#: Adam has made one step of length 0 with the weights as gradients, so its mean is this share.
MEAN_SHARE = 0.1


def model_and_optimizer(framework, group=None):
    library = importlib.import_module(framework)
    nn = importlib.import_module(f"unicomm_{framework}.nn")
    model = library.nn.Sequential(
        nn.VocabParallelEmbedding(9, 4, group=group),
        nn.ColumnParallelLinear(4, 7, group=group),
        nn.RowParallelLinear(7, 4, group=group),
        nn.ExpertParallelMoE(4, 4, 2, lambda: library.nn.Linear(4, 4), group=group),
    )
    if framework == "torch":
        return model, library.optim.Adam(model.parameters(), 0.0)
    return model, library.optimizer.AdamW(0.0, parameters=model.parameters(), weight_decay=0.0)


def resharding_state(framework, model, optimizer):
    if framework == "torch":
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    weights = model.sharded_state_dict()
    return weights | optimizer.sharded_state_dict(weights)


def store(framework, folder):
    library = importlib.import_module(framework)
    nn = importlib.import_module(f"unicomm_{framework}.nn")
    if framework == "torch":
        importlib.import_module("unicomm_torch.c10d")
        library.distributed.init_process_group("unicomm")
        save = importlib.import_module("torch.distributed.checkpoint").save
    else:
        importlib.import_module("unicomm_paddle").install()
        library.distributed.init_parallel_env()
        save = library.distributed.save_state_dict
    model, optimizer = model_and_optimizer(framework)
    nn.load_full_state_dict(model, WEIGHTS)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    place = {
        "checkpoint_id" if framework == "torch" else "path": f"{folder}/resharding.{framework}"
    }
    save(resharding_state(framework, model, optimizer), **place)
    full, rank = nn.full_state_dict(model), library.distributed.get_rank()
    suffix = {"torch": "pt", "paddle": "pdparams"}[framework]
    library.save(model.state_dict(), f"{folder}/layers.{rank}.{suffix}")
    if rank == 0:
        np.savez(f"{folder}/full_state_dict.npz", **full)
    library.distributed.barrier()


if __name__ == "__main__":
    store(*sys.argv[1:])
