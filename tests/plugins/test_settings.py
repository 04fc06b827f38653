"""Environment variables are read as people type them."""

import json
import sys

import pytest

from unicomm._planning.tuning_file import location
from unicomm.plugin import env_choice, env_flag, env_list

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("default", [False, True])
def test_flags(monkeypatch, default):
    meanings = {True: ["1", "true", " YES", "On\n"], False: ["0", "False ", "no", "\tOFF"]}
    meanings[default] += ["", "  "]
    for meaning, texts in meanings.items():
        for text in texts:
            monkeypatch.setenv("ACME", text)
            assert env_flag("ACME", default) is meaning
    monkeypatch.setenv("ACME", "2")
    with pytest.raises(ValueError, match="ACME must be 1/true/yes/on or 0/false/no/off, not '2'"):
        env_flag("ACME", default)


def test_choices_lists_and_paths(monkeypatch):
    for text, choice in ((" Fast ", "fast"), ("rdma", "RDMA"), (" ", None)):
        monkeypatch.setenv("ACME", text)
        assert env_choice("ACME", ["fast", "RDMA"]) == choice
    monkeypatch.setenv("ACME", " SHM, nccl  mpi,")
    assert env_list("ACME") == ["shm", "nccl", "mpi"]
    with pytest.raises(ValueError, match="ACME must be one of fast, RDMA, not 'SHM, nccl"):
        env_choice("ACME", ["fast", "RDMA"])
    monkeypatch.setenv("UNICOMM_TUNING", " /data/My Tuning.json ")
    assert str(location()) == "/data/My Tuning.json"


@pytest.mark.parametrize(("text", "enabled"), [("False ", False), ("on", True), ("", True)])
def test_direct_reads(jobs, text, enabled):
    body = """
        from unittest import mock
        from unicomm_shm import _engine
        with mock.patch.object(_engine.Collectives, "enable_direct_reads") as enable:
            uc.init()
        report(0, enable.called)
    """
    assert jobs.ranks(1, body, UNICOMM_DIRECT_READS=text) == [enabled]


def test_the_instruction_set(jobs):
    code = "import json; from unicomm_shm import _engine; print(json.dumps(_engine.simd))"
    typed, blank, unset = (
        json.loads(jobs.run(sys.executable, "-c", code, UNICOMM_SIMD=text).out)
        for text in (" Portable ", "  ", None)
    )
    assert (typed, blank) == ("portable", unset)


@pytest.mark.parametrize("name", ["CHECK", "DIRECT_READS", "LOG", "KERNELS", "SIMD", "BACKENDS"])
def test_a_bad_value_on_one_rank_leaves_none_waiting(jobs, name):
    body = """
        rank = int(os.environ["UNICOMM_RANK"])
        x = np.ones((2, 32), np.float32)
        report(rank, caught(lambda: uc.all_reduce(x, quant="mxfp8")))
        wait_for(1 - rank)  # an exit would end the other's wait too
    """
    good, bad = jobs.ranks(2, body, each=lambda rank: {f"UNICOMM_{name}": "maybe"} if rank else {})
    assert f"UNICOMM_{name}" in bad["text"]
    assert "maybe" in bad["text"]
    assert good["type"] in ("ValueError", "PeerLostError", "UnsupportedError")
    assert "rank 1" in good["text"]
    if name == "BACKENDS":
        assert "'maybe' is none of the backends cuda, gloo" in good["text"]
