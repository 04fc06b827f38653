"""torch's own distributed_test.py, from the installed wheel, on three long-lived ranks."""

import os
import traceback
import unittest
from datetime import timedelta

import pytest

from process_groups import has_torch
from ranks import TIMEOUT_SECONDS, Pool, Team

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.cpu_only]

SIZE = 3
_MONITORED_CASES = "gloo", "gloo_subgroup", "failure_order", "wait_all_ranks"
_MONITORED = [f"test_monitored_barrier_{case}" for case in _MONITORED_CASES]
_WITHOUT_TIME = "test_monitored_barrier_gloo_rank_0_timeout"
#: With a part of each one's error. The barriers do time out, but not in Gloo's words. Before 2.14
#: torch keeps `monitored_barrier` for Gloo, and from then on DDP's log calls a backend "custom".
EXPECTED_FAILURES = dict.fromkeys(
    (f"test_barrier_timeout_{group}" for group in ("global", "group", "full_group")),
    "CommTimeoutError: rank",
)
if has_torch(2, 14):
    EXPECTED_FAILURES |= dict.fromkeys([*_MONITORED, _WITHOUT_TIME], 'does not match "rank')
    EXPECTED_FAILURES["test_ddp_logging_data_cpu"] = "'custom' != 'unicomm'"
else:
    EXPECTED_FAILURES |= dict.fromkeys(_MONITORED, "monitored_barrier needs torch 2.14")
    EXPECTED_FAILURES[_WITHOUT_TIME] = "No backend type associated with device type"


def suite():
    """The module and its test class. It is loaded as for Gloo, so that those tests apply too."""
    from torch.testing._internal import common_distributed

    common_distributed.skip_if_small_worldsize = lambda test: test  # under 8, though 3 will do
    from torch.testing._internal.distributed import distributed_test as module

    import unicomm_torch.c10d  # noqa: F401

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        pass

    return module, Suite


def applicable(me):
    _, tests = suite()
    names = unittest.defaultTestLoader.getTestCaseNames(tests)
    return [name for name in names if not hasattr(getattr(tests, name), "__unittest_skip__")]


def run_one(me, name, folder):
    """Returns "passed", "skipped" or a traceback."""
    import torch
    import torch.distributed as dist

    module, tests = suite()
    # These build their model only for a backend whose name they know.
    module.BACKEND = "gloo" if name.startswith("test_accumulate_gradients") else "unicomm"
    os.environ["TEMP_DIR"] = str(folder)
    test = tests(name)
    test.rank, test.file_name = me.rank, str(folder / "file")
    # Their barrier polls files ten times a second.
    test._barrier = lambda wait_for=None, **_: None if wait_for else me.group.barrier()
    torch.manual_seed(0)
    dist.set_debug_level(dist.DebugLevel.OFF)  # a test that failed may have left it on
    store, timeout = dist.FileStore(str(folder / "store")), timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("unicomm", store=store, rank=me.rank, world_size=SIZE, timeout=timeout)
    try:
        getattr(test, name)()
        me.group.barrier()
    except (unittest.SkipTest, SystemExit):  # they exit when there is no GPU
        return "skipped"
    except Exception:
        me.group.close()
        return traceback.format_exc()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed"


def test_torchs_own_suite(tmp_path):
    team, passed, failures = Team("torch", SIZE), [], {}
    env = {"BACKEND": "gloo", "WORLD_SIZE": str(SIZE), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"INIT_METHOD": f"file://{tmp_path}/init", "CUDA_VISIBLE_DEVICES": ""}
    with Pool(size=SIZE, env=env) as pool:
        for name in pool.run(applicable, team)[0]:
            (tmp_path / name / "test_dir").mkdir(parents=True)
            arguments = {"name": name, "folder": tmp_path / name}
            outcomes = set(pool.run(run_one, team, arguments, fails_group=True))
            if outcomes == {"passed"}:
                passed.append(name)
            elif outcomes != {"skipped"}:
                failures[name] = "\n".join(outcomes)
    print(f"{len(passed)} passed and {len(failures)} failed")
    surprises = [
        f"{name}:\n{text}"
        for name, text in failures.items()
        if name not in EXPECTED_FAILURES or EXPECTED_FAILURES[name] not in text
    ]
    if surprises:
        pytest.fail("\n".join(surprises))
    assert failures.keys() == EXPECTED_FAILURES.keys()
    assert len(passed) >= 100
