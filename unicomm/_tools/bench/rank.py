"""One rank of `unicomm bench`. Its argument is the folder for settings and results."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import unicomm as uc

from ..installed import import_problem
from ..terminal import note
from .arrays import ARRAYS
from .collectives import collective_case
from .libraries import Declined, Gloo, Library, Mpi, PaddleGloo, Unicomm
from .matmuls import matmul_case
from .moe import moe_case
from .settings import COLLECTIVES, MATMULS, Settings
from .timing import Case, measure


def main(folder: Path, cleanup: contextlib.ExitStack) -> None:
    settings = Settings.load(folder)
    no_torch = None if settings.framework else import_problem("torch")
    framework = settings.framework or ("numpy" if no_torch else "torch")
    arrays = ARRAYS[framework](settings.dtype)
    peers: list[Library] = []
    missing = {}
    if settings.no_mpi:
        missing["MPI"] = settings.no_mpi
        world = uc.init()
    else:
        peers.append(mpi := Mpi(arrays))
        world = uc.adopt(mpi.comm)
    try:
        if framework == "numpy":
            raise Declined(f"it comes with torch ({no_torch or 'the tensors are NumPy arrays'})")
        if framework == "paddle":
            peers.append(PaddleGloo(world, arrays))
        else:
            peers.append(gloo := Gloo(world, folder))
            cleanup.callback(gloo.close)
    except Declined as reason:
        missing["Gloo"] = str(reason)
    libraries: list[Library] = [Unicomm(world), *peers]

    # A case is built when its turn comes, so that only one holds memory.
    builders: list[Callable[[], Case]] = []
    for op in settings.ops:
        if op in COLLECTIVES:
            builders += (
                partial(collective_case, op, n, world, arrays, libraries) for n in settings.sizes
            )
        elif op in MATMULS:
            builders += (
                partial(matmul_case, op, s, world, arrays, libraries) for s in settings.shapes
            )
        else:
            builders += (partial(moe_case, n, world, arrays, peers) for n in settings.tokens)

    cases = []
    for number, build in enumerate(builders, 1):
        case = build()
        if world.rank == 0:
            note(f"[{number}/{len(builders)}] {case.op} {case.label}")
        cases.append(measure(case, settings.batches, world))
        del case
    if world.rank == 0:
        results = {
            "tensors": arrays.name,
            "threads_per_rank": os.environ["OMP_NUM_THREADS"],
            "libraries": {library.name: library.version for library in libraries},
            "missing": missing,
            "cases": cases,
        }
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        try:
            main(Path(sys.argv[1]), stack)
        except Exception:
            traceback.print_exc()
            os._exit(1)  # MPI's orderly exit would wait for ranks that are waiting for this one
