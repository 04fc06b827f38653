"""Loads the plugins once and holds what they offer."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from importlib import metadata
from numbers import Real
from typing import Any, ParamSpec, TypeVar

import pluggy

from .._contracts import hooks
from .._contracts.backend import Backend, Call, Implementation, Runner
from .._contracts.framework import Framework, FrameworkLoader
from .._contracts.kernels import Kernels, KernelsLoader
from .._contracts.spec import Device, Tensor
from .fallback_kernels import FrameworkKernels

P = ParamSpec("P")
T = TypeVar("T")
Builder = Callable[[Call], Runner]

#: Each op's form in terms of other ops and local kernels, for when no backend has its own.
PORTABLE: dict[str, Builder] = {}
_WITHOUT_PORTABLE_FORM = ("exchange_bytes", "send", "recv", "barrier", "split")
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
        self.ops: dict[str, hooks.NewOp] = {}
        #: For each entry point, why it could not be loaded, or None.
        self.plugins: dict[str, str | None] = {}
        self.manager = pluggy.PluginManager("unicomm")
        self.manager.add_hookspecs(hooks)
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
        needed = getattr(plugin, "UNICOMM_API", 1)
        if type(needed) is not int or not 1 <= needed <= hooks.API_VERSION:
            raise ValueError(
                f"it has UNICOMM_API = {needed!r}, but this unicomm's is {hooks.API_VERSION}"
            )
        others = self.manager.get_plugins()
        self.manager.register(plugin, name)
        self.manager.check_pending()

        def offered(hook: str, kind: type) -> list[Any]:
            results = self.manager.subset_hook_caller(hook, others)()
            items = [item for result in results for item in result]
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"{hook} must give {kind.__name__} objects, not {item!r}")
                _require_fields(item)
            return items

        frameworks = offered("unicomm_frameworks", FrameworkLoader)
        backends = offered("unicomm_backends", Backend)
        kernels = offered("unicomm_kernels", KernelsLoader)
        ops = offered("unicomm_ops", hooks.NewOp)
        implementations = offered("unicomm_implementations", Implementation)
        additions: list[tuple[dict[str, Any], list[tuple[str, Any]]]] = [
            (self.frameworks, [(item.module, item) for item in frameworks]),
            (self.backends, [(item.name, item) for item in backends]),
            (self.kernels, [(item.device_type, item) for item in kernels]),
            (self.ops, [(item.op.name, item) for item in ops]),
        ]
        for table, new in additions:
            _require_free([name for name, _ in new], table)
        _require_free([item.op.name for item in ops], [*PORTABLE, *_WITHOUT_PORTABLE_FORM])
        _require_free(map(_full_name, implementations), map(_full_name, self.implementations))
        self.implementations += implementations
        PORTABLE.update((item.op.name, item.portable) for item in ops)
        for table, new in additions:
            table.update(new)


def _require_fields(item: object) -> None:
    """Those that are read for every plugin, so that a bad one would break all groups."""
    for kind, field, wanted in (
        (Backend, "name", str),
        (Backend, "device_type", str),
        (FrameworkLoader, "module", str),
        (Implementation, "op", str),
        (Implementation, "priority", Real),
    ):
        if isinstance(item, kind) and not isinstance(value := getattr(item, field, None), wanted):
            raise TypeError(f"{type(item).__name__}.{field} cannot be {value!r}")


def _full_name(found: Implementation) -> str:
    return f"{found.label} for {found.op}"


def _require_free(names: Iterable[str], used: Iterable[str]) -> None:
    counts = Counter(names)
    if taken := counts.keys() & set(used):
        raise ValueError(f"unicomm or another plugin already provides {', '.join(sorted(taken))}")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"it provides {', '.join(repeated)} twice")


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
    choice = os.environ.get("UNICOMM_KERNELS", "")
    if choice not in ("", "framework"):
        raise ValueError(f"UNICOMM_KERNELS must be 'framework' or unset, not {choice!r}")
    loader = registry().kernels.get(device.type)
    if choice or loader is None:
        return FrameworkKernels(framework, device)
    return loader.load(framework, device)
