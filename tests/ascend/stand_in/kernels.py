"""CANN's fused kernels in NumPy, as its manual describes them, with the limits that it states."""

import collections
import os

import ml_dtypes
import numpy as np

from . import cann

#: How often each of the vendor's ops has run.
calls = collections.Counter()
_awaiting_combine = {}


def is_chip(*prefixes):
    return os.environ["STAND_IN_CHIP"].startswith(prefixes)


def gather(name, size, array):
    """Every rank's array, stacked, and this rank's number."""
    array = np.ascontiguousarray(array)
    stack = np.empty((size, *array.shape), array.dtype)
    rank = cann().StandInGather(
        name.encode(), size, array.ctypes.data, stack.ctypes.data, array.nbytes
    )
    assert rank >= 0, f"no working communicator {name!r} of {size} ranks, or unequal shapes"
    return stack, rank


def check_matmul(x1, x2, name, size, bias):
    """`x1` and `x2` have the strides of the caller's tensors."""
    assert bias is None, "a bias is ignored, or counted once for each rank"
    assert x1.flags.c_contiguous, "x1 must be contiguous"
    assert x2.flags.c_contiguous or x2.flags.f_contiguous, "x2 must be contiguous or transposed"
    assert x1.dtype == x2.dtype
    assert 256 <= x1.shape[1] < 65535, f"k={x1.shape[1]}"
    assert x1.size
    assert x2.size
    assert size in (2, 4, 8)
    assert not is_chip("Ascend910B") or "STAND_IN_LINKS" not in os.environ, "A2 needs a full mesh"
    shapes, _ = gather(name, size, np.array([*x1.shape, *x2.shape]))
    assert (shapes == shapes[0]).all(), f"ranks differ in their shapes: {shapes}"


def check_halves(array):
    assert array.dtype.name in ("float16", "bfloat16"), array.dtype


def gather_matmul(x1, x2, name, size):
    gathered = np.concatenate(gather(name, size, x1)[0])
    return gathered.astype(np.float32) @ x2.astype(np.float32), gathered


def matmul_scatter(x1, x2, name, size):
    parts, rank = gather(name, size, x1.astype(np.float32) @ x2.astype(np.float32))
    return np.split(parts[::-1].sum(0), size)[rank]


def mx_quantize(x, scale_alg):
    """The codes, and the scales in pairs. A block that is not finite gets arbitrary codes."""
    blocks = x.astype(np.float64).reshape(len(x), -1, 32)
    finite = np.isfinite(blocks).all(-1)
    blocks = np.where(finite[..., None], blocks, 1)
    largest = np.abs(blocks).max(-1).clip(2.0**-200)
    powers = np.ceil(np.log2(largest / 448)) if scale_alg else np.floor(np.log2(largest)) - 8
    powers = powers.clip(-127, 127)
    codes = (blocks / 2 ** powers[..., None]).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = np.pad(np.where(finite, powers + 127, 255), ((0, 0), (0, finite.shape[1] % 2)))
    return codes.view(np.uint8).reshape(x.shape), scales.reshape(len(x), -1, 2)


def _check_moe(rows, ids, name, size, experts, global_bs, comm_alg):
    (tokens, top_k), width, local = ids.shape, rows.shape[1], experts // size
    most = global_bs // size or tokens
    check_halves(rows)
    assert cann().StandInCallsOn(name.encode()) == 0, "the communicator has carried other ops"
    assert ids.min(initial=0) >= 0, "an id is negative"
    assert all(len({*row}) == top_k for row in ids.tolist()), "an id repeats"
    assert 0 < top_k <= 16
    assert ids.max(initial=0) < experts <= 1024
    if is_chip("Ascend910B"):
        assert size >= 16 or os.environ.get("STAND_IN_CANN", "9") >= "9", "too few ranks"
        assert (comm_alg, width % 32) == ("fullmesh", 0)
        assert 0 < tokens <= most <= 256
        assert 0 < width <= 7168
        needed = 2 * (most * size * min(local, top_k) * 2 * width + 2**21)
    else:
        assert is_chip("Ascend910_93")
        assert comm_alg == ""
        assert 0 < tokens <= most <= 512
        assert 1024 <= width <= 8192
        sent, returned = (
            512 * np.ceil(n / 512) for n in (32 * np.ceil(width / 16) + 64, 2 * width)
        )
        needed = 2 * (local * most * size * sent + (top_k + 1) * most * returned)
    assert needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)) * 2**20, "the buffer is too small"
    everyone, _ = gather(name, size, np.array([tokens, most]))
    assert (everyone[:, 1] == everyone[:, 0].max()).all(), "global_bs is not the largest BS * W"
    return most


def _arrivals(ids, name, size, experts, most):
    """For each rank, the source rank, token and slot of its rows: by expert, source and token."""
    padded = np.pad(ids, ((0, most - len(ids)), (0, 0)), constant_values=-1)
    table, rank = gather(name, size, padded)
    by_expert = [np.argwhere(table == expert) for expert in range(experts)]
    local = experts // size
    return [np.concatenate(by_expert[r * local : (r + 1) * local]) for r in range(size)], rank


def dispatch(x, ids, name, size, experts, global_bs, comm_alg):
    most = _check_moe(x, ids, name, size, experts, global_bs, comm_alg)
    assert name not in _awaiting_combine, "the last dispatch has had no combine"
    _awaiting_combine[name] = ids.copy(), x.dtype, x.shape[1]
    arrivals, rank = _arrivals(ids, name, size, experts, most)
    tokens, _ = gather(name, size, np.pad(x, ((0, most - len(x)), (0, 0))))
    return tokens[arrivals[rank][:, 0], arrivals[rank][:, 1]]


def combine(rows, ids, scales, name, size, experts, global_bs, comm_alg):
    most = _check_moe(rows, ids, name, size, experts, global_bs, comm_alg)
    sent, *kind = _awaiting_combine.pop(name)
    assert np.array_equal(sent, ids), "the ids are not the dispatch's"
    assert kind == [rows.dtype, rows.shape[1]], "the rows are not like the dispatch's"
    assert len(rows) == most * size * min(experts // size, ids.shape[1]), "the rows are not padded"
    assert (scales.dtype, scales.shape) == (np.float32, ids.shape)
    arrivals, rank = _arrivals(ids, name, size, experts, most)
    terms = np.zeros((*ids.shape, rows.shape[1]), np.float32)
    for theirs, places in zip(gather(name, size, rows)[0], arrivals, strict=True):
        mine = places[:, 0] == rank
        terms[places[mine, 1], places[mine, 2]] = theirs[: len(places)][mine]
    return (terms * scales[..., None]).sum(1)
