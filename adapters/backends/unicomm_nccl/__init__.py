"""The `nccl` backend: unicomm's own NCCL communicator, on the framework's current stream."""

from __future__ import annotations

from collections.abc import Callable

from _unicomm_shared.gpu.late import late
from _unicomm_shared.gpu.overlap import declines_direct_sends, declines_pieces
from _unicomm_shared.gpu.probe import cuda_problem
from unicomm.plugin import (
    Backend,
    Call,
    Connection,
    Device,
    Implementation,
    Peers,
    hookimpl,
    reraise_interrupt,
)

_NOT_IN_NCCL = ("int16", "uint16")
_OPS = {"op": ("avg", "max", "min", "prod")}


class Nccl(Backend):
    name = "nccl"
    device_type = "cuda"

    def unavailable(self) -> str | None:
        if problem := cuda_problem():
            return problem
        try:
            from nccl.bindings import nccl

            nccl.get_version()
        except ImportError as error:
            reraise_interrupt(error)
            return f"{error}; install unicomm's `cuda` extra"
        except RuntimeError as error:  # the library is missing
            reraise_interrupt(error)
            return str(error).strip().partition("\n")[0]
        return None

    def connect(self, peers: Peers, device: Device) -> Connection:
        from ._communicator import Communicator

        return Communicator(peers, device)


def _declines_reduction(call: Call) -> str | None:
    dtype, op = call.inputs[0].dtype.name, call.params["op"]
    if dtype in _NOT_IN_NCCL:
        return f"NCCL has no {dtype}"
    if "float" in dtype and call.deterministic:
        return "the group is deterministic, and NCCL has its own order of summation"
    if "float" in dtype and op in ("max", "min"):
        return "NCCL does not promise that max and min keep NaN"
    return None


def _declines_slices(call: Call) -> str | None:
    leading = call.inputs[0].shape[: call.params["dim"]]
    if len(set(call.params["sizes"])) > 1 or any(length != 1 for length in leading):
        return "the slices are uneven or strided"
    return "the tensor is quantised" if len(call.inputs) > 1 else None


def _declines_packing(call: Call) -> str | None:
    if not _declines_slices(call):
        return "there is nothing to pack"
    if call.size <= 2:
        return "between two ranks, plain sends carry no more"
    if len(set(call.params["sizes"])) > 1 or not call.inputs[0].numel:
        return "the slices are uneven or empty"
    return _declines_reduction(call) if call.op == "reduce_scatter" else None


def _declines_rooted(call: Call) -> str | None:
    if sum(map(bool, call.params["sizes"])) != 1:
        return "not exactly one rank gets a slice"
    return _declines_reduction(call)


def _implementation(op: str, module: str, declines: Callable[[Call], str | None]) -> Implementation:
    build = late(f"{__package__}.{module}", op)
    return Implementation(op, "nccl", op, build, declines, 50, understands=_OPS)


def _second_choice(op: str, name: str, declines: Callable[[Call], str | None]) -> Implementation:
    build = late(f"{__package__}._{name}", op)
    understands = {**_OPS, "format": ("MXFP8", "FP8")}
    return Implementation(op, "nccl", name, build, declines, 40, understands=understands)


@hookimpl
def unicomm_backends() -> list[Backend]:
    return [Nccl()]


@hookimpl
def unicomm_implementations() -> list[Implementation]:
    declines = {
        "all_reduce": _declines_reduction,
        "all_gather": _declines_slices,
        "reduce_scatter": lambda call: _declines_slices(call) or _declines_reduction(call),
    }
    rooted = late(f"{__package__}._calls", "reduce")
    plain = ("broadcast", "exchange_bytes", "send", "recv")
    return [
        *(_implementation(op, "_calls", test) for op, test in declines.items()),
        *(_implementation(op, "_calls", lambda call: None) for op in plain),
        _implementation("gather_ahead", "_overlap", declines_direct_sends),
        _implementation("scatter_behind", "_overlap", declines_direct_sends),
        _second_choice("gather_ahead", "pieces", declines_pieces),
        _second_choice("scatter_behind", "pieces", declines_pieces),
        _second_choice("all_gather", "packed", _declines_packing),
        _second_choice("reduce_scatter", "packed", _declines_packing),
        Implementation(
            "reduce_scatter", "nccl", "reduce", rooted, _declines_rooted, 40, understands=_OPS
        ),
    ]
