"""Checks what a plugin offers, before any of it is taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from .._contracts import hooks
from .._contracts.backend import ANY, Backend, Implementation
from .._contracts.framework import FrameworkLoader
from .._contracts.kernels import KernelsLoader
from .._contracts.params import Param
from .steps import SCHEMAS

#: Calls of a group that are not steps. An op with their name would pass for them in errors.
_GROUP_CALLS = ("barrier", "split")


class Offer(NamedTuple):
    """What one plugin offers, or several together. Each kind is by the name that it takes up."""

    frameworks: dict[str, FrameworkLoader]
    backends: dict[str, Backend]
    kernels: dict[str, KernelsLoader]
    ops: dict[str, hooks.NewOp]
    implementations: dict[str, Implementation]

    def tables(self) -> list[dict[str, Any]]:
        return [self.frameworks, self.backends, self.kernels, self.ops, self.implementations]


def require_api(plugin: object) -> None:
    """Raises if the plugin needs a later unicomm."""
    needed = getattr(plugin, "UNICOMM_API", 1)
    if type(needed) is not int or not 1 <= needed <= hooks.API_VERSION:
        raise ValueError(
            f"it has UNICOMM_API = {needed!r}, but this unicomm's is {hooks.API_VERSION}"
        )


def checked_offer(call_hook: Callable[[str], Iterable[Any]], taken: Offer) -> Offer:
    """Raises if an object is malformed, or has a name that is in use."""

    def offered(hook: str, kind: type, name_of: Callable[[Any], str]) -> dict[str, Any]:
        items = [*call_hook(hook)]
        for item in items:
            if not isinstance(item, kind):
                raise TypeError(f"{hook} must give {kind.__name__} objects, not {item!r}")
            _require_fields(item)
        if repeated := [name for name, count in Counter(map(name_of, items)).items() if count > 1]:
            raise ValueError(f"it provides {', '.join(repeated)} twice")
        return {name_of(item): item for item in items}

    offer = Offer(
        offered("unicomm_frameworks", FrameworkLoader, lambda loader: loader.module),
        offered("unicomm_backends", Backend, lambda backend: backend.name),
        offered("unicomm_kernels", KernelsLoader, lambda loader: loader.device_type),
        offered("unicomm_ops", hooks.NewOp, lambda new: new.op.name),
        offered("unicomm_implementations", Implementation, full_name),
    )
    _require_free(offer.ops, [*SCHEMAS, *_GROUP_CALLS])
    for new, old in zip(offer.tables(), taken.tables(), strict=True):
        _require_free(new, old)
    return offer


def full_name(found: Implementation) -> str:
    return f"{found.label} for {found.op}"


def _require_fields(item: object) -> None:
    """Those that are read for every plugin, so that a bad one would break all groups."""
    for kind, field, wanted in (
        (Backend, "name", str),
        (Backend, "device_type", str),
        (FrameworkLoader, "module", str),
        (Implementation, "op", str),
        (Implementation, "priority", Real),
        (Implementation, "understands", Mapping),
    ):
        if isinstance(item, kind) and not isinstance(value := getattr(item, field, None), wanted):
            raise TypeError(f"{type(item).__name__}.{field} cannot be {value!r}")
    if isinstance(item, Implementation):
        for name, values in item.understands.items():
            if values is not ANY and (
                isinstance(values, str) or not isinstance(values, Collection)
            ):
                raise TypeError(
                    f"{full_name(item)} must understand a list of values of {name}, or ANY, "
                    f"not {values!r}"
                )
    if isinstance(item, hooks.NewOp):
        schema = getattr(item.op, "step_params", None) or {}
        if not isinstance(schema, Mapping) or not all(
            isinstance(p, Param) for p in schema.values()
        ):
            raise TypeError(
                f"{item.op.name}'s step_params must map names to Params, not {schema!r}"
            )


def _require_free(names: Iterable[str], used: Iterable[str]) -> None:
    if taken := set(names) & set(used):
        raise ValueError(f"unicomm or another plugin already provides {', '.join(sorted(taken))}")
