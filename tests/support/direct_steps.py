"""The source of a plugin: the steps for overlap and direct MoE, on `shm`.

It keeps to their contracts in docs/reference/steps.md, and asserts what those promise it.
Data moves by plain exchanges, and NumPy does the rest.
"""

import ctypes
import math
import os
from collections import Counter
from dataclasses import replace
from itertools import accumulate

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from unicomm.plugin import ANY, REPEATED_ID, DType, Implementation, Region, Route, hookimpl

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


def gather(call, mine):
    """Every rank's matrix. They may differ in length."""
    length = np.array([[len(mine)]])
    lengths = exchange(call, [length] * call.size, length, [1] * call.size)
    return exchange(call, [mine] * call.size, mine, [int(n[0, 0]) for n in lengths])


def routable(call, ids):
    """The ids as int32, with -1 for those that go nowhere."""
    params, ids = call.params, ids.astype(np.int64)
    bad = (ids < -1) | (ids >= params["num_experts"])
    reports = ids
    if params["layout"] == "padded":
        repeats = ~bad & (ids >= 0) & ((ids[:, :, None] == ids[:, None]).sum(2) > 1)
        bad, reports = bad | repeats, np.where(repeats, REPEATED_ID + ids, ids)
    if bad.any():
        params["stray"].host.value = int(reports[bad][0])
    return np.where(bad, -1, ids).astype(np.int32)


def place(call, all_ids, room):
    """`places`, each of its slots' local expert, and the number of rows."""
    params, per_rank = call.params, call.params["num_experts"] // call.size
    local = np.full((call.size, room, params["top_k"]), -1)
    for table, ids in zip(local, all_ids, strict=True):
        table[: len(ids)] = np.where(ids // per_rank == call.rank, ids % per_rank, -1)
    places, rows = np.full(local.shape, -1), 0
    if params["layout"] == "rank":
        for rank, token in zip(*np.nonzero((local >= 0).any(2)), strict=True):
            places[rank, token] = rows * params["top_k"] + np.arange(params["top_k"])
            rows += 1
        return np.where(local >= 0, places, -1), local, rows
    for expert in range(per_rank):
        count, align = int((local == expert).sum()), params["align"]
        places[local == expert] = rows + np.arange(count)
        rows += call.size * room if params["layout"] == "padded" else -(-count // align) * align
    return places, local, rows


def parts_of(call, route, tokens):
    """`places` with the row of each slot, this rank's ids, and each rank's T."""
    top_k, room = call.params["top_k"], call.params["room"]
    places, ids, sizes = np.split(route, np.cumsum([call.size * room * top_k, tokens * top_k]))
    assert len(sizes) == call.size
    if call.params["layout"] == "rank":
        places = places // max(top_k, 1)
    return places.reshape(call.size, room, top_k), ids.reshape(tokens, top_k), sizes


def as_matrix(values, dims):
    return values.reshape(math.prod(values.shape[:dims]), math.prod(values.shape[dims:]))


def count_rows(call, ids, counts):
    assert call.params["room"] == 0
    all_ids = gather(call, routable(call, array(call, ids)))
    sizes = [*map(len, all_ids)]
    array(call, counts)[:] = *sizes, place(call, all_ids, max(sizes))[2]


def dispatch_rows(call, ids, weights, *rest):
    *tensors, out_ids, out_weights, counts, route = rest
    if quant := call.params["quant"]:
        sources = [
            *map(
                call.framework.empty,
                (s.like((ids.shape[0], s.shape[-1])) for s in call.outputs[:2]),
            )
        ]
        quantize = call.kernels.quantize_fp8 if quant.startswith("fp8") else call.kernels.quantize
        quantize(tensors[0], quant in ("mxfp8_ceil", "fp8_pow2"), *sources)
        tensors = [*sources, *tensors[1:]]
    ids = routable(call, array(call, ids))
    all_ids = gather(call, ids)
    places, local, _ = place(call, all_ids, call.params["room"])
    array(call, route)[:] = np.concatenate([places.ravel(), ids.ravel(), [*map(len, all_ids)]])
    here = places >= 0
    array(call, counts)[:] = np.bincount(local[here], minlength=counts.shape[0])
    out_ids, out_weights = (array(call, out).reshape(-1) for out in (out_ids, out_weights))
    out_ids[:], out_weights[:] = -1, 0
    out_ids[places[here]] = local[here]
    for table, theirs in zip(places, gather(call, array(call, weights)), strict=True):
        out_weights[table[table >= 0]] = theirs[np.nonzero(table >= 0)]
    spread_rows(call, route, *tensors)


def spread_rows(call, route, *tensors):
    half, dims = len(tensors) // 2, 2 if call.params["layout"] == "padded" else 1
    places, _, _ = parts_of(call, array(call, route), tensors[0].shape[0])
    for source, output in zip(tensors[:half], tensors[half:], strict=True):
        own, rows = as_matrix(array(call, source), 1), as_matrix(array(call, output), dims)
        rows.view(np.uint8)[:] = 0 if call.params["zero_fill"] else 0xFF  # NaN in any float
        for table, tokens in zip(places, gather(call, own), strict=True):
            rows[table[table >= 0]] = tokens[np.nonzero(table >= 0)[0]]


def collect_rows(call, y, route, *rest):
    *extras, out = (array(call, tensor) for tensor in rest)
    params, kind = call.params, wide(out)
    places, ids, _ = parts_of(call, array(call, route), len(out))
    order = extras.pop() if params.get("keyed") else ids
    assert len(extras) == params["weighted"] + params["biased"]
    terms = as_matrix(array(call, y), -1).astype(kind)
    if params["weighted"]:
        assert extras[0].dtype == np.float32
        terms = terms * as_matrix(extras[0], -1).astype(kind)
    # The token's rank works out from its ids who owes it which rows.
    owed = [ids // (params["num_experts"] // call.size) == peer for peer in range(call.size)]
    if params["layout"] == "rank":
        owed, places = [slots.any(1, keepdims=True) for slots in owed], places.max(2, initial=-1)
    if params.get("presum"):
        owed = [slots.any(1, keepdims=True) for slots in owed]
        parts = [presums(terms, table, out.dtype) for table in places]
    else:
        parts = [terms[table[table >= 0]] for table in places]
    rows = np.concatenate(exchange(call, parts, terms, [int(slots.sum()) for slots in owed]))
    peer, token, slot = np.nonzero(owed)
    by_rank = params["layout"] == "rank" or params.get("presum")
    total = np.zeros(out.shape, kind)
    for index in np.lexsort([slot, peer if by_rank else order[token, slot]]):
        total[token[index]] += rows[index]
    if params["biased"]:
        assert extras[-1].dtype in (out.dtype, kind)
        total += extras[-1].astype(kind)
    out[:] = total


def presums(terms, places, dtype):
    """For each token that has rows here: their rounded sum. Rows rise with the expert and slot."""
    tokens = [np.sort(rows[rows >= 0]) for rows in places if (rows >= 0).any()]
    sums = np.zeros((len(tokens), terms.shape[1]), terms.dtype)
    for total, rows in zip(sums, tokens, strict=True):
        for row in rows:
            total += terms[row]
    return sums.astype(dtype).astype(terms.dtype)


def dispatch_batches(call, ids, weights, x, *outputs):
    rows, *scales, out_ids, out_weights, counts, route = outputs
    assert array(call, counts).dtype == np.int32
    specs = [s.like((s.shape[0], s.shape[2], s.shape[1])) for s in call.outputs[1:-4]]
    by_row, plain = (
        [*map(call.framework.empty, specs)],
        replace(call, outputs=[call.outputs[0], *specs]),
    )
    given, ids = array(call, ids), call.framework.empty(call.inputs[0])
    array(call, ids)[:] = np.where(
        np.tril(given[:, :, None] == given[:, None], -1).any(2), -1, given
    )
    dispatch_rows(plain, ids, weights, x, rows, *by_row, out_ids, out_weights, counts, route)
    for target, source in zip(scales, by_row, strict=True):
        array(call, target)[:] = array(call, source).swapaxes(1, 2)


def collect_slots(call, y, route, ids, weights, out):
    places, sent, _ = parts_of(call, array(call, route), out.shape[0])
    names = array(call, ids)[:, None] == sent[:, :, None]
    mine = np.where(names, array(call, weights)[:, None], 0).sum(2)
    by_row = call.framework.zeros(call.inputs[3].like((*y.shape[:2], 1)))
    for table, theirs in zip(places, gather(call, mine), strict=True):
        array(call, by_row).reshape(-1)[table[table >= 0]] = theirs[np.nonzero(table >= 0)]
    weighted = replace(call, params={**call.params, "weighted": True, "biased": False})
    collect_rows(weighted, y, route, by_row, out)


def wide(values):
    return np.float64 if values.dtype == np.float64 else np.float32


UNDERSTOOD = dict.fromkeys(["layout", "align", "quant", "zero_fill", "presum", "keyed"], ANY)


def implementation(step):
    def build(call, connection):
        def run(inputs, outputs):
            tensors = [tensor for tensor in (*inputs, *outputs) if not callable(tensor)]
            assert [*map(call.framework.spec, tensors)] == [*call.inputs, *call.outputs]
            RUNS[step.__name__] += 1
            with np.errstate(invalid="ignore"):
                step(call, *inputs, *outputs)

        return run

    return Implementation(step.__name__, "shm", "direct", build, understands=UNDERSTOOD)


@hookimpl
def unicomm_implementations():
    steps = gather_ahead, scatter_behind, count_rows, dispatch_rows, spread_rows, collect_rows
    optional = () if os.environ.get("ONLY_REQUIRED_STEPS") else (dispatch_batches, collect_slots)
    return [*map(implementation, (*steps, *optional))]
