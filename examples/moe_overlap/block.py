"""An MoE block in two microbatches: each one's tokens travel while the other's are computed.

    unicomm run -n 2 examples/moe_overlap/block.py --framework torch

The output and the gradients are checked against the same block on one process.
"""

from __future__ import annotations

import argparse
import importlib
from typing import Any

import numpy as np

import unicomm as uc

Tensor = Any

TOKENS, HIDDEN, TOP_K, EXPERTS_PER_RANK = 32, 16, 2, 2


def overlapped(xp: Any, x: Tensor, ids: Tensor, gates: Tensor, own: Tensor, shared: Tensor) -> Any:
    """`own` holds this rank's experts, and `shared` is an expert that every token visits."""
    halves = slice(0, TOKENS // 2), slice(TOKENS // 2, TOKENS)
    count = EXPERTS_PER_RANK * uc.init().size
    dispatches = [uc.start(uc.moe_dispatch, x[h], ids[h], gates[h], count) for h in halves]
    common = xp.tanh(x @ shared)  # beside the first dispatch
    combines = []
    for dispatch in dispatches:
        d = dispatch.wait()
        y = experts(xp, d, own)  # beside the second dispatch, and then beside the first combine
        combines.append(uc.start(uc.moe_combine, y, d.handle, weights=d.topk_weights))
    return common + xp.concat([combine.wait() for combine in combines])


def experts(xp: Any, d: uc.Dispatched, weights: Tensor) -> Tensor:
    ends = np.cumsum(d.tokens_per_expert.tolist()).tolist()
    spans = enumerate(zip([0, *ends], ends, strict=False))
    return xp.concat([xp.tanh(d.x[first:end] @ weights[e]) for e, (first, end) in spans])


def dense(xp: Any, x: Tensor, shares: Tensor, weights: Tensor, shared: Tensor) -> Tensor:
    """Every expert on every token. `shares` is `[tokens, experts]`, and 0 for those not chosen."""
    terms = (xp.tanh(x @ weights[e]) * shares[:, e : e + 1] for e in range(len(weights)))
    return sum(terms, xp.tanh(x @ shared))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--framework", choices=["torch", "paddle"], default="torch")
    name = parser.parse_args().framework
    xp, world = importlib.import_module(name), uc.init()

    def tensor(array: Any, trainable: bool = False) -> Tensor:
        if name == "torch":
            return xp.tensor(array, requires_grad=trainable)
        return xp.to_tensor(array, stop_gradient=not trainable)

    # Every rank draws the whole problem, and takes its own tokens and experts from it.
    rng, tokens, count = (
        np.random.default_rng(0),
        TOKENS * world.size,
        EXPERTS_PER_RANK * world.size,
    )
    x, gates = rng.standard_normal((tokens, HIDDEN)), rng.random((tokens, TOP_K), np.float32)
    ids = rng.random((tokens, count)).argsort()[:, :TOP_K]
    shared, *weights = rng.standard_normal((1 + count, HIDDEN, HIDDEN)) / HIDDEN**0.5
    rows = slice(world.rank * TOKENS, (world.rank + 1) * TOKENS)
    own = slice(world.rank * EXPERTS_PER_RANK, (world.rank + 1) * EXPERTS_PER_RANK)

    my_x, my_weights = tensor(x[rows], True), tensor(np.stack(weights[own]), True)
    y = overlapped(xp, my_x, tensor(ids[rows]), tensor(gates[rows]), my_weights, tensor(shared))
    (y * y).sum().backward()

    shares = np.zeros((tokens, count))
    np.put_along_axis(shares, ids, gates, 1)
    all_x, all_weights = tensor(x, True), tensor(np.stack(weights), True)
    all_y = dense(xp, all_x, tensor(shares), all_weights, tensor(shared))
    (all_y * all_y).sum().backward()

    found, expected = (y, my_x.grad, my_weights.grad), (all_y, all_x.grad, all_weights.grad)
    for mine, whole, part in zip(found, expected, (rows, rows, own), strict=True):
        np.testing.assert_allclose(mine.tolist(), whole[part].tolist(), atol=1e-5)
    world.barrier()
    if world.rank == 0:
        print("The output and the gradients match the dense block's.")


if __name__ == "__main__":
    main()
