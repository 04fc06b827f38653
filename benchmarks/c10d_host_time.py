"""The host's time for small calls: `python benchmarks/c10d_host_time.py [cpu|cuda]`.

Each call of the torch.distributed backend stands beside Gloo's, or on a GPU beside NCCL's. The two
ranks may share the GPU, as the clock stops once the calls are queued. Each batch's result is
checked.
"""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from sizes import IS_TINY

RANKS, ELEMENTS = 2, 1024
#: More than the calls of a case, so that no count of tokens comes twice.
MOST_TOKENS = 200
CALLS = {"cpu": 3 if IS_TINY else 100, "cuda": 12}
BATCHES = {"cpu": 1 if IS_TINY else 21, "cuda": 5}
#: On a GPU: over NCCL's time, or in microseconds for unicomm's own ops.
SYNCHRONOUS, ASYNCHRONOUS, NEW_SPLITS, BATCH, OWN_MICROSECONDS = 1, 1.25, 1.5, 2, 20


class Case(NamedTuple):
    call: Callable[[], object]
    #: Whether the latest call's result is right.
    is_right: Callable[[], bool]
    target: float | None


def c10d_cases(group: Any, device: str) -> dict[str, Case]:
    import torch
    import torch.distributed as dist

    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    x = torch.full([RANKS * ELEMENTS], rank + 1.0, device=device)
    part, out, half = x[:ELEMENTS], torch.empty_like(x), torch.empty(ELEMENTS, device=device)
    largest, copy = x.clone(), x.clone()
    by_rank = torch.arange(1.0, RANKS + 1).repeat_interleave(ELEMENTS)

    def holds(tensor: Any, expected: Any) -> Callable[[], bool]:
        def is_right() -> bool:
            found = tensor.cpu().clone()
            tensor.fill_(rank + 1)  # so the next batch has to get it right by itself
            return bool((found == expected).all())

        return is_right

    collectives = {
        "all_reduce": (partial(dist.all_reduce, largest, dist.ReduceOp.MAX), holds(largest, 2)),
        "broadcast": (partial(dist.broadcast, copy, 1), holds(copy, 2)),
        "all_gather": (partial(dist.all_gather_into_tensor, out, part), holds(out, by_rank)),
        "reduce_scatter": (partial(dist.reduce_scatter_tensor, half, x), holds(half, 3)),
        "all_to_all": (partial(dist.all_to_all_single, out, x), holds(out, by_rank)),
    }
    if device == "cuda":  # the `nccl` backend makes a float's maximum itself, as it keeps NaN
        mean = x.clone()
        collectives["all_reduce of means"] = (
            partial(dist.all_reduce, mean, dist.ReduceOp.AVG),
            holds(mean, 1.5),
        )
    cases = {}
    for name, (call, is_right) in collectives.items():
        cases[name] = Case(partial(call, group=group), is_right, SYNCHRONOUS)
        started = partial(call, group=group, async_op=True)
        cases[f"{name}, async"] = Case(lambda s=started: s().wait(), is_right, ASYNCHRONOUS)

    shifts, arrived = itertools.count(1), [0]

    def new_splits() -> None:
        arrived[0] = foreign = next(shifts) % len(x)
        splits = [foreign, len(x) - foreign] if rank else [len(x) - foreign, foreign]
        dist.all_to_all_single(out, x, splits, splits, group=group)

    def swap() -> None:
        ops = dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, out, peer, group)
        for work in dist.batch_isend_irecv([*ops]):
            work.wait()

    def has_foreign() -> bool:
        return int((out == peer + 1).sum()) == arrived[0]

    cases["all_to_all, new splits"] = Case(new_splits, has_foreign, NEW_SPLITS)
    cases["batch_isend_irecv"] = Case(swap, holds(out, peer + 1), BATCH)
    return cases


def own_cases(device: str) -> dict[str, Case]:
    import torch
    import torch.distributed as dist

    import unicomm as uc

    group, x = uc.adopt(dist.group.WORLD), torch.ones(ELEMENTS, device=device)
    leaf = x.clone().requires_grad_()

    def case(call: Callable[[], Any], target: float | None) -> Case:
        return Case(call, lambda: bool((call() == RANKS).all()), target)

    tokens, weights = torch.ones(MOST_TOKENS, 64, device=device), x.new_ones(MOST_TOKENS, 1)
    ids = torch.arange(MOST_TOKENS, device=device)[:, None] % RANKS
    batches = [
        (tokens[:count], ids[:count], weights[:count]) for count in range(MOST_TOKENS, 0, -1)
    ]

    def moe(batches: Iterator[Any]) -> Case:
        def layer() -> Any:
            d = uc.moe_dispatch(*next(batches), RANKS, max_tokens=MOST_TOKENS, group=group)
            return uc.moe_combine(d.x, d.handle)

        return Case(layer, lambda: bool((layer() == 1).all()), None)

    cases = {
        "uc.all_reduce": case(partial(uc.all_reduce, x, group=group), None),
        "with a gradient": case(partial(uc.all_reduce, leaf, group=group), OWN_MICROSECONDS),
        "started": case(lambda: uc.start(uc.all_reduce, x, group=group).wait(), OWN_MICROSECONDS),
    }
    if device == "cuda":  # on CPU the clock would count the rows' copies
        cases["MoE"] = moe(itertools.repeat(batches[0]))
        cases["MoE, new row count"] = moe(iter(batches[1:]))
    return cases


def microseconds(name: str, case: Case, count: int) -> float:
    case.call()  # lines the ranks up
    start = time.perf_counter()
    for _ in range(count):
        case.call()
    elapsed = time.perf_counter() - start
    if not case.is_right():
        sys.exit(f"{name} gave a wrong result")
    return elapsed / count * 1e6


def rank_main(device: str, rank: int, store_path: str) -> None:
    import torch
    import torch.distributed as dist

    import unicomm_torch.c10d  # noqa: F401

    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:  # NCCL shares a GPU only between hosts
            os.environ["NCCL_HOSTID"] = f"{os.getppid()}-{rank}"
    store, timeout = dist.FileStore(store_path), timedelta(seconds=60)
    dist.init_process_group("unicomm", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    peer = "gloo" if device == "cpu" else "nccl"
    ours = own_cases(device) | c10d_cases(dist.group.WORLD, device)
    theirs = c10d_cases(dist.new_group(backend=peer), device)
    if rank == 0:
        print(f"torch {torch.__version__}, {device}, {RANKS} ranks: µs a call")
        print(f"{'':<28}{'unicomm':>8}{peer:>8}{'ratio':>8}{'target' * (device == 'cuda'):>8}")
    for name, case in ours.items():
        rivals = [case, theirs[name]] if name in theirs else [case]
        for rival in rivals:
            microseconds(name, rival, 3)
        batches = [
            [microseconds(name, rival, CALLS[device]) for rival in rivals]
            for _ in range(BATCHES[device])
        ]
        mine, *other = map(statistics.median, zip(*batches, strict=True))
        beside = f"{other[0]:8.1f}{mine / other[0]:8.2f}" if other else " " * 16
        target = f"{case.target:8g}" if case.target and device == "cuda" else ""
        if rank == 0:
            print(f"{name:<28}{mine:8.1f}{beside}{target}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main(device: str = "cpu") -> None:
    if device not in CALLS:
        sys.exit(f"the device must be cpu or cuda, not {device!r}")
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--rank", device, f"{folder}/store"]
        ranks = [
            subprocess.Popen([*command, str(rank)], env=os.environ | env) for rank in range(RANKS)
        ]
        sys.exit(any([process.wait() for process in ranks]))  # noqa: C419


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank_main(sys.argv[2], int(sys.argv[4]), sys.argv[3])
    else:
        main(*sys.argv[1:])
