"""Importing a family of cases adds it to `CASES`."""

from ..case import CASES
from . import (
    all_to_all,
    attention,
    collectives,
    experts,
    fp8,
    gradients,
    matmul,
    messages,
    model_shapes,
    moe,
    mxfp8,
    norm,
    started,
)

__all__ = [
    "CASES",
    "all_to_all",
    "attention",
    "collectives",
    "experts",
    "fp8",
    "gradients",
    "matmul",
    "messages",
    "model_shapes",
    "moe",
    "mxfp8",
    "norm",
    "started",
]
