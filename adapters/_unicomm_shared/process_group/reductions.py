"""The reductions and dtypes of process groups, in terms of unicomm's.

`op` is "sum", "avg", "max", "min" or "prod", or bit by bit "band", "bor" or "bxor".
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import unicomm as uc
from unicomm.plugin import DType, Framework, Tensor, refuse

_BITWISE = {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
_LOGICAL = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_WIDE_FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
_UINT8, _INT64, _FLOAT32 = DType("uint8", 1), DType("int64", 8), DType("float32", 4)


def reduce(
    group: uc.Group,
    framework: Framework,
    out: Tensor,
    x: Tensor,
    op: str,
    sizes: Sequence[int] | None = None,
) -> None:
    """Fills `out` with the reduction of `x`, or with this rank's part by `sizes`. Both are flat."""
    dtype, is_bitwise = str(framework.dtype_name(x.dtype)), op in _BITWISE
    is_integer = "int" in dtype
    if (dtype in _WIDE_FLOATS or (is_integer and op != "avg")) and not is_bitwise:
        _plain(group, x, op, sizes, out)
        return
    if out.dtype != x.dtype:
        refuse(group, "reduction", f"the output is {out.dtype}, but the input is {x.dtype}")
    if is_bitwise and (is_integer or dtype == "bool"):
        result = _bitwise(group, x, op, sizes)
    elif is_integer:
        result = _whole_average(group, framework, x, sizes)
    elif dtype == "bool" and op in _LOGICAL:
        result = _plain(group, framework.cast(x, _UINT8), _LOGICAL[op], sizes)
    elif dtype.startswith("complex") and op in ("sum", "avg"):
        result = _complex(group, framework, x, op, sizes)
    elif dtype.startswith("float8") and not is_bitwise:
        result = _plain(group, framework.cast(x, _FLOAT32), op, sizes)
    else:
        refuse(group, "reduction", f"ReduceOp.{op.upper()} does not take {x.dtype}")
    framework.copy(out, framework.cast(result, framework.spec(out).dtype))


def _plain(
    group: uc.Group, x: Tensor, op: str, sizes: Sequence[int] | None, out: Tensor | None = None
) -> Tensor:
    if sizes is None:
        return uc.all_reduce(x, op=op, out=out, group=group)
    return uc.reduce_scatter(x, sizes=sizes, op=op, out=out, group=group)


def _bitwise(group: uc.Group, x: Tensor, op: str, sizes: Sequence[int] | None) -> Tensor:
    if sizes is None:
        each, terms = x.shape[0], uc.all_gather(x, group=group)
    else:
        each = sizes[group.rank]
        terms = uc.all_to_all(x, send_sizes=sizes, recv_sizes=[each] * group.size, group=group)
    by_rank = (terms[rank * each : (rank + 1) * each] for rank in range(group.size))
    return functools.reduce(_BITWISE[op], by_rank)


def _whole_average(
    group: uc.Group, framework: Framework, x: Tensor, sizes: Sequence[int] | None
) -> Tensor:
    """Rounded towards zero, as in NCCL."""
    total = framework.cast(_plain(group, x, "sum", sizes), _INT64)
    return (total + framework.cast(total < 0, _INT64) * (group.size - 1)) // group.size


def _complex(
    group: uc.Group, framework: Framework, x: Tensor, op: str, sizes: Sequence[int] | None
) -> Tensor:
    functions = framework.namespace
    pairs = _plain(group, functions.stack([functions.real(x), functions.imag(x)], 1), op, sizes)
    return functions.complex(pairs[:, 0], pairs[:, 1])
