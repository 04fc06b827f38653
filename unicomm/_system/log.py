"""The `unicomm` logger, and UNICOMM_LOG."""

from __future__ import annotations

import logging
import sys

from .settings import env_choice

log = logging.getLogger("unicomm")

_LEVELS = ("debug", "info", "warning", "error")


class _Fallback(logging.Handler):
    """Writes to stderr for as long as the program has no handler that would get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            sys.stderr.write(f"unicomm: {record.getMessage()}\n")


_fallback = _Fallback()


def apply_log_setting() -> None:
    if level := env_choice("UNICOMM_LOG", _LEVELS):
        log.setLevel(level.upper())
        log.addHandler(_fallback)
