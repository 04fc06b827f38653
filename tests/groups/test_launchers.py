import sys

import pytest

import unicomm as uc
from jobs import needs
from launching import command
from unicomm._groups import world

pytestmark = pytest.mark.cpu_only

ACROSS_HOSTS = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}


def launch(jobs, launcher, size, body):
    words, variables = command(launcher, size)
    jobs.run(*words, jobs.script(body), **variables)
    return [jobs.read(rank) for rank in range(size)]


@pytest.mark.parametrize(
    "launcher", ["unicomm", needs("torch", "torchrun"), needs("paddle"), "mpiexec"]
)
def test_init_joins_the_launchers_job(jobs, launcher):
    reports = launch(
        jobs,
        launcher,
        3,
        """
        names = ("RANK", "PADDLE_TRAINER_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
        rank = next(int(os.environ[name]) for name in names if name in os.environ)
        world = uc.init()
        report(rank, [world.rank, world.size, members(None, rank), uc.init() is world])
        """,
    )
    assert reports == [[rank, 3, [0, 1, 2], True] for rank in range(3)]


@pytest.mark.frameworks("paddle")
def test_init_under_paddles_spawn(jobs):
    script = jobs.script("""
        def work():
            rank, world = int(os.environ["PADDLE_TRAINER_ID"]), uc.init()
            report(rank, [world.rank, members(world, rank)])

        if __name__ == "__main__":
            import paddle
            paddle.distributed.spawn(work, nprocs=2, backend="gloo", ips="127.0.0.1")
    """)
    jobs.run(sys.executable, script)
    assert [jobs.read(0), jobs.read(1)] == [[0, [0, 1]], [1, [0, 1]]]


def test_init_without_a_launcher(jobs):
    script = jobs.script("report(0, [uc.init().rank, uc.init().size, members(None, 7)])")
    jobs.run(sys.executable, script)
    assert jobs.read(0) == [0, 1, [7]]


@pytest.mark.parametrize("around", [[], command("unicomm", 1)[0]], ids=["alone", "nested"])
def test_init_under_a_process_manager_that_gives_no_size(jobs, around):
    (mpiexec, *words), variables = command("mpiexec", 2)
    if around:
        around = [*around, jobs.script("os.execv(sys.argv[1], sys.argv[1:])", "exec.py")]
    script = jobs.script('report(os.environ["PMI_ID"], members(None, int(os.environ["PMI_ID"])))')
    jobs.run(*around, mpiexec, "-pmi-port", *words, script, **variables)
    assert jobs.read(0) == jobs.read(1) == [0, 1]


@pytest.mark.parametrize(
    ("settings", "sign"),
    [
        ("PMI_ID=0 PMI_PORT=here:1 MPI_LOCALNRANKS=2", "MPI_LOCALNRANKS=2"),
        ("PMI_ID=1 MPI_LOCALNRANKS=1", "PMI_ID=1"),
        ("PMI_ID=0 MPI_LOCALNRANKS=1", "PMI_ID=0"),
        ("PMI_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "PMI_ID=0"),
        ("PMI_RANK=0 PMI_LOCAL_SIZE=1", "PMI_RANK=0"),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1", "PMIX_RANK=0"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=1", "PALS_RANKID=0"),
        ("PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1", None),
        ("PMIX_RANK=0 PMIX_NAMESPACE=job", "PMIX_RANK=0"),
        ("PMI_SIZE=4", "PMI_SIZE=4"),
        ("RANK=1 LOCAL_WORLD_SIZE=2", "RANK=1"),
        ("WORLD_SIZE=2", "WORLD_SIZE=2"),
        ("PADDLE_TRAINER_ID=1", "PADDLE_TRAINER_ID=1"),
        ("RANK=0", None),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", "SLURM_PROCID=3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0", "SLURM_NTASKS=4"),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7", None),  # a batch script
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290", None),  # salloc's shell
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", None),
    ],
)
def test_signs_of_other_ranks_never_give_a_group_of_one(monkeypatch, settings, sign):
    monkeypatch.setattr(world, "_framework_worlds", list)
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))
    if sign:
        with pytest.raises(uc.UnsupportedError, match=rf"one of several \({sign}\)"):
            world._join(None, False)
    else:
        world._join(None, False).close()


def test_init_after_close_gives_a_new_group(jobs):
    body = """
        seen = []
        for turn in range(5):
            with uc.init() as world:
                seen.append(members(world, 10 * turn + world.rank))
        report(world.rank, seen)
    """
    assert jobs.ranks(2, body) == [[[10 * turn, 10 * turn + 1] for turn in range(5)]] * 2


@pytest.mark.parametrize("launcher", ["unicomm", "mpiexec"])
def test_two_jobs_at_once_never_meet(jobs, launcher):
    # Rank 0 of job 1 and rank 1 of job 2 are both looking for a partner before their own arrive.
    script = jobs.script("""
        names = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
        rank = next(int(os.environ[name]) for name in names if name in os.environ)
        job = int(sys.argv[1])
        if rank == job - 1:
            report(f"early{job}")
        else:
            wait_for("early1"), wait_for("early2"), time.sleep(0.5)
        report(f"{job}-{rank}", members(uc.init(), job))
    """)
    words, variables = command(launcher, 2)
    for process in [jobs.start(*words, script, job, **variables) for job in (1, 2)]:
        jobs.finish(process)
    for job in (1, 2):
        assert jobs.read(f"{job}-0") == jobs.read(f"{job}-1") == [job, job]


@pytest.mark.frameworks("torch")
def test_adopt_torch_groups(jobs):
    body = """
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        rank = int(os.environ["UNICOMM_RANK"])
        dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=3)
        ends, mesh = dist.new_group([0, 2]), init_device_mesh("cpu", (3,))
        grid = init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "tp"))
        report(rank, {
            "world": members(dist.group.WORLD, rank),
            "cached": uc.adopt(dist.group.WORLD) is uc.adopt(dist.group.WORLD),
            "ends": caught(uc.adopt, ends)["type"] if rank == 1 else members(ends, rank),
            "mesh": members(mesh, rank),
            "shared": uc.adopt(mesh) is uc.adopt(mesh.get_group()),
            "axes": [members(grid["dp"], rank), members(grid["tp"], rank)],
            "grid": caught(uc.adopt, grid)["type"],
        })
        dist.barrier()
        dist.destroy_process_group()
    """
    for rank, got in enumerate(jobs.ranks(3, body)):
        assert got.pop("ends") in (["TypeError", "ValueError"] if rank == 1 else [[0, 2]])
        assert got == {
            "world": [0, 1, 2],
            "cached": True,
            "mesh": [0, 1, 2],
            "shared": True,
            "axes": [[rank], [0, 1, 2]],
            "grid": "ValueError",
        }


@pytest.mark.frameworks("paddle")
def test_adopt_paddle_groups(jobs):
    body = """
        import paddle.distributed as dist
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        dist.init_parallel_env()
        rank, both, last = dist.get_rank(), dist.new_group([0, 1]), dist.new_group([1])
        alone = members(last, rank) if rank == 1 else caught(uc.adopt, last)["type"]
        report(rank, [members(both, rank), uc.adopt(both) is uc.adopt(both), alone])
        uc.adopt(both).barrier()
    """
    assert launch(jobs, "paddle", 2, body) == [[[0, 1], True, "ValueError"], [[0, 1], True, [1]]]


def test_adopt_mpi_communicators(jobs):
    body = """
        from mpi4py import MPI
        rank = MPI.COMM_WORLD.rank
        backwards = MPI.COMM_WORLD.Split(rank % 2, -rank)
        report(rank, [
            members(MPI.COMM_WORLD, rank),
            members(backwards, rank),
            uc.adopt(backwards).rank == backwards.rank,
            caught(uc.adopt, MPI.COMM_NULL)["type"],
        ])
    """
    expected = [[[0, 1, 2], part, True, "ValueError"] for part in ([2, 0], [1], [2, 0])]
    assert launch(jobs, "mpiexec", 3, body) == expected


def test_adopt_refuses_other_objects():
    with pytest.raises(TypeError, match=r"group must be .* not str"):
        uc.adopt("world")


def test_split(jobs):
    body = """
        world = uc.init()
        rank, some = world.rank, world.split(None if world.rank == 1 else -5)
        backwards = world.split(0, key=-rank)
        report(rank, {
            "color": members(world.split(rank % 2), rank),
            "key": members(backwards, rank),
            "ties": members(world.split(np.int64(3), key=rank < 2), rank),
            "some": some and members(some, rank),
            "nobody": world.split(None),
            "nested": members(backwards.split(rank // 2), rank),
            "refused": caught(world.split, "red")["text"],
            "afterwards": members(world, rank),
        })
    """
    for rank, got in enumerate(jobs.ranks(4, body)):
        assert got == {
            "color": [rank % 2, rank % 2 + 2],
            "key": [3, 2, 1, 0],
            "ties": [2, 3, 0, 1],
            "some": None if rank == 1 else [0, 2, 3],
            "nobody": None,
            "nested": [1, 0] if rank < 2 else [3, 2],
            "refused": "split: color must be an integer, not 'red'",
            "afterwards": [0, 1, 2, 3],
        }


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), True, "5", [5]])
def test_bad_timeouts(timeout):
    with pytest.raises(
        TypeError if isinstance(timeout, str | list) else ValueError, match="timeout"
    ):
        uc.init(timeout=timeout)


@pytest.mark.parametrize(
    ("variables", "error", "text"),
    [
        ({"UNICOMM_TIMEOUT": "soon"}, "ValueError", "UNICOMM_TIMEOUT"),
        ({**ACROSS_HOSTS, "MASTER_PORT": 99999}, "ValueError", "below 65536, not 99999"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "ValueError", "RANK=2"),
        ({"RANK": "x", "WORLD_SIZE": 2}, "ValueError", "RANK must be an integer"),
        ({"RANK": 0, "WORLD_SIZE": 257}, "ValueError", "at most 256"),
        ({"RANK": 0, "WORLD_SIZE": 10**12}, "ValueError", "at most 4096"),
        ({"UNICOMM_CHECK": "maybe"}, "ValueError", "UNICOMM_CHECK must be 1/true/yes/on or 0/"),
        (
            {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2},
            "UnsupportedError",
            "set MASTER_ADDR",
        ),
    ],
)
def test_bad_environments(jobs, variables, error, text):
    jobs.run(sys.executable, jobs.script("report(0, caught(uc.init))"), **variables)
    assert jobs.read(0)["type"] == error
    assert text in jobs.read(0)["text"]
