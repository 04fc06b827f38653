"""A MoE layer for engines' dispatchers to exchange. Expert n multiplies its rows by n + 1."""

import torch

SIZE, LOCAL, TOP_K, HIDDEN, MOST = 2, 3, 2, 2048, 8
EXPERTS = SIZE * LOCAL
FP8_BLOCK = 128


def quantized(x, *unused, **options):
    """In the place of the engines' GPU kernels, with their column-major scales."""
    blocks = x.float().view(len(x), HIDDEN // FP8_BLOCK, FP8_BLOCK)
    scales = blocks.abs().amax(-1).clamp_min(1e-10) / 448
    data = (blocks / scales[..., None]).to(torch.float8_e4m3fn).view(x.shape)
    return data, scales.t().contiguous().t()


def dequantized(rows, scales):
    return rows if scales is None else rows.float() * scales.repeat_interleave(FP8_BLOCK, -1)


class Layer:
    def __init__(self, rank, tokens, padding=0):
        """The last `padding` tokens have no expert."""
        torch.manual_seed(rank + SIZE * tokens)
        self.first = rank * LOCAL
        self.x = torch.randn(tokens, HIDDEN).bfloat16()
        self.weights, self.ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
        self.weights[tokens - padding :], self.ids[tokens - padding :] = 0, -1

    def by_rank(self, rows, scales, global_ids, weights):
        """The weighted sum over each row's experts on this rank."""
        is_here = (global_ids >= self.first) & (global_ids < self.first + LOCAL)
        factors = torch.where(is_here, weights * (global_ids + 1), 0).sum(1, keepdim=True)
        return (dequantized(rows, scales) * factors).bfloat16()

    def batched(self, rows, scales, counts):
        """Unweighted, as `[LOCAL, rows, HIDDEN]`, and with NaN beyond each count."""
        rows = dequantized(rows, scales)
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
