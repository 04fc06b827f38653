"""MoE dispatch plus combine, with experts that do nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import unicomm as uc

from ..._contracts.spec import Tensor
from .arrays import NumPyArrays
from .libraries import Library, Peer
from .timing import Case, Variant, matches

_HIDDEN, _TOP_K, _EXPERTS = 2048, 4, 16


def moe_case(tokens: int, world: uc.Group, arrays: NumPyArrays, peers: Sequence[Library]) -> Case:
    rank, size = world.rank, world.size
    local = math.ceil(_EXPERTS / size)
    experts = local * size
    random = np.random.default_rng(0)
    all_ids = random.random((size * tokens, experts)).argsort(1)[:, :_TOP_K]
    all_x = random.integers(-8, 9, (size * tokens, _HIDDEN), np.int8)
    mine = slice(rank * tokens, (rank + 1) * tokens)
    gates = (random.integers(1, 5, all_ids.shape) / 8).astype(np.float32)[mine]
    x, weights = arrays.tensor(all_x[mine]), arrays.tensor(gates)
    ids = arrays.xp.asarray(all_ids[mine].copy())

    own = range(rank * local, (rank + 1) * local)
    rows = all_x[np.concatenate([np.nonzero(all_ids == expert)[0] for expert in own])]
    combined = all_x[mine] * gates.sum(1, keepdims=True)

    def is_right(result: Any, calls: int) -> bool:
        arrived, returned = map(arrays.values, result)
        return np.array_equal(arrived, rows) and matches(returned, combined, 0)

    def fused() -> tuple[Tensor, Tensor]:
        d = uc.moe_dispatch(x, ids, weights, experts, group=world)
        return d.x, uc.moe_combine(d.x, d.handle, weights=d.topk_weights)

    nbytes = tokens * _TOP_K * _HIDDEN * arrays.itemsize
    label = f"{tokens}x{_HIDDEN}, top-{_TOP_K} of {experts}"
    case = Case("moe", label, nbytes, 2 * nbytes * (size - 1) / size)
    case.contenders["unicomm"] = [Variant(fused, is_right)]
    for peer in peers:
        if not isinstance(peer, Peer):
            case.declined[peer.name] = "it has no all-to-all"
            continue
        call = partial(_sort_and_exchange, arrays, peer, x, ids, weights, size, local)
        case.contenders[peer.name] = [Variant(call, is_right)]
    return case


def _sort_and_exchange(
    arrays: NumPyArrays, peer: Peer, x: Tensor, ids: Tensor, weights: Tensor, size: int, local: int
) -> tuple[Tensor, Tensor]:
    """The same rows and sums from a sort, gathers and all-to-alls."""
    xp, slots = arrays.xp, ids.reshape(-1)

    def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = arrays.empty(sum(received), rows.shape[1])
        peer.exchange_rows(rows, out, sent, received)
        return out

    order = arrays.argsort(slots)
    counts = xp.bincount(slots, minlength=size * local).reshape(size, local)
    arriving = xp.empty_like(counts)
    peer.exchange_rows(counts, arriving, [1] * size, [1] * size)
    sent, received = counts.sum(1).tolist(), arriving.sum(1).tolist()
    by_expert = by_source = exchange(arrays.rows(x, order // _TOP_K), sent, received)
    if local > 1 and size > 1:  # rows arrive by source, and a grouped GEMM needs them by expert
        expert_of_row = arrays.repeat(xp.arange(size * local) % local, arriving.reshape(-1))
        regroup = arrays.argsort(expert_of_row)
        by_expert = arrays.rows(by_source, regroup)
        del by_source
        by_source = arrays.rows(by_expert, arrays.argsort(regroup))
    returned = exchange(by_source, received, sent)
    places = arrays.argsort(order).reshape(ids.shape)
    return by_expert, arrays.weighted_rows(returned, places, weights)
