"""Trials of the collectives and of messages."""

from __future__ import annotations

import numpy as np

import unicomm as uc

from ..._conformance import dense
from .trial import FLOATS, MOVABLE, NARROW_FLOATS, NUMBERS, DType, Trial

_BYTE = np.dtype(np.uint8)


def _reduction(t: Trial) -> tuple[DType, str, str | None]:
    quant = t.form.choice(["mxfp8", "mxfp8_ceil", "fp8", "fp8_pow2"]) if t.maybe(0.06) else None
    dtype = t.form.choice(NARROW_FLOATS if quant else NUMBERS)
    ops = ["sum", "sum"] + ["avg"] * (dtype in FLOATS) + ["max", "min", "prod"] * (not quant)
    return dtype, t.form.choice(ops), quant


def _sliced(t: Trial, dtype: DType) -> tuple[list[int], int, list[int], list[int] | None]:
    """A slice's shape, the dim that is cut, each rank's length there, and the `sizes` to pass."""
    shape = t.shape(-(-t.count(dtype) // t.size))
    dim = t.form.randrange(-len(shape), len(shape))
    sizes = t.lengths(shape[dim]) if t.maybe(0.4) else None
    return shape, dim, sizes or [shape[dim]] * t.size, sizes


def _with(shape: list[int], dim: int, length: int) -> list[int]:
    changed = shape.copy()
    changed[dim] = length
    return changed


def all_reduce(t: Trial) -> None:
    dtype, op, quant = _reduction(t)
    shape = [] if t.maybe(0.02) else t.shape(t.count(dtype))
    parts = t.each(shape, dtype)
    if quant:
        arrived = dense.through_reduction(quant, np.stack([part.ravel() for part in parts]))
        total = dense.through_reduction(quant, dense.fold([*arrived], op)).reshape(shape)
    else:
        total = dense.fold(parts, op)
    t.collective(uc.all_reduce, parts[t.rank], total.astype(dtype), op=op, quant=quant)


def reduce_scatter(t: Trial) -> None:
    dtype, op, quant = _reduction(t)
    shape, dim, lengths, sizes = _sliced(t, dtype)
    parts = t.each(_with(shape, dim, sum(lengths)), dtype)
    arrived = [dense.piece(part, lengths, t.rank, dim) for part in parts]
    if quant:
        arrived = [*dense.through_reduction(quant, np.stack(arrived))]
    total = dense.fold(arrived, op).astype(dtype)
    t.collective(uc.reduce_scatter, parts[t.rank], total, dim=dim, sizes=sizes, op=op, quant=quant)


def all_gather(t: Trial) -> None:
    dtype = t.form.choice(MOVABLE)
    shape, dim, lengths, sizes = _sliced(t, dtype)
    parts = [t.array(_with(shape, dim, length), dtype, "bits") for length in lengths]
    t.collective(uc.all_gather, parts[t.rank], np.concatenate(parts, dim), dim=dim, sizes=sizes)


def all_gather_mxfp8(t: Trial) -> None:
    rows, width = t.shape(t.count(_BYTE) // t.size, 2)
    sizes = t.lengths(rows)
    whole = [t.array([sum(sizes), n], _BYTE) for n in (width, -(-width // 32))]
    mine = uc.MXFP8(*(t.given(dense.piece(part, sizes, t.rank)) for part in whole))
    for found, expected in zip(t.run(uc.all_gather, mine, sizes=sizes), whole, strict=True):
        t.same(found, expected)


def all_to_all(t: Trial) -> None:
    dtype = t.form.choice(MOVABLE)
    shape, split, lengths, sizes = _sliced(t, dtype)
    concat = t.form.randrange(len(shape))
    whole = _with(shape, split, sum(lengths))
    options = {"split_dim": split, "concat_dim": concat, "send_sizes": sizes}

    def inputs_and_result(dtype: DType) -> tuple[dense.Array, dense.Array]:
        parts = t.each(whole, dtype, "bits")
        arrived = [dense.piece(part, lengths, t.rank, split) for part in parts]
        return parts[t.rank], np.concatenate(arrived, concat)

    if t.maybe(0.75):
        return t.collective(uc.all_to_all, *inputs_and_result(dtype), **options)
    pairs = [inputs_and_result(each) for each in (dtype, t.form.choice(MOVABLE))]
    results = t.run(uc.all_to_all, tuple(t.given(mine) for mine, _ in pairs), **options)
    for found, (_, expected) in zip(results, pairs, strict=True):
        t.same(found, expected)


def all_to_all_uneven(t: Trial) -> None:
    """Every pair of ranks has a length of its own."""
    dtype = t.form.choice(MOVABLE)
    shape, dim, _, _ = _sliced(t, dtype)
    table = [t.lengths(shape[dim]) for _ in t.members]
    parts = [t.array(_with(shape, dim, sum(row)), dtype, "bits") for row in table]
    arrived = [dense.piece(part, row, t.rank, dim) for part, row in zip(parts, table, strict=True)]
    t.collective(
        uc.all_to_all,
        parts[t.rank],
        np.concatenate(arrived, dim),
        split_dim=dim,
        concat_dim=dim,
        send_sizes=table[t.rank],
        recv_sizes=[row[t.rank] for row in table] if t.maybe(0.6) else None,
    )


def broadcast(t: Trial) -> None:
    dtype, src = t.form.choice(MOVABLE), t.form.randrange(t.size)
    parts = t.each(t.shape(t.count(dtype)), dtype, "bits")
    t.collective(uc.broadcast, parts[t.rank], parts[src], src=src)


def messages(t: Trial) -> None:
    """Each rank sends one or two messages to the next in a ring of random order."""
    if t.size == 1:
        return broadcast(t)
    ring, dtype = t.form.sample(range(t.size), t.size), t.form.choice(MOVABLE)
    place = ring.index(t.rank)
    src, dst = ring[place - 1], ring[(place + 1) % t.size]
    rounds = [t.each(t.shape(t.count(dtype)), dtype, "bits") for _ in range(t.form.randint(1, 2))]
    # A large send waits for its recv, so every other rank receives first.
    for sending in (place % 2 == 0, place % 2 == 1):
        for parts in rounds:
            if sending:
                t.run(uc.send, t.given(parts[t.rank]), dst)
            else:
                t.same(t.run(uc.recv, t.empty(parts[src].shape, dtype), src), parts[src])


def barrier(t: Trial) -> None:
    t.dawdle()
    t.board.barriers[t.members[t.rank]] = t.number
    t.call(t.group.barrier)
    absent = [rank for rank in t.members if t.board.barriers[rank] < t.number]
    t.require(not absent, f"it returned before ranks {absent} had called it")
