"""Trains a small MoE transformer at TP = 2 x EP = 2, and checks it against one process.

    unicomm run -n 4 examples/moe_transformer/train.py --framework torch --save half.npz
    unicomm run -n 2 examples/moe_transformer/train.py --framework paddle --resume half.npz

The second goes on from the first one's step 100, at EP = 1 and in Paddle, with the same losses.
Every rank also trains the whole model alone, and compares the loss and the gradient's norm at every
step, and the weights at the end.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import model
import numpy as np
from runs import Dense, Parallel

import unicomm as uc
from frameworks import Framework

# The routing weights are float32, which bounds how closely the runs can agree.
TOLERANCE = 1e-4
CHECKPOINT_VERSION = 1


def parse(world: uc.Group) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--framework",
        choices=("torch", "paddle", "mixed"),
        default="torch",
        help="mixed: torch on even ranks, Paddle on odd ones",
    )
    parser.add_argument("--cuda", action="store_true", help="train on GPUs, with torch")
    parser.add_argument("--steps", type=int, default=200, help="the number of the last step")
    parser.add_argument("--save", type=Path, help="where to write a checkpoint, half way")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    options = parser.parse_args()
    if world.size not in (2, 4):
        parser.error(f"it needs 4 ranks, not {world.size}, or else 2: use `unicomm run -n 4`")
    if options.cuda and options.framework != "torch":
        parser.error("--cuda needs --framework torch")
    try:
        options.done, options.weights = load(options.resume) if options.resume else (0, None)
    except (OSError, ValueError) as error:
        parser.error(f"cannot resume: {error}")
    if options.steps <= options.done:
        parser.error(f"--steps must be at least {options.done + 1}, not {options.steps}")
    return options


def save(path: Path, step: int, weights: dict[str, Any]) -> None:
    with path.open("wb") as file:
        np.savez(file, version=CHECKPOINT_VERSION, step=step, **weights)


def load(path: Path) -> tuple[int, dict[str, Any]]:
    weights = dict(np.load(path))
    if weights.pop("version", None) != CHECKPOINT_VERSION:
        raise ValueError(f"{path} is not a checkpoint of this program")
    return int(weights.pop("step")), weights


def main() -> int:
    world = uc.init()
    options = parse(world)
    mixed = options.framework == "mixed"
    name = ("torch", "paddle")[world.rank % 2] if mixed else options.framework
    fw = Framework(name, world.rank if options.cuda else None)

    def say(line: str) -> None:
        if world.rank == 0:
            print(line)

    runs = parallel, dense = Parallel(fw, world), Dense(fw)
    weights = options.weights or model.random_like(fw.layers.full_state_dict(dense.model))
    for run in runs:
        fw.layers.load_full_state_dict(run.model, weights)

    say(f"step   {world.size} ranks  1 process")
    step_errors, half_way = [], (options.done + options.steps + 1) // 2
    for step in range(options.done + 1, options.steps + 1):
        found, expected = (run.step(*model.batch(step)) for run in runs)
        step_errors.append(np.abs(np.divide(found, expected) - 1))
        if step in (1, options.steps) or step % 20 == 0:
            say(f"{step:4} {found[0]:9.6f} {expected[0]:10.6f}")
        if options.save and step == half_way:
            weights = fw.layers.full_state_dict(parallel.model)
            if world.rank == 0:
                save(options.save, step, weights)

    weights, wanted = (fw.layers.full_state_dict(run.model) for run in runs)
    weight_errors = [
        np.abs(weights[name] - w).max() / np.abs(w).max() for name, w in wanted.items()
    ]
    errors = uc.all_gather(np.array([[*np.max(step_errors, 0), np.max(weight_errors)]])).max(0)
    say(
        "Largest relative errors: loss {:.1e}, gradient norm {:.1e}, weights {:.1e}".format(*errors)
    )
    agree = bool((errors <= TOLERANCE).all())
    say("The runs match." if agree else "The runs DIFFER.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
