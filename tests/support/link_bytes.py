"""Plans a CUDA call for ranks on a described machine, and counts the bytes on each of its links.

The planner and the backends' choices are the real ones. What each chosen kernel or NCCL call sends
is written down here, as bytes by (sender, receiver). NCCL is taken to use a ring in rank order.
"""

from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from unicomm._planning.planner import Planner
from unicomm._planning.tuning import Table
from unicomm._registry.frameworks import framework_of
from unicomm._registry.plugins import registry
from unicomm.plugin import Connection, Device
from unicomm_cuda._topology import Topology, norm_takes_two_shots

GPU = Device("cuda", 0)


class Machine(NamedTuple):
    size: int
    hosts: int
    missing_link: str | None
    #: The numbers of neighbouring ranks whose traffic with all others shares a link. 1 is a GPU's.
    islands: tuple[int, ...]

    def busiest_links(self, sent):
        """For each kind of link, the most bytes that one carries in one direction."""
        busiest = []
        for width in self.islands:
            links = Counter()
            for (sender, receiver), nbytes in sent.items():
                if sender // width != receiver // width:
                    links["out", sender // width] += nbytes
                    links["in", receiver // width] += nbytes
            busiest.append(max(links.values(), default=0))
        return busiest


def ring(size, nbytes):
    return Counter({(rank, (rank + 1) % size): nbytes for rank in range(size)})


def chain(size, first, nbytes):
    return Counter(
        {((first + hop) % size, (first + hop + 1) % size): nbytes for hop in range(size - 1)}
    )


def all_pairs(size, nbytes):
    return Counter({(a, b): nbytes for a in range(size) for b in range(size) if a != b})


def traffic(label, call):
    """Of all ranks, or None for an implementation that is made of steps."""
    size, params = call.size, call.params
    whole = max(call.inputs[0].nbytes, call.outputs[0].nbytes)
    share = whole // size
    match label, call.op:
        case ("cuda.exchange" | "nccl.exchange_bytes", "exchange" | "exchange_bytes"):
            sent = Counter()
            for route in params["routes"]:
                sent.update({(call.rank, p): part.nbytes for p, part in enumerate(route.send)})
            return sent
        case ("cuda.exchange" | "nccl.packed", _):
            return None
        case ("cuda.all_reduce_rmsnorm", _) if norm_takes_two_shots(call):
            return all_pairs(size, 3 * share)  # a share of bfloat16, and its sum in float32
        case ("cuda.quantized", "all_reduce"):
            return all_pairs(size, 2 * (share // 2 + share // 64))  # bytes and scales, both ways
        case ("cuda.push" | "cuda.one_shot" | "cuda.all_reduce_rmsnorm", _):
            return all_pairs(size, call.inputs[0].nbytes)
        case ("cuda.two_shot" | "cuda.two_shot_push", _):
            return all_pairs(size, 2 * share)
        case ("cuda.reduce_scatter", _):
            unit = whole // sum(params["sizes"])
            return Counter({(a, b): unit * params["sizes"][b] for a, b in all_pairs(size, 1)})
        case ("cuda.helix_merge", _):
            return all_pairs(size, sum(spec.nbytes for spec in call.inputs) // size)
        case ("nccl.all_reduce", _):
            return ring(size, 2 * (size - 1) * share)
        case ("nccl.all_gather" | "nccl.reduce_scatter" | "nccl.pieces", _):
            return ring(size, (size - 1) * share)
        case ("nccl.broadcast", _):
            return chain(size, params["src"], whole)
        case ("nccl.reduce", _):
            return chain(size, int(np.argmax(params["sizes"])) + 1, whole)
        case (_, "gather_ahead" | "scatter_behind"):
            return all_pairs(size, share)
    raise AssertionError(f"the bytes of {label} for {call.op} are not written down")


class CountingPlanner(Planner):
    def __init__(self, machine, rank):
        per_host = machine.size // machine.hosts
        hosts = [peer // per_host * per_host for peer in range(machine.size)]
        peers = SimpleNamespace(rank=rank, size=machine.size, hosts=hosts, wire=None)
        allowed = SimpleNamespace(
            objection=lambda found: None, api_of=lambda found: 2, checks=False
        )
        super().__init__(peers, None, allowed, deterministic=False)
        topology = Topology(has_own_gpus=True, missing_link=machine.missing_link)
        self.connections["cuda"] = Connection(), GPU
        self.connections["cuda"][0].defers_call = topology.leaves_to_nccl
        self.connections["nccl"] = Connection(), GPU
        self.tables["cuda"] = Table("", {})
        self.sent = Counter()

    def kernels(self, call):
        return None

    def runner(self, call):
        chosen, _ = self.choose(call, lambda backend, device: None)
        if chosen is None:
            return registry().portable_form(call.op)(call)
        if (sent := traffic(chosen.label, call)) is None:
            return chosen.build(call, SimpleNamespace(releasing_stream=lambda runner: runner))
        self.sent.update({pair: nbytes for pair, nbytes in sent.items() if pair[0] == call.rank})
        return None


def planned_traffic(machine, op, shapes):
    """`shapes(rank)` gives the call's inputs, outputs and parameters."""
    sent, framework = Counter(), framework_of(np.empty(0))
    for rank in range(machine.size):
        planner = CountingPlanner(machine, rank)
        inputs, outputs, params = shapes(rank)
        planner.call(op, inputs, outputs, {}, framework).step(op, inputs, outputs, **params)
        sent += planner.sent
    return sent
