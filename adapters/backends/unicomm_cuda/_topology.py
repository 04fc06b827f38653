"""How a group's GPUs are joined, and which calls NCCL therefore runs better.

No link has been timed. The rules follow from the bytes that each link would carry.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unicomm.plugin import Call, Peers, reraise_interrupt

#: Two-shot sends a ring's bytes, but NCCL can add inside the switch, and keeps more in flight.
_LARGE_BYTES = 8 << 20
#: Our root's link carries a copy for each peer, where NCCL relays one. Up to here, hops cost more.
_SMALL_ROOTED_BYTES = 256 << 10
#: About what hiding a transfer behind a GEMM costs the host: once, and for each peer.
_HIDING_SECONDS, _HIDING_SECONDS_A_PEER = 60e-6, 12e-6
#: NVLink moves this in about the time of one more barrier.
_LATENCY_BOUND_BYTES = 2 << 20


def norm_takes_two_shots(call: Call) -> bool:
    """Those move the input and then its wider sum. From 4 ranks on, every peer's input is more."""
    return call.size >= 4 and (call.size - 1) * call.inputs[0].nbytes > _LATENCY_BOUND_BYTES


@dataclass(frozen=True)
class Topology:
    """The same on every rank."""

    #: Ranks that share a GPU are for tests, and NCCL would send their bytes through the host.
    has_own_gpus: bool
    #: Why some pair cannot be taken to have NVLink.
    missing_link: str | None = None

    @property
    def bytes_per_second(self) -> float:
        """What copy engines move between H100s over PCIe 5, or NVLink. The second is a guess."""
        return 50e9 if self.missing_link else 370e9

    def is_worth_hiding(self, peers: int, bytes_a_peer: int) -> bool:
        """Behind a GEMM. On a shared GPU, the other ranks' GEMMs already fill a transfer's time."""
        cost = _HIDING_SECONDS + peers * _HIDING_SECONDS_A_PEER
        return self.has_own_gpus and peers * bytes_a_peer >= cost * self.bytes_per_second

    def leaves_all_to_nccl(self, ranks: int) -> str | None:
        """Our kernels use all pairs at once. A ring crosses the slow links between sockets less.

        On 8 GPUs over two sockets, we would send 4 times an all-reduce's bytes across, a ring 1.75.
        """
        if self.has_own_gpus and self.missing_link and ranks > 2:
            return f"above 2 ranks it needs NVLink between all pairs, and {self.missing_link}"
        return None

    def leaves_to_nccl(self, call: Call) -> str | None:
        if not self.has_own_gpus or call.size == 1:
            return None
        if reason := self.leaves_all_to_nccl(call.size):
            return reason
        if call.params.get("quant"):  # NCCL cannot add these, so it would carry the same bytes
            return None
        if call.deterministic or call.params.get("op", "sum") not in ("sum", "avg"):
            return None
        if _has_a_root(call) and call.size > 2:
            limit = _SMALL_ROOTED_BYTES
        elif _has_a_root(call) or _has_even_runs(call):
            limit = _LARGE_BYTES
        else:
            return None
        if max(call.inputs[0].nbytes, call.outputs[0].nbytes) > limit:
            return f"between GPUs, NCCL is expected to be faster above {limit} bytes"
        return None


def _has_a_root(call: Call) -> bool:
    is_reduce = call.op == "reduce_scatter" and sum(map(bool, call.params["sizes"])) == 1
    return is_reduce or call.op == "broadcast"


def _has_even_runs(call: Call) -> bool:
    """Whether NCCL can take the tensors as they are."""
    if call.op not in ("all_reduce", "reduce_scatter", "all_gather"):
        return False
    leading = call.inputs[0].shape[: call.params.get("dim", 0)]
    return len(set(call.params.get("sizes", ()))) <= 1 and all(length == 1 for length in leading)


def agree_on_topology(peers: Peers, own_uuid: str) -> Topology:
    """Collective. Raises UnsupportedError if the user has forbidden access between GPUs."""
    uuids = peers.gather(own_uuid)
    if len(set(uuids)) < peers.size or peers.size == 1:
        return Topology(has_own_gpus=False)
    peers.agree(_p2p_ban())
    missing = peers.gather(_missing_link(peers, uuids))
    return Topology(True, next(filter(None, missing), None))


def _p2p_ban() -> str | None:
    """People set these where P2P hangs or corrupts data, so not even the self-test may run."""
    if os.environ.get("NCCL_P2P_DISABLE", "").strip() not in ("", "0"):
        return "NCCL_P2P_DISABLE is set"
    if os.environ.get("NCCL_P2P_LEVEL", "").strip().upper() in ("LOC", "0"):
        return "NCCL_P2P_LEVEL forbids access between GPUs"
    return None


def _missing_link(peers: Peers, uuids: Sequence[str]) -> str | None:
    """Each rank answers for its own GPU."""
    name = peers.names[peers.rank]
    try:
        with _nvml() as nvml:
            gpus = [nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(each)}") for each in uuids]
            for peer, gpu in enumerate(gpus):
                if peer != peers.rank and not _has_nvlink(nvml, gpus[peers.rank], gpu):
                    return f"ranks {name} and {peers.names[peer]} have none"
    except _NvmlError as error:
        reraise_interrupt(error)
        return f"rank {name} cannot tell: {error}"
    return None


def describe_links() -> str:
    """For all GPUs of the machine, by the numbers that nvidia-smi gives them."""
    try:
        with _nvml() as nvml:
            gpus = [*map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))]
            pairs = [*itertools.combinations(range(len(gpus)), 2)]
            linked = [(a, b) for a, b in pairs if _has_nvlink(nvml, gpus[a], gpus[b])]
    except _NvmlError as error:
        reraise_interrupt(error)
        return f"unknown: {error}"
    if not linked:
        return "none"
    return "all pairs" if linked == pairs else " ".join(f"{a}-{b}" for a, b in linked)


def _has_nvlink(nvml: Any, gpu: Any, other: Any) -> bool:
    status = nvml.nvmlDeviceGetP2PStatus(gpu, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
    return bool(status == nvml.NVML_P2P_STATUS_OK)


class _NvmlError(Exception):
    pass


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError as error:
        raise _NvmlError(f"{error}; install unicomm's `cuda` extra") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise _NvmlError(f"NVML reports {error}") from None
