"""What the launchers of the two MoE kernels share. kernels/cuda/moe.cuh describes the terms."""

from __future__ import annotations

from typing import Any

from unicomm.plugin import REPEATED_ID, Call, DType

from ._arena import Arena
from ._layout import MAX_EXPERTS, ROUND_SLOTS

#: In the order of Layout in moe.cuh.
LAYOUTS = ("rank", "expert", "padded")
MAX_PAYLOADS = 4
_MAX_BLOCKS = 32
_MAX_WINDOW = 32  # a bit for each token
TUNE = dict(
    CHUNK_VECTORS=7,
    READ_X="kKeep",
    WRITE_ROWS="kStream",
    READ_Y="kStream",
    SUM_TERMS=8,
    SUM_VECTORS=2,
    DISCARD=1,
)
WINDOWS = dict(dispatch=8, combine=2)


def macros() -> dict[str, object]:
    sizes = {"ROUND_SLOTS": ROUND_SLOTS, "MAX_EXPERTS": MAX_EXPERTS, "MAX_PAYLOADS": MAX_PAYLOADS}
    return {**sizes, "REPEATED_ID": f"({REPEATED_ID}ll)", **TUNE}


def kernel(arena: Arena, name: str, dtype: DType, **more: object) -> Any:
    return arena.function(f"moe_{name}", dtype, name, **macros(), **more)


def blocks(arena: Arena) -> int:
    return min(arena.blocks, _MAX_BLOCKS)


def longest_window(top_k: int) -> int:
    """The tokens whose slots, each token's rounded up to a power of two, fit one round."""
    return min(_MAX_WINDOW, ROUND_SLOTS >> (max(top_k, 1) - 1).bit_length())


def routing_words(call: Call, tokens: int) -> list[int]:
    """`tokens` to `layout` in both kernels' arguments."""
    params = call.params
    local, layout = params["num_experts"] // call.size, LAYOUTS.index(params["layout"])
    return [tokens, params["room"], params["top_k"], local, layout]
