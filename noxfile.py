"""Where nox looks for its sessions. They are in ci/jobs.py."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "ci"))

import jobs  # noqa: F401
