"""Two hosts of two ranks each. `pytest --hosts` runs the op tests there too."""

import signal
import sys

import pytest

from hosts import ADDRESSES, INTERFACE, PORT
from jobs import KILL, blame, needs
from launching import command
from unicomm._discovery.launchers import find_job

pytestmark = pytest.mark.cpu_only

LAYOUT = (0, 0, 1, 1)


def start(jobs, hosts, network, body, layout=LAYOUT, **variables):
    """Ranks with no launcher to stop them, except under MPI."""
    script = jobs.script(body)
    if network == "mpi":
        return [jobs.start(*hosts.mpiexec(layout, jobs.folder), script, **variables)]
    return [
        jobs.start(
            *hosts.on(host),
            sys.executable,
            script,
            **hosts.variables(network, rank, len(layout)) | variables,
        )
        for rank, host in enumerate(layout)
    ]


def run(jobs, hosts, network, body, layout=LAYOUT, **variables):
    for process in start(jobs, hosts, network, body, layout, **variables):
        jobs.finish(process)
    return [jobs.read(rank) for rank in range(len(layout))]


def commands(launcher, jobs, hosts):
    """What to run on each host before a script's name, and with which variables."""
    python, gloo = sys.executable, {"GLOO_SOCKET_IFNAME": INTERFACE}
    if launcher == "mpiexec":
        yield hosts.mpiexec(LAYOUT, jobs.folder), {}
    for host in range(2):
        if launcher == "torchrun":
            options = f"--nnodes 2 --nproc-per-node 2 --node-rank {host} --master-port {PORT}"
            words = ["torch.distributed.run", *options.split(), "--master-addr", ADDRESSES[0]]
            yield [*hosts.on(host), python, "-m", *words], gloo
        if launcher == "paddle":
            options = f"--nnodes 2 --nproc_per_node 2 --rank {host} --host {ADDRESSES[host]}"
            options += f" --master {ADDRESSES[0]}:{PORT} --log_dir log{host}"
            yield (
                [*hosts.on(host), python, "-m", "paddle.distributed.launch", *options.split()],
                gloo,
            )
        for rank in (2 * host, 2 * host + 1) * (launcher == "srun"):
            step = {"PROCID": rank, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "STEP_ID": 0}
            step |= {"JOB_ID": 41, "STEP_NODELIST": "10.77.0.[1-2]"}
            yield [*hosts.on(host), python], gloo | {f"SLURM_{k}": v for k, v in step.items()}


ADOPTED = {
    "torchrun": "import torch.distributed as d; d.init_process_group(); native = d.group.WORLD",
    "paddle": "import paddle.distributed as d; native = d.init_parallel_env()",
    "mpiexec": "from mpi4py import MPI; native = MPI.COMM_WORLD",
    "srun": "native = world",
}


@pytest.mark.parametrize(
    "launcher", [needs("torch", "torchrun"), needs("paddle"), "mpiexec", needs("torch", "srun")]
)
def test_init_and_adopt_under_each_launcher(jobs, hosts, launcher):
    script = jobs.script(f"""
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        world = uc.init()
        {ADOPTED[launcher]}
        rank, x = world.rank, np.ones(4, np.float32)
        near, far = world.split(rank // 2), world.split(rank % 2)
        exact = uc.adopt(native, deterministic=True)
        terms = np.full(100_001, [1e8, 1, -1e8, 1][rank], np.float32)
        report(rank, {{
            "members": [members(group, rank) for group in (world, exact, near, far)],
            "backends": [uc.explain("all_reduce", x, group=g).backends for g in (near, far)],
            "exact": np.unique(uc.all_reduce(terms, group=exact)).tolist(),
            "shrink": caught(world.shrink)["type"],
        }})
        exact.barrier()
    """)
    started = [jobs.start(*words, script, **env) for words, env in commands(launcher, jobs, hosts)]
    for process in started:
        jobs.finish(process)
    for rank in range(4):
        pairs = [[rank & 2, rank | 1], [rank & 1, rank | 2]]
        assert jobs.read(rank) == {
            "members": [[0, 1, 2, 3], [0, 1, 2, 3], *pairs],
            "backends": [["shm"], ["mpi" if launcher == "mpiexec" else "gloo"]],
            "exact": [1],
            "shrink": "UnsupportedError",
        }


@pytest.mark.frameworks("paddle")
def test_paddles_store_opens_where_most_ports_are_held_on_another_address(jobs, hosts):
    script = jobs.script(f"""
        import socket
        from unicomm_paddle._gloo import _store
        host = {ADDRESSES[0]!r}
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40199")
        held = [socket.create_server((host, port)) for port in range(40000, 40170)]
        stores = {{port: _store(host, port, holds=True) for port in range(30000, 30005)}}
        report(0, [_store(host, port).add("visits", 1) for port in stores])
    """)
    jobs.run(*hosts.on(0), sys.executable, script)
    assert jobs.read(0) == [1] * 5


@pytest.mark.parametrize("network", [needs("torch"), "mpi"])
def test_each_host_sends_an_all_reduce_once(jobs, hosts, network):
    body = """
        world, x = uc.init(), np.arange(4 << 20, dtype=np.int32)
        report(world.rank, bool((uc.all_reduce(x + world.rank) == 4 * x + 6).all()))
    """
    assert run(jobs, hosts, network, body) == [True] * 4
    for host in range(2):
        assert 16 << 20 <= hosts.bytes_sent(host) < 1.05 * (16 << 20) + hosts.bytes_resent(host)


@pytest.mark.frameworks("torch")
def test_all_reduce_among_three_hosts_of_unequal_size(jobs, hosts):
    body = """
        rank = int(os.environ["RANK"])
        uc._discovery.placement.place = lambda: "abacb"[rank]  # one namespace plays two hosts
        world, wrong = uc.init(), []
        import unicomm_hosts._all_reduce
        unicomm_hosts._all_reduce._CHUNK_BYTES = 3 << 20  # so that a chunk lies between two others
        for length in (0, 1, 2, 5000, 1_100_003):
            inputs = np.random.default_rng(length).integers(-99, 99, (world.size, length)) * 10.0
            for op, dense in (("sum", np.sum), ("avg", np.mean), ("min", np.min)):
                if not np.array_equal(uc.all_reduce(inputs[rank], op=op), dense(inputs, 0)):
                    wrong.append([length, op])
        report(rank, [wrong, uc.explain("all_reduce", inputs[0]).implementation])
    """
    assert run(jobs, hosts, "torch", body, (0, 1, 0, 1, 1)) == [[[], "gloo.by_host"]] * 5


@pytest.mark.parametrize(
    ("network", "victim"),
    [needs(name, name, rank) for name, rank in (("torch", 3), ("torch", 0), ("paddle", 2))],
)
def test_a_killed_rank_is_named_on_both_hosts(jobs, hosts, network, victim):
    body = """
        world, x = uc.init(), np.ones(1 << 20, np.float32)
        def work():
            while True:
                uc.all_reduce(x)
                report(f"busy{world.rank}")
        report(world.rank, caught(work))
    """
    processes = start(jobs, hosts, network, body)
    jobs.read(f"busy{victim}")
    processes[victim].kill()
    for rank in {0, 1, 2, 3} - {victim}:
        assert blame(jobs.read(rank)) == ("PeerLostError", [victim])
        jobs.finish(processes[rank], None if network == "paddle" else 0)


@pytest.mark.parametrize("network", [needs("torch"), needs("paddle")])
def test_the_stores_holder_is_named_though_nobody_could_report_its_death(jobs, hosts, network):
    body = f"""
        world, x = uc.init(), np.ones(1)
        if world.rank:
            uc.send(x, 2) if world.rank == 1 else uc.recv(x, 1)
        world.barrier()
        report(f"ready{{world.rank}}")
        if world.rank == 0:
            wait_for("ready1"), wait_for("ready2")
            {KILL}
        report(world.rank, caught(world.barrier) if world.rank == 1 else caught(uc.recv, x, 1))
    """
    start(jobs, hosts, network, body, (0, 0, 1))
    assert blame(jobs.read(1)) == blame(jobs.read(2)) == ("PeerLostError", [0])


@pytest.mark.parametrize("network", [needs("torch"), needs("paddle"), "mpi"])
def test_a_cut_link_is_a_timeout_that_names_the_other_side(jobs, hosts, network):
    body = """
        world, x = uc.init(), np.ones(1 << 20, np.float32)
        uc.all_reduce(x), world.barrier()
        report(f"ready{world.rank}"), wait_for("cut")
        time_out_next_call(world, [0, 1] if world.rank < 2 else [2, 3])
        report(world.rank, caught(uc.all_reduce, x))
        world.close()
        [wait_for(rank) for rank in range(4)]
    """
    processes = start(jobs, hosts, network, body)
    for rank in range(4):
        jobs.read(f"ready{rank}")
    hosts.cut()
    jobs.report("cut")
    for rank in range(4):
        assert blame(jobs.read(rank)) == ("CommTimeoutError", [2, 3] if rank < 2 else [0, 1])
    for process in processes * (network != "mpi"):  # mpiexec has lost its other half too
        jobs.finish(process)


@pytest.mark.parametrize("network", [needs("torch"), "mpi"])
def test_other_failures_reach_both_hosts_and_spare_other_groups(jobs, hosts, network):
    body = """
        world, x = uc.init(), np.ones(4)
        rank, found = world.rank, {}
        def attempt(name, call):
            group = world.split(0)
            uc.all_reduce(x, group=group), world.barrier()
            found[name] = caught(call, group)
            world.barrier(), group.close()
        def closed(group):
            group.close() if rank == 2 else uc.all_gather(x, group=group)
        def late(group):
            time_out_next_call(group, [0, 1, 2])
            if rank == 3:
                wait_for("gave up 2")  # only then has the failure reached this host
            found["late"] = caught(uc.all_reduce, x, group=group)
            report(f"gave up {rank}")
        def interrupted(group):
            if rank == 0:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                ctrl_c = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
                once_waiting(group, ctrl_c.start)
            uc.recv(x, (rank + 2) % 4, group=group)
        attempt("size", lambda g: uc.all_reduce(np.ones(8 << 16 * (rank // 2)), group=g))
        attempt("op", lambda g: g.barrier() if rank < 2 else uc.all_gather(x, group=g))
        attempt("closed", closed)
        attempt("interrupted", interrupted)
        attempt("", late)
        report(rank, found)
        world.barrier()
    """
    processes = start(jobs, hosts, network, body)
    for rank in range(4):
        found = jobs.read(rank)
        assert found["size"]["type"] == found["op"]["type"] == "MismatchError"
        assert "float64[8]" in found["size"]["text"]
        assert "float64[524288]" in found["size"]["text"]
        assert blame(found["closed"]) == (("PeerLostError", [2]) if rank != 2 else (None, None))
        interrupted = ("PeerLostError", [0]) if rank else ("KeyboardInterrupt", None)
        assert blame(found["interrupted"]) == interrupted
        assert blame(found["late"]) == ("CommTimeoutError", [3])
        assert "rank 3, call 1: all_reduce(float64[4]" in found["late"]["text"]
    for process in processes:
        jobs.finish(process, None if network == "mpi" else 0)


@pytest.mark.parametrize(
    ("network", "ending"),
    [
        needs("torch", "torch", ""),
        needs("paddle", "paddle", ""),
        ("mpi", ""),
        ("mpi", "sys.modules['mpi4py.MPI'].Finalize()"),
    ],
)
def test_the_others_go_on_after_rank_0_has_finished(jobs, hosts, network, ending):
    body = f"""
        world = uc.init()
        rest = world.split(0 if world.rank else None)
        world.barrier()
        if rest is None:
            report(0, None)
            {ending}
        else:
            wait_for(0), time.sleep(3)
            found = members(rest.split(0), world.rank)
            report(world.rank, [found, caught(uc.all_gather, np.ones(1))["ranks"]])
    """
    assert run(jobs, hosts, network, body, (0, 1, 0))[1:] == [[[1, 2], [0]]] * 2


@pytest.mark.frameworks("torch")
def test_check_does_not_wait_for_a_buffered_send_but_exit_does(jobs, hosts):
    body = """
        world, x, got = uc.init(), np.arange(50_000), np.zeros((2, 50_000), int)
        peer = 1 - world.rank
        uc.send(x + world.rank, peer), world.check(), uc.recv(got[0], peer)
        if world.rank == 0:
            uc.send(-x, peer), report(0, bool((got[0] == x + 1).all()))
        else:
            wait_for(0), time.sleep(1), uc.recv(got[1], peer)
            report(1, bool((got == [x, -x]).all()))
    """
    assert run(jobs, hosts, "torch", body, (0, 1)) == [True, True]


@pytest.mark.frameworks("torch")
def test_a_message_that_nobody_will_receive_holds_up_nobody(jobs, hosts):
    body = """
        world, x = uc.init(timeout=1000), np.arange(50_000)
        rank, found = world.rank, {}

        with world.split(0) as group:  # 0 and 1 ignore each other's, and 2 takes its own late
            if rank < 2:
                uc.send(x, 1 - rank, group=group)
            if rank == 1:
                uc.send(-x, 2, group=group)
            if rank == 2:
                wait_for("closed0")
                found["late"] = bool((uc.recv(x * 0, 1, group=group) == -x).all())
        report(f"closed{rank}")

        calls = {
            "collective": lambda group: uc.all_reduce(x, group=group),
            "send": lambda group: rank == 1 and uc.send(np.ones(1 << 20), 0, group=group),
        }
        for name, call in calls.items():
            with world.split(0) as group:
                found[name] = caught(call, group) if rank else uc.send(x, 1, group=group)
        report(rank, found)
        world.barrier()
    """
    _, far, near = run(jobs, hosts, "torch", body, (0, 1, 0))
    assert near["late"]
    for error in (far["collective"], near["collective"], far["send"]):
        assert blame(error) == ("PeerLostError", [0])


@pytest.mark.parametrize(
    ("network", "layout"), [("mpi", (0, 0)), ("mpi", (0, 1)), needs("torch", "torch", (0, 1))]
)
def test_close_finishes_another_threads_send_and_ends_its_receive(jobs, hosts, network, layout):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        group, x = uc.init().split(0), np.arange(1 << 20)
        def once(condition):
            while not condition():
                time.sleep(0.01)
        if group.rank == 0:
            with ThreadPoolExecutor(3) as threads:
                ops = uc.send, uc.recv
                calls = [threads.submit(caught, op, x + 1, 1, group=group) for op in ops]
                once(lambda: [lane.count for lane in group._owner.lanes.each()] == [1, 1])
                threads.submit(lambda: (once(lambda: group._owner.ended), report("closing")))
                group.close()
            report(0, [call.result() for call in calls])
        else:
            wait_for("closing")
            arrived = uc.recv(np.zeros_like(x), 0, group=group)
            wait_for(0)
            report(1, [bool((arrived == x + 1).all()), caught(group.check)])
    """
    (sent, received), other = run(jobs, hosts, network, body, layout)
    assert sent == {"type": None}
    assert received == {"type": "CommError", "ranks": [], "text": "the group is closed"}
    assert other == [True, {"type": None}]


@pytest.mark.frameworks("torch")
def test_a_forked_child_does_not_hide_its_parents_death_from_another_host(jobs, hosts):
    body = f"""
        world = uc.init()
        uc.init(timeout=20)
        if (child := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0 and members(world, world.rank) == [0, 1]
        world.barrier()
        if world.rank == 1:
            if os.fork() == 0:
                wait_for(0), os._exit(0)
            {KILL}
        report(0, caught(world.barrier))
    """
    survivor, victim = start(jobs, hosts, "torch", body, (0, 1))
    assert blame(jobs.read(0)) == ("PeerLostError", [1])
    jobs.finish(survivor)
    jobs.finish(victim, -signal.SIGKILL)


@pytest.mark.frameworks("torch")
def test_ranks_that_turn_out_to_share_a_host_free_the_stores_port(jobs, hosts):
    body = f"""
        import torch.distributed as dist
        world = uc.init()
        store = dist.TCPStore("{ADDRESSES[0]}", {PORT}, 2, world.rank == 0)
        world.close()
        report(world.rank, members(uc.init(), world.rank))
    """
    assert run(jobs, hosts, "torch", body, (0, 0)) == [[0, 1]] * 2


@pytest.mark.parametrize("layout", [(0, 0, 1), (0, 0, 0)])
@pytest.mark.frameworks("torch")
def test_the_first_hosts_ranks_may_call_the_master_localhost(jobs, hosts, layout):
    body = """
        if (rank := int(os.environ["RANK"])) < 2:
            os.environ["MASTER_ADDR"] = "localhost"
        for turn in range(2):
            with uc.init() as world:
                report(rank, members(world, rank + turn))
                world.barrier()
    """
    assert run(jobs, hosts, "torch", body, layout) == [[1, 2, 3]] * 3


@pytest.mark.parametrize(("absent", "timeout"), [(0, 1), (2, 5)])
@pytest.mark.frameworks("torch")
def test_a_rank_that_never_joins_is_named(jobs, hosts, absent, timeout):
    body = f"""
        if os.environ["RANK"] != "{absent}":
            # Importing and connecting come first, or they could make another rank late too.
            network = uc._groups.launched._network(uc._discovery.launchers.find_job().rendezvous)
            if {absent} != 0:
                network.read("nothing")
        report(f"ready{{(rank := int(os.environ['RANK']))}}")
        [wait_for(f"ready{{other}}") for other in range(3)]
        report(rank, rank != {absent} and caught(uc.init, timeout={timeout}))
        [wait_for(other) for other in range(3)]
    """
    reports = run(jobs, hosts, "torch", body, (0, 1, 1))
    assert [*map(blame, filter(None, reports))] == [("CommTimeoutError", [absent])] * 2


@pytest.mark.frameworks("paddle")
def test_paddles_gloo_outlasts_its_own_timeout_of_30_seconds(jobs, hosts):
    body = """
        world = uc.init()
        time.sleep(33 * world.rank)
        report(world.rank, members(world, world.rank))
    """
    assert run(jobs, hosts, "paddle", body, (0, 1)) == [[0, 1]] * 2


@pytest.mark.parametrize("network", [needs("torch"), "mpi"])
def test_groups_across_hosts_leak_nothing_and_init_can_repeat(jobs, hosts, network):
    body = """
        counts = []
        for turn in range(12):
            with uc.init() as world, world.split(0) as part:
                got, peer = np.zeros(1, int), 1 - part.rank
                uc.send(got + turn, peer, group=part), uc.recv(got, peer, group=part)
                assert members(part, int(got[0])) == [turn] * 2
            if turn in (3, 11):
                # The store has sockets for the peer too, and sockets and threads end in their time.
                report(f"closed{world.rank}-{turn}"), wait_for(f"closed{peer}-{turn}")
                for _ in range(50):
                    time.sleep(0.01)
                counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        report(world.rank, counts)
        wait_for(peer)
    """
    for early, late in run(jobs, hosts, network, body, (0, 1)):
        assert late == early


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize("kind", ["split", "new_group"])
def test_a_used_group_holds_seven_descriptors_more_than_it_has_ranks(jobs, hosts, kind):
    """Rank 0 too, which holds the store and leads the others of its host."""
    body = f"""
        import torch, torch.distributed as dist, unicomm_torch.c10d
        dist.init_process_group("unicomm")
        world, groups, counts = uc.init(), [], []
        for _ in range(4):
            if "{kind}" == "split":
                groups.append(world.split(0)), uc.all_reduce(np.ones(1), group=groups[-1])
            else:
                groups.append(dist.new_group()), dist.all_reduce(torch.ones(1), group=groups[-1])
            counts.append(len(os.listdir("/proc/self/fd")))
            world.barrier()
        report(world.rank, counts[3] - counts[1])
    """
    hosts_of_ranks = (0, 0, 0, 1)
    assert run(jobs, hosts, "torch", body, hosts_of_ranks) == [2 * (4 + 7)] * 4


@pytest.mark.frameworks("torch")
def test_a_group_that_cannot_fit_names_the_limit_before_gloo_can_abort(jobs, hosts):
    body = """
        import resource
        world, groups = uc.init(), []
        if world.rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        report(world.rank, caught(lambda: [groups.append(world.split(0)) for _ in range(20)]))
        [wait_for(rank) for rank in range(4)]
    """
    errors = run(jobs, hosts, "torch", body)
    assert all("of the limit of 100 are in use" in error["text"] for error in errors)
    assert errors.pop(1)["type"] == "OSError"
    assert [*map(blame, errors)] == [("PeerLostError", [1])] * 3


@pytest.mark.parametrize("engine", [needs("torch", "gloo"), "mpi"])
def test_either_backend_can_be_asked_for_on_one_host(jobs, engine):
    script = jobs.script("""
        world, x = uc.init(), np.ones(1)
        report(world.rank, [members(world, world.rank), uc.explain("all_reduce", x).backends])
        world.barrier()
    """)
    words, variables = command("unicomm" if engine == "gloo" else "mpiexec", 2)
    jobs.run(*words, script, UNICOMM_BACKENDS=engine, **variables)
    assert jobs.read(0) == jobs.read(1) == [[0, 1], [engine]]


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[08-11,20],cpu3", "gpu08"), ("a,b", "a"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_under_srun_the_store_is_on_the_first_node(monkeypatch, nodes, first):
    step = {"PROCID": 1, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2, "STEP_ID": 0, "JOB_ID": 7}
    for name, value in (step | {"STEP_NODELIST": nodes}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    default = find_job().rendezvous
    assert default.host == first
    monkeypatch.setenv("MASTER_ADDR", "gpu08-ib")
    assert find_job().rendezvous == default._replace(host="gpu08-ib")
    monkeypatch.delenv("MASTER_ADDR"), monkeypatch.setenv("MASTER_PORT", "1234")
    assert find_job().rendezvous == default._replace(port=1234)
