"""Loads the plugins once and holds what they offer."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Any, ParamSpec, TypeVar

import pluggy

from . import _hooks
from ._backend import Backend, Call, Implementation, Runner
from ._errors import UnsupportedError
from ._framework import Framework, FrameworkLoader
from ._kernels import Kernels, KernelsLoader
from ._spec import Device, Tensor

P = ParamSpec("P")
T = TypeVar("T")
Builder = Callable[[Call], Runner]

#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}
#: Filled as tensors are met.
FRAMEWORK_BY_TYPE: dict[type, Framework] = {}


def portable(op: str) -> Callable[[Builder], Builder]:
    return lambda build: PORTABLE.setdefault(op, build)


class Registry:
    def __init__(self) -> None:
        self.frameworks: dict[str, FrameworkLoader] = {}
        self.backends: dict[str, Backend] = {}
        self.kernels: dict[str, KernelsLoader] = {}
        self.implementations: list[Implementation] = []
        #: For each entry point, why it could not be loaded, or None.
        self.plugins: dict[str, str | None] = {}
        self.manager = pluggy.PluginManager("unicomm")
        self.manager.add_hookspecs(_hooks)
        # Built-in plugins come first, so that no other can take their names.
        for entry in sorted(
            metadata.entry_points(group="unicomm"),
            key=lambda entry: (getattr(entry.dist, "name", "") != "unicomm", entry.name),
        ):
            name = f"{entry.name} ({entry.value})"
            try:
                self._add(name, entry.load())
                self.plugins[name] = None
            except (Exception, SystemExit) as error:  # one broken plugin must not stop the rest
                if self.manager.has_plugin(name):
                    self.manager.unregister(name=name)
                self.plugins[name] = f"{type(error).__name__}: {error}"
        self.implementations.sort(key=lambda found: (-found.priority, found.label))

    def _add(self, name: str, plugin: object) -> None:
        others = self.manager.get_plugins()
        self.manager.register(plugin, name)
        self.manager.check_pending()

        def offered(hook: str, kind: type) -> list[Any]:
            results = self.manager.subset_hook_caller(hook, others)()
            items = [item for result in results for item in result]
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"{hook} must give {kind.__name__} objects, not {item!r}")
            return items

        frameworks = offered("unicomm_frameworks", FrameworkLoader)
        backends = offered("unicomm_backends", Backend)
        kernels = offered("unicomm_kernels", KernelsLoader)
        additions: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (self.frameworks, {item.module: item for item in frameworks}),
            (self.backends, {item.name: item for item in backends}),
            (self.kernels, {item.device_type: item for item in kernels}),
        ]
        for table, new in additions:
            if taken := table.keys() & new.keys():
                raise ValueError(f"another plugin already provides {', '.join(sorted(taken))}")
        self.implementations += offered("unicomm_implementations", Implementation)
        for table, new in additions:
            table.update(new)


def _once(function: Callable[P, T]) -> Callable[P, T]:
    """A cache that two threads cannot fill twice. Its results are compared by identity."""
    cached, lock = functools.cache(function), threading.RLock()

    @functools.wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with lock:
            return cached(*args, **kwargs)  # type: ignore[arg-type]

    return locked


@_once
def registry() -> Registry:
    return Registry()


@_once
def load_framework(module: str) -> Framework:
    return registry().frameworks[module].load()


def framework_of(tensor: Tensor) -> Framework | None:
    kind = type(tensor)
    if kind not in FRAMEWORK_BY_TYPE:
        for module in registry().frameworks:
            if sys.modules.get(module) and issubclass(kind, load_framework(module).tensor_type):
                FRAMEWORK_BY_TYPE[kind] = load_framework(module)
                break
    return FRAMEWORK_BY_TYPE.get(kind)


@functools.cache
def kernels_for(framework: Framework, device: Device) -> Kernels:
    loader = registry().kernels.get(device.type)
    if loader is None:
        raise UnsupportedError(f"no plugin has kernels for {device.type} tensors")
    return loader.load(framework, device)
