"""Stored pickles name `MXFP8` by this module, so it stays."""

from .formats import QUANTIZABLE
from .formats.mxfp8 import FLOOR, FORMAT, MXFP8

__all__ = ["MXFP8", "QUANTIZABLE", "quantize", "quantized_specs"]

quantize, quantized_specs = FLOOR.quantize, FORMAT.specs
