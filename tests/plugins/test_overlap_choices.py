"""How the GPU backends hide a transfer behind a GEMM, on CPU with stand-ins for CUDA and NCCL."""

import ctypes
import importlib
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
import unicomm_nccl
from _unicomm_shared.gpu.overlap import in_pieces_if_it_pays
from unicomm.plugin import Device, DType, Spec, framework_of
from unicomm_cuda._topology import Topology

pytestmark = pytest.mark.cpu_only

STEPS = "gather_ahead", "scatter_behind"


def step(op, hosts, rows=2048, deterministic=False, **params):
    share = Spec((rows, 8192), DType("bfloat16", 2), Device("cuda"))
    specs = [[share], [share.resized(0, len(hosts) * rows)]]
    inputs, outputs = specs if op == "gather_ahead" else specs[::-1]
    facts = {"size": len(hosts), "hosts": hosts, "deterministic": deterministic}
    return SimpleNamespace(op=op, inputs=inputs, outputs=outputs, params=params, **facts)


def choice(call):
    offered = [found for found in unicomm_nccl.unicomm_implementations() if found.op == call.op]
    offered.sort(key=lambda found: -found.priority)
    return next((found.name for found in offered if found.declines(call) is None), None)


@pytest.mark.parametrize("op", STEPS)
def test_nccl_sends_between_all_pairs_only_where_no_link_is_shared(op):
    two_hosts = [0] * 8 + [8] * 8
    for hosts in ([0, 0], [0, 1], [0, 1, 2, 3]):
        assert choice(step(op, hosts)) == op
    for hosts in (two_hosts, [0] * 8, [0, 1, 1, 1]):
        assert choice(step(op, hosts)) == "pieces"
        assert choice(step(op, hosts, rows=1000)) is None
    exact = choice(step(op, two_hosts, deterministic=True))
    assert exact == ("pieces" if op == "gather_ahead" else op)
    reason = unicomm_nccl.declines_direct_sends(step(op, two_hosts))
    assert "64 shards out of a host, and NCCL's collective at most 15" in reason


def test_the_gemm_is_cut_only_where_the_transfer_costs_more():
    def gemms(topology, columns):
        def gather(inputs, outputs):
            for start in range(0, 8192, 2048):
                inputs[1](slice(start, start + 2048))

        call, made = step("gather_ahead", [0] * 4, columns=columns), []
        in_pieces_if_it_pays(call, gather, topology.bytes_per_second)([None, made.append], [None])
        assert sum(rows.stop - rows.start for rows in made) == 8192
        return len(made)

    one_gpu, nvlink, pcie = Topology(False), Topology(True), Topology(True, "they have none")
    assert [gemms(link, 14336) for link in (one_gpu, nvlink, pcie)] == [1, 1, 4]
    assert [gemms(link, 7168) for link in (one_gpu, nvlink, pcie)] == [1, 4, 4]
    assert gemms(one_gpu, 1024) == 4


class Streams:
    """Runs work as late as its waits allow, so that a missing wait gives a wrong result."""

    def __init__(self):
        self.queues, self.done = {"main": [], "side": []}, {"main": 0, "side": 0}

    def put(self, stream, work):
        self.queues[stream].append(work)

    def mark(self, stream):
        end = len(self.queues[stream])
        return SimpleNamespace(hold=lambda other: self.put(other, lambda: self.run(stream, end)))

    def run(self, stream, end):
        while self.done[stream] < end:
            self.done[stream] += 1
            self.queues[stream][self.done[stream] - 1]()


def nccl_pieces(streams, group):
    """The module, on those streams and with the group's collectives for NCCL's."""

    def view(address, count, dtype):
        nbytes = count * np.dtype(dtype).itemsize
        return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), dtype)

    def all_gather(source, target, count, dtype, comm, stream):
        x, out = view(source, count, "u1"), view(target, count * group.size, "u1")
        streams.put(stream, lambda: uc.all_gather(x, out=out, group=group))

    def reduce_scatter(source, target, count, dtype, op, comm, stream):
        x, out = view(source, count * group.size, "f4"), view(target, count, "f4")
        streams.put(stream, lambda: uc.reduce_scatter(x, out=out, group=group))

    def copy(target, source, nbytes, stream):
        streams.put(stream, lambda: ctypes.memmove(target, source, nbytes))

    nccl = mock.MagicMock(all_gather=all_gather, reduce_scatter=reduce_scatter)
    stand_ins = {
        "nccl.bindings": SimpleNamespace(nccl=nccl),
        "_unicomm_shared.gpu.driver": SimpleNamespace(copy=copy),
        "_unicomm_shared.gpu.streams": SimpleNamespace(Mark=streams.mark),
        "unicomm_nccl._communicator": SimpleNamespace(Communicator=None),
    }
    with mock.patch.dict(sys.modules, stand_ins):
        sys.modules.pop("unicomm_nccl._pieces", None)
        return importlib.import_module("unicomm_nccl._pieces")


@pytest.mark.sizes(3)
@pytest.mark.frameworks("numpy")
def test_nccls_collectives_in_pieces(me):
    streams, kept = Streams(), []
    pieces = nccl_pieces(streams, me.group)
    communicator = SimpleNamespace(
        stream_getter=lambda call: lambda: "main",
        side_streams=["side"],
        gpu=nullcontext(),
        comm=None,
        queue=lambda function, stream, results: function(),
    )
    numpy = framework_of(np.empty(0))
    # Work runs after the runner has returned, as on a device, where freed memory stays mapped.
    framework = SimpleNamespace(
        pointer=numpy.pointer, empty=lambda spec: kept.append(numpy.empty(spec)) or kept[-1]
    )

    def run(op, source, target, result, operand):
        def multiply(rows):
            streams.put("main", lambda: np.add(result[rows], operand[rows], out=result[rows]))

        specs = {"inputs": [numpy.spec(source)], "outputs": [numpy.spec(target)]}
        call = SimpleNamespace(framework=framework, rank=me.rank, size=me.size, **specs)
        getattr(pieces, op)(call, communicator)([source, multiply], [target])
        streams.run("main", len(streams.queues["main"]))

    for rows in (1024, 1030, 4500):
        shards = me.each([rows, 3])
        gathered, product = np.zeros((2, me.size * rows, 3), np.float32)
        run("gather_ahead", shards[me.rank], gathered, product, gathered)
        for found in (gathered, product):
            me.assert_same(found, np.concatenate(shards))
        terms, out = me.each([me.size * rows, 3]), np.zeros((rows, 3), np.float32)
        product[:] = 0
        run("scatter_behind", product, out, product, terms[me.rank])
        me.assert_close(out, np.split(sum(terms), me.size)[me.rank])


def test_explain_says_why_nothing_is_hidden(jobs):
    plugin = """
        from unicomm.plugin import Implementation, hookimpl

        @hookimpl
        def unicomm_implementations():
            return [Implementation("gather_ahead", "shm", "ring", print, lambda call: "too slow")]
    """
    body = 'report(0, str(uc.explain("all_gather_matmul", np.ones((2, 2)), np.ones((2, 2)))))'
    (text,) = jobs.ranks(1, body, PYTHONPATH=jobs.plugin(plugin))
    assert "  without gather_ahead\n    not shm.ring: too slow\n  all_gather:" in text
