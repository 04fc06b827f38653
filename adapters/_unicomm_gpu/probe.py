"""Whether this process can use CUDA at all."""

from __future__ import annotations

import functools
import threading

_importing = threading.Lock()  # cuda.core shows a second thread its half-made module


@functools.cache
def cuda_problem() -> str | None:
    """Why this process cannot compile and launch CUDA kernels, if it cannot."""
    try:
        with _importing:
            from cuda.bindings import driver, nvrtc
            from cuda.core import Program  # noqa: F401
    except ImportError as error:
        return f"{error}; install unicomm's `cuda` extra"
    try:
        (result,) = driver.cuInit(0)
        nvrtc.nvrtcVersion()
    except RuntimeError as error:  # a library is missing
        return str(error).strip().partition("\n")[0]
    return f"the CUDA driver reports {result.name}" if result else None
