import json
import math
import os
import signal
import sys

import pytest

import unicomm as uc
from customizing import customize, hide
from jobs import UNICOMM, is_running, wait_until

pytestmark = pytest.mark.cpu_only

NUMPY_ONLY = hide("torch", "paddle", "mpi4py", "matplotlib")
WRONG_ON_RANK_1 = """
import os, unicomm
right = unicomm.all_gather_matmul
error = float(os.environ.get("UNICOMM_RANK") == "1")
unicomm.all_gather_matmul = lambda *args, **kwargs: right(*args, **kwargs) + error
"""


def test_run_sets_the_environment(jobs):
    script = jobs.script("""
        prefixes = ("UNICOMM", "RANK", "WORLD", "LOCAL", "MASTER", "OMP")
        found = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        report(sys.argv[1] + os.environ["RANK"], found)
    """)
    jobs.run(*UNICOMM, "run", "-n", 2, script, "a", OMP_NUM_THREADS=None)
    jobs.run(*UNICOMM, "run", "-n", 1, script, "b", OMP_NUM_THREADS=7)
    first, second, other = map(jobs.read, ("a0", "a1", "b0"))
    assert second == first | {"UNICOMM_RANK": "1", "RANK": "1", "LOCAL_RANK": "1"}
    assert first["UNICOMM_SIZE"] == first["WORLD_SIZE"] == first["LOCAL_WORLD_SIZE"] == "2"
    assert first["MASTER_ADDR"] == "127.0.0.1"
    assert 0 < int(first["MASTER_PORT"]) < 65536
    assert int(first["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert other["OMP_NUM_THREADS"] == "7"
    assert other["UNICOMM_JOB"] != first["UNICOMM_JOB"]


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]], ids=["script", "module"])
def test_run_passes_arguments_untouched(jobs, target):
    args = ["--help", "-n", "9", "--", "-m", "two words", "", "*", "--x=[y]"]
    jobs.script("report('args', sys.argv[1:])")
    jobs.run(*UNICOMM, "run", "-n", 1, *target, *args)
    assert jobs.read("args") == args


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with status 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
    ],
    ids=["exit", "kill"],
)
def test_run_names_a_failed_rank_and_stops_the_rest(jobs, ending, status, message):
    script = jobs.script(f"""
        import subprocess
        if (rank := int(os.environ["RANK"])) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            report("pids", [os.getpid(), subprocess.Popen(["sleep", "300"]).pid])
        world = uc.init()
        world.barrier()
        if rank == 1:
            {ending}
        report(rank, caught(world.barrier))
        time.sleep(300)
    """)
    ended = jobs.run(*UNICOMM, "run", "-n", 2, script, status=status)
    assert message in ended.err
    assert "stopping rank 0" in ended.err
    assert jobs.read(0)["ranks"] == [1]
    wait_until(lambda: not any(map(is_running, jobs.read("pids"))))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_rank_outlives_the_launcher(jobs, name):
    script = jobs.script("report(os.environ['RANK'], os.getpid()); time.sleep(300)")
    launcher = jobs.start(*UNICOMM, "run", "-n", 2, script)
    pids, number = [jobs.read(0), jobs.read(1)], signal.Signals[name]
    launcher.send_signal(number)
    jobs.finish(launcher, -number if name == "SIGKILL" else 128 + number)
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run -n 2 [absent].py", "'[absent].py' does not exist"),
        ("run -n 2 -m absent.part", "no module named 'absent.part'"),
        ("run -n 0 x.py", "1 to 256, not 0"),
        ("demo -n 257", "1 to 256, not 257"),
        ("bench allreduce", "unknown op 'allreduce'"),
        ("bench --dtype int3", "unknown dtype 'int3'"),
        ("bench --sizes 4K,0", "'0' is not a positive value"),
        ("bench --tokens -5", "'-5' is not a positive value"),
        ("bench --shapes 8x8", "'8x8' is not a positive value"),
        ("bench --json absent/out.json", "cannot write absent/out.json"),
        ("bench --json .", "cannot write ."),
        ("bench --plot out.txt", "must end in .png"),
        ("bench --json out.json --plot out.png", "needs matplotlib"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(jobs, command, message):
    ended = jobs.run(*UNICOMM, *command.split(), status=2, **customize(jobs.folder, NUMPY_ONLY))
    assert message in ended.err
    assert "Traceback" not in ended.err
    assert not ended.out
    assert not list(jobs.folder.glob("out.*"))


def test_run_keeps_the_ranks_lines_apart_on_a_terminal(jobs):
    script = jobs.script("""
        world = uc.init()
        if world.rank == 0:
            print("rank 0 begins", end="")
        world.barrier()
        if world.rank == 1:
            print("rank 1 cuts in")
        world.barrier()
        if world.rank == 0:
            print(" and ends")
    """)
    on_terminal = sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"
    done = jobs.run(*on_terminal, *UNICOMM, "run", "-n", 2, script, PYTHONUNBUFFERED=None)
    assert done.out.splitlines() == ["rank 1 cuts in", "rank 0 begins and ends"]


def test_run_loses_no_output_of_a_killed_rank(jobs):
    script = jobs.script("""
        print("last words")
        os.kill(os.getpid(), 9)
    """)
    done = jobs.run(*UNICOMM, "run", "-n", 1, script, status=None, PYTHONUNBUFFERED=None)
    assert done.out == "last words\n"


@pytest.mark.frameworks("mixed")
def test_demo_covers_every_framework(jobs):
    out = jobs.run(*UNICOMM, "demo").out
    lineups = [line.split("  ")[0].strip() for line in out.splitlines() if "ok" in line.split()]
    assert lineups == [n for n in ("numpy", "torch", "paddle", "torch + paddle") for _ in range(4)]


def test_demo_needs_only_numpy(jobs):
    out = jobs.run(*UNICOMM, "demo", "-n", 3, **customize(jobs.folder, NUMPY_ONLY)).out
    assert out.split().count("ok") == 4
    assert "Skipped torch: not installed" in out


def test_demo_fails_on_a_wrong_result(jobs):
    ended = jobs.run(
        *UNICOMM, "demo", status=1, **customize(jobs.folder, NUMPY_ONLY + WRONG_ON_RANK_1)
    )
    assert "1 of 4 results are wrong" in ended.out


def test_info_says_why_something_is_unavailable(jobs):
    (jobs.folder / "paddle.py").write_text("print('noise'); raise OSError('no [/bold] library')")
    variables = customize(jobs.folder, hide("torch")) | {"UNICOMM_BACKENDS": "nccl"}
    info = json.loads(jobs.run(*UNICOMM, "info", "--json", **variables).out)
    assert info["version"] == uc.__version__
    assert {entry["name"]: entry["reason"] for entry in info["frameworks"]} == {
        "numpy": None,
        "torch": "not installed",
        "paddle": "OSError: no [/bold] library",
    }
    assert info["devices"][0]["name"] == "cpu"
    assert all(plugin["available"] for plugin in info["plugins"])
    (shm,) = (backend for backend in info["backends"] if backend["name"] == "shm")
    assert shm["reason"] == "UNICOMM_BACKENDS=nccl leaves it out"
    assert "no [/bold] library" in jobs.run(*UNICOMM, "info", **variables).out


SMALL = ("--sizes", "4K,8KiB", "--tokens", 8, "--shapes", "12x16x8", "--batches", 1)


@pytest.mark.frameworks("torch")
def test_bench_measures_every_op_beside_the_peers(jobs):
    ended = jobs.run(*UNICOMM, "bench", *SMALL, "--json", "b.json", "--plot", "b.png")
    results = jobs.read("b")
    assert results["missing"] == {}
    assert len(results["libraries"]) == 3
    assert len(results["cases"]) == 4 * 2 + 3
    for case in results["cases"]:
        timings = case["timings"]
        extra = {"unfused", "bare GEMM"} if "matmul" in case["op"] else set()
        assert timings.keys() == results["libraries"].keys() | extra
        assert all(timing["verified"] for timing in timings.values())
        ratio = timings["Gloo"]["microseconds"] / timings["unicomm"]["microseconds"]
        assert case["ratios"]["Gloo"] == pytest.approx(ratio)
    mean = math.sqrt(math.prod(case["ratios"]["Gloo"] for case in results["cases"][:2]))
    assert results["geometric_mean_ratios"]["all_reduce"]["Gloo"] == pytest.approx(mean)
    assert "[11/11]" in ended.err
    assert (jobs.folder / "b.png").read_bytes().startswith(b"\x89PNG")


def test_bench_needs_only_numpy_and_says_why_peers_are_missing(jobs):
    options = ("-n", 3, "--dtype", "float16", *SMALL)
    out = jobs.run(*UNICOMM, "bench", *options, **customize(jobs.folder, NUMPY_ONLY)).out
    assert "Without MPI: mpi4py is not installed" in out
    assert "Without Gloo: it comes with torch" in out
    assert "Every batch matched" in out


def test_info_says_what_the_backends_for_several_hosts_lack(jobs):
    out = jobs.run(*UNICOMM, "info", "--json", **customize(jobs.folder, NUMPY_ONLY)).out
    reasons = {entry["name"]: entry["reason"] for entry in json.loads(out)["backends"]}
    assert (reasons["gloo"], reasons["mpi"]) == ("it needs torch or paddle", "it needs mpi4py")


def test_bench_fails_on_a_wrong_result(jobs):
    variables = customize(jobs.folder, NUMPY_ONLY + WRONG_ON_RANK_1)
    ended = jobs.run(*UNICOMM, "bench", "all_gather_matmul", *SMALL, status=1, **variables)
    assert "wrong results: unicomm in all_gather_matmul 12x16x8\n" in ended.err


def test_the_installed_script_is_the_same_program(jobs):
    script = os.path.join(os.path.dirname(sys.executable), "unicomm")
    assert jobs.run(script, "--help").out == jobs.run(*UNICOMM, "--help").out
