"""The GPUs that the tools can use."""

from __future__ import annotations

import sys

from .info import import_problem


def gpu_count() -> int:
    """Those that torch sees, as the tools make their CUDA tensors with it."""
    return 0 if import_problem("torch") else int(sys.modules["torch"].cuda.device_count())
