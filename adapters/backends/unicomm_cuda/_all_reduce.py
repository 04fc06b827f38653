"""Launches kernels/cuda/all_reduce.cu."""

from __future__ import annotations

from _unicomm_shared.gpu.streams import capture_of
from unicomm.plugin import DType

from ._arena import Arena, padded
from ._kernels import REDUCE_OPS
from ._launch import PeerLaunch
from ._layout import MAX_RANKS, THREADS, VECTOR_BYTES, ceil_div

_MIN_THREADS = 128
_STREAMING_BYTES = 8 << 20
# Words of Args.
_REGISTERED = 2
_X_AT, _OUT_AT = slice(3, 3 + MAX_RANKS), slice(3 + MAX_RANKS, 3 + 2 * MAX_RANKS)


class AllReduce:
    def __init__(self, arena: Arena, algorithm: str, dtype: DType, elements: int, op: str) -> None:
        self._arena, self._nbytes = arena, elements * dtype.itemsize
        self._general, self._plain = (
            arena.function("all_reduce", dtype, algorithm + variant) for variant in ("", "_plain")
        )
        self._is_ragged, self._is_sum = self._nbytes % VECTOR_BYTES != 0, op == "sum"
        self._pulls, self._one_shot = not algorithm.endswith("push"), algorithm == "one_shot"

        vectors = ceil_div(self._nbytes, VECTOR_BYTES)
        vectors_of_a_warp = 32 * (arena.peers.size if algorithm == "two_shot_push" else 1)
        warps = max(ceil_div(vectors, vectors_of_a_warp), 1)
        most = arena.bulk_blocks if self._pulls else arena.blocks
        blocks = min(most, ceil_div(warps * 32, _MIN_THREADS))
        threads = min(THREADS, ceil_div(warps, blocks) * 32)
        block_vectors = ceil_div(vectors, 8 * blocks) * 8  # whole cache lines
        words = [0, 0, 0, *padded([]), *padded([]), elements, REDUCE_OPS.index(op), block_vectors]
        words += arena.round_bytes // most // VECTOR_BYTES, self._nbytes >= _STREAMING_BYTES
        self._launch = PeerLaunch(arena, blocks, threads, words)

    def __call__(self, x: int, out: int, stream: int) -> None:
        if not self._nbytes:
            return
        words, arena = self._launch.words, self._arena
        words[0], words[1] = x, out
        whole_vectors = not ((x | out) % VECTOR_BYTES or self._is_ragged)
        if self._pulls:
            # One-shot in place would overwrite what a peer has yet to read, so it stages.
            direct = whole_vectors and not (self._one_shot and x == out)
            if arena.segments:
                words[_X_AT] = arena.seen_at(x * direct, self._nbytes)
                words[_OUT_AT] = arena.seen_at(out * direct, self._nbytes)
            notes = arena.peers.notes_graphs and direct and capture_of(stream) is not None
            words[_REGISTERED] = arena.graphs.entry(x, out, self._nbytes) if notes else 0
        self._launch(self._plain if whole_vectors and self._is_sum else self._general, stream)
