"""The private names of torch that unicomm depends on. A test finds any that is not listed here.

Code uses them directly, as warm calls and dynamo allow nothing in between.
"""

from __future__ import annotations

from pathlib import Path

import torch

from unicomm import UnsupportedError

#: By their owner within torch. If one is gone, its use raises.
USED = {
    "_C": """_any_requires_grad _are_functorch_transforms_active _current_graph_task_id
        _dispatch_key_for_device _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
        _get_dispatch_mode _get_privateuse1_backend_name _get_tracing_state _has_storage
        _increment_version _is_any_autocast_enabled _is_tracing _len_torch_dispatch_stack
        _set_tracing_state _DisableAutocast _DisableFuncTorch _DisableTorchDispatch _InferenceMode
        _TorchDispatchModeKey DisableTorchFunctionSubclass""",
    # Tensors, GEMMs and profiling
    "": "_assert_async _disable_dynamo",
    "Tensor": "_is_view _is_zerotensor _version",
    "_C._profiler": "_RecordFunctionFast",
    "autograd.profiler": "_is_profiler_enabled",
    "ops.aten": "_scaled_mm _grouped_mm _unsafe_view _amp_foreach_non_finite_check_and_unscale_",
    "utils._pytree": "tree_leaves tree_map",
    # The order of backward nodes, and saved tensors on another thread
    "_C._autograd": """_get_sequence_nr _top_saved_tensors_default_hooks
        _push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks""",
    "_C._FunctionBase": "_sequence_nr _set_sequence_nr",
    "autograd.Variable": "_execution_engine",
    # Modes and tracers
    "_C._functorch": "is_functorch_wrapped_tensor",
    "_guards": "active_fake_mode",
    "_subclasses.fake_tensor": "FakeTensor",
    "_subclasses.functional_tensor": "FunctionalTensor",
    "_higher_order_ops.effects": "_EffectType _register_effectful_op",
    "autograd.forward_ad": "_current_level",
    "utils._python_dispatch": "_disable_current_modes _is_in_torch_dispatch_mode",
    # torch.compile
    "_C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy",
    "_C._dynamo.guards": "_empty_strided_cuda",
    "_dynamo.comptime": "comptime",
    "_dynamo.comptime.ComptimeVar": "_i_will_not_complain_if_bc_breaks_VariableTracker",
    "_dynamo.exc": "Unsupported",
    "_dynamo.symbolic_convert": "InstructionTranslator",
    "_functorch._aot_autograd.runtime_wrappers": "",
    "_inductor.lowering": "fallback_handler register_lowering",
    "_inductor.virtualized": "V",
    # torch.distributed
    "_C._distributed_c10d": "_register_work _allow_inflight_collective_as_graph_input",
    "_ops.OpOverload": "",
    "distributed.ProcessGroupGloo._Options": "_devices _timeout",
    "distributed.Work": "_get_op_type _source_rank",
    "distributed.Logger": "_set_comm_hook_name",
    "distributed._functional_collectives": "AsyncCollectiveTensor",
    "distributed.distributed_c10d": """_check_p2p_op_list _get_object_coll_device _world
        _get_process_group_store _get_split_source _resolve_process_group""",
    "nn.parallel.DistributedDataParallel": "_register_builtin_comm_hook",
    "ops._c10d_functional": "wait_tensor",
    # The layers
    "nn.Module": "_apply _load_from_state_dict _save_to_state_dict",
    "optim.optimizer": "_foreach_supported_types",
    "utils._foreach_utils": "_foreach_supported_types",
}

#: Only some builds or versions have these, and the code asks first or runs only there.
OPTIONAL = """_cuda_getDevice _cuda_getCurrentStream _cuda_getCurrentRawStream _cuda_setStream
    _cuda_isCurrentStreamCapturing _CudaEventBase _is_mkldnn_bf16_supported
    _is_mkldnn_fp16_supported _fsdp_param_groups _op_dk _prepare_input_fn"""

#: What the layers' guards look for in torch's objects and frames, by the source that has it. If one
#: were gone, a guard would silently see nothing.
WATCHED = {
    "_compile.py": "_disable_dynamo",
    "_dynamo/eval_frame.py": "_orig_mod _torchdynamo_disable",
    "_tensor.py": "_grad",
    "distributed/_composable/replicate.py": "_ddp",
    "distributed/_composable_state.py": "_get_module_state _module_state_mapping",
    "distributed/algorithms/_checkpoint/*.py": "_checkpoint_wrapped_module",
    "distributed/checkpoint/default_planner.py": "create_default_local_load_plan",
    "distributed/checkpoint/state_dict.py": "full_state_dict get_model_state_dict",
    "distributed/fsdp/**/*.py": """_fsdp_param_group _fsdp_wrapped_module _is_fsdp_managed_module
        _unsharded_param mesh_info _ignored_params _inter_node_pg _sync_gradients""",
    "distributed/tensor/_api.py": "_local_tensor",
    "nn/init.py": "kaiming_uniform_",
    "nn/modules/module.py": """_buffers _forward_hooks _forward_pre_hooks _modules _parameters
        _non_persistent_buffers_set _replicate_for_data_parallel""",
    "nn/parallel/distributed.py": "_module_parameters",
    "nn/utils/clip_grad.py": "clip_grad_norm_",
}


def require_watched() -> None:
    """It reads the source: most are attributes of instances, or in modules that import slowly."""
    root, missing = Path(torch.__file__).parent, list[str]()
    for pattern, names in WATCHED.items():
        source = b"".join(path.read_bytes() for path in root.glob(pattern))
        missing += (f"{name} in {pattern}" for name in names.split() if name.encode() not in source)
    if missing:
        raise UnsupportedError(
            "unicomm's layers watch private parts of torch, so that no tool takes a rank's part "
            f"for the whole. This torch {torch.__version__} lacks {', '.join(missing)}"
        )
