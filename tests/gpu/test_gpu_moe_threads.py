"""MoE with ranks as threads, whose kernels really race each other."""

from functools import partial

import pytest

import unicomm as uc
from unicomm.plugin import moe_combine_batched, moe_dispatch_batched, together

pytestmark = pytest.mark.gpu


LOCAL_EXPERTS = 4


class Layer:
    """Small whole numbers, so that every sum is exact. Rank 1 has fewer tokens than the others."""

    def __init__(self, torch, ranks, layout, tokens, width, top_k, **options):
        self.torch, self.ranks, self.layout, self.tokens = torch, ranks, layout, tokens
        self.experts = LOCAL_EXPERTS * ranks.size
        counts = [tokens // 3 if rank == 1 else tokens for rank in range(ranks.size)]
        self.x = [torch.empty(count, width, device="cuda").bfloat16() for count in counts]
        self.ids = [torch.empty(count, top_k, device="cuda").long() for count in counts]
        self.weights = [torch.empty(count, top_k, device="cuda") for count in counts]
        self.results, self.options = {}, {"max_tokens": tokens, **options}

    def draw(self, seed, skew):
        self.torch.manual_seed(seed)
        odds = self.torch.arange(1.0, self.experts + 1, device="cuda") ** -skew
        for x, ids, weights in zip(self.x, self.ids, self.weights, strict=True):
            x.random_(-8, 8)
            weights.random_(1, 4)
            if len(ids):
                ids.copy_(odds.expand(len(ids), -1).multinomial(ids.shape[1]))
            ids[self.torch.rand_like(weights) < 0.1] = -1

    def run(self, rank):
        tensors, group = (self.x[rank], self.ids[rank], self.weights[rank]), self.ranks.groups[rank]
        d = uc.moe_dispatch(*tensors, self.experts, self.layout, group=group, **self.options)
        weights = None if self.layout == "rank" else d.topk_weights
        self.results[rank] = d, uc.moe_combine(d.x, d.handle, weights=weights, bias=self.x[rank])

    def check(self):
        torch = self.torch
        self.ranks.check()
        all_x, all_ids = torch.cat(self.x), torch.cat(self.ids)
        for rank, (d, combined) in self.results.items():
            here, used = all_ids // LOCAL_EXPERTS == rank, (d.topk_ids >= 0).any(-1)
            owners = self.ids[rank] // LOCAL_EXPERTS
            if self.layout == "rank":
                sources = here.any(1)
                factor = sum((owners == peer).any(1).float() for peer in range(self.ranks.size))
            else:
                sources = here.nonzero()[all_ids[here].argsort(stable=True), 0]
                factor = (self.weights[rank] * (owners >= 0)).sum(1)
            counts = torch.bincount(all_ids[here] % LOCAL_EXPERTS, minlength=LOCAL_EXPERTS)
            assert torch.equal(d.tokens_per_expert, counts)
            assert torch.equal(d.x[used], all_x[sources])
            assert not d.x[~used].any()
            assert torch.equal(combined, (self.x[rank] * (factor[:, None] + 1)).bfloat16())
            if self.layout != "rank":
                weights = torch.cat(self.weights)[here][all_ids[here].argsort(stable=True)]
                assert torch.equal(d.topk_weights[used][:, 0], weights)


@pytest.mark.parametrize(
    ("layout", "presum"), [("rank", False), ("expert", False), ("expert", True), ("padded", False)]
)
@pytest.mark.parametrize(
    ("tokens", "width", "top_k"),
    [(1, 7168, 8), (100, 7168, 8), (7, 33, 3), (300, 33, 3), (1500, 1000, 5)],
)
def test_a_graph_follows_new_routing_at_each_replay(
    torch, ranks, layout, presum, tokens, width, top_k
):
    """The eager call stages its rows, and the graph's are written and read where they lie."""
    layer = Layer(torch, ranks, layout, tokens, width, top_k, presum=presum)
    layer.draw(0, skew=0)
    ranks.each(layer.run)
    layer.check()
    graphs = ranks.capture(layer.run, calls=3)
    for seed, skew in enumerate([0, 1, 8, 0], 1):
        layer.draw(seed, skew)
        ranks.replay(graphs)
        layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert"])
@pytest.mark.parametrize("max_tokens", [None, 300])
def test_one_runner_serves_all_row_counts(torch, ranks, layout, max_tokens):
    for seed, tokens in enumerate([290, 299, 2, 291, 290]):
        layer = Layer(torch, ranks, layout, tokens, 40, 3, max_tokens=max_tokens)
        layer.draw(seed, skew=seed)
        ranks.each(layer.run)
        layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_ranks_may_have_different_limits_of_sms(torch, ranks, layout, tokens):
    layer = Layer(torch, ranks, layout, tokens, 1000, 4)
    layer.draw(0, skew=1)

    def run(rank):
        limit = [8, 1000, 1][rank % 3]
        together(ranks.groups[rank], "layer", lambda: layer.run(rank), limit)

    ranks.each(run)
    layer.check()
    graphs = ranks.capture(run)
    layer.draw(1, skew=0)
    ranks.replay(graphs)
    layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_a_rank_that_stages_its_rows_meets_ranks_that_do_not(torch, ranks, layout, monkeypatch):
    layer = Layer(torch, ranks, layout, 1500, 1000, 5)
    layer.draw(0, skew=0)
    ranks.each(layer.run)
    monkeypatch.setattr(ranks.groups[0]._owner.planner.connections["cuda"][0].pool, "limit", 0)
    graphs = ranks.capture(layer.run)
    layer.draw(1, skew=1)
    ranks.replay(graphs)
    layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_the_kernels_for_gpus_without_bulk_copies(torch, ranks, layout, tokens, monkeypatch):
    from unicomm_cuda import _moe_layout

    monkeypatch.setitem(_moe_layout.MACROS, "WITHOUT_BULK_COPIES", 1)
    layer = Layer(torch, ranks, layout, tokens, 1016, 5, presum=True)  # a shape with no plan yet
    layer.draw(0, skew=0)
    ranks.each(layer.run)
    layer.check()
    ranks.replay(ranks.capture(layer.run))
    layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert", "padded"])
@pytest.mark.parametrize("width", [33, 7168])
def test_a_weighted_combines_gradient_in_one_pass(torch, ranks, layout, width):
    """Rank 0 asks for no gradient of its weights, and rank 2 only spreads."""
    layer = Layer(torch, ranks, layout, 200, width, 5)
    layer.draw(0, skew=1)
    layer.x[0][:5], layer.weights[0][5:10] = 0, 0
    ranks.each(layer.run)
    sent = [layer.results[rank][0] for rank in range(ranks.size)]
    y = [torch.where(d.x.any(-1, keepdim=True), d.x.flip(-1), torch.nan) for d in sent]
    weights = [d.topk_weights.sum(-1, keepdim=True) for d in sent]

    def backward(rank, spreading=(2,)):
        routes, grad = sent[rank].handle._routing, layer.x[rank]
        call = partial(routes.spread_weighted, grad, y[rank], weights[rank], rank > 0)
        if rank in spreading:
            call = partial(routes.spread, (routes.call.framework.spec(grad),), [grad], True)
        return together(ranks.groups[rank], "backward", call)

    # Loading a kernel waits for the device, so no rank may have to load one that the others skip.
    ranks.each(partial(backward, spreading=range(ranks.size)))
    ranks.each(partial(backward, spreading=()))
    for rank, (rows, *dots) in enumerate(ranks.each(backward)):
        d = sent[rank]
        assert torch.equal(rows, d.x if rank == 2 else d.x * weights[rank].bfloat16())
        for dot in dots:
            assert torch.equal(dot, (d.x.float() * d.x.flip(-1)).sum(-1, keepdim=True))
    ranks.check()


def test_rows_may_hold_the_bits_of_an_empty_inbox(torch, ranks):
    from unicomm_cuda._layout import ROW_INBOX_EMPTY

    empty = (ROW_INBOX_EMPTY << 32 | ROW_INBOX_EMPTY) - 2**64
    words = torch.tensor([empty, empty ^ 1 << 32, empty ^ 1, -1], device="cuda")
    ids = torch.arange(ranks.size, device="cuda").expand(2, -1).contiguous()
    weights = ids.float()
    for _ in range(3):  # so that both inboxes are used again
        x = words[torch.randint(4, (ranks.size, 2, 64), device="cuda")]

        def dispatch(rank, x=x):
            group = ranks.groups[rank]
            return uc.moe_dispatch(x[rank], ids, weights, ranks.size, max_tokens=2, group=group)

        for d in ranks.each(dispatch):
            assert torch.equal(d.x[: 2 * ranks.size], x.flatten(0, 1))


@pytest.mark.parametrize("quant", ["fp8", "fp8_pow2", "mxfp8", "mxfp8_ceil"])
@pytest.mark.parametrize(("tokens", "width"), [(3, 1000), (200, 7168)])
def test_quantising_on_the_way_gives_the_bits_of_quantising_on_the_host(
    torch, ranks, quant, tokens, width
):
    layer = Layer(torch, ranks, "expert", tokens, width, 4)
    layer.draw(0, skew=0)
    for x in layer.x:
        x.normal_()
    on_host = {
        "fp8": uc.fp8_quantize,
        "fp8_pow2": lambda x: uc.fp8_quantize(x, power_of_two=True),
        "mxfp8": uc.mxfp8_quantize,
        "mxfp8_ceil": lambda x: uc.mxfp8_quantize(x, rounding="ceil"),
    }[quant]

    def dispatch(rank):
        tensors = layer.x[rank], layer.ids[rank], layer.weights[rank]
        return uc.moe_dispatch(*tensors, layer.experts, quant=quant, group=ranks.groups[rank])

    all_x, all_ids = torch.cat(layer.x), torch.cat(layer.ids)
    for rank, d in enumerate(ranks.each(dispatch)):
        here = all_ids // LOCAL_EXPERTS == rank
        expected = on_host(all_x[here.nonzero()[all_ids[here].argsort(stable=True), 0]].cpu())
        for part in ("data", "scales"):
            got, wanted = (getattr(each, part).cpu().view(torch.uint8) for each in (d.x, expected))
            assert torch.equal(got, wanted), part


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_batches_for_deep_ep(torch, ranks, quant, tokens):
    layer = Layer(torch, ranks, "padded", tokens, 1000, 4)
    layer.draw(0, skew=1)
    for ids in layer.ids:
        ids[::2, 3] = ids[::2, 1]
    all_x, all_ids = torch.cat(layer.x), torch.cat(layer.ids)
    y = torch.ones(LOCAL_EXPERTS, ranks.size * tokens, 8, device="cuda")

    def run(rank):
        x, ids, weights = layer.x[rank], layer.ids[rank], layer.weights[rank]
        group = ranks.groups[rank]
        results, handle = moe_dispatch_batched(x, ids, weights, layer.experts, quant, tokens, group)
        layer.results[rank] = *results, moe_combine_batched(y, ids, weights, handle)

    for how in (lambda: ranks.each(run), lambda: ranks.replay(ranks.capture(run))):
        how()
        for rank, (*rows, counts, combined) in layer.results.items():
            total = (layer.weights[rank] * (layer.ids[rank] >= 0)).sum(1, keepdim=True)
            assert torch.equal(combined, total.expand(-1, 8))
            for expert, count in enumerate(counts.tolist()):
                sent = all_x[(all_ids == rank * LOCAL_EXPERTS + expert).any(1)]
                if quant:
                    data, scales = uc.fp8_quantize(sent.cpu())
                    assert torch.equal(rows[1][expert, :, :count].cpu(), scales.T)
                    sent = data.cuda()
                assert torch.equal(rows[0][expert, :count].float(), sent.float())
