from __future__ import annotations

import functools


@functools.cache
def cuda_problem() -> str | None:
    """Why this process cannot compile and launch CUDA kernels, if it cannot."""
    try:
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
