"""Everything that a plugin may import. The built-in adapters use nothing else."""

from ._call.node import Node
from ._call.run import run
from ._contracts.backend import (
    ANY,
    Backend,
    Call,
    Connection,
    Implementation,
    PointerRunner,
    Region,
    Route,
    Runner,
)
from ._contracts.compiler import Compiler, Operators
from ._contracts.framework import Framework, FrameworkLoader, GradientNode, NativeGroup
from ._contracts.hooks import NewOp, hookimpl
from ._contracts.kernels import (
    ACTIVATIONS,
    FP8_BLOCK,
    MXFP8_BLOCK,
    Buckets,
    Cell,
    Kernels,
    KernelsLoader,
)
from ._contracts.memory import MemoryPool, PoolSegment
from ._contracts.network import Channel, Message, Network, Rendezvous
from ._contracts.op import Checked, Op, Site
from ._contracts.overlap import Streams, ThreadState
from ._contracts.params import Param
from ._contracts.spec import Device, DType, Spec, Tensor, widened
from ._contracts.tensor_ops import TensorOps
from ._groups.wrapping import (
    await_ranks,
    close_at_exit,
    compares_messages,
    device_waits,
    lost_senders,
    refuse,
    sibling,
    together,
)
from ._ops.cross_entropy import divided_cross_entropy
from ._ops.exchange import slices
from ._ops.moe.batched import moe_combine_batched, moe_dispatch_batched
from ._ops.moe.ids import REPEATED_ID
from ._ops.moe.lookups import moe_return_weights, moe_sent_ids, moe_tokens_by_source
from ._ops.moe.routes_deferred import DeferredRoutes
from ._queue.operands import must_run_at_once
from ._queue.queue import enqueue
from ._queue.side_stream import SideStream
from ._queue.work import Promise, Work
from ._registry.fallback_kernels import FrameworkKernels
from ._registry.frameworks import framework_of
from ._system.clock import awake_seconds, wait_until
from ._system.interrupts import is_interrupt, is_unwinding, reraise_interrupt
from ._system.outcome import Outcome
from ._system.settings import env_choice, env_flag, env_list
from ._system.worker import Worker
from ._transport.peers import Peers
from ._transport.wire import Wire

__all__ = [
    "ACTIVATIONS",
    "ANY",
    "FP8_BLOCK",
    "MXFP8_BLOCK",
    "REPEATED_ID",
    "Backend",
    "Buckets",
    "Call",
    "Cell",
    "Channel",
    "Checked",
    "Compiler",
    "Connection",
    "DType",
    "DeferredRoutes",
    "Device",
    "Framework",
    "FrameworkKernels",
    "FrameworkLoader",
    "GradientNode",
    "Implementation",
    "Kernels",
    "KernelsLoader",
    "MemoryPool",
    "Message",
    "NativeGroup",
    "Network",
    "NewOp",
    "Node",
    "Op",
    "Operators",
    "Outcome",
    "Param",
    "Peers",
    "PointerRunner",
    "PoolSegment",
    "Promise",
    "Region",
    "Rendezvous",
    "Route",
    "Runner",
    "SideStream",
    "Site",
    "Spec",
    "Streams",
    "Tensor",
    "TensorOps",
    "ThreadState",
    "Wire",
    "Work",
    "Worker",
    "await_ranks",
    "awake_seconds",
    "close_at_exit",
    "compares_messages",
    "device_waits",
    "divided_cross_entropy",
    "enqueue",
    "env_choice",
    "env_flag",
    "env_list",
    "framework_of",
    "hookimpl",
    "is_interrupt",
    "is_unwinding",
    "lost_senders",
    "moe_combine_batched",
    "moe_dispatch_batched",
    "moe_return_weights",
    "moe_sent_ids",
    "moe_tokens_by_source",
    "must_run_at_once",
    "refuse",
    "reraise_interrupt",
    "run",
    "sibling",
    "slices",
    "together",
    "wait_until",
    "widened",
]
