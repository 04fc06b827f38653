"""Launches kernels/cuda/all_reduce.cu."""

from __future__ import annotations

from _unicomm_shared.gpu.streams import capture_of
from unicomm.plugin import DType

from ._arena import Arena, padded
from ._kernels import REDUCE_OPS
from ._launch import PeerLaunch
from ._layout import MOST_PLAIN_BYTES, THREADS, VECTOR_BYTES, ceil_div

#: By algorithm: how much of the message is worth a further block.
_BLOCK_BYTES = {
    "push": 2 << 10,
    "two_shot_push": 8 << 10,
    "one_shot": 2 << 10,
    "two_shot": 12 << 10,
}
_STREAMING_BYTES = 8 << 20
# Words of Args.
_REGISTERED, _X_AT, _OUT_AT = 2, slice(10, 18), slice(18, 26)


class AllReduce:
    def __init__(self, arena: Arena, algorithm: str, dtype: DType, elements: int, op: str) -> None:
        self._arena, self._nbytes = arena, elements * dtype.itemsize
        self._pulls, self._one_shot = not algorithm.endswith("push"), algorithm == "one_shot"
        aligned = "_plain" if self._pulls or self._nbytes % VECTOR_BYTES == 0 else "_ragged"
        self._general, self._aligned = (
            arena.function("all_reduce", dtype, algorithm + variant)
            for variant in ("", aligned if op == "sum" else "")
        )

        # Between GPUs the link limits a long call, and on a shared one the SMs do.
        most = arena.bulk_blocks if self._pulls and arena.topology.has_own_gpus else arena.blocks
        has_tail = self._pulls and self._nbytes % VECTOR_BYTES != 0
        vectors = ceil_div(self._nbytes, VECTOR_BYTES)
        owners = arena.peers.size if algorithm.startswith("two_shot") else 1
        wanted = ceil_div(self._nbytes, _BLOCK_BYTES[algorithm])
        wanted = min(wanted, max(most // 2, ceil_div(wanted, 2)))  # the last SMs gain the least
        # A push gives a thread a second vector only once all blocks are full.
        needed = 1 if self._pulls else ceil_div(vectors, owners * THREADS)
        blocks = max(min(max(wanted, needed), most, arena.blocks - has_tail), 1)
        warps = max(ceil_div(vectors, 32 * owners * blocks), 4 if self._pulls else 1)
        block_vectors = ceil_div(vectors, 8 * blocks) * 8  # whole cache lines
        words = [0, 0, 0, self._nbytes // VECTOR_BYTES, elements, blocks]
        words += REDUCE_OPS.index(op), block_vectors
        words += arena.round_bytes // most // VECTOR_BYTES, self._nbytes >= _STREAMING_BYTES
        words += padded([]) * 2
        self._launch = PeerLaunch(arena, blocks + has_tail, min(32 * warps, THREADS), words)

    def __call__(self, x: int, out: int, stream: int) -> None:
        if not self._nbytes:
            return
        words, arena = self._launch.words, self._arena
        words[0], words[1] = x, out
        is_aligned = not (x | out) % VECTOR_BYTES
        if self._pulls:
            # One-shot in place would overwrite what a peer has yet to read, so it stages.
            direct = is_aligned and self._nbytes < MOST_PLAIN_BYTES
            direct = direct and not (self._one_shot and x == out)
            if arena.segments:
                words[_X_AT] = arena.seen_at(x * direct, self._nbytes)
                words[_OUT_AT] = arena.seen_at(out * direct, self._nbytes)
            notes = arena.peers.notes_graphs and direct and capture_of(stream) is not None
            words[_REGISTERED] = arena.graphs.entry(x, out, self._nbytes) if notes else 0
        self._launch(self._aligned if is_aligned else self._general, stream)
