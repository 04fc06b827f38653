"""`init` where several launchers' variables are set, or none that tell the whole story."""

import itertools
import sys

import pytest

import unicomm as uc
from jobs import free_port, needs
from launching import command
from unicomm._discovery import ancestry
from unicomm._discovery.launchers import find_job
from unicomm._discovery.variables import LAUNCHERS
from unicomm._groups import world
from unicomm.plugin import NativeGroup

pytestmark = pytest.mark.cpu_only

#: What each sets for rank {r} of {n}, in the job {j}. The first is the rank's variable.
VARIABLES = {
    "unicomm": "UNICOMM_RANK={r} UNICOMM_SIZE={n} UNICOMM_JOB={j} UNICOMM_ENDED=/{j} RANK={r} "
    "WORLD_SIZE={n} LOCAL_WORLD_SIZE={n} MASTER_ADDR=127.0.0.1 MASTER_PORT={j}",
    "torchrun": "RANK={r} WORLD_SIZE={n} LOCAL_WORLD_SIZE={n} MASTER_ADDR=127.0.0.1 "
    "MASTER_PORT={j} TORCHELASTIC_RUN_ID={j}",
    "paddle launch": "PADDLE_TRAINER_ID={r} PADDLE_TRAINERS_NUM={n} PADDLE_LOCAL_SIZE={n} "
    "PADDLE_GLOBAL_SIZE={n} PADDLE_MASTER=127.0.0.1:{j} PADDLE_TRAINER_ENDPOINTS=127.0.0.1:{j}",
    "paddle spawn": "PADDLE_TRAINER_ID={r} PADDLE_TRAINERS_NUM={n} "
    "PADDLE_TRAINER_ENDPOINTS=127.0.0.1:{j}",
    "open mpi": "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE={n} OMPI_COMM_WORLD_LOCAL_SIZE={n} "
    "PMIX_NAMESPACE={j}",
    "mpich": "PMI_RANK={r} PMI_SIZE={n} MPI_LOCALNRANKS={n} PMI_PORT=here:{j}",
    "srun": "SLURM_PROCID={r} SLURM_STEP_NUM_TASKS={n} SLURM_JOB_ID=7 SLURM_STEP_ID={j}",
}
DAEMONS = {"open mpi": "prted", "mpich": "hydra_pmi_proxy", "srun": "slurmstepd"}
PAIRS = [
    (outer, inner)
    for outer, inner in itertools.permutations(VARIABLES, 2)
    if not (outer.startswith("paddle") and inner.startswith("paddle"))  # those only overwrite
]
OUTER_JOB, INNER_JOB = 1111, 2222


def variables(launcher, rank, size, job):
    words = VARIABLES[launcher].format(r=rank, n=size, j=job).split()
    return {"PATH": "/bin"} | dict(word.split("=") for word in words)


@pytest.fixture
def job_of(monkeypatch):
    """The job of a process with these variables, first ones and ancestors."""

    def find(now, first, *ancestors):
        for launcher in LAUNCHERS:
            monkeypatch.delenv(launcher.rank, raising=False)
        lineage = [ancestry.Ancestor(*ancestor) for ancestor in ancestors]
        with monkeypatch.context() as patch:
            for name, value in now.items():
                patch.setenv(name, value)
            patch.setattr(ancestry, "first_environment", lambda pid: first)
            patch.setattr(ancestry, "ancestors", lambda: lineage)
            return find_job()

    return find


def nested(outer, inner, around, own):
    """The arguments of `job_of`, for each way in which the inner launcher starts a rank."""
    top, both = (DAEMONS.get(outer, "python"), {"PATH": "/bin"}), around | own
    if inner == "paddle spawn":  # the rank sets them itself
        yield both, around, ("python", around), top
    elif inner != "srun":
        parent = DAEMONS.get(inner, "python")
        yield both, both, (parent, around), top
        yield both, both, ("sh", both), (parent, around), top
        yield both, {}, (parent, around), top  # it has given itself a title
    if inner in DAEMONS and outer != "paddle spawn":  # on another host, or as another user
        yield both, both, (DAEMONS[inner], {})
        yield both, both, ("sh", both), (DAEMONS[inner], {"PATH": "/bin"})


def is_job(job, launcher, number, rank, size):
    rank_variable = VARIABLES[launcher].partition("=")[0]
    named = repr(rank_variable) in job.key and str(number) in job.key
    return named and (job.rank, job.size) == (rank, size)


@pytest.mark.parametrize(("outer", "inner"), PAIRS)
def test_every_rank_joins_the_inner_launchers_job(job_of, outer, inner):
    # Some ranks have the numbers of the outer one, and must choose as the others do.
    for outer_rank, size in itertools.product(range(2), (2, 3)):
        around = variables(outer, outer_rank, 2, OUTER_JOB)
        for rank in range(size):
            for process in nested(outer, inner, around, variables(inner, rank, size, INNER_JOB)):
                assert is_job(job_of(*process), inner, INNER_JOB, rank, size), process


@pytest.mark.parametrize(("one", "several"), PAIRS)
def test_a_launcher_of_one_rank_yields_to_a_job_inside_it(job_of, one, several):
    alone, job = variables(one, 0, 1, OUTER_JOB), variables(several, 1, 2, INNER_JOB)
    for process in nested(one, several, alone, job):
        assert is_job(job_of(*process), several, INNER_JOB, 1, 2), process


@pytest.mark.parametrize(("several", "one"), [pair for pair in PAIRS if pair[1] != "paddle spawn"])
def test_a_launcher_of_one_rank_inside_a_job_begins_its_own(job_of, several, one):
    alone = variables(one, 0, 1, INNER_JOB)
    for rank in range(2):
        for process in nested(several, one, variables(several, rank, 2, OUTER_JOB), alone):
            assert is_job(job_of(*process), one, INNER_JOB, 0, 1), process


@pytest.mark.parametrize(("one", "several"), PAIRS)
@pytest.mark.parametrize("ancestors", [[], [("python", {})]])
def test_a_launcher_of_one_rank_in_an_unknown_order_is_named(job_of, one, several, ancestors):
    both = variables(one, 0, 1, OUTER_JOB) | variables(several, 1, 2, INNER_JOB)
    if one in ("srun", "paddle spawn") or (one, several) == ("torchrun", "unicomm"):
        assert is_job(job_of(both, both, *ancestors), several, INNER_JOB, 1, 2)
    else:
        with pytest.raises(uc.UnsupportedError, match="describe different jobs"):
            job_of(both, both, *ancestors)


@pytest.mark.parametrize(
    ("names", "several"),
    [
        (names, several)
        for names in ("RANK WORLD_SIZE", "PADDLE_TRAINER_ID PADDLE_TRAINERS_NUM")
        for several in VARIABLES
        if not VARIABLES[several].startswith(names.split()[0])
    ],
)
def test_a_size_of_one_that_no_launcher_set_yields(job_of, names, several):
    job, default = variables(several, 1, 2, INNER_JOB), dict(zip(names.split(), "01", strict=True))
    both, top = job | default, (DAEMONS.get(several, "python"), {"PATH": "/bin"})
    processes = [(both, job, top), *nested("platform", several, default, job)]
    if several != "unicomm":  # which leaves no room for a default
        processes += [(both, both, top), (both, both, ("sh", job), top), (both, both)]
    for process in processes:
        assert is_job(job_of(*process), several, INNER_JOB, 1, 2), process


@pytest.mark.parametrize(
    ("platform", "launcher"),
    [
        (platform, launcher)
        for platform in ("RANK WORLD_SIZE", "PADDLE_TRAINER_ID PADDLE_TRAINERS_NUM")
        for launcher in VARIABLES
    ],
)
def test_a_platforms_variables_yield_or_are_named(job_of, platform, launcher):
    rank_name, size_name = platform.split()
    around = {rank_name: "1", size_name: "4"}
    for process in nested("platform", launcher, around, variables(launcher, 1, 2, INNER_JOB)):
        if any(environment == around for _, environment in process[2:]):
            assert is_job(job_of(*process), launcher, INNER_JOB, 1, 2)
            continue
        # A daemon has set all at once. They could as well be from a script that it ran.
        with pytest.raises(uc.UnsupportedError, match=f"{rank_name}=1, {size_name}=4; .*=1, .*=2"):
            job_of(*process)


def test_programs_and_scripts_may_copy_their_launchers_numbers(job_of):
    copy = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "3333"}
    srun, paddle, ours = (variables(n, 1, 2, 5) for n in ("srun", "paddle launch", "unicomm"))
    daemon, launcher = ("slurmstepd", {}), ("python", {"PATH": "/bin"})
    assert is_job(job_of(srun | copy, srun | copy, daemon), "torchrun", 3333, 1, 2)
    assert is_job(job_of(srun | copy, srun, daemon), "torchrun", 3333, 1, 2)
    assert is_job(job_of(paddle | copy, paddle, launcher), "paddle launch", 5, 1, 2)
    assert is_job(job_of(ours | copy, ours, launcher), "unicomm", 5, 1, 2)
    pmi2 = srun | {"PMI_RANK": "1", "PMI_SIZE": "2", "PMI_JOBID": "7.5"}
    assert job_of(pmi2, pmi2, daemon).rendezvous.kind == "mpi"


def test_torchrun_under_srun_is_chosen_though_its_environment_is_hidden(job_of):
    both = variables("srun", 0, 2, OUTER_JOB) | variables("torchrun", 5, 8, INNER_JOB)
    assert is_job(job_of(both, both, ("python", {})), "torchrun", INNER_JOB, 5, 8)


def test_spaces_are_ignored_and_blank_variables_are_unset(jobs):
    blank = {"UNICOMM_RANK": "", "UNICOMM_SIZE": " ", "LOCAL_WORLD_SIZE": "", "MASTER_ADDR": " "}
    script = jobs.script(
        "report(uc.init().rank, [uc.init().size, uc.init()._owner.monitor.timeout])"
    )
    job = {"WORLD_SIZE": " 2\n", "MASTER_PORT": f" {free_port()} ", "UNICOMM_TIMEOUT": " 80 "}
    for rank in [jobs.start(sys.executable, script, RANK=f" {r}", **blank, **job) for r in (0, 1)]:
        jobs.finish(rank)
    assert jobs.read(0) == jobs.read(1) == [2, 80]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("unicomm", "mpiexec"), ("mpiexec", "unicomm"), needs("torch", "unicomm", "torchrun")],
)
def test_real_launchers_inside_each_other(jobs, outer, inner):
    jobs.script(
        'report(f"{sys.argv[1]}-{uc.init().rank}", members(None, int(sys.argv[1])))', "in.py"
    )
    script = jobs.script(f"""
        import subprocess
        rank = uc.init().rank
        words, variables = {[command(inner, 2) for _ in range(2)]}[rank]
        words = [*map(str, words), HERE / "in.py", str(rank)]
        subprocess.run(words, env=os.environ | variables, check=True)
    """)
    words, variables = command(outer, 2)
    jobs.run(*words, script, **variables)
    for job, rank in itertools.product(range(2), range(2)):
        assert jobs.read(f"{job}-{rank}") == [job, job]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("mpiexec", "unicomm"),
        ("unicomm", "mpiexec"),
        needs("torch", "srun", "torchrun"),
        ("mpiexec -pmi-port", "unicomm"),
    ],
)
def test_a_sweep_of_real_launchers_of_one_rank(jobs, outer, inner):
    jobs.script(
        """
        try:
            report(sys.argv[1], uc.init(timeout=20).size)
        except uc.UnsupportedError as error:
            report(sys.argv[1], str(error))
        """,
        "in.py",
    )
    script = jobs.script(f"""
        import subprocess
        names = ("RANK", "PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        rank = next(os.environ[name] for name in names if name in os.environ)
        words, variables = {[command(inner, 1) for _ in range(2)]}[int(rank)]
        words = [*map(str, words), HERE / "in.py", rank]
        subprocess.run(words, env=os.environ | variables, check=True)
    """)
    launcher, *options = outer.split()
    if launcher == "srun":
        step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": free_port(), "SLURM_STEP_ID": 0}
        for task in [jobs.start(sys.executable, script, SLURM_PROCID=r, **step) for r in (0, 1)]:
            jobs.finish(task)
    else:
        (program, *words), variables = command(launcher, 2)
        jobs.run(program, *options, *words, script, **variables)
    for found in (jobs.read(0), jobs.read(1)):
        assert "one of several" in str(found) if options else found == 1


def test_variables_that_were_set_together_and_disagree_are_named(jobs):
    both = {"RANK": 0, "WORLD_SIZE": 2, "PADDLE_TRAINER_ID": 0, "PADDLE_TRAINERS_NUM": 3}
    jobs.run(sys.executable, jobs.script("report(0, caught(uc.init))"), **both)
    assert jobs.read(0)["type"] == "UnsupportedError"
    assert "PADDLE_TRAINERS_NUM=3; RANK=0, WORLD_SIZE=2" in jobs.read(0)["text"]


@pytest.mark.parametrize("parents_rank", [0, 2])
def test_a_rank_may_be_the_parent_of_the_others_and_two_such_jobs_never_meet(jobs, parents_rank):
    script = jobs.script(f"""
        import multiprocessing
        def work(job, rank):
            where = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}", LOCAL_WORLD_SIZE="3")
            os.environ.update(where, RANK=str(rank), WORLD_SIZE="3")
            report(f"{{job}}-{{rank}}", members(None, job))
        if __name__ == "__main__":
            job, fork = int(sys.argv[1]), multiprocessing.get_context("fork")
            ranks = {{0, 1, 2}} - {{{parents_rank}}} if job == 1 else range(3)
            children = [fork.Process(target=work, args=(job, rank)) for rank in ranks]
            [child.start() for child in children]
            if job == 1:
                wait_for("2-0"), work(job, {parents_rank})
            [child.join() for child in children]
    """)
    for process in [jobs.start(sys.executable, script, job) for job in (1, 2)]:
        jobs.finish(process)
    for job, rank in itertools.product((1, 2), range(3)):
        assert jobs.read(f"{job}-{rank}") == [job] * 3


@pytest.mark.parametrize("backend", ["gloo", "unicomm"])
@pytest.mark.frameworks("torch")
def test_init_is_torchs_world_once_that_is_initialised(jobs, backend):
    script = jobs.script(f"""
        import torch.distributed as dist, unicomm_torch.c10d
        rank, sizes = int(sys.argv[1]), []
        early = uc.init() if rank else None
        for turn in range(2):
            store = f"file://{{HERE}}/store{{turn}}"
            dist.init_process_group("{backend}", store, rank=rank, world_size=2)
            sizes.append(members(None, rank))
            assert uc.init() is uc.adopt(dist.group.WORLD)
            dist.barrier(), dist.destroy_process_group()
            sizes.append(members(None, rank))
        report(rank, [sizes, early and members(early, rank)])
    """)
    one = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}
    ended = [jobs.finish(p) for p in [jobs.start(sys.executable, script, r, **one) for r in (0, 1)]]
    assert jobs.read(0) == [[[0, 1], [0]] * 2, None]
    assert jobs.read(1) == [[[0, 1], [1]] * 2, [1]]
    assert "the default group now has 2 ranks" in ended[1].err


def test_two_libraries_worlds_that_disagree_are_refused(monkeypatch):
    monkeypatch.setattr(world, "describe", lambda size: NativeGroup(size, 0, size, bytes))
    with pytest.raises(uc.UnsupportedError, match=r"rank 0 of 2 .* and rank 0 of 3 .*uc\.adopt"):
        world._only_world([2, 3])
