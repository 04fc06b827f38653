"""Trains a small MoE transformer at TP = 2 x EP = 2, and checks it against one process.

    unicomm run -n 4 examples/moe_transformer/train.py --framework torch

Every rank also trains the whole model alone from the same weights, and compares the loss and its
own part of each gradient at every step.
"""

from __future__ import annotations

import argparse
import sys

import model
import numpy as np
from frameworks import Framework
from layouts import Dense, Parallel

import unicomm as uc

RATE, MOMENTUM = 0.0625, 0.875
# The routing weights travel as float32, which bounds how closely the runs can agree.
TOLERANCE = 1e-4


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--framework",
        choices=("torch", "paddle", "mixed"),
        default="torch",
        help="mixed: torch on even ranks, Paddle on odd ones",
    )
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    world = uc.init()
    if world.size != 4:
        parser.error(f"it needs 4 ranks, not {world.size}: start it with `unicomm run -n 4`")
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    mixed = options.framework == "mixed"
    fw = Framework(("torch", "paddle")[world.rank % 2] if mixed else options.framework)

    def say(line: str) -> None:
        if world.rank == 0:
            print(line)

    parallel, dense, initial = Parallel(fw, world), Dense(fw), model.initial_weights()
    shards = {name: fw.tensor(parallel.shard(name, w), True) for name, w in initial.items()}
    whole = {name: fw.tensor(w, True) for name, w in initial.items()}
    optimizer = fw.optimizer([*shards.values(), *whole.values()], RATE, MOMENTUM)
    loss_errors, gradient_errors = [], []

    say("step   4 ranks  1 process")
    for step in range(1, options.steps + 1):
        batch = model.batch(step)
        share = model.loss(fw, parallel, shards, *(parallel.shard("tokens", t) for t in batch))
        share.backward()
        for name, weight in shards.items():
            parallel.sum_gradient(name, weight.grad)
        loss = uc.all_reduce(share.detach()).item()

        reference = model.loss(fw, dense, whole, *batch)
        reference.backward()
        loss_errors.append(abs(loss / reference.item() - 1))
        for name, weight in shards.items():
            expected = whole[name].grad.numpy()
            difference = weight.grad.numpy() - parallel.shard(name, expected)
            gradient_errors.append(np.abs(difference).max() / np.abs(expected).max())

        fw.step(optimizer)
        if step in (1, options.steps) or step % 20 == 0:
            say(f"{step:4} {loss:9.6f} {reference.item():10.6f}")

    mine = np.array([[np.max(loss_errors), np.max(gradient_errors)]])
    errors = uc.all_gather(mine).max(0)
    say(f"Largest relative error at any step: loss {errors[0]:.1e}, gradients {errors[1]:.1e}")
    agree = bool((errors <= TOLERANCE).all())
    say("The runs match." if agree else "The runs DIFFER.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
