"""The `unicomm` logger, and UNICOMM_LOG."""

from __future__ import annotations

import logging
import os
import sys

log = logging.getLogger("unicomm")

_LEVELS = ("debug", "info", "warning", "error")


class _Fallback(logging.Handler):
    """Writes to stderr for as long as the program has no handler that would get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            sys.stderr.write(f"unicomm: {record.getMessage()}\n")


_fallback = _Fallback()


def apply_log_setting() -> None:
    if level := os.environ.get("UNICOMM_LOG"):
        if level.lower() not in _LEVELS:
            raise ValueError(f"UNICOMM_LOG must be one of {', '.join(_LEVELS)}, not {level!r}")
        log.setLevel(level.upper())
        log.addHandler(_fallback)
