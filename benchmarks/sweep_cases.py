"""The cases of sweep.py. The ops were tuned on rows of 4,096, 7,168 and 8,192, and not on these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import all_reduce_sglang
import helix_trtllm
import torch
from decode_ops import randoms
from torch.nn.functional import cross_entropy, linear, rms_norm, silu

import unicomm as uc
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm._tools.bench.gpu_libraries import PeerLibraries
from unicomm._tools.one_gpu import OneGpu
from unicomm_torch.nn import vocab_parallel_cross_entropy


class Model(NamedTuple):
    name: str
    hidden: int
    inner: int
    heads: int
    vocabulary: int


UNTUNED = (
    Model("gpt-oss", 2880, 11520, 64, 201_088),
    Model("Qwen-14B", 5120, 13824, 40, 152_064),
    Model("Gemma-9B", 3584, 14336, 16, 256_000),
)
LLAMAS = Model("Llama-8B", 4096, 14336, 32, 128_256), Model("Llama-70B", 8192, 28672, 64, 128_256)
#: cuBLAS's FP8 GEMM needs whole tiles.
WHOLE_TILES = LLAMAS[1], Model("Mistral-24B", 5120, 32768, 32, 131_072)

#: A peer's name, and one of its kernels as a function that runs it for a rank.
Peers = Iterable[tuple[str, Callable[[int], Any]]]


class Work(NamedTuple):
    #: By operand, and then by rank.
    operands: list[list[Any]]
    #: Every rank's result, from all of them in float32 and without unicomm.
    dense: Callable[..., Sequence[Any]]
    #: "unicomm" first. Each takes a rank's group and operands.
    forms: dict[str, Callable[..., Any]]
    peers: Callable[[], Peers] = tuple
    #: As a part of the result's norm.
    tolerance: float = 0.01


class Case(NamedTuple):
    name: str
    make: Callable[[OneGpu, int, Model], Work]
    has_backward: bool = True
    sizes: Sequence[int] = (2, 4, 8)
    #: Of all ranks together. An op that divides them gives each rank at least one.
    tokens: Sequence[int] = (1, 24, 200, 1500, 8192)
    models: Sequence[Model] = UNTUNED
    has_gemm: bool = False
    runs_on_cpu: bool = True


def _weights(ranks: OneGpu, columns: int, inner: int) -> list[Any]:
    return [weight / inner**0.5 for weight in randoms(ranks, columns, inner)]


def _share(ranks: OneGpu, tokens: int) -> int:
    return -(-tokens // ranks.size)


@functools.cache
def _libraries(size: int, blocks: int) -> PeerLibraries:
    return PeerLibraries(size, blocks)


def all_reduce(ranks: OneGpu, tokens: int, model: Model) -> Work:
    x, out, blocks = (*(randoms(ranks, tokens, model.hidden) for _ in range(2)), ranks.blocks)

    def peers() -> Peers:
        yield "vLLM", _libraries(ranks.size, blocks).vllm(x, out)
        yield from (
            ("TensorRT-LLM", form) for form in _libraries(ranks.size, blocks).trtllm(x, out)
        )
        # Back-to-back calls of it hang at these sizes, and its last kernel overwrites the input.
        # Part `all_reduce` of gpu.py has both, with another kernel between the calls.
        if not (ranks.size == 8 and 128 << 10 < x[0].nbytes <= 256 << 10):
            yield from (("SGLang", form) for form in all_reduce_sglang.forms(blocks, x, out)[:-1])

    def in_two_calls(group: uc.Group, x: Any) -> Any:
        share = uc.reduce_scatter(x.view(-1), group=group)
        return uc.all_gather(share, group=group).view_as(x)

    forms = {"unicomm": lambda group, x: uc.all_reduce(x, group=group), "unfused": in_two_calls}
    return Work([x], lambda x: [sum(x)] * len(x), forms, peers)


def quantized_all_reduce(ranks: OneGpu, tokens: int, model: Model) -> Work:
    forms = {
        "unicomm": lambda group, x: uc.all_reduce(x, quant="fp8", group=group),
        "without quant": lambda group, x: uc.all_reduce(x, group=group),
    }
    x = randoms(ranks, tokens, model.hidden)
    return Work([x], lambda x: [sum(x)] * len(x), forms, tolerance=0.06)


def all_gather(ranks: OneGpu, tokens: int, model: Model) -> Work:
    """Its peer is an all-reduce of the rows among zeros, with those already in place."""
    x = randoms(ranks, _share(ranks, tokens), model.hidden)

    def peers() -> Peers:
        spread = [
            torch.cat([own * (rank == place) for place in range(ranks.size)])
            for rank, own in enumerate(x)
        ]
        yield "all-reduce", lambda rank: uc.all_reduce(spread[rank], group=ranks.groups[rank])

    forms = {"unicomm": lambda group, x: uc.all_gather(x, group=group)}
    return Work([x], lambda x: [torch.cat(x)] * len(x), forms, peers)


def reduce_scatter(ranks: OneGpu, tokens: int, model: Model) -> Work:
    forms = {
        "unicomm": lambda group, x: uc.reduce_scatter(x, group=group),
        "all-reduce": lambda group, x: uc.all_reduce(x, group=group).chunk(group.size)[group.rank],
    }
    x = randoms(ranks, ranks.size * _share(ranks, tokens), model.hidden)
    return Work([x], lambda x: sum(x).chunk(len(x)), forms)


def all_to_all(ranks: OneGpu, tokens: int, model: Model) -> Work:
    def by_gathering(group: uc.Group, x: Any) -> Any:
        everything = uc.all_gather(x, group=group).view(group.size, group.size, -1)
        return everything[:, group.rank].reshape(x.shape)

    def dense(x: list[Any]) -> list[Any]:
        return [*map(torch.cat, zip(*(own.chunk(len(x)) for own in x), strict=True))]

    forms = {"unicomm": lambda group, x: uc.all_to_all(x, group=group), "gather": by_gathering}
    return Work([randoms(ranks, ranks.size * _share(ranks, tokens), model.hidden)], dense, forms)


def rmsnorm(ranks: OneGpu, tokens: int, model: Model, quant: str | None = None) -> Work:
    def norm(h: Any, weight: Any) -> Any:
        return rms_norm(h, [model.hidden], weight, 1e-6)

    def fused(group: uc.Group, *operands: Any) -> Any:
        return uc.all_reduce_rmsnorm(*operands, quant=quant, group=group)[0]

    def unfused(group: uc.Group, x: Any, residual: Any, weight: Any) -> Any:
        normed = norm(uc.all_reduce(x, group=group) + residual, weight)
        return uc.fp8_quantize(normed) if quant else normed

    def dense(x: list[Any], residual: list[Any], weight: list[Any]) -> list[Any]:
        total = sum(x)
        return [norm(total + own, w) for own, w in zip(residual, weight, strict=True)]

    def peers() -> Peers:
        normed, h = (randoms(ranks, tokens, model.hidden) for _ in range(2))
        norms = list(zip(residual, weight, h, strict=True))
        kernels = _libraries(ranks.size, ranks.blocks).trtllm(x, normed, norms)
        return [("TensorRT-LLM", kernel) for kernel in kernels]

    x, residual = (randoms(ranks, tokens, model.hidden) for _ in range(2))
    weight, forms = randoms(ranks, model.hidden), {"unicomm": fused, "unfused": unfused}
    if quant:  # the peer has other scales, and needs rows in whole runs of 512
        return Work([x, residual, weight], dense, forms, tolerance=0.04)
    return Work([x, residual, weight], dense, forms, peers)


def swap(ranks: OneGpu, tokens: int, model: Model) -> Work:
    def unfused(group: uc.Group, logits: Any) -> Any:
        arrived = uc.all_to_all(logits, group=group)
        return arrived.unflatten(0, (group.size, -1)).transpose(0, 1).flatten(1)

    logits = randoms(ranks, ranks.size * _share(ranks, tokens), model.vocabulary // ranks.size)
    forms = {"unicomm": lambda group, x: uc.swap_batch_vocab(x, group=group), "unfused": unfused}
    return Work([logits], lambda x: torch.cat(x, 1).chunk(len(x)), forms, tolerance=0)


def helix(ranks: OneGpu, tokens: int, model: Model) -> Work:
    """TensorRT-LLM has only the exchange, so our merge kernel follows it."""
    outputs = randoms(ranks, tokens, model.heads // ranks.size, ranks.size, 128)
    stats = [torch.rand(*own.shape[:-1], 2, device=ranks.device) + 0.5 for own in outputs]
    framework, blocks = framework_of(stats[0]), ranks.blocks
    kernels = kernels_for(framework, framework.device(stats[0]))

    def merged(arrived: Sequence[Any]) -> Any:
        out = arrived[0].new_empty(*arrived[0].shape[:-2], 128)
        kernels.merge_attention(*arrived, out)
        return out

    def dense(outputs: list[Any], stats: list[Any]) -> Sequence[Any]:
        peaks, sums = torch.stack(stats).unbind(-1)
        weights = torch.softmax(peaks + sums.log(), 0)
        return (weights[..., None] * torch.stack(outputs)).sum(0).unbind(-2)

    def peers() -> Peers:
        for overlap in (False, True):
            exchange = helix_trtllm.all_to_all(blocks, outputs, stats, overlap)
            yield "TensorRT-LLM", lambda rank, exchange=exchange: merged(exchange(rank))

    forms = {
        "unicomm": lambda group, *own: uc.helix_merge(*own, group=group),
        "unfused": lambda group, *own: merged(uc.helix_all_to_all(*own, group=group)),
    }
    return Work([outputs, stats], dense, forms, peers)


def loss(ranks: OneGpu, tokens: int, model: Model) -> Work:
    """An eighth of the vocabulary is divided here, so that all ranks' logits fit one GPU."""
    logits = randoms(ranks, tokens, model.vocabulary // 8 // ranks.size)
    target = torch.randint(ranks.size * logits[0].shape[1], [tokens], device=ranks.device)

    def plain(logits: Any) -> Any:
        return cross_entropy(logits.float(), target, reduction="none")

    def unfused(group: uc.Group, own: Any) -> Any:
        return plain(uc.all_gather(own, dim=1, group=group) if group.size > 1 else own)

    forms = {
        "unicomm": lambda group, own: vocab_parallel_cross_entropy(own, target, group=group),
        "torch": unfused,
    }
    return Work([logits], lambda logits: [plain(torch.cat(logits, 1))] * len(logits), forms)


def _gathered_product(x: list[Any], weights: list[Any]) -> list[Any]:
    whole = torch.cat(x)
    return [linear(whole, weight) for weight in weights]


def _scattered_product(x: list[Any], weights: list[Any]) -> Sequence[Any]:
    return sum(map(linear, x, weights)).chunk(len(x))


def gather_matmul(ranks: OneGpu, tokens: int, model: Model) -> Work:
    x = randoms(ranks, _share(ranks, tokens), model.hidden)
    forms = {
        "unicomm": lambda group, x, w: uc.all_gather_matmul(x, w, trans_b=True, group=group),
        "unfused": lambda group, x, w: linear(uc.all_gather(x, group=group), w),
    }
    weights = _weights(ranks, model.inner // ranks.size, model.hidden)
    return Work([x, weights], _gathered_product, forms)


def matmul_scatter(ranks: OneGpu, tokens: int, model: Model) -> Work:
    inner = model.inner // ranks.size
    forms = {
        "unicomm": lambda group, x, w: uc.matmul_reduce_scatter(x, w, trans_b=True, group=group),
        "unfused": lambda group, x, w: uc.reduce_scatter(linear(x, w), group=group),
    }
    x = randoms(ranks, ranks.size * _share(ranks, tokens), inner)
    return Work([x, _weights(ranks, model.hidden, inner)], _scattered_product, forms)


def mlp(ranks: OneGpu, tokens: int, model: Model, autocast: bool = False) -> Work:
    def fused(group: uc.Group, x: Any, gate: Any, up: Any, down: Any) -> Any:
        gate, up = uc.all_gather_matmul(x, (gate, up), trans_b=True, group=group)
        return uc.matmul_reduce_scatter(silu(gate) * up, down, trans_b=True, group=group)

    def local(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return linear(silu(linear(x, gate)) * linear(x, up), down)

    def unfused(group: uc.Group, x: Any, *weights: Any) -> Any:
        return uc.reduce_scatter(local(uc.all_gather(x, group=group), *weights), group=group)

    def dense(x: list[Any], *weights: list[Any]) -> Sequence[Any]:
        return sum(map(partial(local, torch.cat(x)), *weights)).chunk(len(x))

    inner, forms = model.inner // ranks.size, {"unicomm": fused, "unfused": unfused}
    shapes = (inner, model.hidden), (inner, model.hidden), (model.hidden, inner)
    weights = [_weights(ranks, *shape) for shape in shapes]
    if autocast:
        weights = [[own.float() for own in weight] for weight in weights]
        mode = torch.autocast(ranks.device, torch.bfloat16, cache_enabled=False)
        forms = {name: mode(form) for name, form in forms.items()}
    x = randoms(ranks, _share(ranks, tokens), model.hidden)
    return Work([x, *weights], dense, forms, tolerance=0.02)


def fp8_matmul(ranks: OneGpu, tokens: int, model: Model) -> Work:
    """With a scale for each tile of the weight."""

    def unfused(group: uc.Group, x: uc.FP8, weight: uc.FP8) -> Any:
        x = uc.all_gather(x, group=group) if group.size > 1 else x
        a, b = (each.data.view(torch.float8_e4m3fn) for each in (x, weight))
        scales = x.scales.t().contiguous().t(), weight.scales.t()
        return torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.bfloat16)

    x = [*map(uc.fp8_quantize, randoms(ranks, _share(ranks, tokens), model.hidden))]
    weights = map(uc.fp8_quantize, _weights(ranks, model.inner // 4, model.hidden))
    tiled = [uc.FP8(data, scales[::128].contiguous()) for data, scales in weights]
    forms = {
        "unicomm": lambda group, x, w: uc.all_gather_matmul(x, w, trans_b=True, group=group),
        "torch": unfused,
    }
    return Work([x, tiled], _gathered_product, forms)


def dequantizing_matmul(ranks: OneGpu, tokens: int, model: Model, dtype: str) -> Work:
    """FP8 with bfloat16 for a result of that type, or with FP8 for a float32 one."""

    def plain(operand: Any) -> Any:
        return uc.fp8_dequantize(operand, dtype) if isinstance(operand, uc.FP8) else operand

    x = [*map(uc.fp8_quantize, randoms(ranks, _share(ranks, tokens), model.hidden))]
    weights = _weights(ranks, model.inner // 8, model.hidden)
    fused = partial(uc.all_gather_matmul, trans_b=True, out_dtype=dtype)
    forms = {
        "unicomm": lambda group, x, w: fused(x, w, group=group),
        "unfused": lambda group, x, w: linear(plain(uc.all_gather(x, group=group)), plain(w)),
    }
    weights = [*map(uc.fp8_quantize, weights)] if dtype == "float32" else weights
    return Work([x, weights], _gathered_product, forms)


_MATMULS = {"all_gather_matmul": gather_matmul, "matmul_reduce_scatter": matmul_scatter, "mlp": mlp}
_DECODE = 1, 8, 32, 128
_gemm = partial(Case, sizes=[2, 8], tokens=[1, 200, 1500, 8192], has_gemm=True)
_quantized = partial(_gemm, has_backward=False, sizes=[2])
_tiled = partial(_quantized, models=WHOLE_TILES, runs_on_cpu=False)

CASES = [
    Case("all_reduce", all_reduce),
    Case("all_reduce, FP8", quantized_all_reduce, has_backward=False),
    Case("all_gather", all_gather, has_backward=False),
    Case("reduce_scatter", reduce_scatter),
    Case("all_to_all", all_to_all, tokens=(1, 24, 200, 1500)),
    Case("rmsnorm", rmsnorm),
    Case("rmsnorm, FP8", partial(rmsnorm, quant="fp8"), has_backward=False),
    Case("swap_batch_vocab", swap, tokens=_DECODE),
    Case("helix_merge", helix, has_backward=False, tokens=_DECODE),
    Case("cross_entropy", loss, sizes=[1]),
    # Its gradient counts once, and that of a gather once for each rank.
    Case("cross_entropy, divided", loss, has_backward=False, sizes=[2, 8]),
    *(_gemm(name, make) for name, make in _MATMULS.items()),
    *(
        _gemm(name, make, sizes=[8], tokens=[8192], models=[model])
        for name, make in _MATMULS.items()
        for model in LLAMAS
    ),
    _gemm("mlp, autocast", partial(mlp, autocast=True), sizes=[2]),
    _tiled("FP8 x FP8", fp8_matmul, sizes=[1, 2], tokens=[32, 256, 4096]),
    _quantized("FP8 x bfloat16", partial(dequantizing_matmul, dtype="bfloat16")),
    _quantized("FP8 x FP8 to float32", partial(dequantizing_matmul, dtype="float32")),
]
