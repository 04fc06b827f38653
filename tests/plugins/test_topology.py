"""Which calls `cuda` leaves to NCCL, on described machines with a stand-in for NVML."""

import inspect
import sys
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest

import unicomm as uc
from unicomm.plugin import Connection, Device, DType, Spec
from unicomm_cuda._topology import agree_on_topology, describe_links
from vendor_source import VENDOR

pytestmark = pytest.mark.cpu_only

MACHINES = {
    "NVSwitch": lambda a, b: True,
    "bridged pairs": lambda a, b: a // 2 == b // 2,
    "PCIe": lambda a, b: False,
}


class NvmlError(Exception):
    pass


def nvml_of(machine):
    def by_uuid(text):
        assert text.startswith("GPU-")
        return uuid.UUID(text[4:]).int

    def start():
        if machine not in MACHINES:
            raise NvmlError("Driver Not Loaded")

    return SimpleNamespace(
        NVMLError=NvmlError,
        NVML_P2P_CAPS_INDEX_NVLINK=2,
        NVML_P2P_STATUS_OK=0,
        nvmlInit=start,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetHandleByUUID=by_uuid,
        nvmlDeviceGetP2PStatus=lambda a, b, kind: 0 if kind == 2 and MACHINES[machine](a, b) else 5,
    )


def topology_on(me, machine, gpu=None, **variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "pynvml", nvml_of(machine))
        for name, value in variables.items():
            patch.setenv(name, value)
        own = uuid.UUID(int=me.rank if gpu is None else gpu).hex
        return agree_on_topology(me.group._owner.planner.peers, own)


def reason(topology, size, op, kib, /, deterministic=False, **params):
    x = Spec((kib << 10,), DType("uint8", 1), Device("cuda", 0))
    call = SimpleNamespace(
        op=op, size=size, inputs=[x], outputs=[x], params=params, deterministic=deterministic
    )
    return topology.leaves_to_nccl(call)


@pytest.mark.sizes(2, 4)
@pytest.mark.frameworks("numpy")
def test_above_two_ranks_every_pair_needs_nvlink(me):
    for machine, cause in (
        ("NVSwitch", None),
        ("bridged pairs", "ranks 0 and 2 have none"),
        ("PCIe", "ranks 0 and 1 have none"),
        ("no driver", "rank 0 cannot tell: NVML reports Driver Not Loaded"),
    ):
        topology = topology_on(me, machine)
        for op in ("all_reduce", "exchange", "dispatch_rows"):
            found = reason(topology, me.size, op, 4, deterministic=True)
            assert found.endswith(cause) if cause and me.size > 2 else found is None
    assert reason(topology_on(me, "PCIe", gpu=0), me.size, "all_reduce", 1 << 20) is None


@pytest.mark.sizes(2, 4)
@pytest.mark.frameworks("numpy")
def test_large_plain_collectives_go_to_nccl(me):
    topology = topology_on(me, "NVSwitch")

    def goes(op, kib, sizes=(1, 1), **params):
        return reason(topology, me.size, op, kib, sizes=sizes, **params) is not None

    for op in ("all_reduce", "reduce_scatter", "all_gather", "broadcast"):
        assert goes(op, 8193)
        assert not goes(op, 256)
        assert not goes(op, 8193, deterministic=True)
    assert not goes("all_reduce", 8192)
    assert goes("broadcast", 257) == (me.size > 2)
    assert goes("reduce_scatter", 257, sizes=[0, 9]) == (me.size > 2)
    assert not goes("all_gather", 8193, sizes=[1, 2], dim=0)
    assert not goes("exchange", 8193)


@pytest.mark.sizes(2)
@pytest.mark.frameworks("numpy")
def test_one_ranks_ban_on_p2p_holds_for_all(me):
    for name, value in (("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "loc")):
        with pytest.raises(uc.UnsupportedError, match=rf"{name} .*\(rank 1\)"):
            topology_on(me, "NVSwitch", **({name: value} if me.rank else {}))
    assert topology_on(me, "NVSwitch", NCCL_P2P_DISABLE="0").has_own_gpus


def test_the_links_are_described(monkeypatch):
    texts = []
    for machine in (*MACHINES, "no driver"):
        monkeypatch.setitem(sys.modules, "pynvml", nvml_of(machine))
        texts.append(describe_links())
    assert texts == ["all pairs", "0-1 2-3", "none", "unknown: NVML reports Driver Not Loaded"]


def test_a_connection_defers_only_where_another_backend_can_carry_the_bytes(jobs):
    plugin = f"""{VENDOR}
    class Slow(Connection):
        def defers_call(self, call):
            return "its links are slow" if call.inputs[0].numel > 1 else None

    Vendor.connect = lambda self, peers, device: Slow()

    class Carrier(Backend):
        name, device_type = "carrier", "cpu"

        def connect(self, peers, device):
            return Connection()

    @hookimpl
    def unicomm_backends():
        return [Vendor(), Carrier()]

    @hookimpl
    def unicomm_implementations():
        return [
            Implementation("all_reduce", "vendor", "fill", build, priority=1000),
            Implementation("exchange_bytes", "carrier", "bytes", build),
        ]
    """
    body = """
        world, small, large = uc.init(), np.ones(1), np.ones(2)
        firsts = [uc.all_reduce(x)[0] for x in (small, large)]
        why = uc.explain("all_reduce", large).declined["vendor.fill"]
        world.configure(backends="vendor")
        report(0, [*firsts, why, uc.all_reduce(large)[0]])
    """
    assert jobs.ranks(1, body, PYTHONPATH=jobs.plugin(plugin)) == [
        [-1, 1, "its links are slow", -1]
    ]


@pytest.mark.sizes(3)
def test_peers_are_not_mapped_until_a_call_needs_them(me):
    from unicomm_cuda._unmapped import Unmapped, build_on_arena

    assert topology_on(me, "NVSwitch").leaves_all_to_nccl(me.size) is None
    map_peers, build = mock.Mock(), mock.Mock()
    connection = Unmapped(topology_on(me, "PCIe").leaves_all_to_nccl(me.size), map_peers)
    assert "needs NVLink between all pairs" in connection.defers_call(None)
    connection.synchronize()
    assert connection.fault() is None
    map_peers.assert_not_called()
    for _ in range(2):
        build_on_arena(build, "a call", connection)
        build.assert_called_with("a call", map_peers.return_value)
    connection.close()
    assert map_peers.mock_calls == [mock.call(), mock.call().close()]


def test_peers_that_were_mapped_late_get_all_that_a_connection_is_asked():
    from unicomm_cuda._unmapped import Unmapped

    arena = mock.create_autospec(Connection, instance=True)
    connection = Unmapped("a reason", lambda: arena)
    connection.arena()
    for name, method in inspect.getmembers(arena, callable):
        if not name.startswith(("_", "defers")) and name in vars(Connection):
            arguments = range(len(inspect.signature(method).parameters))
            getattr(connection, name)(*arguments)
            method.assert_called_once_with(*arguments)
    assert arena.copy_waits.called


@pytest.mark.parametrize(("version", "is_old"), [(11080, True), (12030, True), (12040, False)])
def test_an_old_driver_leaves_the_calls_to_nccl(monkeypatch, version, is_old):
    import unicomm_cuda

    monkeypatch.setattr(unicomm_cuda, "cuda_problem", lambda: None)
    monkeypatch.setattr(unicomm_cuda, "_no_gpu_has_kernels", lambda: None)
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, version))
    assert ("a driver for CUDA 12.4" in str(unicomm_cuda.Cuda().unavailable())) == is_old
