"""Started ops on the cuda backend, with ranks as threads."""

import pytest

import unicomm as uc
from unicomm.plugin import enqueue

W = 2
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("ranks", [W], indirect=True)]

LONG_CYCLES = 200_000_000


def direct(op, *args, **kwargs):
    return op(*args, **kwargs)


def started(op, /, *args, **kwargs):
    return uc.start(op, *args, **kwargs).wait()


def integers(torch, *shape):
    """For each rank. Their sums are exact."""
    return [torch.randint(-8, 8, shape, device="cuda").float() for _ in range(W)]


def warm_up(torch, ranks, x):
    """Loading a kernel, or making the first stream, could wait for one that spins."""
    torch.cuda._sleep(1)
    torch.empty_like(x[0]).fill_(1).copy_(x[0].clone().add_(0))
    torch.cuda.Stream(priority=-1)
    for call in (direct, started, started, started):  # later ones take the fast path
        ranks.each(lambda r, call=call: call(uc.all_reduce, x[r], group=ranks.groups[r]))


def test_the_op_has_its_own_stream_and_the_host_goes_on(torch, ranks):
    x = integers(torch, 1000)
    warm_up(torch, ranks, x)
    group, expected = ranks.groups[0], x[0] + x[1] + 1
    own = enqueue(group, "look", torch.cuda.current_stream, x[:1]).wait()
    assert own.priority < 0
    torch.cuda.synchronize()
    with torch.cuda.stream(ranks.streams[0]):
        torch.cuda._sleep(LONG_CYCLES)
        work = uc.start(uc.all_reduce, x[0].add_(1), group=group)
    ranks.streams[0].synchronize()  # it would never return if the op were on this stream
    assert not work.done()
    with torch.cuda.stream(ranks.streams[1]):
        uc.all_reduce(x[1], group=ranks.groups[1])
    assert torch.equal(work.wait(), expected)
    assert work.done()
    ranks.check()


def test_a_graph_captures_the_pair(torch, ranks):
    x, out = integers(torch, 50_000), integers(torch, 50_000)
    warm_up(torch, ranks, x)

    def step(r):
        work = uc.start(uc.all_reduce, x[r], group=ranks.groups[r])
        out[r].copy_(x[r]).add_(work.wait())

    ranks.each(step)
    graphs = ranks.capture(step, calls=2)
    for _ in range(3):
        for tensor in x:
            tensor.random_(8)
        ranks.replay(graphs)
        assert all(torch.equal(out[r], x[r] + x[0] + x[1]) for r in range(W))
        ranks.each(step)


def test_a_dropped_work_keeps_its_freed_input(torch, ranks):
    x = integers(torch, 100_000)
    warm_up(torch, ranks, x)
    with torch.cuda.stream(ranks.streams[0]):
        copy = x[0].clone()
        address = copy.data_ptr()
        uc.start(uc.all_reduce, copy, group=ranks.groups[0])
        del copy
        assert torch.empty_like(x[0]).fill_(99).data_ptr() != address
    with torch.cuda.stream(ranks.streams[1]):
        total = uc.all_reduce(x[1], group=ranks.groups[1])
    torch.cuda.synchronize()
    assert torch.equal(total, x[0] + x[1])
    ranks.check()


def test_a_dropped_work_keeps_its_result_until_it_is_written(torch, ranks):
    x = integers(torch, 100_000)
    warm_up(torch, ranks, x)
    with torch.cuda.stream(ranks.streams[0]):
        uc.start(uc.all_reduce, x[0], group=ranks.groups[0])
        later = torch.empty_like(x[0]).fill_(99)
    with torch.cuda.stream(ranks.streams[1]):
        uc.all_reduce(x[1], group=ranks.groups[1])
    torch.cuda.synchronize()
    assert (later == 99).all()
    ranks.check()


def test_a_result_that_another_stream_reads_is_not_reused(torch, ranks):
    x, others = integers(torch, 100_000), [torch.cuda.Stream() for _ in range(W)]
    copies = integers(torch, 100_000)
    warm_up(torch, ranks, x)

    def step(r):
        work = uc.start(uc.all_reduce, x[r], group=ranks.groups[r])
        with torch.cuda.stream(others[r]):
            total = work.wait()
            torch.cuda._sleep(LONG_CYCLES)
            copies[r].copy_(total)
        del work, total
        started(uc.all_reduce, x[r], op="max", group=ranks.groups[r])

    ranks.each(lambda r: uc.all_reduce(x[r], op="max", group=ranks.groups[r]))
    ranks.each(step)
    assert all(torch.equal(copy, x[0] + x[1]) for copy in copies)
    ranks.check()


def all_reduce(elements):
    def case(torch):
        x = integers(torch, elements)
        return lambda call, r, g: [call(uc.all_reduce, x[r], group=g)], lambda r: [x[0] + x[1]]

    return case


def norm(torch):
    x, residual, weight = (integers(torch, *shape) for shape in ([64, 2048], [64, 2048], [2048]))

    def expected(r):
        h = x[0] + x[1] + residual[r]
        return h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight[r], h

    op = uc.all_reduce_rmsnorm
    return lambda call, r, g: call(op, x[r], residual[r], weight[r], group=g), expected


def helix(torch):
    partial, stats = integers(torch, 512, W, 128), torch.ones(512, W, 2, device="cuda")
    return (
        lambda call, r, g: [call(uc.helix_merge, partial[r], stats, group=g)],
        lambda r: [(partial[0][:, r] + partial[1][:, r]) / 2],
    )


def all_to_all(torch):
    x = integers(torch, W, 300_001)
    return (
        lambda call, r, g: [call(uc.all_to_all, x[r], group=g)],
        lambda r: [torch.stack([part[r] for part in x])],
    )


def moe(torch):
    x, weights = integers(torch, 96, 512), integers(torch, 96, 2)
    ids = [torch.randint(-1, 4, (96, 2), device="cuda") for _ in range(W)]

    def layer(call, r, g):
        d = call(uc.moe_dispatch, x[r], ids[r], weights[r], 4, max_tokens=96, group=g)
        return [call(uc.moe_combine, d.x, d.handle, weights=d.topk_weights)]

    return layer, lambda r: [x[r] * (weights[r] * (ids[r] >= 0)).sum(1, keepdim=True)]


CASES = {f"all_reduce of {n}": all_reduce(n) for n in (7, 40_001, 600_003, 2**22)}
CASES |= {case.__name__: case for case in (norm, helix, all_to_all, moe)}


@pytest.fixture(scope="module")
def limited(ranks):
    """By `max_sms`: each rank's group."""
    groups = {limit: ranks.each(lambda r: ranks.groups[r].split(0)) for limit in (1, 3)}
    for limit, parts in groups.items():
        ranks.each(lambda r, limit=limit, parts=parts: parts[r].configure(max_sms=limit))
    yield {None: ranks.groups, **groups}
    for group in (*groups[1], *groups[3]):
        group.close()


@pytest.mark.parametrize("name", CASES)
def test_the_bits_depend_neither_on_max_sms_nor_on_who_starts(torch, ranks, limited, name):
    layer, expected = CASES[name](torch)
    first = None
    for groups in limited.values():
        for calls in ((direct, direct), (started, started), (started, direct)):
            found = ranks.each(lambda r, c=calls, g=groups: layer(c[r], r, g[r]))
            first = first or found
            for r in range(W):
                groups[r].check()
                torch.testing.assert_close([*found[r]], [*expected(r)])
                assert all(map(torch.equal, found[r], first[r]))
