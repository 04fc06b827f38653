"""Everything that a plugin may import. The built-in adapters use nothing else."""

from ._backend import (
    Backend,
    Call,
    Connection,
    Implementation,
    PointerRunner,
    Region,
    Route,
    Runner,
)
from ._framework import Framework, FrameworkLoader, GradientNode, NativeGroup
from ._group import refuse
from ._hooks import NewOp, hookimpl
from ._kernels import MXFP8_BLOCK, Buckets, Cell, Kernels, KernelsLoader
from ._network import Channel, Message, Network, Rendezvous
from ._ops.base import Checked, Node, Op, Site, run
from ._ops.exchange import slices
from ._peers import Peers
from ._spec import Device, DType, Spec, Tensor
from ._tensor_ops import TensorOps
from ._wire import Wire
from ._worker import Worker

__all__ = [
    "MXFP8_BLOCK",
    "Backend",
    "Buckets",
    "Call",
    "Cell",
    "Channel",
    "Checked",
    "Connection",
    "DType",
    "Device",
    "Framework",
    "FrameworkLoader",
    "GradientNode",
    "Implementation",
    "Kernels",
    "KernelsLoader",
    "Message",
    "NativeGroup",
    "Network",
    "NewOp",
    "Node",
    "Op",
    "Peers",
    "PointerRunner",
    "Region",
    "Rendezvous",
    "Route",
    "Runner",
    "Site",
    "Spec",
    "Tensor",
    "TensorOps",
    "Wire",
    "Worker",
    "hookimpl",
    "refuse",
    "run",
    "slices",
]
