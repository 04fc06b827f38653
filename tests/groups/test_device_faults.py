"""A backend's queued work fails, in a way that does not say why."""

import pytest

from jobs import KILL, blame

pytestmark = pytest.mark.cpu_only

# Its all-reduce does nothing, as if the work were only queued.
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
        return [Implementation("all_reduce", "vendor", "queue", build, priority=1000)]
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
