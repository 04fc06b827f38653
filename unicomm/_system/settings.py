"""Reads environment variables as people type them: in any case, and with spaces around.

A blank variable counts as unset. A bad value is a ValueError that says what would do.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def env_text(name: str) -> str:
    """The value with its case kept, as a path needs. Empty if the variable is unset."""
    return os.environ.get(name, "").strip()


def env_flag(name: str, default: bool = False) -> bool:
    """True for 1, true, yes or on; False for 0, false, no or off. Anything else is a ValueError.

    Like all of unicomm's variables, it may have any case and spaces around it. Blank means unset.
    """
    text = env_text(name)
    if not text:
        return default
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError(f"{name} must be {'/'.join(_ON)} or {'/'.join(_OFF)}, not {text!r}")
    return text.lower() in _ON


def env_choice(name: str, choices: Sequence[str]) -> str | None:
    """The one of `choices` that the variable names, or None if it is unset; else a ValueError."""
    text = env_text(name)
    if not text:
        return None
    for choice in choices:
        if choice.lower() == text.lower():
            return choice
    accepted = f"{choices[0]!r} or unset" if len(choices) == 1 else f"one of {', '.join(choices)}"
    raise ValueError(f"{name} must be {accepted}, not {text!r}")


def env_list(name: str) -> list[str]:
    """The names in the variable, in lower case. Commas or spaces separate them."""
    return split_names(env_text(name))


def split_names(text: str) -> list[str]:
    return text.replace(",", " ").lower().split()
