"""Launches kernels/cuda/rmsnorm.cu and helix.cu."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

from unicomm.plugin import Call, DType, PointerRunner, Runner, widened

from . import _layout
from ._arena import Arena
from ._kernels import FORMATS
from ._launch import Launch, PeerLaunch, float_word
from ._layout import THREADS, VECTOR_BYTES, ceil_div
from ._topology import norm_takes_two_shots

#: Pushing costs W - 1 writes of the message, so it pays up to this many bytes over (W - 1) * W.
_PUSH_BYTES = 4 << 20
_MAX_CLUSTER = 4
_MIN_THREADS = 128
#: Each needs one of a block's 16 barriers.
_MAX_TEAMS = 8
#: With more, a thread's vectors of two rows spill from its registers.
_FEW_VECTORS = 3


def all_reduce_rmsnorm(call: Call, arena: Arena) -> Runner:
    x, framework = call.inputs[0], call.framework
    if not x.numel:
        return lambda inputs, outputs: None
    rows, width = x.matrix
    vectors = _vectors(width, x.dtype)
    cluster = 1
    while (
        arena.has_clusters
        and cluster < _MAX_CLUSTER
        and 2 * cluster * rows <= arena.blocks
        and vectors >= 2 * cluster * _MIN_THREADS
    ):
        cluster *= 2
    pushes = x.nbytes * call.size * (call.size - 1) <= _PUSH_BYTES
    cluster, block_rows = cluster if pushes else 1, ceil_div(rows, arena.blocks)
    per_thread, team, teams = _teams(ceil_div(vectors, cluster), block_rows)
    turns, threads = ceil_div(block_rows, teams), team * teams
    pushes = pushes and turns * per_thread <= _layout.inbox_cells(call.size, arena.blocks)

    dtypes = [x.dtype if spec.dtype == x.dtype else widened(x.dtype) for spec in call.inputs]
    round_bytes = arena.round_bytes // 2  # at most half a stage, as two shots stage the sums too
    most_rows = max(round_bytes // (arena.blocks * per_thread * threads * VECTOR_BYTES), 1)
    round_rows = ceil_div(turns, ceil_div(turns, most_rows))
    quant_format, round_up = FORMATS.get(call.params["quant"], (None, False))
    offset = call.params["weight_offset"] or -0.0  # adding that changes no bit, not even of a zero
    words = [0] * (len(call.inputs) + len(call.outputs))
    words += rows, width, dtypes[1] != x.dtype, dtypes[2] != x.dtype, team, round_rows, round_up
    words += float_word(call.params["eps"]), float_word(offset)
    macros = {
        "VECTORS": per_thread,
        "CLUSTER": cluster,
        **({"FORMAT": quant_format} if quant_format else {}),
    }
    kernel = "push" if pushes else "two_shot" if norm_takes_two_shots(call) else "pull"
    general, plain = (
        arena.function("rmsnorm", x.dtype, kernel + variant, **macros) for variant in ("", "_plain")
    )
    is_plain = dtypes[1] == x.dtype and width * x.dtype.itemsize % VECTOR_BYTES == 0
    launch = PeerLaunch(arena, min(rows * cluster, arena.blocks), threads, words, cluster=cluster)
    runner = pointer_runner(call, arena, launch, general, plain if is_plain else general)
    if dtypes == [spec.dtype for spec in call.inputs]:
        return runner

    def cast_first(inputs: Sequence[Any], outputs: list[Any]) -> None:
        runner([*map(framework.cast, inputs, dtypes)], outputs)

    return cast_first


def _teams(vectors: int, rows: int) -> tuple[int, int, int]:
    """For a block with so many rows: the vectors of a thread, the threads of a team, and the teams.

    A team waits for memory at every row, so the more teams the better.
    """

    def arrange(per_thread: int) -> tuple[int, int, int]:
        team = _whole_warps(ceil_div(vectors, per_thread))
        return per_thread, team, min(THREADS // team, rows, _MAX_TEAMS)

    fewest = ceil_div(vectors, THREADS)
    options = map(arrange, range(fewest, max(fewest, _FEW_VECTORS) + 1))
    return max(options, key=lambda option: option[2])


def helix_merge(call: Call, arena: Arena) -> Runner:
    (out,) = call.outputs
    if not out.numel:
        return lambda inputs, outputs: None
    rows, width = out.matrix
    team = _vectors(width, out.dtype) + 1
    block_rows = min(THREADS // team, max(ceil_div(rows, arena.blocks), _MIN_THREADS // team))
    blocks = min(arena.blocks, ceil_div(rows, block_rows))
    turns = ceil_div(rows, blocks * block_rows)
    words = [0, 0, 0, rows, width, block_rows, turns]
    launch = PeerLaunch(arena, blocks, _whole_warps(block_rows * team), words)
    function = arena.function("helix", out.dtype, "helix_merge")
    return pointer_runner(call, arena, launch, function, function)


def pointer_runner(call: Call, arena: Arena, launch: Launch, general: Any, aligned: Any) -> Runner:
    """For a kernel whose first words are the addresses of the inputs and outputs.

    It has a form for any addresses, and one for `aligned` ones.
    """
    stream, words = arena.stream_getter(call), launch.words
    write = struct.Struct(f"{len(call.inputs) + len(call.outputs)}Q").pack_into

    def run(*addresses: int) -> None:
        write(words, 0, *addresses)
        is_aligned = functools.reduce(operator.or_, addresses) % VECTOR_BYTES == 0
        launch(aligned if is_aligned else general, stream())

    return PointerRunner(call.framework, run)


def _vectors(width: int, dtype: DType) -> int:
    return ceil_div(width * dtype.itemsize, VECTOR_BYTES)


def _whole_warps(threads: int) -> int:
    return ceil_div(threads, 32) * 32
