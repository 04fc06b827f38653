"""Trains a small transformer with Fleet on CPU, in 2 pipeline stages of 2 tensor-parallel ranks.

    python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node 4 examples/fleet/train.py

Apart from `install()`, it is an ordinary Fleet program. Each rank also trains the dense model, and
compares the losses.
"""

import argparse
import math

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as mp

import unicomm_paddle

VOCABULARY, WIDTH, HEAD_WIDTH, LENGTH = 32, 32, 8, 12
BLOCKS, MICROBATCHES, MICROBATCH_SIZE = 2, 4, 4


class Weights:
    """Makes layers whose values depend only on `seed`, whether or not they are parallel."""

    def __init__(self, seed, parallel):
        self._random, self._parallel = np.random.default_rng(seed), parallel

    def embedding(self, *shape):
        kind = mp.VocabParallelEmbedding if self._parallel else nn.Embedding
        return kind(*shape, weight_attr=self._values(shape, split=0))

    def column(self, *shape):
        values = self._values(shape, split=1)
        if not self._parallel:
            return nn.Linear(*shape, values)
        return mp.ColumnParallelLinear(*shape, values, has_bias=True, gather_output=False)

    def row(self, *shape):
        values = self._values(shape, split=0)
        if not self._parallel:
            return nn.Linear(*shape, values)
        return mp.RowParallelLinear(*shape, values, input_is_parallel=True)

    def _values(self, shape, split):
        values = self._random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        if self._parallel:
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            values = np.split(values, group.nranks, split)[group.rank].copy()
        return nn.initializer.Assign(values)


class Embedding(nn.Sequential):
    def __init__(self, seed, parallel):
        super().__init__(Weights(seed, parallel).embedding(VOCABULARY, WIDTH))


class Block(nn.Layer):
    def __init__(self, seed, parallel):
        super().__init__()
        weights = Weights(seed, parallel)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), weights.column(WIDTH, 3 * WIDTH)
        self.mix = weights.row(WIDTH, WIDTH)
        up, down = weights.column(WIDTH, 4 * WIDTH), weights.row(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).reshape([0, 0, -1, 3, HEAD_WIDTH])
        q, k, v = heads.transpose([3, 0, 2, 1, 4]).unbind()
        future = paddle.full([LENGTH, LENGTH], -1e9).triu(1)
        scores = q.matmul(k, transpose_y=True) / math.sqrt(HEAD_WIDTH) + future
        x = x + self.mix((nn.functional.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2))
        return x + self.mlp(x)


class Head(nn.Sequential):
    def __init__(self, seed, parallel):
        super().__init__(nn.LayerNorm(WIDTH), Weights(seed, parallel).column(WIDTH, VOCABULARY))


LAYERS = [Embedding, *[Block] * BLOCKS, Head]


def batch(step):
    """Sequences that count in steps of 1, 2 or 3, and the token that follows each."""
    random, size = np.random.default_rng(step), (MICROBATCHES * MICROBATCH_SIZE, 1)
    first, stride = random.integers(0, VOCABULARY, size), random.integers(1, 4, size)
    tokens = (first + stride * np.arange(LENGTH + 1)) % VOCABULARY
    return [paddle.to_tensor(tokens[:, :-1]), paddle.to_tensor(tokens[:, 1:])]


def optimizer(model):
    clip = nn.ClipGradByGlobalNorm(1.0)
    return paddle.optimizer.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)


def parallel_losses(steps):
    cross_entropy = mp.ParallelCrossEntropy()
    layers = mp.PipelineLayer(
        [mp.LayerDesc(kind, seed, True) for seed, kind in enumerate(LAYERS)],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=lambda logits, labels: cross_entropy(logits, labels).mean(),
    )
    model = fleet.distributed_model(layers)
    update = fleet.distributed_optimizer(optimizer(model))
    for step in range(steps):
        yield model.train_batch(batch(step), update).item()


def dense_losses(steps):
    model = nn.Sequential(*(kind(seed, False) for seed, kind in enumerate(LAYERS)))
    update = optimizer(model)
    for tokens, labels in map(batch, range(steps)):
        loss = nn.functional.cross_entropy(model(tokens), labels)
        loss.backward()
        update.step()
        update.clear_grad()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    if (ranks := paddle.distributed.get_world_size()) != 4:
        parser.error(f"it needs 4 ranks from paddle.distributed.launch, not {ranks}")

    unicomm_paddle.install()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2, "mp_degree": 2}
    strategy.pipeline_configs = {
        "accumulate_steps": MICROBATCHES,
        "micro_batch_size": MICROBATCH_SIZE,
    }
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    mp.model_parallel_random_seed(0)

    print("step  pp 2 x mp 2     dense")
    for step, losses in enumerate(zip(parallel_losses(steps), dense_losses(steps), strict=True), 1):
        print("{:4}  {:11.6f}  {:8.6f}".format(step, *losses), flush=True)
        if not math.isclose(*losses, rel_tol=1e-3):
            raise SystemExit("The losses differ.")
    print("The losses match.")


if __name__ == "__main__":
    main()
