"""Public functions and classes pickle by their public names, so that their files may move.

Releases 0.1 and 0.2 stored private paths. Those go on leading to the same things.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from types import ModuleType

#: By module within unicomm: the names that stored pickles look for there. No release adds to it.
_STORED = {
    # 0.1
    "_backend": "Backend Call Connection Implementation PointerRunner Region Route",
    "_explain": "Explanation explain",
    "_framework": "Framework FrameworkLoader GradientNode NativeGroup",
    "_group": "Group refuse",
    "_hooks": "NewOp",
    "_join": "adopt init",
    "_kernels": "Buckets Cell Kernels KernelsLoader",
    "_network": "Channel Network Rendezvous",
    "_ops.attention": "helix_all_to_all helix_merge swap_batch_vocab",
    "_ops.base": "Checked Node Op Site run",
    "_ops.collectives": "all_gather all_reduce broadcast reduce_scatter",
    "_ops.exchange": "slices",
    "_ops.matmul": "all_gather_matmul matmul_reduce_scatter",
    "_ops.memory": "shared_like",
    "_ops.messages": "recv send",
    "_ops.moe": "Dispatched moe_combine moe_dispatch",
    "_ops.mxfp8": "MXFP8 mxfp8_dequantize mxfp8_quantize",
    "_ops.norm": "all_reduce_rmsnorm",
    "_ops.transpose": "all_to_all",
    "_peers": "Peers",
    "_spec": "DType Device Spec",
    "_tensor_ops": "TensorOps",
    "_wire": "Wire",
    "_worker": "Worker",
    # 0.2
    "_contracts.backend": "Backend Call Connection Implementation PointerRunner Region Route",
    "_contracts.compiler": "Compiler Operators",
    "_contracts.framework": "Framework FrameworkLoader GradientNode NativeGroup",
    "_contracts.hooks": "NewOp",
    "_contracts.kernels": "Buckets Cell Kernels KernelsLoader",
    "_contracts.network": "Channel Network Rendezvous",
    "_contracts.op": "Checked Op Site",
    "_contracts.overlap": "Streams ThreadState",
    "_contracts.params": "Param",
    "_contracts.spec": "DType Device Spec",
    "_contracts.tensor_ops": "TensorOps",
    "_engine.node": "Node",
    "_engine.run": "run",
    "_engine.watching": "must_run_at_once",
    "_groups.connecting": "connect",
    "_groups.group": "Group",
    "_groups.resolving": "adopt",
    "_groups.work": "Work",
    "_groups.world": "init",
    "_groups.wrapping": "compares_messages enqueue refuse sibling together",
    "_ops.all_to_all": "all_to_all",
    "_ops.decode": "helix_all_to_all helix_merge swap_batch_vocab",
    "_ops.formats.fp8": "fp8_dequantize fp8_quantize",
    "_ops.formats.mxfp8": "mxfp8_dequantize mxfp8_quantize",
    "_ops.matmul.ops": "all_gather_matmul matmul_reduce_scatter",
    "_ops.moe.batched": "moe_combine_batched moe_dispatch_batched",
    "_ops.moe.lookups": "moe_return_weights moe_sent_ids moe_tokens_by_source",
    "_ops.moe.ops": "moe_combine moe_dispatch moe_redispatch",
    "_ops.moe.routes_deferred": "DeferredRoutes",
    "_ops.rmsnorm": "all_reduce_rmsnorm",
    "_ops.send_recv": "recv send",
    "_ops.shared_like": "shared_like",
    "_ops.start": "start",
    "_registry.fallback_kernels": "FrameworkKernels",
    "_registry.frameworks": "framework_of",
    "_system.clock": "awake_seconds",
    "_system.interrupts": "reraise_interrupt",
    "_system.outcome": "Outcome",
    "_system.settings": "env_choice env_flag env_list",
    "_system.worker": "Worker",
    "_transport.peers": "Peers",
    "_transport.wire": "Wire",
}


def publish(*modules: ModuleType) -> None:
    """Gives the things in each module's `__all__` their public names, and their stored ones."""
    public = {}
    for module in modules:
        for name in module.__all__:
            value = public[name] = getattr(module, name)
            is_named = inspect.isclass(value) or inspect.isfunction(value)
            if is_named and value.__module__.startswith("unicomm._"):
                value.__module__ = module.__name__
    for path, names in _STORED.items():
        holder = _module_or_stand_in(f"unicomm.{path}")
        for name in names.split():
            vars(holder).setdefault(name, public[name])


def _module_or_stand_in(path: str) -> ModuleType:
    if path not in sys.modules:
        _module_or_stand_in(path.rpartition(".")[0])
        try:
            importlib.import_module(path)
        except ModuleNotFoundError:
            sys.modules[path] = ModuleType(path)
    return sys.modules[path]
