"""Hints for a name that may be misspelt."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message: empty, unless one of the known names is like this one."""
    closest = difflib.get_close_matches(str(name), [*known], n=1)
    return f"; did you mean {closest[0]!r}?" if closest else ""
