"""MoE with ranks as threads, whose kernels really race each other."""

import pytest

import unicomm as uc

pytestmark = pytest.mark.gpu


LOCAL_EXPERTS = 4


class Layer:
    """Small whole numbers, so that every sum is exact. Rank 1 has fewer tokens than the others."""

    def __init__(self, torch, ranks, layout, tokens, width, top_k):
        self.torch, self.ranks, self.layout, self.tokens = torch, ranks, layout, tokens
        self.experts = LOCAL_EXPERTS * ranks.size
        counts = [tokens // 3 if rank == 1 else tokens for rank in range(ranks.size)]
        self.x = [torch.empty(count, width, device="cuda").bfloat16() for count in counts]
        self.ids = [torch.empty(count, top_k, device="cuda").long() for count in counts]
        self.weights = [torch.empty(count, top_k, device="cuda") for count in counts]
        self.results = {}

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
        d = uc.moe_dispatch(
            *tensors, self.experts, self.layout, max_tokens=self.tokens, group=group
        )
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


@pytest.mark.parametrize("layout", ["rank", "expert", "padded"])
@pytest.mark.parametrize(
    ("tokens", "width", "top_k"), [(1, 7168, 8), (40, 7168, 8), (7, 33, 3), (1500, 1024, 5)]
)
def test_a_graph_follows_new_routing_at_each_replay(torch, ranks, layout, tokens, width, top_k):
    layer = Layer(torch, ranks, layout, tokens, width, top_k)
    layer.draw(0, skew=0)
    ranks.each(layer.run)
    layer.check()
    graphs = ranks.capture(layer.run, calls=3)
    for seed, skew in enumerate([0, 1, 8, 0], 1):
        layer.draw(seed, skew)
        ranks.replay(graphs)
        layer.check()


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_a_limit_of_sms_changes_no_bits(torch, ranks, layout):
    layer = Layer(torch, ranks, layout, 300, 7168, 4)
    layer.draw(0, skew=1)
    ranks.each(lambda rank: ranks.groups[rank].configure(max_sms=3))
    try:
        ranks.each(layer.run)
    finally:
        ranks.each(lambda rank: ranks.groups[rank].configure(max_sms=1000))
    layer.check()


@pytest.mark.parametrize("quant", ["fp8", "fp8_pow2", "mxfp8", "mxfp8_ceil"])
def test_quantising_on_the_way_gives_the_bits_of_quantising_on_the_host(torch, ranks, quant):
    layer = Layer(torch, ranks, "expert", 50, 7168, 4)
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
