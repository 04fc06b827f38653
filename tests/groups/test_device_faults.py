"""A backend's queued work fails without saying why, or is wrong without failing."""

import sys

import pytest

from jobs import KILL, blame, needs

pytestmark = pytest.mark.cpu_only

# Its calls do nothing, as if the work were only queued.
QUEUEING = """
    from unicomm import CommError
    from unicomm.plugin import Backend, Connection, Implementation, hookimpl

    symptoms = []

    class Queue(Connection):
        asynchronous = True

        def fault(self):
            return CommError(symptoms[0]) if symptoms else None

    class Vendor(Backend):
        name, device_type = "vendor", "cpu"

        def connect(self, peers, device):
            return Queue()

    @hookimpl
    def unicomm_backends():
        return [Vendor()]

    @hookimpl
    def unicomm_implementations():
        build = lambda call, connection: lambda inputs, outputs: None
        ops = "all_reduce", "exchange_bytes", "send", "recv"
        return [Implementation(op, "vendor", "queue", build, priority=1000) for op in ops]
"""


@pytest.mark.parametrize(
    ("dies", "expected"), [(False, ("CommError", [])), (True, ("PeerLostError", [1]))]
)
def test_the_first_check_raises_and_names_a_death_that_shows_later(jobs, dies, expected):
    body = f"""
        from vendor_plugin import symptoms
        world = uc.init()
        uc.all_reduce(np.ones(3))
        world.barrier()
        if world.rank == 1:
            wait_for("broken" if {dies} else 0)
            {KILL}
        if {dies}:
            uc._health.monitor._ROOT_CAUSE_SECONDS = 60  # on a busy machine, dying takes a while
        symptoms.append("the link broke")
        report("broken")
        report(0, caught(world.check))
    """
    error, _ = jobs.ranks(2, body, killed=[1], PYTHONPATH=jobs.plugin(QUEUEING))
    assert blame(error) == expected
    assert dies or error["text"] == "the link broke"


@pytest.mark.parametrize("across_hosts", [False, needs("torch", True)])
def test_queued_work_that_differs_is_found_afterwards(jobs, hosts, across_hosts):
    body = """
        world = uc.init()
        rank, x = world.rank, np.ones(8, np.float32)
        def attempt(work, seconds=60):
            with world.split(0) as group:
                def work_and_wait():
                    work(group)
                    deadline = time.monotonic() + seconds
                    while time.monotonic() < deadline:
                        group.check(), time.sleep(0.02)
                error = caught(work_and_wait)
                world.barrier()
            return error
        def message(group, length):
            (uc.recv if rank else uc.send)(x[:length], 1 - rank, group=group)
        def uneven(group, expected):
            uc.all_to_all(x[:4], send_sizes=[2, 2], recv_sizes=expected, group=group)
        def many(group):
            for _ in range(1500):
                message(group, 8), uc.all_reduce(x, group=group)
        report(rank, [
            attempt(lambda g: (uneven(g, [2, 2]), many(g)), seconds=1),
            attempt(lambda g: message(g, 8 - 2 * rank)),
            attempt(lambda g: uneven(g, [2 + rank, 2])),
            attempt(lambda g: (message(g, 8 - 2 * rank), many(g))),
            attempt(lambda g: (uc.all_reduce(x.view(np.int32) if rank else x, group=g), many(g))),
        ])
    """
    variables = {"PYTHONPATH": jobs.plugin(QUEUEING), "UNICOMM_BACKENDS": "vendor"}
    script = jobs.script(body)
    processes = [
        jobs.start(
            *(*hosts.on(rank * across_hosts), sys.executable, script),
            **hosts.variables("torch", rank, 2) | variables,
            LOCAL_WORLD_SIZE=2 - across_hosts,
        )
        for rank in range(2)
    ]
    for process in processes:
        jobs.finish(process)
    for right, *wrong in map(jobs.read, range(2)):
        assert right["type"] is None, right
        assert [*map(blame, wrong)] == [("MismatchError", [0, 1])] * 4, wrong
        assert "rank 0 sends float32[8]\n  rank 1 expects float32[6]" in wrong[0]["text"]
        assert "rank 0 sends 8 bytes\n  rank 1 expects 12 bytes" in wrong[1]["text"]
