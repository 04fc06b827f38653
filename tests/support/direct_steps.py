"""A plugin for test_direct_steps.py: the steps for overlap and direct MoE, on `shm`.

It keeps to their contracts in docs/plugins.md, and asserts what those promise it. Data moves by
plain exchanges, and NumPy does the rest.
"""

import ctypes
from collections import Counter
from itertools import accumulate

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from unicomm.plugin import DType, Implementation, Region, Route, hookimpl

#: How often each step has run.
RUNS = Counter()

BYTE = DType("uint8", 1)


def array(call, tensor):
    """NumPy's view of a dense tensor of any framework."""
    spec = call.framework.spec(tensor)
    if not spec.numel:
        return np.empty(spec.shape, spec.dtype.name)
    assert call.framework.is_dense(tensor)
    memory = (ctypes.c_uint8 * spec.nbytes).from_address(call.framework.pointer(tensor))
    return np.frombuffer(memory, spec.dtype.name).reshape(spec.shape)


def exchange(call, parts, like, counts):
    """Sends the rows `parts[p]` to rank p. Returns the `counts[p]` rows that each rank p sent."""

    def regions(lengths):
        row_bytes = like.itemsize * like.shape[1]
        starts = accumulate(lengths, initial=0)
        spans = (
            (start * row_bytes, n * row_bytes) for start, n in zip(starts, lengths, strict=False)
        )
        return tuple(Region(offset, 1, nbytes, nbytes) for offset, nbytes in spans)

    route = Route(0, 0, regions([*map(len, parts)]), regions(counts))
    specs = [call.inputs[0].like([sum(r.nbytes for r in side)], BYTE) for side in route[2:4]]
    source, target = map(call.framework.empty, specs)
    array(call, source)[:] = np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8)
    call.step("exchange", specs[:1], specs[1:], routes=[route])([source], [target])
    rows = np.frombuffer(array(call, target).tobytes(), like.dtype)
    return np.split(rows.reshape(sum(counts), like.shape[1]), np.cumsum(counts)[:-1])


def halves(first, count):
    """Slices of some rows, the later ones first, as a step may choose any order."""
    middle = first + count // 2
    pieces = slice(middle, first + count), slice(first, middle)
    return [piece for piece in pieces if piece.start < piece.stop]


def gather_ahead(call, shard, multiply, gathered):
    shard, gathered = array(call, shard), array(call, gathered)
    assert shard.size
    gathered[:] = np.nan  # rows that are used too early spoil the product
    count = len(shard)
    for peer, rows in enumerate(exchange(call, [shard] * call.size, shard, [count] * call.size)):
        for piece in halves(peer * count, count):
            gathered[piece] = rows[piece.start - peer * count : piece.stop - peer * count]
            multiply(piece)


def scatter_behind(call, product, multiply, out):
    product, out = array(call, product), array(call, out)
    assert out.size
    product[:] = np.nan
    finished, count = np.empty_like(product), len(out)
    for peer in reversed(range(call.size)):
        for piece in halves(peer * count, count):
            multiply(piece)
            finished[piece] = product[piece]
    terms = exchange(call, np.split(finished, call.size), out, [count] * call.size)
    out[:] = sum(term.astype(wide(out)) for term in terms)


def spread_rows(call, x, places, order, *outputs):
    sizes, sources = call.params["sizes"], [x]
    if len(outputs) == 2:
        sources = [call.framework.empty(spec.resized(0, x.shape[0])) for spec in call.outputs]
        call.kernels.quantize(x, False, *sources)
    places, order = array(call, places), array(call, order)
    for source, output in zip(sources, outputs, strict=True):
        own, rows = array(call, source), array(call, output)
        padded = np.zeros((sizes[call.rank], own.shape[1]), own.dtype)
        padded[: len(own)] = own
        tokens = np.concatenate(exchange(call, [padded] * call.size, own, sizes))
        token, slot = np.nonzero(places >= 0)
        rows[places[token, slot]] = tokens[token]
        unused = order[: len(rows)] < 0
        rows[unused] = 0
        assert sorted(places[token, slot]) == [*range(len(rows) - unused.sum())]
        assert not unused[: len(token)].any()


def collect_rows(call, y, places, ids, *rest):
    *weights, out = (array(call, tensor) for tensor in rest)
    y, places, ids = (array(call, tensor) for tensor in (y, places, ids))
    params, kind = call.params, wide(out)
    assert ids.shape == (len(out), params["top_k"])
    terms = y.astype(kind) * weights[0].astype(kind) if weights else y.astype(kind)
    by_rank = np.split(places, np.cumsum(params["sizes"])[:-1])
    # The token's rank works out from its ids who owes it which rows.
    owners = np.where(ids >= 0, ids // params["experts_per_rank"], -1)
    owed = [owners == peer for peer in range(call.size)]
    if params["layout"] == "rank":
        owed = [slots.any(1, keepdims=True) for slots in owed]
    parts = [terms[table[table >= 0]] for table in by_rank]
    arrived = exchange(call, parts, terms, [int(slots.sum()) for slots in owed])
    total = np.zeros(out.shape, kind)
    for slots, rows in zip(owed, arrived, strict=True):
        token, slot = np.nonzero(slots)
        for index in np.argsort(
            ids[token, slot] if slots.shape == ids.shape else token, kind="stable"
        ):
            total[token[index]] += rows[index]
    out[:] = total


def wide(values):
    return np.float64 if values.dtype == np.float64 else np.float32


def implementation(step):
    def build(call, connection):
        def run(inputs, outputs):
            tensors = [tensor for tensor in (*inputs, *outputs) if not callable(tensor)]
            assert [*map(call.framework.spec, tensors)] == [*call.inputs, *call.outputs]
            RUNS[step.__name__] += 1
            with np.errstate(invalid="ignore"):
                step(call, *inputs, *outputs)

        return run

    return Implementation(step.__name__, "shm", "direct", build)


@hookimpl
def unicomm_implementations():
    return [*map(implementation, (gather_ahead, scatter_behind, spread_rows, collect_rows))]
