"""Sorts torch's functions by what they would make of one rank's part of a tensor."""

from __future__ import annotations

import functools
from typing import Any

import torch

_NAMES = {
    # They read no values, or hand them over as they are.
    "blind": """
        dim ndimension numel nelement element_size stride storage_offset get_device is_contiguous
        is_floating_point is_signed is_conj is_neg is_pinned is_shared is_inference is_same_size
        is_coalesced is_set_to _is_view _is_zerotensor dense_dim sparse_dim _nnz _indices indices
        dim_order has_names result_type _has_compatible_shallow_copy_type storage untyped_storage
        _typed_storage const_data_ptr set_ resize_as_ requires_grad_ retain_grad record_stream
        share_memory_ register_post_accumulate_grad_hook backward tolist item len hash dir format
        array array_wrap dlpack dlpack_device setstate equal allclose isclose new
        new_full new_ones new_zeros new_tensor
    """,
    # The result holds what the first argument does, at the same places.
    "copy": """
        alias as_subclass bfloat16 clone coalesce contiguous cpu cuda detach_ double float
        half npu pin_memory to to_dense type type_as data empty_like full_like ones_like
        zeros_like new_empty module_load resolve_conj resolve_neg bool byte char int long short
    """,
    "reshape": """
        view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze t transpose
        swapaxes permute T mT H mH real imag view_as_real view_as_complex values _values expand_as
    """,
    # Those that torch's tag misses, as they are aliases, operators or fused optimizers.
    "pointwise": """
        absolute clip conj divide fill isfinite multiply negative subtract true_divide where zero
        constant masked_fill nan_to_num and or xor invert truediv floordiv mod fused_adagrad
        fused_adam fused_adamw fused_sgd arccos arccosh arcsin arcsinh arctan arctan2 arctanh fix
        floor_divide greater greater_equal less less_equal not_equal special_expit
        fake_quantize_per_tensor_affine
    """,
    "draw": """
        bernoulli cauchy exponential geometric kaiming_uniform log_normal normal random uniform
    """,
    "extreme": "max min",
    "join": "cat concat concatenate flatten_dense_tensors hstack stack vstack",
    "read": "data_ptr numpy",
    "reduce": """
        all_reduce all_reduce_coalesced broadcast reduce reduce_scatter reduce_scatter_single
        reduce_scatter_tensor
    """,
    "gather": "all_gather all_gather_into_tensor all_gather_single gather recv irecv",
    "send": "all_to_all all_to_all_single scatter send isend",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_BETWEEN_RANKS = ("reduce", "gather", "send")
#: Each has a rule of its own.
_SINGULAR = {
    "_amp_foreach_non_finite_check_and_unscale_": "unscale",
    "copy_": "assign",
    "_grad": "gradient",
    "grad": "gradient",
    "__getitem__": "index",
    "__setitem__": "assign_at",
    **{name: name for name in ("chunk", "detach", "is_complex", "register_hook", "size")},
}


def name_of(function: Any) -> str:
    """A property goes by its own name."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
    return name


@functools.lru_cache(4096)
def kind_of(function: Any) -> str:
    """The name of the rule for a function. With "other", it may combine any of the values."""
    name, module = name_of(function), getattr(function, "__module__", None) or ""
    kind = _KINDS.get(name)
    if module.startswith("torch._ops"):  # only compiled code and libraries' kernels go so deep
        is_reduction = name.startswith(("all_reduce", "broadcast", "reduce_scatter"))
        return "reduce" if is_reduction and module.endswith("_c10d_functional") else "blind"
    if module.startswith("torch.distributed"):
        return kind if kind in _BETWEEN_RANKS else "other"
    if module == "torch.autograd" and name == "grad":
        return "differentiate"
    if function is torch.is_complex:  # optimizers ask so, and only the method has a rule
        return "blind"
    if name in _SINGULAR:
        return _SINGULAR[name]
    if kind and kind not in _BETWEEN_RANKS:
        return kind
    if getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__"):
        return "blind"
    if name.startswith("_foreach_"):
        bare = name.removeprefix("_foreach_").rstrip("_")
        return "pointwise" if bare == "copy" or _is_pointwise(bare) else "other"
    bare = name.strip("_")
    if _KINDS.get(bare) in ("blind", "draw"):
        return _KINDS[bare]
    is_reflected = name.startswith(("__i", "__r")) and _is_pointwise(bare[1:])
    return "pointwise" if is_reflected or _is_pointwise(bare) else "other"


def _is_pointwise(name: str) -> bool:
    if _KINDS.get(name) == "pointwise":
        return True
    operator: Any = getattr(torch.ops.aten, name, None)
    if name in ("max", "min") or not hasattr(operator, "overloads"):  # those two also reduce
        return False
    return any(torch.Tag.pointwise in getattr(operator, each).tags for each in operator.overloads())
