"""A rank closes its group while it still holds messages for other hosts."""

import pytest

from jobs import blame
from test_hosts import hosts, run  # noqa: F401

pytestmark = pytest.mark.cpu_only


@pytest.mark.frameworks("torch")
def test_a_message_that_nobody_will_receive_holds_up_nobody(jobs, hosts):  # noqa: F811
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
