"""Ops in the frameworks' profilers, and choices in the log."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import unicomm as uc


def profile(framework, work):
    """How often each of unicomm's names appears in the trace."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/trace.json"
        if framework == "torch":
            from torch.profiler import ProfilerActivity, profile

            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                work()
            profiler.export_chrome_trace(path)
        else:
            from paddle.profiler import Profiler, ProfilerTarget

            with Profiler(targets=[ProfilerTarget.CPU], on_trace_ready=lambda p: p.export(path)):
                work()
        events = json.loads(Path(path).read_text())["traceEvents"]
    names = (event.get("name", "").partition("[")[0] for event in events)  # Paddle adds the time
    return Counter(name for name in names if name.startswith("unicomm."))


@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch", "paddle")
def test_ops_appear_in_the_profiler(me):
    x, leaf = me.tensor(np.ones(4, np.float32)), me.tensor(np.ones(4, np.float32), grad=True)

    def work():
        for _ in range(3):
            me.assert_same(uc.all_reduce(x, group=me.group), np.full(4, 2, np.float32))
        uc.all_gather(leaf, group=me.group).sum().backward()
        (uc.recv if me.rank else uc.send)(x, 1 - me.rank, group=me.group)

    work()  # so that the all-reduces take the fast path
    assert profile(me.framework, work) == {
        "unicomm.all_reduce": 3,
        "unicomm.all_gather": 1,
        "unicomm.all_gather.backward": 1,
        "unicomm.reduce_scatter": 1,
        "unicomm.recv" if me.rank else "unicomm.send": 1,
    }
    with mock.patch.object(
        type(uc._registry.frameworks.framework_of(x)), "begin_span"
    ) as begin_span:
        work()
    begin_span.assert_not_called()


@pytest.mark.sizes(2)
@pytest.mark.cpu_only
@pytest.mark.one_host
@pytest.mark.frameworks("numpy", "torch")
def test_a_fast_path_is_added_once_for_each_form(me):
    plan, ones = uc._call.plan.Plan, np.ones((3, 37), np.float32)
    dense, strided = me.tensor(ones), me.tensor(np.ones((3, 74), np.float32))[:, ::2]
    original = plan._add_entry
    counting = mock.patch.object(plan, "_add_entry", autospec=True, side_effect=original)
    with me.group.split(0) as group, counting as add:  # a new group has no fast paths yet
        for x, out, total in (strided, None, 1), (dense, None, 2), (dense, me.tensor(ones), 3):
            for _ in range(3):
                me.assert_same(uc.all_reduce(x, out=out, group=group), 2 * ones)
            assert add.call_count == total


CALLS = """
    import logging
    assert not logging.getLogger("unicomm").handlers
    world = uc.init()
    if world.rank == 1:
        logging.basicConfig(format="mine %(name)s %(levelname)s %(message)s")
    for length in (4, 4, 5, 2**20, 2**20):
        uc.all_reduce(np.ones(length, np.float32))
"""


@pytest.mark.cpu_only
def test_each_new_choice_is_logged_once(jobs):
    ranks = jobs.start_ranks(2, CALLS, UNICOMM_LOG="debug")
    for process, start in zip(ranks, ["unicomm: rank 0", "mine unicomm DEBUG rank 1"], strict=True):
        assert jobs.finish(process).err.splitlines() == [
            f"{start} of 2: all_reduce(float32[4]) on cpu: shm.one_shot",
            f"{start} of 2: all_reduce(float32[1048576]) on cpu: shm.two_shot",
        ]


@pytest.mark.cpu_only
def test_the_log_is_silent_by_default_and_refuses_a_bad_level(jobs):
    script = jobs.script(CALLS)
    assert jobs.run(sys.executable, script).err == ""
    ended = jobs.run(sys.executable, script, status=1, UNICOMM_LOG="loud")
    assert "uc.init()" in ended.err
    assert "UNICOMM_LOG must be one of debug, info, warning, error, not 'loud'" in ended.err
