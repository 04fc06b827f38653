"""Launches kernels/cuda/all_reduce.cu."""

from __future__ import annotations

from unicomm.plugin import DType

from ._arena import Arena, padded
from ._kernels import REDUCE_OPS
from ._launch import PeerLaunch
from ._layout import MAX_RANKS, THREADS, VECTOR_BYTES, ceil_div

_MIN_THREADS = 128
_STREAMING_BYTES = 8 << 20
_X_AT, _OUT_AT = slice(2, 2 + MAX_RANKS), slice(2 + MAX_RANKS, 2 + 2 * MAX_RANKS)


class AllReduce:
    def __init__(self, arena: Arena, algorithm: str, dtype: DType, elements: int, op: str) -> None:
        self._arena, self._nbytes = arena, elements * dtype.itemsize
        self._general, self._plain = (
            arena.function("all_reduce", dtype, algorithm + variant) for variant in ("", "_plain")
        )
        self._is_ragged, self._is_sum = self._nbytes % VECTOR_BYTES != 0, op == "sum"
        self._pulls, self._one_shot = algorithm != "push", algorithm == "one_shot"

        vectors = ceil_div(self._nbytes, VECTOR_BYTES)
        warps = max(ceil_div(vectors, 32), 1)
        blocks = min(arena.blocks, ceil_div(warps * 32, _MIN_THREADS))
        threads = min(THREADS, ceil_div(warps, blocks) * 32)
        block_vectors = ceil_div(vectors, 8 * blocks) * 8  # whole cache lines
        words = [0, 0, *padded([]), *padded([]), elements, REDUCE_OPS.index(op), block_vectors]
        words += arena.round_bytes // VECTOR_BYTES, self._nbytes >= _STREAMING_BYTES
        self._launch = PeerLaunch(arena, blocks, threads, words)

    def __call__(self, x: int, out: int, stream: int) -> None:
        if not self._nbytes:
            return
        words, arena = self._launch.words, self._arena
        words[0], words[1] = x, out
        whole_vectors = not ((x | out) % VECTOR_BYTES or self._is_ragged)
        if arena.segments and self._pulls:
            # One-shot in place would overwrite what a peer has yet to read, so it stages.
            direct = whole_vectors and not (self._one_shot and x == out)
            words[_X_AT] = arena.seen_at(x * direct, self._nbytes)
            words[_OUT_AT] = arena.seen_at(out * direct, self._nbytes)
        self._launch(self._plain if whole_vectors and self._is_sum else self._general, stream)
