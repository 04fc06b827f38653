"""The quantised formats. A new one is a file here, its kernels, and an entry in the tables."""

from __future__ import annotations

from ..._call.checks import require_choice
from . import fp8, mxfp8
from .format import QUANTIZABLE, Format, Quantization

__all__ = [
    "FORMATS",
    "QUANTIZABLE",
    "QUANTS",
    "Format",
    "Quantization",
    "format_of",
    "quantization",
]

#: By the name that a step's `format` holds.
FORMATS = {format.name: format for format in (mxfp8.FORMAT, fp8.FORMAT)}
_BY_QUANT = {way.name: way for way in (mxfp8.FLOOR, mxfp8.CEIL, fp8.EXACT, fp8.POWER_OF_TWO)}
_BY_TYPE: dict[type, Format] = {format.pair: format for format in FORMATS.values()}

#: What `quant=` takes.
QUANTS: tuple[str | None, ...] = (None, *_BY_QUANT)


def format_of(value: object) -> Format | None:
    """None for anything but a quantised tensor."""
    return _BY_TYPE.get(type(value))


def quantization(quant: str | None) -> Quantization | None:
    require_choice("quant", quant, QUANTS)
    return None if quant is None else _BY_QUANT[quant]
