"""Gathers and prints what `unicomm info` shows."""

from __future__ import annotations

import contextlib
import json
import platform
import sys
from typing import Any

from .. import __version__
from .._contracts.backend import Backend
from .._contracts.hooks import API_VERSION
from .._planning.capabilities import allowed_backends, exclusion
from .._registry.plugins import registry
from .._system.machine import cores, cpu_name, cuda_names
from .._system.spelling import did_you_mean
from .installed import import_problem
from .terminal import console, explain, table


def print_info(as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # an import that prints must not spoil the JSON
        found = registry()
        sections = {
            "frameworks": [_framework(module) for module in found.frameworks],
            "devices": [_entry("cpu", None, model=cpu_name(), cores=cores()), *_cuda_devices()],
            "plugins": [_entry(name, problem) for name, problem in found.plugins.items()],
            "backends": [_backend(backend) for backend in found.backends.values()],
            "stray_implementations": _stray_implementations(),
        }
    python = platform.python_version()
    if as_json:
        versions = {"version": __version__, "plugin_api": API_VERSION, "python": python}
        print(json.dumps(versions | sections, indent=2))
        return
    out = console()
    out.print(f"unicomm {__version__}, plugin API {API_VERSION}, Python {python}\n")
    for title, entries in sections.items():
        if not entries:
            continue
        rows = table(title.replace("_", " ").capitalize(), ["name", "available", "details"])
        for entry in entries:
            name, available, reason, *_ = entry.values()
            details = ", ".join(f"{key}: {value}" for key, value in list(entry.items())[3:])
            rows.add_row(name, "yes" if available else "no", reason or details)
        out.print(rows)


def _entry(name: str, reason: str | None, **details: object) -> dict[str, Any]:
    return {"name": name, "available": reason is None, "reason": reason, **details}


def _framework(module: str) -> dict[str, Any]:
    problem = import_problem(module)
    return _entry(module, problem, version=getattr(sys.modules.get(module), "__version__", None))


def _cuda_devices() -> list[dict[str, Any]]:
    try:
        names = cuda_names()
    except OSError as error:
        return [_entry("cuda", str(error))]
    return [_entry(f"cuda:{index}", None, model=name) for index, name in enumerate(names)]


def _backend(backend: Backend) -> dict[str, Any]:
    try:
        reason = backend.unavailable()
        details = {} if reason else backend.describe_hardware()
    except Exception as error:
        reason, details = explain(error), {}
    reason = reason or exclusion(backend.name, allowed_backends())
    return _entry(backend.name, reason, device=backend.device_type) | details


def _stray_implementations() -> list[dict[str, Any]]:
    """Those that no op can reach. Their plugins stay loaded, and the rest of each works."""
    found, entries = registry(), []
    known = {"op": found.step_names(), "backend": [*found.backends]}
    for plugin, offer in found.offers.items():
        for name, implementation in offer.implementations.items():
            named = {"op": implementation.op, "backend": implementation.backend}
            problems = [
                f"there is no {kind} {value!r}{did_you_mean(value, known[kind])}"
                for kind, value in named.items()
                if value not in known[kind]
            ]
            if problems:
                reason = f"from {plugin}: {', and '.join(problems)}"
                entries.append(_entry(name, reason, plugin=plugin, **named))
    return entries
