"""The CI matrix. Each job has an environment of its own, installed from the built wheel.

`nox` runs all that need no accelerator; `-s torch` runs one, and `-l` lists them.
Arguments after `--` go to pytest.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".nox" / "wheel"
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
#: What the `test` extra holds only for one framework's sake, by the start of its name.
FRAMEWORK_PACKAGES = {
    "torch": ("torch", "transformers", "accelerate", "peft"),
    "paddle": ("paddle",),
}
QUICK_PACKAGES = ("torch", "cloudpickle", "gfloat", "hypothesis", "matplotlib", "mpi", "pytest")
DEEP_EP, VLLM_PLUGIN = ROOT / "adapters" / "deep_ep", ROOT / "adapters" / "vllm"
SOURCE_FOLDERS = (".", "adapters/backends", "adapters/dropins", "adapters/frameworks", "adapters")
#: The files of `tests/frameworks` that depend most on torch's version.
TORCH_INTERNALS = "test_c10d or test_compile or test_torch_ or test_layers or parallel_styles"
#: The longest first, as two run at a time.
MATRIX = ("numpy", "torch", "ascend", "paddle", "engines", "both", "vendor", "lint")

nox.options.sessions = ["matrix"]
nox.options.default_venv_backend = "virtualenv"


def wheel(session: nox.Session) -> str:
    """Builds it, unless `matrix` has just done so."""
    if not os.environ.get("UNICOMM_CI_BUILT"):
        shutil.rmtree(WHEELS, ignore_errors=True)
        build = ("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", WHEELS, ROOT)
        session.run_install(sys.executable, *build, external=True)
    return str(next(WHEELS.glob("unicomm-*.whl")))


def install(session: nox.Session, *frameworks: str, torch: str | None = None) -> None:
    """The wheel and the test tools, with exactly these frameworks. `torch` replaces its pin."""
    absent = [name for name in FRAMEWORK_PACKAGES if name not in frameworks]
    unwanted = tuple(start for name in absent for start in FRAMEWORK_PACKAGES[name])
    packages = [package for package in EXTRAS["test"] if not package.startswith(unwanted)]
    if torch:
        packages = [torch if package.startswith("torch==") else package for package in packages]
    if "torch" in frameworks:
        packages.append(DEEP_EP)
    session.install("--no-compile", wheel(session), *packages)
    # Hundreds of processes import the same few modules, so the first to do so caches them.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.chdir(session.bin)  # where the source cannot stand in for the wheel
    strays = f"[name for name in {absent} if importlib.util.find_spec(name)] or None"
    imports = ", ".join(["importlib.util", "sys", "unicomm", *frameworks])
    session.run("python", "-c", f"import {imports}; sys.exit({strays})")


def pytest(session: nox.Session, *runs: str) -> None:
    """Each run is a folder and its options. All are made, so that no failure hides another."""
    failed = []
    for run in runs:
        folder, *options = shlex.split(run)
        try:
            session.run("pytest", ROOT / folder, "-q", "--durations=15", *options, *session.posargs)
        except nox.command.CommandFailed:
            failed.append(run)
    if failed:
        session.error(f"failed: {'; '.join(failed)}")


def conform(session: nox.Session, *options: str) -> None:
    report = str(session.run("unicomm", "conformance", *options, silent=True))
    print(report)
    if "0 failed, 0 not offered" not in report:
        session.error("the backend does not get every op")


def check_style(session: nox.Session) -> None:
    session.chdir(ROOT)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = os.pathsep.join(str(ROOT / folder) for folder in SOURCE_FOLDERS)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})
    session.run("mypy")


@nox.session(reuse_venv=True)
def quick(session: nox.Session) -> None:
    """Before a commit: ruff, the import rules, mypy, the ops on two ranks, and the groups."""
    packages = [package for package in EXTRAS["test"] if package.startswith(QUICK_PACKAGES)]
    session.install(
        "--no-compile", *packages, *EXTRAS["lint"], *PROJECT["build-system"]["requires"]
    )
    # The build folder is kept, so only C++ that has changed is compiled again.
    build = "--no-build-isolation", f"--config-settings=build-dir={session.cache_dir / 'quick'}"
    session.install("--no-compile", *build, ROOT)
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    check_style(session)
    session.chdir(session.bin)  # where the source cannot stand in for what is installed
    pytest(session, "tests/ops --frameworks=numpy,torch -k W2", "tests/groups --frameworks=numpy")


@nox.session
def numpy(session: nox.Session) -> None:
    """No framework: the ops on NumPy, and every test that needs none."""
    install(session)
    pytest(session, "tests --frameworks=numpy")


@nox.session
def torch(session: nox.Session) -> None:
    """torch alone, on one host and on two."""
    install(session, "torch")
    pytest(
        session,
        "tests --frameworks=torch --strictly",
        "tests --frameworks=torch --hosts=torch -k W4",
    )


@nox.session
def paddle(session: nox.Session) -> None:
    """Paddle alone, on one host and on two."""
    install(session, "paddle")
    pytest(
        session,
        "tests --frameworks=paddle --strictly",
        "tests --frameworks=paddle --hosts=paddle -k W3",
    )


@nox.session
def both(session: nox.Session) -> None:
    """Groups that mix torch and Paddle, on one host and under MPI on two."""
    install(session, "torch", "paddle")
    pytest(
        session,
        "tests --frameworks=mixed --strictly",
        "tests --frameworks=mixed --hosts=mpi -k 'W2 or W4'",
    )


@nox.session
def engines(session: nox.Session) -> None:
    """torch 2.14, where the backend is a c10d Backend, and the engines' own classes."""
    install(session, "torch", torch="torch==2.14.1")
    requirements = ROOT / "tests" / "engines" / "requirements.txt"
    session.install("--no-compile", "--requirement", requirements)
    wheels = "vllm==0.36.0", "sglang==1.0.1", "torchtitan==0.5.0"
    session.install("--no-compile", "--no-deps", *wheels, VLLM_PLUGIN)
    session.run("python", "-c", "import unicomm_vllm")  # without it, its tests are not collected
    chosen = f"({TORCH_INTERNALS}) and not smollm2"  # the slowest, and the torch job has it
    pytest(
        session,
        f"tests/frameworks --frameworks=torch -k '{chosen}'",
        "tests/engines --frameworks=torch",
    )


@nox.session
def ascend(session: nox.Session) -> None:
    """The real torch_npu on a stand-in runtime."""
    install(session, "torch", "paddle")
    pytest(session, "tests/ascend")


@nox.session
def vendor(session: nox.Session) -> None:
    """The example vendor's package gets every op and gradient."""
    install(session, "torch", "paddle")
    session.install(ROOT / "examples" / "vendor_backend")
    conform(session, "--backend=pipes", "--framework=torch", "--framework=paddle")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, the import rules, mypy on the source, clang-format, and the site."""
    session.install(f"{wheel(session)}[docs,lint,plot]")
    check_style(session)
    session.run("mypy", "examples/vendor_backend/unicomm_pipes.py")
    patterns = ("*.cpp", "*.h", "*.cu", "*.cuh")
    files = subprocess.check_output(["git", "ls-files", *patterns], text=True).splitlines()
    session.run("clang-format", "--dry-run", "--Werror", *files)
    session.run("mkdocs", "build", "--strict", "--site-dir", session.create_tmp())


@nox.session(venv_backend="venv", venv_params=["--system-site-packages"])
def gpu(session: nox.Session) -> None:
    """On a machine with a CUDA build of torch, and Python 3.12 or later for Megatron-Core."""
    tools = "cloudpickle", "gfloat", "hypothesis", "megatron-core==0.21.0", "pytest"
    session.install(f"{wheel(session)}[cuda]", DEEP_EP, *tools)
    session.run(ROOT / "ci" / "gpu", external=True)


@nox.session(venv_backend="venv", venv_params=["--system-site-packages"])
def npu(session: nox.Session) -> None:
    """On a machine with two NPUs, CANN and torch_npu."""
    session.install(wheel(session))
    session.chdir(session.bin)
    conform(session, "--backend=hccl")


@nox.session(venv_backend="none")
def matrix(session: nox.Session) -> None:
    """Every job that needs no accelerator, two at a time."""
    wheel(session)

    def run(job: str) -> bool:
        start, log = time.monotonic(), ROOT / ".nox" / f"{job}.log"
        with log.open("w") as output:
            done = subprocess.run(
                [sys.executable, "-m", "nox", "-s", job, "--", *session.posargs],
                cwd=ROOT,
                env={**os.environ, "UNICOMM_CI_BUILT": "1"},
                stdout=output,
                stderr=output,
            )
        text = log.read_text(errors="replace")
        print(f"\n===== {job}: {time.monotonic() - start:.0f} s\n{text}", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(2) as lanes:
        passed = dict(zip(MATRIX, lanes.map(run, MATRIX), strict=True))
    if failed := [job for job in MATRIX if not passed[job]]:
        session.error(f"failed: {', '.join(failed)}")
