"""What the launchers of the two MoE kernels share. kernels/cuda/moe.cuh describes the terms."""

from __future__ import annotations

from collections.abc import Sequence

from unicomm.plugin import REPEATED_ID, Call

from ._arena import Arena
from ._kernels import BYTES
from ._launch import PeerLaunch
from ._layout import MAX_EXPERTS, ROUND_SLOTS, THREADS

#: In the order of Layout in moe.cuh.
LAYOUTS = ("rank", "expert", "padded")
MAX_PAYLOADS = 4
_MAX_WINDOW = 32  # a bit for each token
#: A kernel is compiled for its shape, which takes a second, only where that can pay: for rows as
#: long as a model's, and few enough tokens that the time is not all spent on moving them.
_MODEL_ROW_BYTES, _DECODE_TOKENS = 2048, 256
#: Up to this many tokens a rank, the rows stay in L2.
CACHED_TOKENS = 64


def macros(blocks: int, shape: Sequence[int] = (), fits_cache: bool = False) -> dict[str, object]:
    return {
        "ROUND_SLOTS": ROUND_SLOTS,
        "MAX_EXPERTS": MAX_EXPERTS,
        "MAX_PAYLOADS": MAX_PAYLOADS,
        "REPEATED_ID": f"({REPEATED_ID}ll)",
        "MOE_BLOCKS": blocks,
        "FITS_CACHE": int(fits_cache),
        **({"SHAPE": ",".join(str(int(word)) for word in shape)} if shape else {}),
    }


def macros_for(
    call: Call, arena: Arena, shapes: Sequence[Sequence[int]], row_bytes: int
) -> dict[str, object]:
    """For the one kernel that serves a call's launches, which have these `shapes`."""
    room = call.params["room"]
    if len(shapes) == 1 and row_bytes >= _MODEL_ROW_BYTES and room <= _DECODE_TOKENS:
        return macros(arena.bulk_blocks, shapes[0], fits_cache=room <= CACHED_TOKENS)
    return macros(arena.bulk_blocks)


def launch(arena: Arena, words: list[int]) -> PeerLaunch:
    gate = arena.function("barrier", BYTES, "await_peers")
    return PeerLaunch(arena, arena.bulk_blocks, THREADS, words, gate=gate)


def longest_window(top_k: int) -> int:
    """The tokens whose slots, each token's rounded up to a power of two, fit one round."""
    return min(_MAX_WINDOW, ROUND_SLOTS >> (max(top_k, 1) - 1).bit_length())


def routing_words(call: Call) -> list[int]:
    """The start of both kernels' Shape."""
    params = call.params
    return [params["top_k"], params["num_experts"] // call.size, LAYOUTS.index(params["layout"])]
