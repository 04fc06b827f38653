"""Describes what programs can rely on: names, signatures, fields, command-line flags and hooks.

`python surface.py FOLDER`, with both frameworks installed, records the installed release there.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

#: The public modules, by the framework that they need.
MODULES = {
    "core": ["unicomm", "unicomm.plugin"],
    "torch": [
        "unicomm_torch.nn",
        "unicomm_torch.deep_ep",
        "unicomm_torch.c10d",
        "unicomm_torch.parallel",
    ],
    "paddle": ["unicomm_paddle.nn", "unicomm_paddle.deep_ep"],
}
#: Their signatures are DeepEP's, so only what their pickles name is recorded.
DROP_INS = {"torch": ["deep_ep", "deep_ep.utils"]}
#: unicomm makes these and hands them to plugins. Their constructors take private objects.
MADE_BY_UNICOMM = ("Call", "Node", "Peers", "Wire", "Work")
PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__")


def parameters(function):
    """`name`, `name=default`, `*name` or `**name` for each, with `/` and `*` as Python has them."""

    class Shown(str):
        __repr__ = str.__str__

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    signature = inspect.Signature(map(bare, inspect.signature(function).parameters.values()))
    return [part for part in str(signature)[1:-1].split(", ") if part]


def describe_class(kind):
    own = [base for base in kind.__mro__ if "unicomm" in base.__module__]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    names = {name for name in names if not name.startswith("_") or name in PROTOCOL_METHODS}
    if issubclass(kind, tuple):
        constructor = kind.__new__
    else:
        constructor = kind.__init__ if any("__init__" in vars(base) for base in own) else None
    if kind.__name__ in MADE_BY_UNICOMM or getattr(kind, "_is_protocol", False):
        constructor = None
    members = {name: getattr(kind, name, None) for name in sorted(names)}
    return {
        "constructor": constructor and parameters(constructor),
        "members": {
            name: parameters(member) if inspect.isroutine(member) and callable(member) else None
            for name, member in members.items()
        },
        "abstract": sorted(getattr(kind, "__abstractmethods__", ())),
        "bases": [base.__name__ for base in kind.__mro__[1:] if issubclass(base, BaseException)],
        # A tuple is unpacked by position, so it cannot gain a field either.
        "fields": [*kind._fields] if issubclass(kind, tuple) else None,
        "frozen": dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen,
    }


def describe_module(name):
    module, described = importlib.import_module(name), {}
    for member in module.__all__:
        value = getattr(module, member)
        if inspect.isclass(value) and "unicomm" in value.__module__:
            described[member] = {"class": describe_class(value)}
        elif inspect.isfunction(value):
            described[member] = {"function": parameters(value)}
        else:
            described[member] = {"value": value if isinstance(value, int) else None}
    return described


def describe_commands():
    import typer

    from unicomm._cli import app

    return {
        name: {
            " ".join(option.opts): {"required": option.required, "default": repr(option.default)}
            for option in command.params
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def describe_hooks():
    from unicomm._registry.plugins import registry

    return {
        name: {"arguments": [*hook.spec.argnames], "first": hook.spec.opts["firstresult"]}
        for name, hook in vars(registry().manager.hook).items()
    }


def pickled_paths(part):
    """By public name: `module:name`, as a pickle of the function or class has them."""
    modules = map(importlib.import_module, MODULES[part] + DROP_INS.get(part, []))
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {
        name: f"{value.__module__}:{value.__qualname__}"
        for name, value in values.items()
        if inspect.isclass(value) or inspect.isfunction(value)
        if re.match("_?unicomm|deep_ep", value.__module__)
    }


if __name__ == "__main__":
    surface = {
        "modules": {name: describe_module(name) for names in MODULES.values() for name in names},
        "commands": describe_commands(),
        "hooks": describe_hooks(),
    }
    lines = (
        f"  {json.dumps(f'{section}/{name}/{member}')}: {json.dumps(facts)}"
        for section, entries in surface.items()
        for name, members in entries.items()
        for member, facts in members.items()
    )
    Path(sys.argv[1], "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pickled = {part: pickled_paths(part) for part in MODULES}
    Path(sys.argv[1], "pickled.json").write_text(json.dumps(pickled, indent=1) + "\n")
