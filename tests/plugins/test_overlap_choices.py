"""How the GPU backends hide a transfer behind a GEMM, on CPU with stand-ins for CUDA and NCCL."""

import ctypes
import importlib
import itertools
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
import unicomm_nccl
from _unicomm_shared.gpu.cuts import cut
from unicomm.plugin import Device, DType, Spec, framework_of
from unicomm_cuda._topology import Topology

pytestmark = pytest.mark.cpu_only

STEPS = "gather_ahead", "scatter_behind"


def step(op, hosts, rows=2048, width=8192, deterministic=False, **params):
    share = Spec((rows, width), DType("bfloat16", 2), Device("cuda"))
    specs = [[share], [share.resized(0, len(hosts) * rows)]]
    inputs, outputs = specs if op == "gather_ahead" else specs[::-1]
    facts = {"size": len(hosts), "hosts": hosts, "deterministic": deterministic, "rank": 0}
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
    narrow = [choice(step(op, hosts, width=2048)) for hosts in (two_hosts, [0] * 8)]
    assert narrow == [None, "pieces"]
    exact = choice(step(op, two_hosts, deterministic=True))
    assert exact == ("pieces" if op == "gather_ahead" else op)
    reason = unicomm_nccl.declines_direct_sends(step(op, two_hosts))
    assert "64 shards out of a host, and NCCL's collective at most 15" in reason


def test_a_transfer_is_hidden_only_where_it_is_long():
    one_gpu, nvlink, pcie = Topology(False), Topology(True), Topology(True, "they have none")
    for mebibytes, expected in ((4, [pcie]), (512, [nvlink, pcie])):
        links = one_gpu, nvlink, pcie
        assert [link for link in links if link.is_worth_hiding(3, mebibytes << 20)] == expected


def test_the_gemm_is_cut_only_where_the_transfer_costs_more():
    def gemm_rows(bytes_per_second, columns):
        pieces = cut(step("gather_ahead", [0] * 4, columns=columns), range(2048), bytes_per_second)
        return [rows.stop - rows.start for piece in pieces for rows in piece.gemms]

    assert gemm_rows(1e14, 14336) == gemm_rows(40e9, 8) == [8192]
    assert len(gemm_rows(370e9, 14336)) == 2
    *_, second_last, last = gemm_rows(40e9, 7168)
    assert last == 256 < second_last  # nothing can hide the last


class Streams:
    """Runs work as late as its waits allow, so that a missing wait gives a wrong result."""

    def __init__(self):
        self.queues, self.done = defaultdict(list), Counter()

    def put(self, stream, work):
        self.queues[stream].append(work)

    def copy(self, target, source, nbytes, stream):
        self.put(stream, lambda: ctypes.memmove(target, source, nbytes))

    def mark(self, stream):
        end = len(self.queues[stream])
        return SimpleNamespace(hold=lambda other: self.put(other, lambda: self.run(stream, end)))

    def run(self, stream, end):
        while self.done[stream] < end:
            self.done[stream] += 1
            self.queues[stream][self.done[stream] - 1]()


def view(address, count, dtype):
    nbytes = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), dtype)


def imported(module, stand_ins):
    with mock.patch.dict(sys.modules, stand_ins):
        sys.modules.pop(module, None)
        return importlib.import_module(module)


def cuda_schedule(streams, size, area_bytes):
    """The module, for ranks whose main streams are named by their numbers."""
    barriers = defaultdict(list)

    def barrier(function, rank):
        number = len(barriers[rank])
        barriers[rank].append(len(streams.queues[rank]))
        streams.put(rank, lambda: [streams.run(p, barriers[p][number]) for p in range(size)])

    class AddTerms:
        def __init__(self, gpu, blocks, threads, words):
            self.words = words

        def __call__(self, function, stream):
            *addresses, out, count = self.words
            terms = [view(address, count, "f4") for address in addresses[:size]]
            streams.put(stream, lambda: np.copyto(view(out, count, "f4"), sum(terms)))

    stand_ins = {
        "cuda.bindings": mock.MagicMock(),
        "_unicomm_shared.gpu.driver": mock.MagicMock(copy=streams.copy),
        "unicomm_cuda._arena": mock.MagicMock(padded=lambda words: [*words, *[0] * (8 - size)]),
        "unicomm_cuda._launch": mock.MagicMock(
            Launch=AddTerms, PeerLaunch=lambda *_, **__: barrier
        ),
    }
    module = imported("unicomm_cuda._overlap", stand_ins)
    module.OVERLAP_BYTES = area_bytes
    module._joiner = lambda arena: lambda stream, other: streams.mark(other).hold(stream)
    return module


@pytest.mark.frameworks("numpy")
@pytest.mark.parametrize("area_bytes", [1 << 20, 8000], ids=["one round", "several"])
@pytest.mark.parametrize(("size", "rows"), [(2, 2048), (3, 1030), (8, 600)])
def test_the_copy_engines_schedule(size, rows, area_bytes):
    """Each rank makes four calls in a row, and each in turn is the one that runs ahead."""
    streams, numpy, rng = Streams(), framework_of(np.empty(0)), np.random.default_rng(0)
    schedule = cuda_schedule(streams, size, area_bytes)
    areas = np.zeros((size, area_bytes), np.uint8)

    def queue(op, rank, source, target, result, operand):
        def multiply(rows):
            streams.put(rank, lambda: np.add(result[rows], operand[rows], out=result[rows]))

        arena = mock.MagicMock(side_stream=("side", rank))
        arena.stream_getter.return_value = lambda: rank
        arena.overlap_areas.return_value = [area.ctypes.data for area in areas]
        arena.topology.bytes_per_second = 1e7
        params = dict.fromkeys(["columns", "inner"], 10 ** (4 + rank % 3))  # so that cuts differ
        specs = {"inputs": [numpy.spec(source)], "outputs": [numpy.spec(target)]}
        call = SimpleNamespace(op=op, framework=numpy, rank=rank, size=size, params=params, **specs)
        getattr(schedule, op)(call, arena)([source, multiply], [target])

    for leader in (0, size - 1):
        data = rng.integers(-9, 9, (4, size, size * rows, 3)).astype(np.float32)
        wholes, products, shares = (
            np.zeros_like(data),
            np.zeros_like(data),
            data[:, :, :rows].copy(),
        )
        for rank, turn in itertools.product(range(size), range(4)):
            whole, product, share = wholes[turn, rank], products[turn, rank], shares[turn, rank]
            if turn < 2:
                queue("gather_ahead", rank, share, whole, product, whole)
            else:
                queue("scatter_behind", rank, product, share, product, data[turn, rank])
        for rank in (leader, *range(size)):
            streams.run(rank, len(streams.queues[rank]))
        gathered = data[:2, :, :rows].reshape(2, 1, -1, 3)
        assert (wholes[:2] == gathered).all()
        assert (products[:2] == gathered).all()
        assert (shares[2:] == data[2:].sum(1).reshape(shares[2:].shape)).all()


def nccl_pieces(streams, group):
    """The module, on those streams and with the group's collectives for NCCL's."""

    def all_gather(source, target, count, dtype, comm, stream):
        x, out = view(source, count, "u1"), view(target, count * group.size, "u1")
        streams.put(stream, lambda: uc.all_gather(x, out=out, group=group))

    def reduce_scatter(source, target, count, dtype, op, comm, stream):
        x, out = view(source, count * group.size, "f4"), view(target, count, "f4")
        streams.put(stream, lambda: uc.reduce_scatter(x, out=out, group=group))

    nccl = mock.MagicMock(all_gather=all_gather, reduce_scatter=reduce_scatter)
    stand_ins = {
        "nccl.bindings": SimpleNamespace(nccl=nccl),
        "_unicomm_shared.gpu.driver": SimpleNamespace(copy=streams.copy),
        "_unicomm_shared.gpu.streams": SimpleNamespace(Mark=streams.mark),
        "unicomm_nccl._communicator": SimpleNamespace(Communicator=None),
    }
    return imported("unicomm_nccl._pieces", stand_ins)


@pytest.mark.sizes(3)
@pytest.mark.frameworks("numpy")
def test_nccls_collectives_in_pieces(me):
    streams, kept = Streams(), []
    pieces = nccl_pieces(streams, me.group)
    communicator = SimpleNamespace(
        stream_getter=lambda call: lambda: "main",
        side_stream="side",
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
        call = SimpleNamespace(framework=framework, rank=me.rank, size=me.size, hosts=[0], **specs)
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
