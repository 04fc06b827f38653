"""Groups leave nothing behind in their process, or in /dev/shm."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cpu_only


MANY_GROUPS = """
    import gc
    gc.disable()  # close must free what the system has little of, without the collector

    def use_groups(count):
        x = np.ones((2, 1), np.float32)
        for _ in range(count):
            with {create} as group:
                assert uc.all_reduce(x, group=group).tolist() == [[2], [2]]
                d = uc.moe_dispatch(x, np.array([[0], [1]]), x, 2, group=group)
                assert uc.moe_combine(d.x, d.handle).tolist() == [[1], [1]]
                uc.recv(x, 0, group=group) if group.rank else uc.send(x, 1, group=group)
                group.barrier()

    def held():
        mappings = Path("/proc/self/maps").read_text().splitlines()
        counts = dict(
            descriptors=len(os.listdir("/proc/self/fd")),
            threads=len(os.listdir("/proc/self/task")),
            shared=sum(line.split()[1].endswith("s") for line in mappings),
        )
        gc.collect()
        return counts, len(mappings), sys.getallocatedblocks()

    rank = uc.init().rank
    use_groups(20)
    early = held()
    use_groups(1000)
    report(rank, [early, held()])
"""


@pytest.mark.parametrize("create", ["uc.init().split(0)", "uc.init()"], ids=["split", "init"])
def test_1000_groups_leak_nothing(jobs, create):
    for early, late in jobs.ranks(2, MANY_GROUPS.format(create=create)):
        assert late[0] == early[0]
        # The allocators keep some. A leak would be one or more for each group.
        assert late[1] - early[1] < 200, "mappings"
        assert late[2] - early[2] < 500, "blocks of Python's heap"


def test_128_mb_with_a_64_mb_dev_shm_and_then_every_rank_killed(jobs):
    private = "unshare", "-Urm", "sh", "-ec"
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if (probe := subprocess.run([*private, mount], capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot mount a private /dev/shm: {probe.stderr}")
    rank = jobs.script("""
        world = uc.init()
        x = np.full(32 << 20, world.rank + 1, np.float32)
        uc.all_reduce(x, out=x)
        report(world.rank, [float(x.min()), float(x.max())])
        wait_for(0), wait_for(1)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = f"""
        {mount}
        for rank in 0 1; do UNICOMM_RANK=$rank "$0" "$1" & done
        wait
        df --output=size,used -k /dev/shm | tail -n 1
        ls -A /dev/shm
    """
    ended = jobs.run(*private, job, sys.executable, rank, UNICOMM_SIZE=2, UNICOMM_JOB=jobs.folder)
    assert ended.out.split() == ["65536", "0"], ended.err
    assert [jobs.read(0), jobs.read(1)] == [[3, 3]] * 2
