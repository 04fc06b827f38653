"""`unicomm tune`, its file, and how a group follows it."""

import json
import warnings

import numpy as np
import pytest

import unicomm as uc
from jobs import UNICOMM
from unicomm._contracts.spec import CPU, FLOAT32, INT32, Device, Spec
from unicomm._planning.tuning import hardware
from unicomm._tools.tune.sweep import crossovers
from unicomm.plugin import Connection

pytestmark = pytest.mark.cpu_only

# Users keep such files, so every release must read this text. It reverses the defaults.
VERSION_1 = """{
  "format": "unicomm-tuning",
  "version": 1,
  "entries": [
    {
      "op": "all_reduce",
      "device": "cpu",
      "hardware": "THIS CPU",
      "ranks": 2,
      "ranges": [
        {"max_bytes": 1024, "implementation": "shm.two_shot"},
        {"max_bytes": null, "implementation": "shm.one_shot"}
      ]
    },
    {
      "op": "all_reduce",
      "device": "cuda",
      "hardware": "NVIDIA H100 80GB HBM3",
      "ranks": 8,
      "ranges": [
        {"max_bytes": 65536, "implementation": "cuda.push"},
        {"max_bytes": 8388608, "implementation": "cuda.two_shot"},
        {"max_bytes": null, "implementation": "nccl.all_reduce"}
      ]
    }
  ]
}
""".replace("THIS CPU", hardware(CPU))
ONE_RANK = VERSION_1.replace('"ranks": 2', '"ranks": 1')

CHOICES = """
    world, choices = uc.init(), []
    if world.rank == 1:
        report("early", uc.explain("all_reduce", np.ones(1)))
    for elements in (256, 257, 1 << 20):
        x = np.arange(elements, dtype=np.float32)
        assert np.array_equal(uc.all_reduce(x), x * world.size)
        choices.append(uc.explain("all_reduce", x).implementation)
    report(world.rank, [choices, uc.explain("all_reduce", x)])
"""
TUNED = ["shm.two_shot", "shm.one_shot", "shm.one_shot"]
DEFAULTS = ["shm.one_shot", "shm.one_shot", "shm.two_shot"]

# It moves nothing, so it is the fastest by far. Its result is right up to 1 KiB on one rank.
HASTY_PLUGIN = """
    from unicomm.plugin import Backend, Connection, Implementation, hookimpl

    class Hasty(Backend):
        name, device_type = "hasty", "cpu"

        def connect(self, peers, device):
            return Connection()

    def build(call, connection):
        def run(inputs, outputs):
            outputs[0][:256] = inputs[0][:256]
        return run

    @hookimpl
    def unicomm_backends():
        return [Hasty()]

    @hookimpl
    def unicomm_implementations():
        return [Implementation("all_reduce", "hasty", "copy", build)]
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("UNICOMM_TUNING", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def alone():
    return uc.Group("tuning", 0, 1, 10, False)


def choice_and_warnings():
    """Of two groups of one rank, in this process."""
    x = np.ones(4, np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with alone() as group:
                assert np.array_equal(uc.all_reduce(x, group=group), x)
                explanation = uc.explain("all_reduce", x, group=group)
    return explanation, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("owner", "expected"), [(0, TUNED), (1, DEFAULTS)])
def test_ranks_with_different_files_follow_rank_0(jobs, path, owner, expected):
    path.write_text(VERSION_1)
    results = jobs.ranks(
        2, CHOICES, each=lambda r: {"UNICOMM_TUNING": path if r == owner else None}
    )
    for choices, text in results:
        assert choices == expected
        assert (f"chosen by tuning ({path})" in text) == (owner == 0)
    assert ("if rank 0 has the same file" in jobs.read("early")) == (owner == 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(path, encoding):
    path.write_text(ONE_RANK, encoding, newline="\r\n")
    explanation, messages = choice_and_warnings()
    assert (explanation.implementation, messages) == ("shm.two_shot", [])


def test_no_default_file_and_no_entry_for_the_size_are_silent(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "unicomm").mkdir()
    for text, label in [(None, "one_shot"), (VERSION_1, "one_shot"), (ONE_RANK, "two_shot")]:
        if text:
            (tmp_path / "unicomm/tuning.json").write_text(text)
        explanation, messages = choice_and_warnings()
        assert (explanation.implementation, messages) == (f"shm.{label}", [])


BAD_FILES = {
    "does not exist": None,
    "not JSON (Expecting value": "",
    "not JSON": ONE_RANK[:200],
    "format is missing": "[1, 2]",
    'not "other"': ONE_RANK.replace("unicomm-tuning", "other"),
    "version must be 1": ONE_RANK.replace('"version": 1', '"version": 2'),
    "entries[0].ranks must be": ONE_RANK.replace('"ranks": 1', '"ranks": true'),
    "entries[0].ranges[0].max_bytes must be a positive": ONE_RANK.replace(
        '"max_bytes": 1024', '"max_bytes": "1 KiB"'
    ),
    'not "CPU"': ONE_RANK.replace('"cpu"', '"CPU"'),
    "must be above 65536": ONE_RANK.replace("8388608", "4096"),
    "null in the last range": ONE_RANK.replace("null", "4096"),
    "'cuda.push' is none of": ONE_RANK.replace("shm.one_shot", "cuda.push"),
    "measured on 'Z80'": ONE_RANK.replace(hardware(CPU), "Z80"),
    "for the same case": json.dumps(
        json.loads(ONE_RANK) | {"entries": json.loads(ONE_RANK)["entries"] * 2}
    ),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gives_one_warning_and_the_defaults(path, cause):
    if BAD_FILES[cause] is not None:
        path.write_text(BAD_FILES[cause])
    explanation, (message,) = choice_and_warnings()
    assert explanation.implementation == "shm.one_shot"
    for text in (message, explanation):
        assert str(path) in text
        assert cause in text


def test_a_job_warns_once(jobs, path):
    path.write_text("{")
    ended = jobs.run(*UNICOMM, "run", "-n", 3, jobs.script(CHOICES), UNICOMM_TUNING=path)
    assert ended.err.count(str(path)) == 1
    assert [jobs.read(rank)[0] for rank in range(3)] == [DEFAULTS] * 3


def test_tuning_overrules_neither_declines_nor_the_allowed_backends(path, monkeypatch):
    path.write_text(ONE_RANK)
    x = np.ones(32, np.float32)
    with alone() as group:
        quantized = uc.explain("all_reduce", x, quant="mxfp8", group=group)
    assert quantized.declined["shm.two_shot"] == "it does not take quant='mxfp8'"
    assert "tuning prefers shm.two_shot" in quantized
    monkeypatch.setenv("UNICOMM_BACKENDS", "nccl")
    with alone() as group:
        assert uc.explain("all_reduce", x, group=group).backends == []


@pytest.mark.parametrize(
    ("tuned", "dtype", "nbytes", "deterministic", "expected"),
    [
        (None, FLOAT32, 8 << 20, False, "cuda.two_shot"),
        ("cuda.push", FLOAT32, 4 << 20, False, "cuda.push"),
        ("cuda.push", FLOAT32, (4 << 20) + 4, False, "cuda.two_shot"),
        ("cuda.push", INT32, 2 << 20, False, "cuda.push"),
        ("cuda.push", INT32, (2 << 20) + 4, False, "cuda.two_shot"),
        ("nccl.all_reduce", FLOAT32, 64, False, "nccl.all_reduce"),
        ("nccl.all_reduce", FLOAT32, 64, True, "cuda.push"),
    ],
)
def test_the_limits_of_the_cuda_algorithms_hold(tuned, dtype, nbytes, deterministic, expected):
    specs = [Spec((nbytes // 4,), dtype, Device("cuda"))]
    with uc.Group("tuning", 0, 1, 10, deterministic) as group:
        planner = group._owner.planner
        planner.tuned = lambda call: tuned
        call = planner.call("all_reduce", specs, specs, {"op": "sum", "quant": None}, None)
        assert planner.choose(call, lambda backend, device: None)[0].label == expected


@pytest.mark.parametrize(
    ("shares_a_gpu", "tuned", "expected"),
    [(False, None, "cuda.push"), (True, None, "cuda.one_shot"), (True, "cuda.push", "cuda.push")],
)
def test_ranks_that_share_a_gpu_have_limits_of_their_own(shares_a_gpu, tuned, expected):
    from unicomm_cuda._choices import defers_on_one_gpu

    specs, connection = [Spec((1 << 19,), FLOAT32, Device("cuda"))], Connection()
    if shares_a_gpu:
        connection.defers_implementation = defers_on_one_gpu
    with alone() as group:
        planner = group._owner.planner
        planner.tuned = lambda call: tuned
        planner.connections["cuda"] = connection, Device("cuda")
        call = planner.call("all_reduce", specs, specs, {"op": "sum", "quant": None}, None)
        assert planner.choose(call, lambda backend, device: None)[0].label == expected


def test_only_a_gain_that_repeats_changes_the_choice():
    times = {
        1: {"a": [1, 1], "b": [2, 2]},
        2: {"a": [2.02, 2.02], "b": [2, 2]},  # a near tie
        4: {"a": [9, 3, 9], "b": [2, 4, 2]},  # faster at the median, but not every time
        8: {"a": [4, 5], "b": [3, 3.5]},
        16: {"a": [1, 9], "b": [5, 5]},
        32: {"c": [9]},
    }
    ranges = crossovers(times, dict.fromkeys(times, "a") | {16: "b"})
    assert [tuple(item.values()) for item in ranges] == [(4, "a"), (16, "b"), (None, "c")]


def test_tune_replaces_its_own_entry_and_keeps_the_others(jobs, path):
    before = json.loads(VERSION_1)
    before["entries"][0]["ranges"][0]["max_bytes"] = 1000  # a size that is never measured
    before["entries"].append(json.loads(ONE_RANK)["entries"][0])
    path.write_text(json.dumps(before))
    ended = jobs.run(*UNICOMM, "tune", "--device", "cpu", UNICOMM_TUNING=path)
    assert f"Stored in {path}" in ended.out
    one_rank, measured, gpu = json.loads(path.read_text())["entries"]
    assert [gpu, one_rank] == before["entries"][1:]
    assert measured != before["entries"][0]
    for choices, text in jobs.ranks(2, CHOICES, UNICOMM_TUNING=path):
        at_1024 = next(r for r in measured["ranges"] if (r["max_bytes"] or 1024) >= 1024)
        assert choices[0] == at_1024["implementation"]
        assert "chosen by tuning" in text


def test_a_wrong_candidate_is_not_chosen_at_any_size(jobs, tmp_path):
    site = jobs.plugin(HASTY_PLUGIN)
    command = *UNICOMM, "tune", "-n", 1, "--device", "cpu"
    ended = jobs.run(*command, status=1, PYTHONPATH=site, XDG_CONFIG_HOME=tmp_path)
    assert "hasty.copy gave a WRONG result at 2 KiB" in ended.err
    (file,) = (tmp_path / "unicomm").iterdir()
    (entry,) = json.loads(file.read_text())["entries"]
    assert {item["implementation"][:4] for item in entry["ranges"]} == {"shm."}


@pytest.mark.parametrize("cause", ["not JSON", 'not "other"', "version must be 1"])
def test_tune_leaves_a_bad_file_alone(jobs, path, cause):
    path.write_text(BAD_FILES[cause])
    ended = jobs.run(*UNICOMM, "tune", status=1, UNICOMM_TUNING=path)
    assert str(path) in ended.err
    assert cause in ended.err
    assert path.read_text() == BAD_FILES[cause]
