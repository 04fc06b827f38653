"""An adopted group has its native group's timeout, and ends with it."""

import sys

import pytest

from launching import paddle_launch

pytestmark = pytest.mark.cpu_only

CLOSED = "the group is closed"


@pytest.mark.parametrize("backend", ["gloo", "unicomm"])
@pytest.mark.frameworks("torch")
def test_torch_groups(jobs, backend):
    body = f"""
        import datetime, gc, weakref
        import torch.distributed as dist, unicomm_torch.c10d
        from torch.distributed.device_mesh import DeviceMesh
        rank, seconds = int(os.environ["UNICOMM_RANK"]), lambda n: datetime.timedelta(seconds=n)
        store = f"file://{{HERE}}/store"
        dist.init_process_group("{backend}", store, seconds(71), rank=rank, world_size=2)
        held, other, dropped = (dist.new_group(timeout=seconds(n)) for n in (72, 73, 74))
        mesh = DeviceMesh.from_group(other, "cpu")
        groups = [*map(uc.adopt, (dist.group.WORLD, held, mesh)), uc.adopt(dropped, timeout=75)]
        found = {{"timeouts": [group._owner.monitor.timeout for group in groups], "ended": []}}
        reference = weakref.ref(dropped)
        for native in (dropped, other, held, None):
            groups[0].barrier(), dist.destroy_process_group(native)
            found["ended"].append([bool(group._owner.ended) for group in groups])
        del dropped
        gc.collect()
        found["freed"] = reference() is None
        found["errors"] = [caught(members, group, 0)["text"] for group in (groups[1], held)]
        report(rank, found)
    """
    for found in jobs.ranks(2, body):
        assert found == {
            "timeouts": [71, 72, 73, 75],
            "ended": [[False] * (4 - count) + [True] * count for count in range(1, 5)],
            "freed": True,
            "errors": [CLOSED, "adopt: the ProcessGroup has been destroyed"],
        }


@pytest.mark.frameworks("torch")
def test_a_torch_group_across_hosts(jobs, hosts):
    script = jobs.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        rank, part = dist.get_rank(), dist.new_group()
        groups, found = [uc.adopt(part), uc.adopt(dist.group.WORLD)], []
        for group, native in zip(groups, (part, None)):
            found.append(members(group, rank))
            dist.destroy_process_group(native)
            found.append(caught(group.barrier)["text"])
        report(rank, found)
    """)
    ranks = [
        jobs.start(*hosts.on(rank), sys.executable, script, **hosts.variables("torch", rank, 2))
        for rank in range(2)
    ]
    for process in ranks:
        jobs.finish(process)
    assert jobs.read(0) == jobs.read(1) == [[0, 1], CLOSED] * 2


@pytest.mark.frameworks("paddle")
def test_paddle_groups_and_paddles_world(jobs):
    script = jobs.script("""
        import paddle.distributed as dist
        native = dist.init_parallel_env()
        rank, part = dist.get_rank(), dist.new_group([0, 1])
        del os.environ["PADDLE_TRAINERS_NUM"]
        world, group = uc.init(), uc.adopt(part)
        found = [world is uc.adopt(native), group._owner.monitor.timeout]
        dist.destroy_process_group(part)
        found += caught(group.barrier)["text"], members(None, rank)
        dist.destroy_process_group()
        report(rank, [*found, caught(world.barrier)["text"]])
    """)
    jobs.run(*paddle_launch(2), script, PADDLE_DISTRI_BACKEND="gloo", PADDLE_PG_TIMEOUT=77000)
    assert jobs.read(0) == jobs.read(1) == [True, 77, CLOSED, [0, 1], CLOSED]


@pytest.mark.parametrize("layout", [(0, 0), (0, 1)])
def test_mpi_communicators(jobs, hosts, layout):
    script = jobs.script("""
        import gc
        from mpi4py import MPI
        rank, comm = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Dup()
        unnamed, group = uc.adopt(MPI.COMM_WORLD.Dup()), uc.adopt(comm)
        gc.collect(), comm.Dup().Free()
        found = [members(group, rank), group._owner.monitor.timeout]
        comm.Free()
        report(rank, [*found, caught(group.barrier)["text"], members(unnamed, rank)])
    """)
    jobs.run(*hosts.mpiexec(layout, jobs.folder), script, UNICOMM_TIMEOUT=88)
    assert jobs.read(0) == jobs.read(1) == [[0, 1], 88, CLOSED, [0, 1]]


def test_threads_adopt_their_groups_in_another_order_on_each_rank(jobs, hosts):
    script = jobs.script("""
        from mpi4py import MPI
        from unicomm._groups import adopting

        rank, comms, found = MPI.COMM_WORLD.rank, [MPI.COMM_WORLD.Dup() for _ in range(2)], {}
        meet, is_meeting = adopting._meet, threading.Event()
        adopting._meet = lambda native: is_meeting.set() or meet(native)
        def use(number):
            found[number] = members(comms[number], 10 * number + rank)
        first = threading.Thread(target=use, args=[rank])
        first.start(), is_meeting.wait(), use(1 - rank), first.join()
        report(rank, [found[0], found[1]])
    """)
    jobs.run(*hosts.mpiexec((0, 0), jobs.folder), script)
    assert jobs.read(0) == jobs.read(1) == [[0, 1], [10, 11]]


@pytest.mark.frameworks("torch")
def test_the_timeout_given_to_init_holds_for_a_world_that_appears_later(jobs):
    body = """
        import torch.distributed as dist
        rank = int(os.environ.pop("UNICOMM_RANK"))
        del os.environ["UNICOMM_SIZE"]
        assert uc.init(timeout=77).size == 1
        dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=2)
        report(rank, [members(None, rank), uc.init()._owner.monitor.timeout])
    """
    assert jobs.ranks(2, body) == [[[0, 1], 77]] * 2
