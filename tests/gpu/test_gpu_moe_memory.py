"""The memory that peers write a dispatch's rows to, and read a combine's from."""

import pytest

import unicomm as uc

pytestmark = [pytest.mark.gpu, pytest.mark.not_on_nccl]

#: A dispatch gives each rank about 24 MiB, and expert e multiplies by e + 1.
LAYER = """
    import time
    import torch
    from unicomm_cuda import _lending, _mapping

    group = uc.init()

    def tokens(step, rank):
        torch.manual_seed(100 * step + rank)
        count = 3000 + 100 * ((step + rank) % 3)
        x = torch.randint(-8, 8, (count, 2048), device="cuda").bfloat16()
        return x, torch.rand(count, 4, device="cuda").topk(2).indices, x[:, :2].float()

    def layer(x, ids, weights, **options):
        d = uc.moe_dispatch(x, ids, weights, 4, group=group, **options)
        factors = (d.topk_ids + 2 * group.rank + 1).bfloat16()
        with group.shared_memory():
            y = d.x * factors
        return d, y, uc.moe_combine(y, d.handle)

    def is_right(step, d, out):
        x, ids, _ = tokens(step, group.rank)
        all_x, all_ids, _ = map(torch.cat, zip(tokens(step, 0), tokens(step, 1)))
        here = all_ids // 2 == group.rank
        rows = all_x[here.nonzero()[all_ids[here].argsort(stable=True), 0]]
        return torch.equal(d.x[: len(rows)], rows) and torch.equal(out, x * (ids + 1).sum(1, True))

    def arena():
        return group._owner.planner.connections["cuda"][0]

    def is_mapped(tensor):
        lender = arena()._lender
        entry, first = lender._loans.get(_mapping.serial_at(tensor.data_ptr()), (0, 0))
        return bool(first and lender._table[entry, :2].all())

    # memcheck takes for invalid what is mapped after a kernel's launch, so under it the mapping
    # waits for a pause.
    pause = threading.Event()
    if "MEMCHECK" in os.environ:
        follow = _lending.Lender._follow
        _lending.Lender._follow = lambda *owner: pause.is_set() and follow(*owner)

    def let_the_peer_map():
        torch.cuda.synchronize()
        group.barrier()
        pause.set()
        time.sleep(0.5)
        pause.clear()
        group.barrier()
"""


@pytest.fixture
def run(jobs):
    return lambda body, **more: jobs.ranks(2, LAYER + body, UNICOMM_BACKENDS="cuda", **more)


@pytest.mark.parametrize("expandable", [False, True])
def test_changing_row_counts_are_mapped_and_results_outlive_later_calls(run, expandable):
    body = """
    kept = []
    for step in range(6):
        d, y, out = layer(*tokens(step, group.rank))
        let_the_peer_map()
        mapped = is_mapped(d.x) and is_mapped(y)
        kept = [*kept[-1:], (step, d, out)]
        assert all(is_right(*each) for each in kept)
    del d, y, out, kept
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    group.close()
    torch.cuda.empty_cache()
    report(group.rank, [mapped, held >> 20, torch.cuda.memory_reserved() >> 20])
    """
    for mapped, held, left in run(body, PYTORCH_ALLOC_CONF=f"expandable_segments:{expandable}"):
        assert mapped or expandable
        assert left < 24 < held < 256


def test_a_full_pool_stages_and_grows_no_further(run):
    body = """
    kept = [(step, *layer(*tokens(step, group.rank))) for step in range(6)]
    let_the_peer_map()
    assert all(is_right(step, d, out) for step, d, _, out in kept)
    pooled = sum(segment.nbytes for segment in arena().pool._refreshed())
    report(group.rank, [pooled >> 20, [is_mapped(d.x) for _, d, _, _ in kept]])
    """
    for pooled, mapped in run(body, UNICOMM_SHARED_MEMORY_MB=100):
        assert 48 <= pooled <= 100
        assert (mapped[0], mapped[-1]) == (True, False)


def test_a_graph_is_mapped_after_its_capture_and_returned_with_it(run):
    body = """
    inputs = tokens(0, group.rank)
    layer(*inputs, max_tokens=3200)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d, y, out = layer(*inputs, max_tokens=3200)
    for step in (3, 6):
        for target, source in zip(inputs, tokens(step, group.rank)):
            target.copy_(source)
        graph.replay()
        assert is_right(step, d, out)
        let_the_peer_map()
    mapped, borrowed = is_mapped(d.x) and is_mapped(y), len(arena()._lender._borrowed)
    del graph, d, y, out
    torch.cuda.empty_cache()
    group.barrier()
    pause.set()
    time.sleep(1.5)
    report(group.rank, [mapped, borrowed - len(arena()._lender._borrowed)])
    """
    for mapped, returned in run(body):
        assert mapped
        assert returned > 0


def test_a_late_peer_writes_nothing_after_a_dispatch_has_given_up(run):
    body = """
    inputs = tokens(0, group.rank)
    def dispatch():
        return uc.moe_dispatch(*inputs, 4, "rank", max_tokens=3200, group=group)
    dispatch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = dispatch()
    let_the_peer_map()
    assert is_mapped(d.x)
    uc.init(timeout=1)
    if group.rank == 1:
        wait_for(0)
    graph.replay()  # which, unlike a call, does not look whether the group has failed
    torch.cuda.synchronize()
    is_spoiled = bool(d.x.isnan().all())
    if group.rank == 0:
        d.x.fill_(7)
        torch.cuda.synchronize()
        report(0, caught(group.check))
        wait_for(1)
        report(0, [caught(group.check), is_spoiled, bool((d.x == 7).all())])
    else:
        report(1, [caught(group.check), is_spoiled, True])
    """
    for error, is_spoiled, is_untouched in run(body):
        assert (error["type"], error["ranks"]) == ("CommTimeoutError", [1]), error
        assert is_spoiled
        assert is_untouched


def test_a_rank_that_is_killed_between_calls_in_flight_is_named(jobs):
    body = """
    inputs = tokens(0, group.rank)
    def layers():
        for step in range(1000):
            out = layer(*inputs, max_tokens=3200)[-1]
            if group.rank == 1 and step == 30:
                os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.synchronize()
        group.check()
    error = caught(layers)
    torch.cuda.synchronize()
    report(0, [error, torch.ones(4, device="cuda").sum().item()])
    """
    first, _ = jobs.start_ranks(2, LAYER + body, UNICOMM_BACKENDS="cuda")
    jobs.finish(first)
    error, total = jobs.read(0)
    assert (error["type"], error["ranks"], total) == ("PeerLostError", [1], 4), error


@pytest.mark.parametrize("op", ["dispatch", "combine"])
def test_a_rank_that_stalls_in_the_middle_of_a_call_is_named(torch, monkeypatch, op):
    """Rank 1 greets its peer, but only the first of its blocks goes on."""
    from unicomm._tools.one_gpu import OneGpu
    from unicomm_cuda import _compile, _moe_layout

    def stalling(file, included, source=_compile._source):
        stall = "if (rank() == 1 && blockIdx.x > 0) return;"
        return source(file, included).replace("void move_rows() {", "void move_rows() {" + stall)

    monkeypatch.setenv("UNICOMM_BACKENDS", "cuda")
    x, weights = torch.ones(300, 64, device="cuda"), torch.ones(300, 2, device="cuda")
    ids = torch.tensor([0, 1], device="cuda").repeat(300, 1)

    def dispatch(rank):
        return uc.moe_dispatch(x, ids, weights, 2, max_tokens=300, group=ranks.groups[rank])

    with OneGpu(2, timeout=8) as ranks:
        sent = ranks.each(dispatch) if op == "combine" else None
        monkeypatch.setattr(_compile, "_source", stalling)
        monkeypatch.setitem(_moe_layout.MACROS, "STALLS", 1)
        call = dispatch if op == "dispatch" else lambda r: uc.moe_combine(sent[r].x, sent[r].handle)
        results = ranks.each(call)
        with pytest.raises(uc.CommTimeoutError) as raised:
            ranks.groups[0].check()
    assert raised.value.ranks == [1]
    assert (results[0].x if op == "dispatch" else results[0]).isnan().any()
