"""Loads the plugins once and holds what they offer."""

from __future__ import annotations

import sys
import threading
from importlib import metadata
from types import FrameType
from typing import Any

import pluggy

from .._contracts import hooks
from .._contracts.params import Schema
from .._system.interrupts import came_from_handler, is_in_handler
from .offers import Offer, checked_offer, require_api
from .steps import PORTABLE, SCHEMAS, Builder

_lock = threading.RLock()
_loaded: Registry | None = None


class Registry:
    """Loading changes nothing outside it, so one that is interrupted leaves no trace."""

    def __init__(self) -> None:
        self._taken = Offer({}, {}, {}, {}, {})
        self.frameworks, self.backends, self.kernels, self.ops, _ = self._taken
        #: For each entry point, why it could not be loaded, or None.
        self.plugins: dict[str, str | None] = {}
        #: By entry point that has loaded.
        self.offers: dict[str, Offer] = {}
        #: The modules of the frameworks that unicomm itself adapts.
        self.own_frameworks: set[str] = set()
        self.manager = pluggy.PluginManager("unicomm")
        self.manager.add_hookspecs(hooks)
        # Built-in plugins come first, so that no other can take their names.
        entries = metadata.entry_points(group="unicomm")
        for entry in sorted(entries, key=lambda entry: (not _is_built_in(entry), entry.name)):
            self._load(entry)
        self.implementations = sorted(
            self._taken.implementations.values(), key=lambda found: (-found.priority, found.label)
        )

    def portable_form(self, op: str) -> Builder | None:
        return self.ops[op].portable if op in self.ops else PORTABLE.get(op)

    def schema(self, op: str) -> Schema | None:
        return self.ops[op].op.step_params if op in self.ops else SCHEMAS.get(op)

    def step_names(self) -> list[str]:
        return [*SCHEMAS, *self.ops]

    def _load(self, entry: metadata.EntryPoint) -> None:
        name = f"{entry.name} ({entry.value})"
        try:
            plugin = entry.load()
            require_api(plugin)
            offer = self._offer_of(name, plugin)
        except (Exception, SystemExit) as error:  # one broken plugin must not stop the rest
            if came_from_handler(error):
                raise
            if self.manager.has_plugin(name):
                self.manager.unregister(name=name)
            self.plugins[name] = f"{type(error).__name__}: {error}"
            return
        self.plugins[name], self.offers[name] = None, offer
        for table, new in zip(self._taken.tables(), offer.tables(), strict=True):
            table.update(new)
        if _is_built_in(entry):
            self.own_frameworks.update(offer.frameworks)

    def _offer_of(self, name: str, plugin: object) -> Offer:
        others = self.manager.get_plugins()
        self.manager.register(plugin, name)
        self.manager.check_pending()

        def call_hook(hook: str) -> list[Any]:
            results = self.manager.subset_hook_caller(hook, others)()
            return [item for result in results for item in result]

        return checked_offer(call_hook, self._taken)


def registry() -> Registry:
    global _loaded
    if _loaded is not None:
        return _loaded
    with _lock:
        if loading := _loading_frame():
            if is_in_handler(loading):
                raise RuntimeError("a signal handler cannot call unicomm while its plugins load")
            return Registry()  # for a plugin that calls unicomm as it is imported, and so lacks it
        _loaded = _loaded or Registry()
        return _loaded


def _is_built_in(entry: metadata.EntryPoint) -> bool:
    return getattr(entry.dist, "name", "") == "unicomm"


def _loading_frame() -> FrameType | None:
    """Where this thread is loading the plugins, if it is. An interrupt could leave a flag set."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Registry.__init__.__code__:
        frame = frame.f_back
    return frame
