"""A graph's replay runs no Python. Its waits and failures must show all the same."""

import pytest

from jobs import blame, chosen_backends

pytestmark = pytest.mark.gpu

BODY = """
    import os, torch, unicomm_cuda._topology
    from unicomm_torch.nn import vocab_parallel_cross_entropy
    group = uc.init()
    rank, found = group.rank, {}
    small, large = (torch.ones(rows, 256, device="cuda") for rows in (2, 4096))
    target = torch.tensor([3, 500], device="cuda")
    unicomm_cuda._topology.Topology.is_worth_hiding = lambda *_: True  # as between GPUs

    def calls():
        results = [vocab_parallel_cross_entropy(small, target)]
        for x in (small, large):
            results += uc.all_reduce(x), uc.all_gather(x), uc.reduce_scatter(x)
            results += uc.all_reduce_rmsnorm(x, x, small[0])
        if "nccl" not in os.environ.get("UNICOMM_BACKENDS", ""):
            for fused in (uc.all_gather_matmul, uc.matmul_reduce_scatter):
                results.append(fused(large, large[:512], trans_b=True))
        return results

    def replay():
        graph.replay(), torch.cuda.synchronize()
        return [result.cpu() for result in results]

    expected = [result.cpu() for result in calls()]
    group.check(), group.barrier()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = calls()
    found["right"] = all(map(torch.equal, replay(), expected))

    for name, run in (("replay", replay), ("eager", lambda: (calls(), group.check()))):
        torch.cuda._sleep(1), group.barrier(), group.stats(reset=True)
        if rank == 1:
            torch.cuda._sleep(2_000_000_000)  # a second or more, while its host is punctual
        run()
        found[name] = group.stats().waited_for

    group.barrier()
    uc.init(timeout=2)
    if rank == 1:
        wait_for("stuck")
    found["spoiled"] = [[bool(result.isnan().any()) for result in replay()] for _ in range(2)]
    found["error"] = caught(group.check)
    report("stuck")
    group.close()
    found["closed"] = [bool(result.isnan().any()) for result in replay()]
    report(rank, found | {"usable": small.sum().item() == 512})
"""


def test_a_replay_counts_its_waits_times_out_and_then_gives_nan(jobs):
    first, second = jobs.ranks(2, BODY, UNICOMM_BACKENDS=chosen_backends())
    for found in (first, second):
        assert (found["right"], found["usable"]) == (True, True), found
        assert blame(found["error"]) == ("CommTimeoutError", [1]), found
        assert all(found["spoiled"][1] + found["closed"]), found
    assert all(first["spoiled"][0]), first
    for name in ("replay", "eager"):
        assert first[name][1] > max(0.5, second[name][0]), (first, second)


def test_capture_with_expandable_segments_and_close_with_the_graph_alive(jobs):
    body = """
    import torch
    group, x = uc.init(), torch.ones(1000, device="cuda")
    uc.all_reduce(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = uc.all_reduce(x)
    graph.replay()
    group.close()
    report(group.rank, total.unique().tolist())
    """
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert jobs.ranks(2, body, UNICOMM_BACKENDS=chosen_backends(), **variables) == [[2], [2]]
