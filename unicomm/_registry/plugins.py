"""Loads the plugins once and holds what they offer."""

from __future__ import annotations

from importlib import metadata
from typing import Any

import pluggy

from .._contracts import hooks
from .._contracts.backend import Backend, Implementation
from .._contracts.framework import FrameworkLoader
from .._contracts.kernels import KernelsLoader
from .offers import full_name, require_fields, require_free
from .once import once
from .steps import PORTABLE, WITHOUT_PORTABLE_FORM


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
                require_fields(item)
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
            require_free([name for name, _ in new], table)
        require_free([item.op.name for item in ops], [*PORTABLE, *WITHOUT_PORTABLE_FORM])
        require_free(map(full_name, implementations), map(full_name, self.implementations))
        self.implementations += implementations
        PORTABLE.update((item.op.name, item.portable) for item in ops)
        for table, new in additions:
            table.update(new)


@once
def registry() -> Registry:
    return Registry()
