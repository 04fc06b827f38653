"""torch_npu's fused ops. Its C++ checks the arguments and makes the results, which NumPy fills."""

import functools
from itertools import pairwise

import numpy as np
import torch
import torch_npu

from . import cann, kernels
from .aten import alias, launched, queue

_ACL_E4M3, _ACL_E8M0 = "36", "37"
_FRACTAL_NZ = 29


def install():
    for name, fill in (
        ("npu_all_gather_base_mm", _gather),
        ("npu_mm_reduce_scatter_base", _scatter),
        ("npu_all_gather_quant_mm", _gather_mxfp8),
        ("npu_quant_mm_reduce_scatter", _scatter_mxfp8),
        ("npu_moe_distribute_dispatch_v2", _dispatch),
        ("npu_moe_distribute_combine_v2", _combine),
        ("npu_dynamic_mx_quant", _quantize),
        ("npu_grouped_matmul", _grouped),
    ):
        setattr(torch_npu, name, functools.partial(_run, name, getattr(torch_npu, name), fill))


def empty_tiled(*shape):
    """A float16 tensor in the format FRACTAL_NZ."""
    torch_npu.npu.config.allow_internal_format = True
    x = torch_npu.empty_with_format(shape, dtype=torch.half, device="npu", acl_format=_FRACTAL_NZ)
    torch_npu.npu.config.allow_internal_format = False
    return x


def _run(name, op, fill, *args, **kwargs):
    cann().StandInTensorTypes()
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    with torch.profiler.record_function("stand-in"):  # so that no count takes it for unicomm's
        assert _FRACTAL_NZ not in map(torch_npu.get_npu_format, tensors), "only aiv takes NZ"
    results = op(*args, **kwargs)
    kernels.calls[name] += 1
    launched[name] += 1
    outputs = results if isinstance(results, (tuple, list)) else [results]
    with torch.profiler.record_function("stand-in"):
        arrays = [*map(_array, outputs)], *map(_array, args)
        queue(functools.partial(fill, *arrays, **{k: _array(v) for k, v in kwargs.items()}))
    return results


def _array(value):
    if isinstance(value, list):
        return [*map(_array, value)]
    if not isinstance(value, torch.Tensor):
        return value
    bits = alias(value).view(getattr(torch, f"int{8 * value.itemsize}"))
    return bits.numpy().view(str(value.dtype).removeprefix("torch."))


def _grouped(outputs, x, weight, *, group_list, split_item, group_type, group_list_type):
    """What the manual leaves unspecified is NaN."""
    (out,), (a,), (b,) = outputs, x, weight
    assert (split_item, group_list_type, group_list.dtype) == (3, 0, np.int64)
    assert len(group_list) <= 1024
    assert (a if group_type == 0 else a.T).flags.c_contiguous, "x is transposed only if k is cut"
    assert group_type == 0 or b.flags.c_contiguous
    assert group_list[-1] <= a.shape[group_type // 2]
    a, b, out[...] = a.astype(np.float32), b.astype(np.float32), np.nan
    for group, (start, end) in enumerate(pairwise([0, *group_list])):
        if group_type == 0:
            out[start:end] = a[start:end] @ b[group]
        elif start < end:
            out[group] = a[:, start:end] @ b[start:end]


def _check_base(x1, x2, name, size, bias=None, comm_mode=None):
    assert comm_mode == "ai_cpu", "the default differs between ops"
    kernels.check_halves(x1)
    kernels.check_matmul(x1, x2, name, size, bias)


def _gather(outputs, *operands, **options):
    _check_base(*operands, **options)
    outputs[0][...], outputs[1][...] = kernels.gather_matmul(*operands)


def _scatter(outputs, *operands, **options):
    _check_base(*operands, **options)
    outputs[0][...] = kernels.matmul_scatter(*operands)


def _dequantized(x1, x2, name, size, *, x1_scale, x2_scale, group_sizes, comm_mode, **dtypes):
    assert kernels.is_chip("Ascend950DT")
    kernels.check_matmul(x1, x2, name, size, dtypes.get("bias"))
    told = cann().StandInTensorTypes().decode().split()
    assert told.count(_ACL_E4M3) >= 2, told
    assert told.count(_ACL_E8M0) == 2, told
    assert (group_sizes, comm_mode) == ([1, 1, 32], "ai_cpu")
    (m, k), n = x1.shape, x2.shape[1]
    assert (x1_scale.shape, x2_scale.shape) == ((m, -(-k // 64), 2), (-(-k // 64), n, 2))
    stored = (x1, x1_scale), (x2.T, x2_scale.swapaxes(0, 1))
    assert all(part.flags.c_contiguous for pair in stored for part in pair), "x2 is not transposed"
    a, b = (
        np.ldexp(
            data.astype(np.float32),
            scales.reshape(len(data), -1).repeat(32, 1)[:, :k] - np.int32(127),
        )
        for data, scales in stored
    )
    return a, b.T, name, size


def _gather_mxfp8(outputs, x1, x2, name, size, **options):
    outputs[0][...], _ = kernels.gather_matmul(*_dequantized(x1, x2, name, size, **options))
    outputs[1][...] = np.concatenate(kernels.gather(name, size, x1)[0])


def _scatter_mxfp8(outputs, *operands, **options):
    outputs[0][...] = kernels.matmul_scatter(*_dequantized(*operands, **options))


def _quantize(outputs, x, dst_type, scale_alg):
    assert kernels.is_chip("Ascend950")
    assert dst_type == torch.float8_e4m3fn, "the default is FP4"
    codes, scales = kernels.mx_quantize(x, scale_alg)
    outputs[0].view(np.uint8)[...], outputs[1][...] = codes, scales


def _dispatch(outputs, x, ids, name, size, rank, experts, expert_scales, global_bs, comm_alg=""):
    assert (expert_scales is not None) == kernels.is_chip("Ascend910B")
    assert rank == kernels.gather(name, size, np.zeros(1))[1]
    rows = kernels.dispatch(x, ids, name, size, experts, global_bs, comm_alg)
    outputs[0][...] = np.nan
    outputs[0][: len(rows)] = rows
    outputs[2][...], outputs[4][...] = 2, 4  # opaque, but `_combine` wants them back


def _combine(outputs, rows, ids, info, counts, scales, name, size, rank, experts, **options):
    assert ({*info.tolist()}, {*counts.tolist()}) == ({2}, {4})
    assert ("expand_scales" in options) == kernels.is_chip("Ascend910B")
    layout = options["global_bs"], options.get("comm_alg", "")
    outputs[0][...] = kernels.combine(rows, ids, scales, name, size, experts, *layout)
