"""The quantised formats in a framework's own operations. fallback_base.py has the rules."""

from __future__ import annotations

import operator

from .._contracts.kernels import FP8_BLOCK, MXFP8_BLOCK
from .._contracts.spec import FLOAT32, INT32, UINT8, DType, Tensor
from .fallback_base import TensorOpsKernels, plain

# The fields of a float32.
_MAGNITUDE, _EXPONENT, _EXPONENT_ONE = 0x7FFFFFFF, 0x7F800000, 1 << 23
_E4M3_LARGEST, _E4M3_SMALLEST_NORMAL = 0x43E00000, 121 << 23
#: 1e-4, and 448 / 2**126. A block of smaller values is scaled as if this were its largest.
_FP8_LEAST, _FP8_SUMMAND_LEAST = 0x38D1B717, 0x04E00000
#: By dtype: the float32 bits of its largest value.
_LARGEST = {"float16": 0x477FE000, "bfloat16": 0x7F7F0000, "float32": 0x7F7FFFFF}
#: With its scales multiplied by this, no sum overflows.
_SHRINK = 2.0**-16


class FormatKernels(TensorOpsKernels):
    @plain
    def quantize(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        if 0 in x.shape:
            return
        integer, view = self._int, self._ops.view
        bits, magnitude, largest, finite = self._measure_blocks(x, MXFP8_BLOCK)
        if round_up:  # carries into the exponent above 1.75, the significand of 448
            largest = largest + integer(0x1FFFFF)
        scale = self._most((largest & integer(_EXPONENT)) - integer(8 * _EXPONENT_ONE), 0)
        scaled = magnitude * view(integer(254 * _EXPONENT_ONE) - scale, FLOAT32)
        self._store_codes(scaled, bits, finite, x.shape[-1], data)
        self._store(self._cast(self._where(finite, self._shifted(scale, 23), 0xFF), UINT8), scales)

    @plain
    def dequantize(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        if 0 in out.shape:
            return
        integer, scales = self._int, self._cast(self._flat(scales), INT32)
        factors = self._where(scales == integer(0), 0x400000, scales * integer(_EXPONENT_ONE))
        factors = self._ops.view(self._where(scales == integer(0xFF), _MAGNITUDE, factors), FLOAT32)
        self._sum_parts(data, factors, MXFP8_BLOCK, parts, divisor, out)

    def quantize_fp8(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize_fp8(_FP8_LEAST, x, round_up, data, scales)

    def quantize_fp8_summand(self, x: Tensor, round_up: bool, data: Tensor, scales: Tensor) -> None:
        self._quantize_fp8(_FP8_SUMMAND_LEAST, x, round_up, data, scales)

    @plain
    def _quantize_fp8(
        self, least: int, x: Tensor, round_up: bool, data: Tensor, scales: Tensor
    ) -> None:
        if 0 in x.shape:
            return
        integer, view = self._int, self._ops.view
        bits, magnitude, largest, finite = self._measure_blocks(x, FP8_BLOCK)
        largest = view(self._most(largest, least), FLOAT32)
        scale = view(largest / self._number(448, FLOAT32), INT32)
        if round_up:
            scale = (scale + integer(_EXPONENT_ONE - 1)) & integer(_EXPONENT)
        self._store_codes(magnitude / view(scale, FLOAT32), bits, finite, x.shape[-1], data)
        self._store(self._where(finite, scale, _MAGNITUDE), scales)

    @plain
    def dequantize_fp8(
        self, data: Tensor, scales: Tensor, parts: int, divisor: int, out: Tensor
    ) -> None:
        if 0 not in out.shape:
            self._sum_parts(data, scales, FP8_BLOCK, parts, divisor, out)

    def _measure_blocks(self, x: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `[rows, blocks, block]`, x's float32 bits and its magnitudes.

        Then, as `[rows, blocks, 1]`, the bits of a block's largest magnitude, and whether that is
        finite. If it is not, those bits are 0.
        """
        matrix = self._cast(self._reshape(x, self.framework.spec(x).matrix), FLOAT32)
        bits = self._ops.view(self._in_blocks(matrix, block), INT32)
        # Magnitudes order like their bits, with infinity and NaN on top.
        magnitude = bits & self._int(_MAGNITUDE)
        largest = self._ops.largest(magnitude, -1)[..., None]
        finite = largest < self._int(_EXPONENT)
        return bits, self._ops.view(magnitude, FLOAT32), self._where(finite, largest, 0), finite

    def _store_codes(
        self, scaled: Tensor, bits: Tensor, finite: Tensor, width: int, data: Tensor
    ) -> None:
        """The E4M3 of the `scaled` magnitudes, with the signs of `bits`."""
        signs = self._cast(bits < self._int(0), INT32) * self._int(0x80)
        codes = self._cast(self._where(finite, self._to_e4m3(scaled) + signs, 0x7F), UINT8)
        self._store(self._from_blocks(codes, width), data)

    def _sum_parts(
        self, data: Tensor, factors: Tensor, block: int, parts: int, divisor: int, out: Tensor
    ) -> None:
        """`factors` holds each block's scale as a float32."""
        rows, width = self.framework.spec(out).matrix
        factors = self._reshape(factors, (parts, rows, (width + block - 1) // block))
        data, table = self._reshape(data, (parts, rows * width)), self._e4m3_values()
        scalings, totals = (factors, factors * self._number(_SHRINK, FLOAT32)), list[Tensor]()
        for part in range(parts):
            values = self._ops.take(table, self._cast(data[part], INT32))
            blocks = self._in_blocks(self._reshape(values, (rows, width)), block)
            terms = [blocks * scaling[part][..., None] for scaling in scalings]
            totals = [*map(operator.add, totals, terms)] if part else terms
        if divisor != 1:
            totals = [total / self._number(divisor, FLOAT32) for total in totals]
        total = self._saturated(totals[0], totals[1], self.framework.spec(out).dtype)
        self._round(self._from_blocks(total, width), out)

    def _saturated(self, total: Tensor, shrunk: Tensor, dtype: DType) -> Tensor:
        """As in kernels/cpu/formats.h: what rounding has lifted above the largest becomes that."""
        integer, view, largest = self._int, self._ops.view, _LARGEST[dtype.name]
        bound, bits = largest - 16 * _EXPONENT_ONE, view(shrunk, INT32)
        limit = view(view(integer(bound)[None], FLOAT32) * self._number(1.125, FLOAT32), INT32)
        magnitude = bits & integer(_MAGNITUDE)
        excess = magnitude - self._least(magnitude, bound)
        bits = self._xp.where(magnitude <= limit, bits - excess, bits)
        fits = (view(total, INT32) & integer(_MAGNITUDE)) <= integer(largest)
        return self._xp.where(fits, total, view(bits, FLOAT32) * self._number(1 / _SHRINK, FLOAT32))

    def _in_blocks(self, matrix: Tensor, block: int) -> Tensor:
        """float32 `[rows, width]` as `[rows, blocks, block]`, padded with zeros."""
        rows, width = matrix.shape
        if padding := -width % block:
            matrix = self._ops.concatenate([matrix, self._ops.full([rows, padding], 0, FLOAT32)], 1)
        return self._reshape(matrix, (rows, (width + padding) // block, block))

    def _from_blocks(self, blocks: Tensor, width: int) -> Tensor:
        matrix = self._reshape(blocks, (blocks.shape[0], blocks.shape[1] * blocks.shape[2]))
        return self.framework.dense(matrix[:, :width])

    def _to_e4m3(self, magnitude: Tensor) -> Tensor:
        """The int32 codes of float32 values from 0, clamped to 448."""
        integer, view = self._int, self._ops.view
        bits = self._least(view(magnitude, INT32), _E4M3_LARGEST)
        power = self._most(bits & integer(_EXPONENT), _E4M3_SMALLEST_NORMAL)
        # Adding 2^20 times the power leaves its eighths in the low bits, rounded by the hardware.
        offset = power + integer(20 * _EXPONENT_ONE)
        eighths = view(view(bits, FLOAT32) + view(offset, FLOAT32), INT32) - offset
        return eighths + self._shifted(power - integer(_E4M3_SMALLEST_NORMAL), 20)

    def _e4m3_values(self) -> Tensor:
        """The float32 value of each byte."""
        integer, view = self._int, self._ops.view
        byte = self._ops.arange(256)
        code = byte & integer(0x7F)
        subnormal = view(self._cast(code, FLOAT32) * self._number(2.0**-9, FLOAT32), INT32)
        normal = (code + integer(120 << 3)) * integer(1 << 20)
        bits = self._xp.where(code < integer(8), subnormal, normal)
        bits = self._where(code == integer(0x7F), _MAGNITUDE, bits)
        return view(self._xp.where(byte == code, bits, bits | integer(~_MAGNITUDE)), FLOAT32)

    def _shifted(self, bits: Tensor, places: int) -> Tensor:
        """`bits >> places`, where the bits that drop out are 0."""
        return self._cast(self._cast(bits, FLOAT32) * self._number(2.0**-places, FLOAT32), INT32)
