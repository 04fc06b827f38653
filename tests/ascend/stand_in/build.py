"""Fetches the torch_npu wheel, and compiles the stand-in against the headers in it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERSION = "2.13.0"
CHIPS = {"A2": "Ascend910B1", "A3": "Ascend910_9391", "950DT": "Ascend950DT_9591"}
#: Paddle's kernel_factory.cc. With a GLOG_vmodule of over 15 bytes, Paddle crashes at exit.
LOGGING_FILE = "kernel_fac*"

_SOURCES = Path(__file__).parent
_ALIASES = ("acl_op_compiler", "opapi", "ge_runner", "graph", "acl_tdt_channel")
#: torch_npu looks these up as it runs. Like those that it links to, they only report success.
_LOOKED_UP = """
    aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode
    aclrtSetStreamOverflowSwitch aclrtDestroyStreamForce aclSetCompileopt aclrtGetSysParamOpt
    aclrtSetSysParamOpt aclrtCtxSetSysParamOpt aclmdlRIDestroy
"""
_FUSED = """
    AllGatherMatmul AllGatherMatmulV2 MatmulReduceScatter MatmulReduceScatterV2
    MoeDistributeDispatchV2 MoeDistributeCombineV2 DynamicMxQuant DynamicMxQuantV2
    GroupedMatmulV4 GroupedMatmulV5
"""


def unpacked_wheel():
    """It is never installed: without CANN it would break `import torch`."""
    return _cached(f"torch_npu-{VERSION}-{sys.implementation.cache_tag}", _unpack)


def built():
    """The folder of the stand-in's libraries."""
    sources = Path(__file__), *sorted(_SOURCES.glob("*.cpp")), _SOURCES / "runtime.h"
    inputs = [_SOURCES, importlib.metadata.version("paddlepaddle"), *map(Path.read_bytes, sources)]
    return _cached(f"stand-in-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}", _build)


def _cached(name, fill):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unicomm-tests"
    if not (cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (folder := Path(scratch) / name).mkdir()
            fill(folder)
            shutil.move(folder, cache / name)
    return cache / name


def _unpack(folder):
    download = "download", "--no-deps", "--dest", folder.parent, f"torch-npu=={VERSION}"
    _run(sys.executable, "-m", "pip", *download)
    with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
        wheel.extractall(folder)


def _build(folder):
    package = unpacked_wheel() / "torch_npu"
    paddle = Path(importlib.util.find_spec("paddle").origin).parent
    includes = package / "include", package / "include/third_party/acl/inc", paddle / "include"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", "-fwrapv", "-pthread"]
    compiler += [f"-isystem{path}" for path in includes]

    linked = _run("nm", "-Du", *package.glob("_C*.so"), package / "lib/libtorch_npu.so")
    idle = {*re.findall(r" U ((?:acl|rt|Msprof)\w+)", linked), *_LOOKED_UP.split()}
    idle |= {f"aclnn{op}{end}" for op in _FUSED.split() for end in ("", "GetWorkspaceSize")}
    (folder / "idle.cpp").write_text(
        "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in idle)
    )
    sources = folder / "idle.cpp", *_SOURCES.glob("*.cpp")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda source: _run(*compiler, "-c", source, cwd=folder), sources))

    (folder / "paddle_plugins").mkdir()
    phi = f"-L{paddle}/libs", "-lphi_core", "-lcommon"
    for library, *inputs in (
        ("libascendcl.so", "runtime.o", "idle.o"),
        ("libdozing.so", "dozing.o"),
        ("libhccl.so", "hccl.o", "-L.", "-lascendcl"),
        ("paddle_plugins/libnpu.so", "paddle_plugin.o", "-L.", "-lascendcl", *phi),
    ):
        _run(*compiler, "-shared", "-o", library, *inputs, cwd=folder)
    for name in _ALIASES:
        (folder / f"lib{name}.so").symlink_to("libascendcl.so")

    (folder / "stand_in").symlink_to(_SOURCES)
    (metadata := folder / "stand_in-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nstand_in = stand_in:autoload\n")
    (plugin := folder / "paddle_custom_device").mkdir()
    (plugin / "npu.py").write_text("from stand_in.fused_paddle import *\n")


def variables(folder, generation):
    """The environment in which a process finds the NPU."""
    return {
        "STAND_IN_CHIP": CHIPS[generation],
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "LD_PRELOAD": _before("LD_PRELOAD", folder / "libdozing.so"),
        "PYTHONPATH": _before("PYTHONPATH", unpacked_wheel(), folder),
        "PYTHONDONTWRITEBYTECODE": "",  # or each rank would compile torch_npu anew
        "GLOG_vmodule": f"{LOGGING_FILE}=0",  # or its level could not be raised later
        "CUSTOM_DEVICE_ROOT": str(folder / "paddle_plugins"),
    }


def _before(variable, *paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout
