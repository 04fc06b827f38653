"""The bodies of each format's public functions, which check their arguments and need no group."""

from __future__ import annotations

from typing import Any

from ..._call.checks import float_dtype, require_dtype, require_shape
from ..._call.watching import intercept_and_describe
from ..._contracts.arguments import named
from ..._contracts.spec import Tensor
from ..._registry.frameworks import kernels_for
from .format import QUANTIZABLE, Format, Quantization, operand_names


def quantize(function: str, way: Quantization, x: Tensor) -> Any:
    try:
        (x,), operators, framework, (spec,) = intercept_and_describe(["x"], [x])
        require_dtype("x", spec, QUANTIZABLE)
        require_shape("x", spec, len(spec.shape) > 0, "[..., K]")
    except (TypeError, ValueError) as error:
        raise named(function, error) from None
    if operators is None:
        return way.quantize(kernels_for(framework, spec.device), framework.dense(x))
    parts = operators.ordered(
        function, lambda given, _: quantize(function, way, *given), [x], way.format.specs(spec)
    )
    return way.format.pair(*parts)


def dequantize(function: str, format: Format, q: Any, dtype: Any) -> Tensor:
    try:
        if not isinstance(q, format.pair):
            raise TypeError(f"q must be an {format.name}, not {type(q).__name__}")
        names = operand_names("q", format)
        q, operators, framework, (data, scales) = intercept_and_describe(names, q)
        format.require("q", data, scales)
        result = float_dtype("dtype", dtype, framework)
    except (TypeError, ValueError) as error:
        raise named(function, error) from None
    if operators is None:
        return format.dequantize(kernels_for(framework, data.device), q, result)
    return operators.ordered(
        function,
        lambda given, _: [dequantize(function, format, format.pair(*given), dtype)],
        q,
        [format.elements(data).like(dtype=result)],
    )[0]
