"""The programs in tests/native stress the shared-memory protocol under the sanitizers.

Their ranks are threads over one mapping. They run with counters that wrap, and with impossible
values where a peer would write. The sanitizers cannot see non-temporal stores and direct reads.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

NATIVE = Path(__file__).parent
KERNELS = Path(__file__).parents[2] / "kernels"
#: Each program, and the sources of the engine that it needs.
PROGRAMS = {
    "counters": ["mailbox.cpp"],
    "call_log": [],
    "collectives": ["collectives.cpp", "threads.cpp", "dispatch.cpp", "arithmetic.cpp"],
}
FLAGS = [
    *("-std=c++17", "-O1", "-g1", "-pthread", "-Wno-psabi", "-fno-sanitize-recover=all"),
    # One instruction set, under every name that dispatch.cpp knows, keeps the build short.
    *("-DMATH_TABLE=portable_math", "-Davx2_math=portable_math", "-Davx512_math=portable_math"),
]


def build_and_run(program, sanitizers, folder, kernels=KERNELS):
    def compile_(*arguments):
        compiler = os.environ.get("CXX", "c++")
        includes = [f"-I{kernels / folder}" for folder in ("core", "cpu")]
        command = [compiler, *FLAGS, f"-fsanitize={sanitizers}", *includes, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    sources = [NATIVE / f"{program}.cpp", *(kernels / "cpu" / name for name in PROGRAMS[program])]
    objects = [folder / f"{index}.o" for index in range(len(sources))]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda source, to: compile_("-c", source, "-o", to), sources, objects))
    compile_(*objects, "-o", folder / program)
    env = {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run([folder / program], capture_output=True, text=True, env=env, timeout=300)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_protocol_runs_clean(program, sanitizers, tmp_path):
    result = build_and_run(program, sanitizers, tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr


def test_a_planted_relaxed_store_is_caught(tmp_path):
    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    header, store = kernels / "core" / "wait.h", "value.store(next"
    source = header.read_text()
    assert source.count(store) == 1
    header.write_text(source.replace(store, f"{store}, std::memory_order_relaxed"))
    result = build_and_run("counters", "thread", tmp_path, kernels)
    assert result.returncode != 0
    assert "ThreadSanitizer: data race" in result.stderr
