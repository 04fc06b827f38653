"""`Group.capturing` between processes, which have to map each other's tensors."""

import json
import sys

import pytest

from jobs import new_job

pytestmark = [pytest.mark.gpu, pytest.mark.one_host, pytest.mark.not_on_nccl]

CAPTURES = """
    import logging, torch
    from unittest import mock

    world = uc.init(timeout=20)
    # Ragged rounds, in place and not. The last lies on several pieces of a segment.
    LENGTHS = (160_000, 1_000_000, 12_000_004)

    def layer(inputs):
        doubled = [2 * x for x in inputs]
        results = [uc.all_reduce(x) for x in doubled]
        results.append(uc.all_gather(uc.reduce_scatter(doubled[1][:999_996])))
        return [*results, uc.all_reduce(doubled[-1], out=doubled[-1])]

    def check(run, inputs, seed):
        def of(rank, x):
            return (torch.arange(len(x), device="cuda") * (rank + seed) % 251).float()

        for x in inputs:
            x.copy_(of(world.rank, x))
        for result in run():
            assert torch.equal(result, sum(2 * of(rank, result) for rank in range(world.size)))

    def capture_and_replay(seed):
        inputs, graph = [torch.zeros(n, device="cuda") for n in LENGTHS], torch.cuda.CUDAGraph()
        layer(inputs)
        with mock.patch.object(logging.getLogger("unicomm"), "info") as log, world.capturing():
            with torch.cuda.graph(graph):
                results = layer(inputs)
            check(replay := lambda: graph.replay() or results, inputs, seed)  # still staged
        check(replay, inputs, seed + 1)
        check(lambda: layer(inputs), inputs, seed + 2)
        check(replay, inputs, seed + 3)
        graphs = world._owner.planner.connections["cuda"][0].graphs
        return [*log.call_args.args[1:], sum(map(len, graphs._borrowed))]

    first = capture_and_replay(1)
    torch.cuda.empty_cache()
    second = capture_and_replay(5)  # new memory, perhaps at the old addresses
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()

    def inside_the_capture():
        with world.capturing():
            x.add_(1)

    with torch.cuda.graph(graph):
        misplaced = caught(inside_the_capture)
    report(world.rank, [first, second, misplaced["text"]])
"""


@pytest.mark.parametrize("allocator", ["expandable_segments:False", "expandable_segments:True"])
def test_peers_map_a_graphs_tensors_and_let_freed_ones_go(jobs, allocator):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "UNICOMM_BACKENDS": "cuda"}
    for first, second, misplaced in jobs.ranks(3, CAPTURES, **variables):
        mapped, captured, borrowed = first
        assert mapped == captured == 12
        assert borrowed > 0
        assert second[:2] == first[:2]
        assert second[2] < 2 * borrowed  # the first graph's are gone
        assert "must be outside the capture" in misplaced


def test_the_benchmark_for_several_gpus_verifies_both_libraries(jobs):
    from unicomm._tools.bench.settings import COLLECTIVES, Settings

    Settings([*COLLECTIVES], [4096], [], [], "bfloat16", 1).save(jobs.folder)
    command = sys.executable, "-m", "unicomm._tools.bench.gpus_rank", jobs.folder
    ranks = [jobs.start(*command, **variables) for variables in new_job(2)]
    first, _ = map(jobs.finish, ranks)
    assert "all_gather 4 KiB runs on cuda" in first.err
    cases = json.loads((jobs.folder / "results.json").read_text())["cases"]
    assert [case["op"] for case in cases] == [*COLLECTIVES]
    for case in cases:
        assert [case["timings"][name]["verified"] for name in ("unicomm", "NCCL")] == [True] * 2
