"""`connect`. Tests of TCP addresses run in network namespaces of their own."""

import re
import secrets
import sys
from pathlib import Path

import pytest

import unicomm as uc
from hosts import ADDRESSES, INTERFACE, PORT
from jobs import KILL, UNICOMM, blame, needs
from launching import paddle_launch

pytestmark = pytest.mark.cpu_only

EXAMPLES = Path(__file__).parents[2] / "examples"
TCP = f"tcp://{ADDRESSES[0]}:{PORT}"
_ARGUMENTS = """\
ADDRESS, ME = sys.argv[1], int(sys.argv[2])
for name in os.environ["NOT_INSTALLED"].split():
    sys.modules[name] = None
"""


def start(jobs, hosts, address, layout, body, without=lambda me: ""):
    """Processes that know only ADDRESS and their number, ME."""
    script = jobs.script(f"exec({_ARGUMENTS!r})\nif True:{body}")
    address = f"local://{secrets.token_hex(8)}" if address == "local" else address
    return [
        jobs.start(
            *(*hosts.on(host), sys.executable, script, address, me),
            GLOO_SOCKET_IFNAME=INTERFACE,
            NOT_INSTALLED=without(me),
        )
        for me, host in enumerate(layout)
    ]


def run(jobs, *args, **options):
    processes = start(jobs, *args, **options)
    for process in processes:
        jobs.finish(process)
    return [jobs.read(me) for me in range(len(processes))]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((None, 0, 1), TypeError, "address must be a string"),
        *(
            ((address, 0, 1), ValueError, "must be 'local://NAME' or 'tcp://HOST:PORT'")
            for address in ("x", "local://", "tcp://localhost", "tcp://:1", "tcp://localhost:1/x")
        ),
        (("tcp://localhost:0", 0, 1), ValueError, "port must be 1 to 65535"),
        (("tcp://[::1]:65536", 0, 1), ValueError, "port must be 1 to 65535"),
        (("local://x", "0", 1), TypeError, "rank must be an integer"),
        (("local://x", 0, 2.0), TypeError, "size must be an integer"),
        (("local://x", 0, 0), ValueError, "size must be at least 1"),
        (("local://x", 2, 2), ValueError, "rank must be 0 to 1, not 2"),
        (("local://x", -1, 2), ValueError, "rank must be 0 to 1, not -1"),
        (("local://x", 0, 5000), ValueError, "at most 4096"),
        (("tcp://localhost:1?store=jax", 1, 2), uc.UnsupportedError, "store of jax"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=f"^connect: .*{re.escape(text)}"):
        uc.connect(*arguments)


def test_it_leaves_the_launchers_group_alone(jobs):
    body = f"""
        rank = int(os.environ["UNICOMM_RANK"])
        name = "local://{secrets.token_hex(8)} é/"
        backwards, world = uc.connect(name, 2 - rank, 3, deterministic=True), uc.init()
        alone = uc.connect(name, 0, 1)
        assert uc.init() is world and "torch" not in sys.modules
        report(rank, [members(group, rank) for group in (backwards, None, alone)])
    """
    assert jobs.ranks(3, body) == [[[2, 1, 0], [0, 1, 2], [rank]] for rank in range(3)]


@pytest.mark.parametrize(
    ("address", "layout", "missing", "backend"),
    [
        ("local", (0, 0, 0), ["torch paddle"] * 3, "shm"),
        needs("torch", TCP, (0, 0, 0), ["paddle"] * 3, "shm"),
        needs("torch", TCP, (0, 0, 1), ["paddle", "", ""], "gloo"),
        needs("paddle", TCP, (0, 0, 1), ["torch"] * 3, "gloo"),
        needs("mixed", f"{TCP}?store=paddle", (0, 0), ["", "torch"], "shm"),
    ],
)
def test_an_address_serves_again_while_its_group_lives(
    jobs, hosts, address, layout, missing, backend
):
    size = len(layout)
    body = f"""
        swapped = {{0: 1, 1: 0}}.get(ME, ME)  # so another process listens at the address
        groups = [uc.connect(ADDRESS, rank, {size}) for rank in (ME, swapped, ME)]
        chosen = uc.explain("all_gather", np.ones(1), group=groups[0]).backends
        report(ME, [[members(group, ME) for group in groups[:2]], chosen])
        groups[2].barrier()
    """
    ranks = [*range(size)]
    reports = run(jobs, hosts, address, layout, body, without=missing.__getitem__)
    assert reports == [[[ranks, [1, 0, *ranks[2:]]], [backend]]] * size


@pytest.mark.parametrize("address", ["local", needs("torch", TCP)])
def test_ranks_that_do_not_fit_or_do_not_come_are_named(jobs, hosts, address):
    body = """
        def attempt(name, places, **options):
            report(f"{name}-ready{ME}"), [wait_for(f"{name}-ready{me}") for me in range(3)]
            if ME < len(places):
                found[name] = caught(uc.connect, ADDRESS, *places[ME], **options)
        found = {}
        uc.connect(ADDRESS, ME, 3).close()  # all have made their imports
        attempt("twice", [(0, 3), (1, 3), (1, 3)])
        attempt("size", [(0, 3), (1, 2)])
        attempt("beyond", [(0, 2), (2, 3)])
        attempt("absent", [(0, 3), (1, 3)], timeout=60 if ME else 2)
        attempt("no host", [(1, 2)], timeout=0.3)
        report(ME, found)
    """
    first, second, third = run(jobs, hosts, address, (0, 0, 0), body)
    for found in (first, second, third):
        assert found["twice"]["type"] == "MismatchError"
        assert "as rank 1" in found["twice"]["text"]
    for found in (first, second):
        assert found["size"]["type"] == found["beyond"]["type"] == "MismatchError"
        assert blame(found["absent"]) == ("CommTimeoutError", [2])
    assert blame(first["no host"]) == ("CommTimeoutError", [0])


def test_two_processes_that_both_say_rank_0_are_told(jobs, hosts):
    body = """
        from unicomm._discovery import host_sockets
        listen = host_sockets.listen
        host_sockets.listen = lambda *args: (listen(*args), report("listening"))[0]
        ME and wait_for("listening")
        report(ME, caught(uc.connect, ADDRESS, 0, 2))
    """
    for found in run(jobs, hosts, "local", (0, 0), body):
        assert found["type"] == "MismatchError"
        assert "joined as rank 0" in found["text"]


@pytest.mark.frameworks("torch")
def test_a_taken_port_and_a_missing_framework_are_named(jobs, hosts):
    body = f"""
        import socket
        with socket.create_server(("{ADDRESSES[0]}", {PORT} + ME)):
            report(ME, caught(uc.connect, ADDRESS, 0, 2))
    """
    taken, bare = run(jobs, hosts, TCP, (0, 0), body, without=lambda me: "torch paddle" * me)
    assert blame(taken) == ("CommError", [0])
    assert f"port {PORT}: Address already in use" in taken["text"]
    assert bare["type"] == "UnsupportedError"
    assert "torch or paddle" in bare["text"]


@pytest.mark.parametrize("store", [needs("torch"), needs("paddle")])
def test_it_listens_only_on_its_address_and_only_while_that_is_needed(jobs, hosts, store):
    body = f"""
        from unicomm._discovery import lasting_store
        def listeners():
            tables = Path("/proc/net").glob("tcp*")
            rows = [line.split() for table in tables for line in table.read_text().splitlines()]
            return sorted(row[1] for row in rows if row[3] == "0A")
        def look():
            while not any(found.endswith(":{PORT:04X}") for found in listeners()):
                time.sleep(0.02)
            time.sleep(0.3), report("meeting", listeners())

        lasting_store._IDLE_SECONDS = 2
        os.environ["UNICOMM_BACKENDS"] = "gloo"  # as between hosts
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if "{store}" == "torch":
            del os.environ["GLOO_SOCKET_IFNAME"]
        __import__("{store}")
        wait_for("meeting") if ME else threading.Thread(target=look).start()
        with uc.connect(ADDRESS, ME, 2) as first:
            second = first.split(0)
        time.sleep(2.5)
        with second, second.split(0) as third:  # it needs the store
            assert members(third, ME) == [0, 1]
            living = listeners()
            second.barrier()
        if ME == 0:
            (port,) = uc._groups.connecting._used_ports
            lasting = f"0100007F:{{port:04X}}"
            assert lasting in living
            while lasting in listeners():
                time.sleep(0.1)
        report(ME, living)
    """
    living, _ = run(jobs, hosts, f"tcp://127.0.0.1:{PORT}?store={store}", (0, 0), body)
    assert jobs.read("meeting") == [f"0100007F:{PORT:04X}"]
    assert {found.partition(":")[0] for found in living} == {"0100007F"}
    assert f"0100007F:{PORT:04X}" not in living


@pytest.mark.frameworks("torch")
def test_an_address_of_another_host_is_refused_on_rank_0(jobs, hosts):
    (error,) = run(jobs, hosts, TCP, (1,), "\n    report(0, caught(uc.connect, ADDRESS, 0, 2))")
    assert f"cannot listen on {ADDRESSES[0]}" in error["text"]
    assert "0.0.0.0" in error["text"]


@pytest.mark.frameworks("paddle")
def test_paddles_store_refuses_ipv6_on_every_rank(jobs, hosts):
    body = "\n    report(ME, caught(uc.connect, ADDRESS, ME, 2, timeout=5))"
    for found in run(jobs, hosts, f"tcp://[::1]:{PORT}?store=paddle", (0, 0), body):
        assert found["type"] == "UnsupportedError"
        assert "only IPv4" in found["text"]


@pytest.mark.parametrize("missing", [("torch", "paddle"), ("paddle", "torch")])
@pytest.mark.frameworks("mixed")
def test_ranks_with_different_stores_time_out(jobs, hosts, missing):
    body = """
        __import__("torch" if sys.modules.get("torch", True) else "paddle")
        report(f"ready{ME}"), wait_for(f"ready{1 - ME}")
        report(ME, caught(uc.connect, ADDRESS, ME, 2, timeout=2))
    """
    holder, guest = run(jobs, hosts, TCP, (0, 1), body, without=missing.__getitem__)
    assert blame(holder) == ("CommTimeoutError", [1])
    assert blame(guest) == ("CommTimeoutError", [0])
    assert "same kind of store" in guest["text"]


@pytest.mark.frameworks("torch")
def test_a_survivor_on_another_host_takes_in_a_new_rank_0(jobs, hosts):
    body = f"""
        if ME < 2:
            with uc.connect(ADDRESS, ME, 2) as group:
                group.barrier()
                if ME == 0:
                    wait_for("passed"), {KILL}
                report("passed"), report("lost", caught(uc.all_reduce, np.ones(1), group=group))
        wait_for("lost")
        with uc.connect(ADDRESS, ME % 2, 2) as group:
            report(ME, members(group, ME))
    """
    _, *others = start(jobs, hosts, TCP, (0, 1, 0), body)
    for process in others:
        jobs.finish(process)
    assert blame(jobs.read("lost")) == ("PeerLostError", [0])
    assert jobs.read(1) == jobs.read(2) == [2, 1]


@pytest.mark.frameworks("mixed")
def test_the_example_in_which_a_paddle_job_serves_a_torch_jobs_weights(jobs):
    folder, address = EXAMPLES / "weight_sharing", f"--address=local://{secrets.token_hex(8)}"
    trainer = jobs.start(*UNICOMM, "run", "-n", 2, folder / "trainer.py", "--servers=2", address)
    served = jobs.run(*paddle_launch(2), folder / "server.py", address).out
    trained = re.findall(r"version \d answers (.*)", jobs.finish(trainer).out)
    assert len(set(trained)) == 3
    assert float(trained[-1]) == pytest.approx(9, abs=0.1)
    for own, theirs in zip(trained, re.findall(r"version \d answers (.*)", served), strict=True):
        assert [*map(float, theirs.split())] == pytest.approx([float(own)] * 2, abs=1e-5)


def test_the_example_in_which_survivors_take_in_a_replacement(jobs):
    out = jobs.run(sys.executable, EXAMPLES / "replacement" / "train.py").out
    assert out.count("has lost rank 0") == 2
    assert out.count("starts at step 25") == 3
    assert out.count("ends with the weights of an undisturbed run") == 3
