"""Three workers fit a line. One crashes, and the survivors take in a replacement.

    python train.py

The main process stands in for a scheduler: it starts the workers, and another in the place of one
that dies. The result is, bit for bit, that of a run without the crash.
"""

import multiprocessing
import os
import signal
from multiprocessing.connection import wait

import numpy as np

import unicomm as uc

WORKERS, STEPS, FEATURES = 3, 40, 4
CRASHING_RANK, CRASHING_STEP = 0, 25


def gradient(weights: np.ndarray, step: int, rank: int) -> np.ndarray:
    x = np.random.default_rng([step, rank]).normal(size=(32, FEATURES))
    return x.T @ (x @ weights - x.sum(1)) / len(x)


def catch_up(group: uc.Group, step: int, weights: np.ndarray) -> tuple[int, np.ndarray]:
    """All take the state of the rank that is furthest on: survivors may be one call apart."""
    steps = uc.all_gather(np.array([step]), group=group)
    return int(steps.max()), uc.broadcast(weights, src=int(steps.argmax()), group=group)


def work(address: str, rank: int, crashes: bool) -> None:
    step, weights = 0, np.zeros(FEATURES)
    while step < STEPS:
        try:
            # The address is free again once a group has formed, so every attempt can use it.
            with uc.connect(address, rank, WORKERS) as group:
                step, weights = catch_up(group, step, weights)
                print(f"rank {rank} starts at step {step}\n", end="", flush=True)
                while step < STEPS:
                    if crashes and step == CRASHING_STEP:
                        os.kill(os.getpid(), signal.SIGKILL)
                    total = uc.all_reduce(gradient(weights, step, rank), group=group)
                    step, weights = step + 1, weights - 0.05 * total
        except uc.PeerLostError as error:
            print(f"rank {rank} has lost rank {error.ranks[0]}\n", end="", flush=True)

    np.testing.assert_array_equal(weights, undisturbed())
    print(f"rank {rank} ends with the weights of an undisturbed run\n", end="", flush=True)


def undisturbed() -> np.ndarray:
    weights = np.zeros(FEATURES)
    for step in range(STEPS):
        weights = weights - 0.05 * sum(gradient(weights, step, rank) for rank in range(WORKERS))
    return weights


def main() -> None:
    address, context = f"local://fit-{os.getpid()}", multiprocessing.get_context("spawn")

    def start(rank: int, crashes: bool) -> multiprocessing.process.BaseProcess:
        worker = context.Process(target=work, args=(address, rank, crashes), daemon=True)
        worker.start()
        return worker

    workers = {rank: start(rank, rank == CRASHING_RANK) for rank in range(WORKERS)}
    while workers:
        wait([worker.sentinel for worker in workers.values()])
        for rank, worker in list(workers.items()):
            status = worker.exitcode  # read once, as the worker may end at any moment
            if status == -signal.SIGKILL:
                workers[rank] = start(rank, crashes=False)
            elif status == 0:
                del workers[rank]
            elif status is not None:
                raise SystemExit(f"rank {rank} failed with status {status}")


if __name__ == "__main__":
    main()
