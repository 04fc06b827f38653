"""The cuda backend with ranks as threads, whose kernels really race each other."""

import numpy as np
import pytest

import unicomm as uc

pytestmark = pytest.mark.gpu


#: Around every algorithm's limit, and past the staging area.
ELEMENTS = [1, 7, 256, 2049, 16_384, 40_001, 131_072, 262_144, 600_003, 2**21, 20_000_008]


def randoms(torch, ranks, *shape, dtype="bfloat16"):
    scaled = (100 * torch.randn(shape, device="cuda") for _ in range(ranks.size))
    return [tensor.to(getattr(torch, dtype)) for tensor in scaled]


def ordered_sum(inputs):
    dtype = inputs[0].dtype
    return sum(x.float() if dtype.is_floating_point else x for x in inputs).to(dtype)


def reduce_into(ranks, inputs, outputs):
    return lambda r: uc.all_reduce(inputs[r], out=outputs[r], group=ranks.groups[r])


def assert_all(torch, ranks, outputs, expected):
    ranks.check()
    for rank, out in enumerate(outputs):
        assert torch.equal(out, expected), f"rank {rank}, {expected.numel()} elements"


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_all_reduce_at_every_size_with_mixed_alignment(torch, ranks, dtype):
    for elements in ELEMENTS:
        padded = randoms(torch, ranks, elements + 2, dtype=dtype)
        inputs = [x[rank % 2 :][:elements] for rank, x in enumerate(padded)]
        expected, after = ordered_sum(inputs), [x[-1].item() for x in padded]
        ranks.each(reduce_into(ranks, inputs, inputs))
        assert_all(torch, ranks, inputs, expected)
        assert [x[-1].item() for x in padded] == after


@pytest.mark.parametrize("sharing", ["in", "out", "both", "in place", "even ranks"])
def test_all_reduce_with_shared_tensors(torch, ranks, sharing):
    like = torch.empty(max(ELEMENTS), dtype=torch.bfloat16, device="cuda")
    first, second = (
        ranks.each(lambda r: uc.shared_like(like, group=ranks.groups[r])) for _ in range(2)
    )
    for elements in ELEMENTS:
        inputs = randoms(torch, ranks, elements)
        outputs, expected = [torch.empty_like(x) for x in inputs], ordered_sum(inputs)
        for rank in range(0, ranks.size, 2 if sharing == "even ranks" else 1):
            if sharing != "out":
                inputs[rank] = first[rank][:elements].copy_(inputs[rank])
            if sharing != "in":
                outputs[rank] = (first if sharing == "in place" else second)[rank][:elements]
        ranks.each(reduce_into(ranks, inputs, outputs))
        assert_all(torch, ranks, outputs, expected)


@pytest.mark.parametrize("algorithm", ["push", "two_shot_push", "one_shot", "two_shot"])
def test_each_algorithm_beyond_its_default_sizes_eagerly_and_in_a_graph(torch, ranks, algorithm):
    from unicomm._planning.tuning import Table

    def tune(ranges):
        for group in ranks.groups:
            group._owner.planner.tables["cuda"] = Table("", ranges)
            group._owner.forget_plans()

    tune({"all_reduce": [{"max_bytes": None, "implementation": f"cuda.{algorithm}"}]})
    for elements in (1, 2049, 40_008, 2**19, *[1_500_008] * (algorithm != "push")):
        inputs = randoms(torch, ranks, elements)
        call = reduce_into(ranks, inputs, inputs)
        expected = ordered_sum(inputs)
        ranks.each(call)
        assert_all(torch, ranks, inputs, expected)
        graphs, expected = ranks.capture(call), ordered_sum([x.normal_() for x in inputs])
        ranks.replay(graphs)
        assert_all(torch, ranks, inputs, expected)
        chosen = uc.explain("all_reduce", inputs[0], group=ranks.groups[0]).implementation
        assert chosen == f"cuda.{algorithm}"
    tune({})


def test_tuning_sweeps_the_gathers_and_scatters(torch, ranks, monkeypatch):
    from unicomm._tools import gpu_rigs
    from unicomm._tools.tune.sweep import sweep

    monkeypatch.setattr(gpu_rigs, "OneGpu", lambda size: ranks)
    rig = gpu_rigs.ThreadRig(ranks.size)
    rig.sizes = [4096]
    for op in ("all_gather", "reduce_scatter", "broadcast"):
        times, _, wrong = sweep(rig, op)
        assert [label.partition(".")[0] for label in times[4096]] == ["cuda"]
        assert not wrong
    for group in ranks.groups:
        group._owner.planner.tables.clear()


def test_data_that_looks_like_an_empty_cell_arrives_as_nan(torch, ranks):
    inputs = randoms(torch, ranks, 64)
    inputs[1].view(torch.int16)[:32] = -1
    expected = ordered_sum(inputs)
    ranks.each(reduce_into(ranks, inputs, inputs))
    for out in inputs:
        assert out.view(torch.int16)[:32].tolist() == [0x7FFF] * 32
    assert_all(torch, ranks, [out[32:] for out in inputs], expected[32:])


def test_graphs_replay_in_turn_with_eager_calls_between(torch, ranks):
    cases = []
    for elements in (2048, 200_000, 3_000_000):
        inputs = randoms(torch, ranks, elements)
        outputs = [torch.empty_like(x) for x in inputs]
        call = reduce_into(ranks, inputs, outputs)
        ranks.each(call)
        cases.append((inputs, outputs, call, ranks.capture(call, calls=3)))
    for turn in range(60):
        inputs, outputs, call, graphs = cases[turn % 3]
        for x in inputs:
            x.normal_()
        if turn % 4:
            ranks.replay(graphs)
        else:
            ranks.each(call)
        assert_all(torch, ranks, outputs, ordered_sum(inputs))


def test_a_chain_of_calls_each_reads_the_last_ones_result(torch, ranks):
    for elements in (512, 65_536, 1_000_000):
        values = [torch.full([elements], r + 1.0, device="cuda") for r in range(ranks.size)]

        def step(r, values=values):
            uc.all_reduce(values[r], op="max", out=values[r], group=ranks.groups[r])
            values[r].add_(r)

        values[0].add_(0)  # loading a kernel would wait for the spinning ones
        ranks.each(step)
        ranks.replay(ranks.capture(step, calls=499))
        top = ranks.size + 499 * (ranks.size - 1)
        assert [(x.min().item(), x.max().item()) for x in values] == [
            (top + r, top + r) for r in range(ranks.size)
        ]


@pytest.mark.parametrize("shape", [(4, 3), (5, 1000), (700, 4099)])
def test_strided_exchange_and_reduce_scatter(torch, ranks, shape):
    (rows, width), size = shape, ranks.size
    inputs = randoms(torch, ranks, rows * size, width)
    swapped = [torch.empty(rows, size * width, dtype=torch.bfloat16, device="cuda") for _ in inputs]
    reduced = [x.new_empty(rows, width) for x in inputs]

    def call(r):
        uc.all_to_all(inputs[r], concat_dim=1, out=swapped[r], group=ranks.groups[r])
        uc.reduce_scatter(inputs[r], out=reduced[r], group=ranks.groups[r])

    ranks.each(call)
    graphs = ranks.capture(call, calls=5)
    for x in inputs:
        x.normal_()
    ranks.replay(graphs)
    assert torch.equal(torch.cat(swapped), torch.cat(inputs, 1))
    assert torch.equal(torch.cat(reduced), ordered_sum(inputs))


def test_two_streams_take_turns(torch, ranks):
    slow, quick = randoms(torch, ranks, 2**22), randoms(torch, ranks, 2**22)
    expected = ordered_sum(slow), ordered_sum(quick)
    others = [torch.cuda.Stream() for _ in slow]
    torch.cuda._sleep(1)

    def call(r):
        torch.cuda._sleep(3_000_000 * (r % 2))
        reduce_into(ranks, slow, slow)(r)
        with torch.cuda.stream(others[r]):
            reduce_into(ranks, quick, quick)(r)

    ranks.each(call)
    assert_all(torch, ranks, slow, expected[0])
    assert_all(torch, ranks, quick, expected[1])


def syncs(arena, value=None):
    """The first block's count of syncs, after setting every block's to any `value`."""
    from cuda.bindings import driver as cu

    from _unicomm_shared.gpu.driver import checked
    from unicomm_cuda._layout import FLAGS_AT, MAX_BLOCKS, SELF_TEST_AT

    word = np.empty(1, np.uint32)
    with arena.gpu.private_stream() as stream:
        if value is not None:
            for block in range(MAX_BLOCKS):
                checked(cu.cuMemsetD32Async(arena.address + 8 * block, value, 1, stream))
            tag, flag_words = (value & 0xFFFF) << 16, (SELF_TEST_AT - FLAGS_AT) // 4
            checked(cu.cuMemsetD32Async(arena.address + FLAGS_AT, tag, flag_words, stream))
        checked(cu.cuMemcpyDtoHAsync(word.ctypes.data, arena.address, word.nbytes, stream))
    return int(word[0])


def test_counters_survive_wrapping(torch, ranks):
    assert ranks.blocks  # connects
    arenas = [group._owner.planner.connections["cuda"][0] for group in ranks.groups]
    start, wrapped = 2**32 - 3, []
    # Each all-reduce algorithm at every group size, then the exchange, in one round and several.
    cases = [(uc.all_reduce, n) for n in (2049, 100_000, 200_000, 600_003, 6_000_000)]
    cases += [(uc.reduce_scatter, 24 * n) for n in (40_000, 250_000)]
    for op, elements in cases:
        for arena in arenas:
            assert syncs(arena, start) == start
        for _ in range(6):
            inputs = randoms(torch, ranks, elements)
            outputs = ranks.each(lambda r, op=op, x=inputs: op(x[r], group=ranks.groups[r]))
            if op is uc.reduce_scatter:
                outputs = [torch.cat(outputs)]
            assert_all(torch, ranks, outputs, ordered_sum(inputs))
        wrapped.append(syncs(arenas[0]) < start)
    assert wrapped[-3:] == [True] * 3  # the smaller all-reduces push, which takes no sync


@pytest.mark.parametrize("ranks", [3], indirect=True)
def test_100000_replays_equal_eager_with_flat_memory(torch, ranks):
    size, variants, replays = ranks.size, 7, 100_000
    partial = randoms(torch, ranks, variants, 8, size, 128)
    stats = [s.abs() / 100 for s in randoms(torch, ranks, variants, 8, size, 2, dtype="float32")]
    for variant in range(variants):  # an empty shard, whose output is garbage
        stats[variant % size][variant, ..., 1] = 0
        partial[variant % size][variant] = torch.nan
    x, logits = randoms(torch, ranks, variants, 4096), randoms(torch, ranks, variants, size, 500)

    def ops(r, pick):
        group = ranks.groups[r]
        return [
            lambda: uc.helix_merge(pick(partial[r]), pick(stats[r]), group=group),
            lambda: uc.all_reduce(pick(x[r]), group=group),
            lambda: uc.swap_batch_vocab(pick(logits[r]), group=group),
        ]

    def eager(op, variant):
        return ranks.each(lambda r: ops(r, lambda t: t[variant])[op]())

    tables = [[eager(op, variant) for variant in range(variants)] for op in range(3)]
    expected = [[torch.stack([v[r] for v in table]) for table in tables] for r in range(size)]
    turns, wrong = ([torch.zeros(1, dtype=torch.int64, device="cuda") for _ in x] for _ in "ab")

    def step(r, communicate=True):
        variant = turns[r].add_(1) % variants

        def pick(tensor):
            return tensor.index_select(0, variant)[0]

        for op, table in zip(ops(r, pick), expected[r], strict=True):
            wrong[r] += ((op() if communicate else pick(table)) != pick(table)).sum()

    for r in range(size):  # loading torch's kernels later would wait for the spinning ranks
        step(r, communicate=False)
        [t.index_select(0, turns[r]) for t in (partial[r], stats[r], x[r], logits[r])]
    graphs = ranks.capture(step)
    ranks.replay(graphs)
    free = torch.cuda.mem_get_info()[0]
    for _ in range(replays):
        for graph, stream in zip(graphs, ranks.streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    ranks.check()
    assert [(t.item(), w.item()) for t, w in zip(turns, wrong, strict=True)] == [
        (replays + 2, 0)
    ] * size
    assert torch.cuda.mem_get_info()[0] == free
