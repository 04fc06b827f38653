"""`unicomm_torch._private` lists every private name of torch in use, and this torch has them."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

import unicomm as uc

pytestmark = pytest.mark.frameworks("torch")

ADAPTERS = Path(__file__).parents[2] / "adapters"
#: Python's own, the starts of names, and what we put on torch's objects.
NOT_TORCHS = {"_replace", "_getframe", "_foreach_", "_made_from", "_part", "_when_closed"}


def nodes(*folders):
    paths = [path for folder in folders for path in (ADAPTERS / folder).rglob("*.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))], paths


def private_words(text):
    return set(re.findall(r"\b_[A-Za-z]\w*", text))


def defined_by_us():
    found, paths = nodes("frameworks/unicomm_torch", "dropins/deep_ep", "_unicomm_shared")
    names = {path.stem for path in paths} | {"_unicomm_shared"}
    for node in found:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.alias(asname=name):
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def test_all_are_listed():
    from unicomm_torch import _private

    ours, used = defined_by_us(), set()
    for node in nodes("frameworks/unicomm_torch", "dropins/deep_ep")[0]:
        match node:
            case ast.Attribute(attr=name) if re.match(r"(torch|dist)\b", ast.unparse(node)):
                used |= private_words(name)
            case ast.ImportFrom(module=str(module)) if module.startswith("torch"):
                used |= private_words(" ".join([module, *(each.name for each in node.names)]))
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if " " not in name:
                used |= private_words(name) - ours
    listed = _private.USED | _private.WATCHED
    listed = private_words(" ".join([*listed, *listed.values(), _private.OPTIONAL]))
    assert "_has_storage" in used
    unlisted = sorted(used - listed - NOT_TORCHS)
    assert not unlisted, f"add {unlisted} to unicomm_torch/_private.py"


def test_this_torch_has_them():
    from unicomm_torch import _private

    _private.require_watched()
    for path, names in _private.USED.items():
        owner = pkgutil.resolve_name(f"torch.{path}".rstrip("."))
        assert not [name for name in names.split() if not hasattr(owner, name)], path


def test_a_guard_whose_name_is_gone_raises(monkeypatch):
    from unicomm_torch import _private

    monkeypatch.setitem(_private.WATCHED, "nn/init.py", "_renamed_since")
    with pytest.raises(uc.UnsupportedError, match="lacks _renamed_since in nn/init"):
        _private.require_watched()
