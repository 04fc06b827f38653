"""The private names of Paddle that unicomm replaces or watches. `install` checks them all."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import paddle

from unicomm import UnsupportedError

#: The series whose Python side has been read for all that it asks of a process group.
KNOWN_SERIES = "3.3"


class Name:
    def __init__(self, module: str, path: str, parameters: str = "", exists: bool = True) -> None:
        """`parameters` are a function's first. Without `exists`, only some builds have the name."""
        self._module, self._path = f"paddle.{module}", path
        self.name = path.rpartition(".")[2]
        self._parameters, self._exists = parameters.split(), exists
        _NAMES.append(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    @functools.cached_property
    def original(self) -> Any:
        """Paddle's own value, even after `replace`."""
        return getattr(*self._home()) if self._exists else getattr(*self._home(), None)

    @property
    def current(self) -> Any:
        return getattr(*self._home())

    def replace(self, value: Any) -> None:
        self.original  # noqa: B018
        setattr(*self._home(), value)

    def supply(self, value: Any) -> None:
        """Only if this build lacks it."""
        if self.original is None:
            self.replace(value)

    def problem(self) -> str | None:
        try:
            value = self.original
        except (ImportError, AttributeError):
            return f"{self._module}.{self._path} is missing"
        if self._parameters:
            found = [*inspect.signature(value).parameters][: len(self._parameters)]
            if found != self._parameters:
                return f"{self._module}.{self._path} takes {found}, not {self._parameters}"
        return None

    def _home(self) -> tuple[Any, str]:
        *owners, name = self._path.split(".")
        return functools.reduce(getattr, owners, importlib.import_module(self._module)), name


_NAMES: list[Name] = []


def check(any_version: bool) -> None:
    problems = [problem for name in _NAMES if (problem := name.problem())]
    if not (problems or any_version or paddle.__version__.startswith(f"{KNOWN_SERIES}.")):
        problems = ["it has the expected names, so install(any_version=True) may work"]
    if problems:
        raise UnsupportedError(
            f"install: unicomm replaces private parts of Paddle {KNOWN_SERIES}, "
            f"and does not know this Paddle {paddle.__version__}: {'; '.join(problems)}"
        )


# Groups. The second module imports the factory by name.
_FACTORY = "backend store rank world_size group_name pg_options group_id"
new_process_group = Name("distributed.collective", "_new_process_group_impl", _FACTORY)
new_world_process_group = Name("distributed.parallel", "_new_process_group_impl", _FACTORY)
groups_by_id = Name("distributed.communication.group", "_GroupManager.group_map_by_id")
reduce_ops = Name("base.core", "ReduceOp")

# What Paddle asks before it averages, or builds a pipeline. A CPU build has no answer.
nccl_version = Name("base.core", "nccl_version", exists=False)
can_average = Name("distributed.communication.reduce", "is_avg_reduce_op_supported")
device_id = Name("distributed.parallel", "ParallelEnv._device_id", exists=False)

# Fleet's check for a device.
broadcast_inputs = Name(
    "distributed.fleet.meta_parallel.tensor_parallel", "broadcast_input_data", "hcg"
)
broadcast_nested = Name(
    "distributed.fleet.utils.hybrid_parallel_util", "_broadcast_nested_data", "hcg dev place data"
)

# The loader of distributed checkpoints moves what it reads to a GPU.
CHECKPOINT_MODULES = "paddle.distributed.flex_checkpoint."
to_gpu = Name("base.core", "eager.Tensor.cuda")

# Tensors.
share_storage = Name("base.core", "DenseTensor._share_data_with")
gradient = Name("base.core", "eager.Tensor._grad_ivar")
set_gradient = Name("base.core", "eager.Tensor._copy_gradient_from")
after_accumulation = Name("base.core", "eager.Tensor._register_backward_hook")

# DataParallel.
reducer = Name("base.core", "EagerReducer")
run_backward = Name("base.core", "eager.run_backward")
amp_state = Name("amp.auto_cast", "amp_global_state")
widen_gradients = Name("base.core", "eager.set_master_grads")

# Ops that find their group in C++, by its id.
c_identity = Name("_C_ops", "c_identity")
legacy_c_identity = Name("_legacy_C_ops", "c_identity", exists=False)
c_concat = Name("_C_ops", "c_concat")
c_split_layer = Name("distributed.fleet.layers.mpu.mp_ops", "c_split_eager")
c_softmax_with_cross_entropy = Name("_C_ops", "c_softmax_with_cross_entropy")
all_reduce_in_place = Name("_C_ops", "all_reduce_")
sync_calc_stream = Name("_C_ops", "sync_calc_stream")
sync_comm_stream = Name("_C_ops", "sync_comm_stream")

# More such ops. On CPU they crash, unless the number of ranks, at this position, is 1.
device_only_ops = {
    op: (Name("_C_ops", op), position)
    for op, position in {
        "all_gather": 2,
        "c_scatter": 3,
        "c_split": 2,
        "class_center_sample": 5,
        "margin_cross_entropy": 5,
        "partial_allgather": 1,
        "partial_allgather_": 1,
    }.items()
}

# Where the layers meet Paddle's tools. They know the first two by their frames.
sync_parameters = Name(
    "distributed.parallel", "sync_params_buffers", "model comm_group src_rank is_model_parallel"
)
describe_for_checkpoint = Name("distributed.flex_checkpoint.dcp.utils", "extract_tensor_metadata")
clip_by_global_norm = Name("nn.clip", "ClipGradByGlobalNorm._dygraph_clip", "self params_grads")
after_backward = Name("base.core", "eager._add_backward_final_hook")
public_gradient = Name("base.framework", "EagerParamBase.grad")
gradient_for_clipping = Name("base.framework", "EagerParamBase.grad_")
copy_to_device = Name("base.framework", "EagerParamBase._copy_to", "self")
detach = Name("base.framework", "EagerParamBase.detach")
data = Name("base.framework", "EagerParamBase.data")
is_contiguous = Name("base.framework", "EagerParamBase.is_contiguous")
initialisers = [
    Name("nn.initializer", f"{kind}.__call__") for kind in ("initializer.Initializer", "Orthogonal")
]
#: Each with the position of `group` after the tensor.
calls_among_copies = [
    (Name("distributed.communication.stream", op, "tensor"), position)
    for op, position in {"all_reduce": 1, "broadcast": 1, "reduce": 2}.items()
]
apply_gradients = Name(
    "optimizer", "Optimizer._apply_optimize", "self loss startup_program params_grads"
)
apply_given_gradients = Name("optimizer", "Optimizer.apply_gradients", "self params_grads")
line_searches = [Name(module, "LBFGS.step") for module in ("optimizer", "incubate.optimizer")]
unscale = Name("amp", "AmpScaler._unscale", "self optimizer")
reduce_by_hand = Name(
    "distributed.fleet.utils.hybrid_parallel_util",
    "_apply_collective_grads_eager",
    "parameters comm_group",
)
fused_buffer = Name(
    "distributed.fleet.utils.tensor_fusion_helper",
    "FusedCommBuffer.__init__",
    "self id params comm_group",
)
_SHARDING = "distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer"
partition = Name(_SHARDING, "DygraphShardingOptimizer._partition_parameters")
reduce_to_shards = Name(_SHARDING, "DygraphShardingOptimizer.reduce_gradients")
share_shards = Name(_SHARDING, "DygraphShardingOptimizer._sharding_sync_parameters")
split_parameters = Name(_SHARDING, "DygraphShardingOptimizerV2._build_comm_buffers")
new_piece = Name(_SHARDING, "DygraphShardingOptimizerV2._create_slice_param", "self param")
optimizer_state = Name("optimizer", "Optimizer.state_dict")
# They override these.
Name("nn", "Layer._obtain_parameters_buffers", "self destination")
Name("nn", "Layer._state_dict_impl", "self destination include_sublayers structured_name_prefix")

# What puts a collective in a static graph.
static_collectives = [
    Name(f"distributed.communication.stream.{op}", f"_{op}_in_static_mode")
    for op in (
        *("all_gather", "all_reduce", "all_to_all", "broadcast", "reduce", "reduce_scatter"),
        *("scatter", "send", "recv"),
    )
]

# to_static's default mode, which simulates a function's bytecode.
call_translated = Name("jit.dy2static.program_translator", "SymbolicStaticFunction._perform_call")
simulate_call = Name(
    "jit.sot.opcode_translator.executor.variables.callable", "CallableVariable.__call__"
)
translate_frame = Name("jit.sot.translate", "eval_frame_callback", "frame")
frame_verdict = Name(
    "jit.sot.opcode_translator.custom_code", "CustomCode", "code disable_eval_frame"
)
graph_break = Name("jit.sot.utils.exceptions", "BreakGraphError")
graph_break_reason = Name("jit.sot.utils.exceptions", "ForceBreak", "reason_str")
