import ast
import importlib.util
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from customizing import customize, hide
from jobs import UNICOMM
from unicomm._contracts.hooks import API_VERSION
from vendor_source import VENDOR

pytestmark = pytest.mark.cpu_only


ADAPTERS = sorted(
    entry.module for entry in metadata.distribution("unicomm").entry_points.select(group="unicomm")
)
HEAVY = {"torch", "paddle", "mpi4py", "cuda", "nccl", "typer", "rich", "matplotlib"}

GUIDE = "\n".join(
    re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text(), re.S
    )
)
REDUCE = """
    world, results = uc.init(), {}
    for dtype in ("float32", "float64"):
        x = np.ones(3, dtype)
        results[dtype] = [uc.all_reduce(x)[0].item(), uc.explain("all_reduce", x).declined]
    report(world.rank, results)
"""


def test_importing_loads_no_framework_adapter_or_command(jobs):
    code = "import json, sys, unicomm; print(json.dumps([*sys.modules]))"
    modules = set(json.loads(jobs.run(sys.executable, "-c", code).out))
    assert "unicomm._groups.group" in modules
    assert not modules & {*HEAVY, *ADAPTERS, "numpy", "unicomm._cli"}


def test_numpy_gets_bfloat16_without_the_user_importing_ml_dtypes(jobs):
    body = """
        ones = uc.mxfp8_quantize(np.ones(2, np.float32))
        report(0, uc.mxfp8_dequantize(ones, "bfloat16").dtype.name)
    """
    assert jobs.ranks(1, body) == ["bfloat16"]


def test_a_numpy_job_loads_no_other_framework(jobs):
    (modules,) = jobs.ranks(1, "uc.all_reduce(np.ones(2)); report(0, [*sys.modules])")
    assert "unicomm_numpy" in modules
    assert not set(modules) & {"torch", "paddle", "mpi4py", "typer", "ml_dtypes"}


@pytest.mark.parametrize("adapter", [*ADAPTERS, "_unicomm_shared"])
def test_adapters_use_only_the_public_modules(adapter):
    files = [*Path(importlib.util.find_spec(adapter).origin).parent.rglob("*.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            for name in names:
                if name.partition(".")[0] == "unicomm":
                    assert "._" not in name.removesuffix(".__version__"), f"{file} imports {name}"
                assert name.partition(".")[0] not in {*ADAPTERS} - {adapter}, f"{file}: {name}"


def test_a_plugin_runs_what_it_accepts(jobs):
    for got in jobs.ranks(2, REDUCE, PYTHONPATH=jobs.plugin(VENDOR)):
        assert got["float32"][0] == -1
        assert got["float64"][0] == 2
        assert got["float64"][1]["vendor.fill"] == "it has no float64"


def test_a_plugin_on_one_rank_is_used_by_none(jobs):
    folder = jobs.plugin(VENDOR)
    first, second = jobs.ranks(2, REDUCE, each=lambda rank: {} if rank else {"PYTHONPATH": folder})
    assert first["float32"][0] == second["float32"][0] == 2
    assert first["float32"][1]["vendor.fill"] == "it is not installed on rank 1"


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"VENDOR_PROBLEM": "no licence"}, "no licence"),
        ({"UNICOMM_BACKENDS": "SHM, nccl"}, "UNICOMM_BACKENDS=shm,nccl leaves it out (rank 1)"),
    ],
    ids=["unavailable", "excluded"],
)
def test_all_ranks_fall_back_when_one_must(jobs, variables, reason):
    folder = jobs.plugin(VENDOR)
    for got in jobs.ranks(2, REDUCE, each=lambda r: variables if r else {}, PYTHONPATH=folder):
        assert got["float32"][0] == 2
        assert reason in got["float32"][1]["vendor.fill"]


def test_no_allowed_backend_is_an_error_that_spares_the_group(jobs):
    body = """
        world = uc.init()
        error = caught(uc.all_reduce, np.ones(2))
        world.barrier()
        report(world.rank, error)
    """
    for error in jobs.ranks(2, body, UNICOMM_BACKENDS="nccl"):
        assert error["type"] == "UnsupportedError"
        assert "UNICOMM_BACKENDS=nccl leaves it out" in error["text"]


@pytest.mark.frameworks("torch", "paddle")
def test_the_guides_plugin_adds_an_op_with_a_gradient_and_a_faster_form(jobs, framework):
    body = f"""
        import {framework} as library
        from vendor_plugin import rotate
        rank, x = uc.init().rank, library.ones([2]) * uc.init().rank
        x.requires_grad = True
        y = rotate(x, steps=1)
        (y * (rank + 1)).sum().backward()
        alone = uc.init().split(rank)
        report(rank, [
            y.tolist(), x.grad.tolist(), uc.explain("rotate", x).backends,
            caught(rotate, x, steps="far")["text"],
            uc.all_gather(x, group=alone).tolist(),
            [uc.explain("all_gather", x, group=g).implementation for g in (alone, None)],
        ])
    """
    for rank, got in enumerate(jobs.ranks(3, body, PYTHONPATH=jobs.plugin(GUIDE))):
        assert got == [
            [(rank - 1) % 3] * 2,
            [(rank + 1) % 3 + 1] * 2,
            ["shm"],
            "rotate: steps must be an integer, not 'far'",
            [rank] * 2,
            ["shm.acme_copy", "portable"],
        ]


def test_a_plugin_adds_a_framework(jobs):
    plugin = """
        import numpy as np
        from unicomm.plugin import FrameworkLoader, hookimpl
        from unicomm_numpy._framework import NumPy

        class Box:
            def __init__(self, array):
                self.array = array

        def unboxing(method):
            return lambda self, *args: method(NumPy(), *(getattr(a, "array", a) for a in args))

        class Boxes(NumPy):
            name, tensor_type = "boxes", Box
            spec, pointer, strides, is_dense, is_writable, copy = map(unboxing, (
                NumPy.spec, NumPy.pointer, NumPy.strides, NumPy.is_dense, NumPy.is_writable,
                NumPy.copy,
            ))
            key = lambda self, box: (Box, self.spec(box))
            empty = lambda self, spec: Box(super(Boxes, self).empty(spec))

        @hookimpl
        def unicomm_frameworks():
            return [FrameworkLoader("vendor_plugin", Boxes)]
    """
    body = """
        from vendor_plugin import Box
        x = np.arange(6.0)[::2] + uc.init().rank
        total = uc.all_reduce(x if uc.init().rank else Box(x))
        report(uc.init().rank, [type(total).__name__, getattr(total, "array", total).tolist()])
    """
    reports = jobs.ranks(2, body, PYTHONPATH=jobs.plugin(plugin))
    assert reports == [["Box", [1, 5, 9]], ["ndarray", [1, 5, 9]]]


HOOK = "from unicomm.plugin import hookimpl\n@hookimpl\ndef "


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent_library", "No module named 'absent_library'"),
        ("raise SystemExit('no driver')", "no driver"),
        (HOOK + "unicomm_backends(): raise OSError('no [/driver]')", "no [/driver]"),
        (HOOK + "unicomm_backends(extra): return []", "extra"),
        (HOOK + "unicomm_backend(): return []", "unicomm_backend"),
        (HOOK + "unicomm_implementations(): return ['fast']", "'fast'"),
        (VENDOR.replace('"vendor", "cpu"', '"shm", "cpu"'), "already provides shm"),
        (VENDOR.replace('"vendor", "fill"', '"shm", "one_shot"'), "shm.one_shot for all_reduce"),
        (VENDOR.replace("[Vendor()]", "[Vendor(), Vendor()]"), "provides vendor twice"),
        (GUIDE.replace('"rotate"', '"broadcast"'), "already provides broadcast"),
        (VENDOR.replace("priority=1000", "priority='high'"), "priority cannot be 'high'"),
        (VENDOR.replace("priority=1000", "understands={'op': 'max'}"), "a list of values of op"),
        (VENDOR.replace("name, device_type", "name, device"), "Vendor.device_type cannot be None"),
        (
            VENDOR + f"    UNICOMM_API = {API_VERSION + 1}",
            f"UNICOMM_API = {API_VERSION + 1}, but this unicomm's is {API_VERSION}",
        ),
        (VENDOR + "    UNICOMM_API = '1'", "UNICOMM_API = '1'"),
        (GUIDE + "ROTATE.step_params = {'steps': 1}", "step_params must map names to Params"),
    ],
    ids=[
        *("import", "exit", "hook", "argument", "misspelt", "result", "name-taken"),
        *(
            "label-taken",
            "name-twice",
            "op-taken",
            "priority",
            "understands",
            "no-device",
            "newer-api",
            "api-text",
            "schema",
        ),
    ],
)
def test_a_broken_plugin_is_reported_and_harms_nothing(jobs, source, reason):
    folder = jobs.plugin(source)
    assert [got["float32"][0] for got in jobs.ranks(2, REDUCE, PYTHONPATH=folder)] == [2, 2]
    customize(folder, hide("torch", "paddle"))
    plugins = json.loads(jobs.run(*UNICOMM, "info", "--json", PYTHONPATH=folder).out)["plugins"]
    (broken,) = (plugin for plugin in plugins if not plugin["available"])
    assert broken["name"] == "vendor (vendor_plugin)"
    assert reason in broken["reason"]


def test_threads_that_make_their_first_calls_together_share_one_adapter():
    script = """
import time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, unicomm_numpy
load = unicomm_numpy._load
unicomm_numpy._load = lambda: time.sleep(0.2) or load()
from unicomm._registry.frameworks import framework_of
with ThreadPoolExecutor(4) as threads:
    print(len(set(threads.map(framework_of, [np.ones(1)] * 4))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "1\n"


def with_a_second_plugin(folder, source):
    """It is loaded after the first, whose name is "vendor"."""
    with (folder / "vendor-1.0.dist-info/entry_points.txt").open("a") as entries:
        entries.write("zulu = zulu_plugin\n")
    (folder / "zulu_plugin.py").write_text(source)
    return folder


SIGNAL = "import signal; signal.raise_signal(signal.SIGUSR1)"
#: As while a native library loads: the handler interrupts a frame that the traceback leaves out.
SIGNAL_IN_IMPORTLIB = """
import signal, sys
from importlib._bootstrap import _call_with_frames_removed
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from functools import partial

# `next` ignores the module, which it takes for a default.
raising = map(signal.raise_signal, [signal.SIGUSR1])
loader = SimpleNamespace(
    create_module=lambda spec: None, exec_module=partial(_call_with_frames_removed, next, raising)
)
find_spec = lambda name, *_: ModuleSpec(name, loader) if name == "native" else None
sys.meta_path.append(SimpleNamespace(find_spec=find_spec))
import native
"""


@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("raise TimeoutError", "TimeoutError"),
        ("sys.exit(3)", "SystemExit"),
        ("uc.mxfp8_quantize(np.ones(2, np.float32))", "RuntimeError"),
    ],
    ids=["raises", "exits", "calls"],
)
@pytest.mark.parametrize("source", [SIGNAL, SIGNAL_IN_IMPORTLIB], ids=["plugin", "importlib"])
def test_a_handler_that_interrupts_loading_is_heard_and_loses_no_plugin(
    jobs, source, action, error
):
    body = f"""
        from unicomm._registry.plugins import registry
        def handler(number, frame):
            signal.signal(number, signal.SIG_IGN)
            {action}
        signal.signal(signal.SIGUSR1, handler)
        error = caught(registry)
        from vendor_plugin import rotate
        report(0, [error["type"], rotate(np.ones(1)).tolist(), registry().plugins])
    """
    folder = with_a_second_plugin(jobs.plugin(GUIDE), source)
    ((raised, rotated, plugins),) = jobs.ranks(1, body, PYTHONPATH=folder)
    assert (raised, rotated) == (error, [1])
    assert "zulu (zulu_plugin)" in plugins
    assert not any(plugins.values())


def test_info_reports_implementations_of_what_does_not_exist(jobs):
    more = """
    offered = unicomm_implementations()

    @hookimpl
    def unicomm_implementations():
        wanted = [("allreduce", "vendor"), ("all_gather", "vendr"), ("rotate", "vendor")]
        return [*offered, *(Implementation(*names, "fast", None) for names in wanted)]
    """
    folder = with_a_second_plugin(jobs.plugin(VENDOR + more), GUIDE)  # `rotate` comes later
    assert [got["float32"][0] for got in jobs.ranks(2, REDUCE, PYTHONPATH=folder)] == [-1, -1]
    customize(folder, hide("torch", "paddle"))
    info = json.loads(jobs.run(*UNICOMM, "info", "--json", PYTHONPATH=folder).out)
    assert all(plugin["available"] for plugin in info["plugins"])
    source = "from vendor (vendor_plugin): there is no"
    assert {entry["name"]: entry["reason"] for entry in info["stray_implementations"]} == {
        "vendor.fast for allreduce": f"{source} op 'allreduce'; did you mean 'all_reduce'?",
        "vendr.fast for all_gather": f"{source} backend 'vendr'; did you mean 'vendor'?",
    }
    table = jobs.run(*UNICOMM, "info", PYTHONPATH=folder, COLUMNS=200).out
    assert "Stray implementations" in table
    assert "there is no op 'allreduce'" in table
