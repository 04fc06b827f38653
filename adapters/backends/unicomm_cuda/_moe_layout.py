"""What the launchers of the MoE kernels share. kernels/cuda/moe.cuh describes the terms.

Ranks must choose alike between the kernels, and cut rows alike. So nothing here may depend on a
rank's own tokens or rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from unicomm.plugin import REPEATED_ID, Call, DType, PointerRunner

from . import _layout
from ._arena import Arena
from ._kernels import BYTES
from ._launch import FittedLaunch
from ._layout import THREADS, VECTOR_BYTES, ceil_div

#: In the order of Layout in moe.cuh.
LAYOUTS = ("rank", "expert", "padded")
MAX_PAYLOADS = 4
WARP_BYTES = 32 * VECTOR_BYTES
#: Of the warps of a flow's block: all that move rows, and those that do so for the peers.
WORKERS = THREADS // 32 - 2
ROW_PRODUCERS = 7

T = TypeVar("T")

_KEPT = 256
_TASK_VECTORS = 8
#: What the decode kernels have tables for, of all ranks together, and of one.
_DECODE_TOKENS, _DECODE_SLOTS, _GREETED_SLOTS = 128, 1024, 512
#: Up to so many bytes of all ranks' tokens, the rows stay in L2 for the next kernel.
CACHED_BYTES = 8 << 20
#: A kernel is compiled for its shape, which takes a second, only for rows as long as a model's.
_MODEL_ROW_BYTES = 2048

MACROS: dict[str, object] = {
    **{
        name: getattr(_layout, name)
        for name in (
            *("MAX_EXPERTS", "MOE_COUNTS_AT", "MOE_BLAME_AT", "GREETINGS_AT", "GREETING_COLUMNS"),
            *("FLOW_FLAGS_AT", "NOTES_AT", "NOTE_SLOTS", "STAGE_TOTAL"),
            *("ROW_INBOX_AT", "ROW_INBOX_BYTES", "ROW_INBOX_MARKS_AT", "ROW_INBOX_EMPTY"),
        )
    },
    "MOE_BLOCKS": _layout.MAX_BULK_BLOCKS,
    "MAX_PAYLOADS": MAX_PAYLOADS,
    "REPEATED_ID": f"({REPEATED_ID}ll)",
    "ROW_PRODUCERS": ROW_PRODUCERS,
    "TASK_VECTORS": _TASK_VECTORS,
    "DECODE_TOKENS": _DECODE_TOKENS,
    "DECODE_SLOTS": _DECODE_SLOTS,
}


class Kernel:
    """The one kernel of a module, for tensors that lie at whole vectors and for any others."""

    def __init__(
        self,
        arena: Arena,
        module: str,
        dtype: DType,
        shape: Sequence[int],
        row_bytes: Sequence[int],
        **forms: object,
    ) -> None:
        name = module.split("_")[1]
        self._general = partial(arena.function, module, dtype, name, **MACROS, **forms)
        special: dict[str, object] = {}
        if max(row_bytes, default=0) >= _MODEL_ROW_BYTES:
            special["SHAPE"] = ",".join(str(int(word)) for word in shape)
            if math.gcd(*row_bytes) % VECTOR_BYTES == 0:
                special["ALIGNED"] = 1
        self._usual = self._general(**special)

    def at(self, *addresses: int) -> Any:
        return self._general() if math.gcd(*addresses) % VECTOR_BYTES else self._usual


def launch(arena: Arena, words: list[int], shared_bytes: int) -> FittedLaunch:
    """Only a flow has shared memory, and lasts long enough for a gate."""
    gate = arena.function("moe_gate", BYTES, "gate", **MACROS) if shared_bytes else None
    return FittedLaunch(arena, arena.bulk_blocks, words, shared_bytes, gate)


def kept(call: Call, arena: Arena, operands: Hashable, build: Callable[[], T]) -> T:
    """What all calls share that differ only in their tokens and rows, as training steps do."""
    params = [
        (name, id(value) if name == "stray" else value) for name, value in call.params.items()
    ]
    key, launchers = (call.op, call.framework, operands, *params), arena.moe_launchers
    if key not in launchers:
        if len(launchers) == _KEPT:
            del launchers[next(iter(launchers))]
        launchers[key] = build()
    return cast("T", launchers[key])


def log2_up(count: int) -> int:
    return (max(count, 1) - 1).bit_length()


def decode_room(call: Call, row_bytes: int, most_bytes: int, token_bytes: int) -> int:
    """`room` as the decode kernels round it up, or 0 if they do not serve the call.

    `token_bytes` is what one token of each rank takes of an inbox.
    """
    room, top_k = 1 << log2_up(call.params["room"]), call.params["top_k"]
    serves = (
        call.size * room <= _DECODE_TOKENS
        and room << log2_up(top_k) <= min(_GREETED_SLOTS, _DECODE_SLOTS // call.size)
        and room * token_bytes <= _layout.ROW_INBOX_BYTES
        and call.params["room"] * min(top_k, call.size) * row_bytes <= most_bytes
    )
    return room if serves else 0


def may_use_pool(call: Call) -> bool:
    """The decode kernels would gain nothing."""
    return bool(call.size * call.params["room"] > _DECODE_TOKENS)


def for_any_rows(call: Call, run: Callable[..., None], tokens: int, rows: int) -> PointerRunner:
    """`run` takes the tokens and rows before the addresses. The given ones are the call's."""
    runner = PointerRunner(call.framework, partial(run, tokens, rows))
    runner.any_rows = run
    return runner


def task_vectors(arena: Arena, rows: int, warp_runs: int) -> int:
    """The fewest vectors for each lane that leave no warp a second task."""
    tasks_of_a_row = max(arena.bulk_blocks * (THREADS // 32) // max(rows, 1), 1)
    return min(max(ceil_div(warp_runs, tasks_of_a_row), 1), _TASK_VECTORS)


def parts_for(call: Call, arena: Arena, steps: int, row_bytes: int, least_bytes: int) -> int:
    """Into how many parts to cut a row so that each block has `steps`, if it is long enough."""
    wanted = ceil_div(steps * arena.bulk_blocks, max(call.params["room"], 1))
    return max(min(wanted, row_bytes // least_bytes), 1)


def fits_cache(call: Call, row_bytes: int) -> bool:
    return bool(call.size * call.params["room"] * row_bytes <= CACHED_BYTES)


def routing_words(call: Call) -> list[int]:
    """The start of all kernels' Shape."""
    params = call.params
    return [params["top_k"], params["num_experts"] // call.size, LAYOUTS.index(params["layout"])]


def filled(words: Sequence[int], length: int) -> list[int]:
    return [*words, *[0] * (length - len(words))]
