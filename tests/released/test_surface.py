"""A program written against a release keeps working. Each folder here records one release."""

import json
import pickle
import pkgutil
import sys
from pathlib import Path

import pytest

import surface
from jobs import needs

pytestmark = pytest.mark.cpu_only

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, prefix):
    entries = json.loads((release / "surface.json").read_text())
    return {key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)}


def split(parameters):
    """Those that can be passed by position, and the keyword-only ones."""
    star = next((i for i, p in enumerate(parameters) if p.startswith("*")), len(parameters))
    return parameters[:star], [p for p in parameters[star:] if p != "*"]


def accepts_old_calls(old, new):
    """Parameters may be added at the end or as keywords, with defaults. Nothing else may change."""
    (old_positional, old_keywords), (new_positional, new_keywords) = split(old), split(new)
    added = [*new_positional[len(old_positional) :], *set(new_keywords) - set(old_keywords)]
    return (
        new_positional[: len(old_positional)] == old_positional
        and set(old_keywords) <= set(new_keywords)
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (["x", "dim=0", "*", "out=None"], True),
        (["x", "dim=0", "more=1", "*", "fast=True", "out=None"], True),
        (["x", "dim=1", "*", "out=None"], False),
        (["y", "dim=0", "*", "out=None"], False),
        (["x", "*", "dim=0", "out=None"], False),
        (["x", "dim=0"], False),
        (["x", "dim=0", "*", "out=None", "required"], False),
    ],
)
def test_the_comparison_of_signatures(new, accepted):
    assert accepts_old_calls(["x", "dim=0", "*", "out=None"], new) == accepted


def assert_class_is_kept(name, old, new):
    if old["constructor"]:
        assert accepts_old_calls(old["constructor"], new["constructor"]), name
    for member, parameters in old["members"].items():
        assert member in new["members"], f"{name}.{member}"
        if parameters:
            assert accepts_old_calls(parameters, new["members"][member]), f"{name}.{member}"
    assert set(new["abstract"]) <= set(old["abstract"]), f"old subclasses of {name} lack a method"
    assert set(old["bases"]) <= set(new["bases"]), name
    assert (new["fields"], new["frozen"]) == (old["fields"], old["frozen"]), name


@each_release
@pytest.mark.parametrize("part", ["core", needs("torch"), needs("paddle")])
def test_names_and_signatures(release, part):
    for module in surface.MODULES[part]:
        present = surface.describe_module(module)
        for name, old in recorded(release, f"modules/{module}/").items():
            assert name in present, f"{module}.{name}"
            new = present[name]
            assert new.keys() == old.keys(), name
            if "class" in old:
                assert_class_is_kept(name, old["class"], new["class"])
            elif "function" in old:
                assert accepts_old_calls(old["function"], new["function"]), name
            else:
                assert new == old, name


@each_release
@pytest.mark.parametrize("part", ["core", needs("torch"), needs("paddle")])
def test_pickles_of_public_functions_and_classes_load(release, part):
    for name, path in json.loads((release / "pickled.json").read_text())[part].items():
        value = pickle.loads(f"c{path}:.".replace(":", "\n").encode())
        # A second name, such as EPBuffer, was stored as the first.
        assert value is pkgutil.resolve_name(f"{name.rpartition('.')[0]}:{path.split(':')[1]}")


def test_such_a_pickle_loads_before_unicomm_is_imported(jobs):
    for path in (r"unicomm._ops.transpose\nall_to_all", r"unicomm._engine.run\nrun"):
        jobs.run(sys.executable, "-c", f"import pickle; pickle.loads(b'c{path}\\n.')")


@pytest.mark.parametrize("part", ["core", needs("torch"), needs("paddle")])
def test_new_pickles_name_no_private_module(part):
    paths = surface.pickled_paths(part)
    assert not {name: path for name, path in paths.items() if "._" in f".{path}"}


@each_release
def test_command_line_flags(release):
    commands, old = surface.describe_commands(), recorded(release, "commands/")
    assert "run/-n --ranks" in old
    for key, facts in old.items():
        command, _, flags = key.partition("/")
        assert commands[command][flags] == facts, key
    for command in {key.partition("/")[0] for key in old}:
        for flags, facts in commands[command].items():
            assert f"{command}/{flags}" in old or not facts["required"], f"{command} {flags}"


@each_release
def test_plugin_hooks(release):
    hooks, old = surface.describe_hooks(), recorded(release, "hooks/")
    assert "unicomm_backends/arguments" in old
    for key, value in old.items():
        hook, _, fact = key.partition("/")
        # pluggy lets an implementation take only some of a hook's arguments.
        kept = set(value) <= set(hooks[hook][fact]) if fact == "arguments" else None
        assert kept or hooks[hook][fact] == value, key
