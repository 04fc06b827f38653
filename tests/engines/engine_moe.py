"""A MoE layer for engines' dispatchers to exchange. Expert n multiplies its rows by n + 1."""

import torch

SIZE, LOCAL, TOP_K, HIDDEN, MOST = 2, 3, 2, 2048, 8
EXPERTS = SIZE * LOCAL
FP8_BLOCK = 128


class Layer:
    def __init__(self, rank, tokens):
        torch.manual_seed(rank + SIZE * tokens)
        self.first = rank * LOCAL
        self.x = torch.randn(tokens, HIDDEN).bfloat16()
        self.weights, self.ids = torch.rand(tokens, EXPERTS).topk(TOP_K)

    def by_rank(self, rows, global_ids, weights):
        """The weighted sum over each row's experts on this rank."""
        is_here = (global_ids >= self.first) & (global_ids < self.first + LOCAL)
        factors = torch.where(is_here, weights * (global_ids + 1), 0).sum(1, keepdim=True)
        return (rows * factors).bfloat16()

    def batched(self, rows, scales, counts):
        """Unweighted, as `[LOCAL, rows, HIDDEN]`, and with NaN beyond each count."""
        if scales is not None:
            rows = rows.float() * scales.repeat_interleave(FP8_BLOCK, -1)
        results = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
        for expert, count in enumerate(counts.tolist()):
            results[expert, :count] = rows[expert, :count] * (self.first + expert + 1)
        return results

    def assert_dense(self, found, is_fp8=False):
        expected = self.x.double() * (self.weights * (self.ids + 1)).sum(1, keepdim=True)
        assert found.dtype == torch.bfloat16
        torch.testing.assert_close(
            found.double(), expected, rtol=0.08 if is_fp8 else 0.01, atol=1e-3
        )
