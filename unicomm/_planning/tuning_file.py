"""The file that `unicomm tune` writes. docs/reference/commands.md defines its format."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from .._system.interrupts import reraise_interrupt
from .._system.settings import env_text

FORMAT, VERSION = "unicomm-tuning", 1


class Range(TypedDict):
    #: None in the last range, which has no end.
    max_bytes: int | None
    implementation: str


class Entry(TypedDict):
    op: str
    device: str
    hardware: str
    ranks: int
    ranges: list[Range]


class BadFile(Exception):
    """Why a file cannot be used. Whoever reports it adds the path."""


def location() -> Path:
    if named := env_text("UNICOMM_TUNING"):
        return Path(os.path.expanduser(named))
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "unicomm", "tuning.json")


def read(path: Path) -> list[Entry] | None:
    """None if there is no such file."""
    document = _document(path)
    return None if document is None else list(document["entries"])


def store(path: Path, entry: Entry) -> None:
    """Adds or replaces one entry. A reader sees the old file or the new, never a part."""
    document = _document(path) or {"format": FORMAT, "version": VERSION, "entries": []}
    others = [old for old in document["entries"] if _key(old) != _key(entry)]
    document["entries"] = sorted([*others, entry], key=_key)
    path = path.resolve()  # a symbolic link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _key(entry: Entry) -> tuple[str, str, str, int]:
    return entry["op"], entry["device"], entry["hardware"], entry["ranks"]


def _document(path: Path) -> dict[str, Any] | None:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        reraise_interrupt(error)
        return None
    except OSError as error:
        reraise_interrupt(error)
        raise BadFile(f"it cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        raise BadFile(f"it is not JSON ({error})") from None
    _field(document, "", "format", f'"{FORMAT}"', lambda value: value == FORMAT)
    known = f"{VERSION} for this release of unicomm"
    _field(document, "", "version", known, lambda value: _is_count(value) and value == VERSION)
    entries = _field(document, "", "entries", "a list", lambda value: isinstance(value, list))
    seen: dict[object, int] = {}
    for index, entry in enumerate(entries):
        _check_entry(entry, f"entries[{index}].")
        if (first := seen.setdefault(_key(entry), index)) != index:
            raise BadFile(f"entries[{first}] and entries[{index}] are for the same case")
    return dict(document)


def _check_entry(entry: Any, at: str) -> None:
    for name in ("op", "device"):  # "CPU" would match nothing, and do so silently
        _field(entry, at, name, "made of a-z, 0-9 and _", _is_keyword)
    _field(entry, at, "hardware", "a name", _is_name)
    _field(entry, at, "ranks", "a positive integer", _is_count)
    ranges = _field(entry, at, "ranges", "a list of ranges", lambda v: isinstance(v, list) and v)
    floor = 0
    for index, item in enumerate(ranges):
        here = f"{at}ranges[{index}]."
        _field(item, here, "implementation", "a name", _is_name)
        if index == len(ranges) - 1:
            _field(item, here, "max_bytes", "null in the last range", lambda value: value is None)
        elif (limit := _field(item, here, "max_bytes", "a positive integer", _is_count)) > floor:
            floor = limit
        else:
            raise BadFile(f"{here}max_bytes must be above {floor}, not {limit}")


def _field(parent: Any, at: str, name: str, wanted: str, is_valid: Callable[[Any], Any]) -> Any:
    if not isinstance(parent, dict) or name not in parent:
        raise BadFile(f"{at}{name} is missing; it must be {wanted}")
    if not is_valid(parent[name]):
        raise BadFile(f"{at}{name} must be {wanted}, not {json.dumps(parent[name])[:60]}")
    return parent[name]


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_keyword(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[a-z0-9_]+", value) is not None


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
