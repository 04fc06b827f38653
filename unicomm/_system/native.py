"""The compiled part of the core, from kernels/core."""

from .._native import CallLog, FastPath, Starter, Turn, fail_at_exit, note_failing_exits

__all__ = ["CallLog", "FastPath", "Starter", "Turn", "fail_at_exit", "note_failing_exits"]
