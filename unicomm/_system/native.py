"""The compiled part of the core, from kernels/core."""

from .._native import CallLog, FastPath, Turn

__all__ = ["CallLog", "FastPath", "Turn"]
