"""Chooses among launchers whose variables are all set.

All ranks must choose alike without a word between them. So no step looks at a rank's number, which
may equal an outer launcher's by chance, except the last, which can only raise.

1. A size of one yields to several if no launcher set it, as scripts and images have that default.
2. The variables that were set last win, as the environments of this process's ancestors show.
3. srun's and mpirun's own variables win over those that they forward from their caller.
4. Of variables that were set together, unicomm's win. Others must agree on rank and size. If they
   do on some rank by chance, it waits for the ranks that have raised.

Between one rank and several, a wrong guess would go unnoticed, so they must agree too. Only srun's
one task yields, as that is how one gets a shell on a node.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Mapping

from .._contracts.errors import UnsupportedError
from . import ancestry
from .ancestry import Ancestor
from .variables import LAUNCHERS, SRUN, TORCHRUN, UNICOMM, Launcher, number, text


def innermost_launcher() -> Launcher | None:
    present = _present()
    if len(present) < 2 or not names_several():
        return next(iter(present), None)

    candidates = _without_own_copy([launcher for launcher in present if not _is_default(launcher)])
    ancestors = ancestry.ancestors()
    heirs = {launcher: _ancestors_with(launcher, ancestors) for launcher in candidates}
    fewest = min(heirs.values())
    latest = [launcher for launcher in candidates if heirs[launcher] == fewest]
    setter = ancestors[fewest].name if 0 <= fewest < len(ancestors) else ""
    return _only_job(_without_forwarded(latest, setter))


def names_several() -> bool:
    """Whether any launcher does, the innermost or another."""
    return not all(map(_names_one, _present()))


def outer_settings() -> set[str]:
    """Each NAME=value with which the innermost launcher was itself started, if that can be seen."""
    launcher = innermost_launcher()
    if launcher and launcher.is_marked:
        for _, environment in ancestry.ancestors():
            if not is_set_alike(launcher, environment):
                return {f"{name}={text(name, environment)}" for name in environment}
    return set()


def is_set_alike(launcher: Launcher, environment: Mapping[str, str]) -> bool:
    """Whether that environment describes the same rank of the same job as this process's does."""
    names = [launcher.rank, launcher.size, launcher.local_size, *launcher.marks]
    # Many a program sets MASTER_PORT for itself. Only for a child does that begin a new job.
    if launcher is not TORCHRUN or multiprocessing.parent_process():
        names += launcher.identity
    return all(text(name) == text(name, environment) for name in names)


def _present() -> list[Launcher]:
    return [launcher for launcher in LAUNCHERS if text(launcher.rank) and text(launcher.size)]


def _names_one(launcher: Launcher) -> bool:
    return text(launcher.size) == "1"


def _is_default(launcher: Launcher) -> bool:
    first = ancestry.first_environment("self") or os.environ
    return _names_one(launcher) and not (launcher.is_marked and text(launcher.size, first) == "1")


def _ancestors_with(launcher: Launcher, ancestors: list[Ancestor]) -> int:
    """For how many generations its variables have been handed down; -1 if this process set them."""
    if _is_set_here(launcher):
        return -1
    alike = [is_set_alike(launcher, ancestor.environment) for ancestor in ancestors]
    return [*alike, False].index(False)


def _is_set_here(launcher: Launcher) -> bool:
    first = ancestry.first_environment("self")
    return bool(first) and not is_set_alike(launcher, first)


def _without_own_copy(launchers: list[Launcher]) -> list[Launcher]:
    """A program may copy its launcher's numbers to RANK and WORLD_SIZE, for torch to read."""
    first = launchers[0]
    is_copy = (
        first is not TORCHRUN
        and text(first.size) == text(TORCHRUN.size)
        and not multiprocessing.parent_process()
        and _is_set_here(TORCHRUN)
    )
    return [launcher for launcher in launchers if not (is_copy and launcher is TORCHRUN)]


def _without_forwarded(launchers: list[Launcher], setter: str) -> list[Launcher]:
    """Of launchers whose variables all seem to come from the process named `setter`.

    srun and mpirun have a daemon start each rank with their caller's environment, so that an outer
    launcher's variables look as new as their own.
    """
    for own in launchers:
        if setter.startswith(own.daemons):
            # Unmarked ones may be from a script that the daemon ran, and that ended in `exec`.
            return [other for other in launchers if other is own or not other.is_marked]
    if any(_names_one(launcher) for launcher in launchers if launcher is not SRUN):
        return launchers
    # No daemon came last. So a launcher that has none did, though its environment is hidden.
    local = [launcher for launcher in launchers if not launcher.daemons]
    return local if any(launcher.is_marked for launcher in local) else launchers


def _only_job(launchers: list[Launcher]) -> Launcher:
    launchers = [each for each in launchers if not (each is SRUN and _names_one(each))] or launchers
    first = launchers[0]
    if first is UNICOMM and not any(map(_names_one, launchers)):  # no platform sets these
        return first
    if len({(number(launcher.rank), number(launcher.size)) for launcher in launchers}) == 1:
        return first
    claims = "; ".join(
        f"{launcher.rank}={text(launcher.rank)}, {launcher.size}={text(launcher.size)}"
        for launcher in launchers
    )
    raise UnsupportedError(
        f"init: these variables describe different jobs, and nothing shows which of them started "
        f"this process: {claims}. Unset those that do not apply."
    )
