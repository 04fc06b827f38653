"""Whether this process can use CUDA at all."""

from __future__ import annotations

import functools
import threading

from unicomm.plugin import reraise_interrupt

# cuda.core shows a second thread its half-made module. The lock is reentrant, as a signal handler
# may make a call while its thread imports.
_importing = threading.RLock()


def cuda_problem() -> str | None:
    """Why this process cannot compile and launch CUDA kernels, if it cannot."""
    try:
        return _driver_problem()
    except ImportError as error:  # not remembered: a handler's call may have met a half-made module
        reraise_interrupt(error)
        return f"{error}; install unicomm's `cuda` extra"


@functools.cache
def _driver_problem() -> str | None:
    with _importing:
        from cuda.bindings import driver, nvrtc
        from cuda.core import Program  # noqa: F401
    try:
        (result,) = driver.cuInit(0)
        nvrtc.nvrtcVersion()
    except RuntimeError as error:  # a library is missing
        reraise_interrupt(error)
        return str(error).strip().partition("\n")[0]
    return f"the CUDA driver reports {result.name}" if result else None
