"""The frameworks and GPUs that the tools can use."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings

from .._contracts.spec import CPU
from .._registry.frameworks import load_framework
from .._registry.views import missing_views
from .terminal import explain


def import_problem(module: str) -> str | None:
    """Imports a framework and its adapter. Returns the reason if that fails."""
    try:
        if importlib.util.find_spec(module) is None:
            return "not installed"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(module)
        framework = load_framework(module)
    except Exception as error:
        return explain(error)
    return missing_views(framework, CPU)


def gpu_count() -> int:
    """Those that torch sees, as the tools make their CUDA tensors with it."""
    return 0 if import_problem("torch") else int(sys.modules["torch"].cuda.device_count())
