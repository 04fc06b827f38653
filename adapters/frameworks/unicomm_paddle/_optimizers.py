"""Makes Paddle's optimizers see which parameters are divided, also without Fleet."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from _unicomm_shared.layers import clipping
from _unicomm_shared.layers.toolkit import Toolkit
from unicomm.plugin import Tensor

from . import _private
from ._fleet_layers import keep_from_plain_checkpoints

#: Parameters with their gradients.
_Pairs = list[tuple[Tensor, Tensor]]


def follow_optimizers(kit: Toolkit) -> None:
    def clip(settings: Any, pairs: _Pairs) -> Any:
        divided = [pair for pair in pairs if _is_divided(*pair)]
        if not divided:
            return _private.clip_by_global_norm(settings, pairs)
        whole = [pair for pair in pairs if not _is_divided(*pair)]
        with paddle.no_grad():
            clipped = {id(pair[0]): pair for pair in _clip(kit, settings, whole, divided)}
        return [clipped[id(parameter)] for parameter, _ in pairs if id(parameter) in clipped]

    _wrap(_private.clip_by_global_norm, clip)
    _wrap(_private.clip_function, _clip_function)
    _wrap(_private.optimizer_state, _state_dict)


def _wrap(name: _private.Name, wrapper: Callable[..., Any]) -> None:
    if not name.problem():  # the layers, unlike `install`, take any version of Paddle
        name.replace(functools.wraps(name.original)(wrapper))


def _clip_function(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if paddle.is_tensor(parameters) else [*parameters]
    if any(hasattr(parameter, "_unicomm_groups") for parameter in parameters):
        clipping.warn_of_slices("paddle", max_norm, stacklevel=2)
    return _private.clip_function(parameters, max_norm, *args, **kwargs)


def _state_dict(optimizer: Any) -> Any:
    groups = {
        parameter.name: getattr(parameter, "_unicomm_groups", ())
        for entry in optimizer._parameter_list or ()
        for parameter in (entry["params"] if isinstance(entry, dict) else [entry])
    }
    for by_name in optimizer._accumulators.values():
        for name, tensor in by_name.items():
            if dividers := groups.get(name.partition("_fp32_master")[0]):
                keep_from_plain_checkpoints(tensor, dividers[0])
    return _private.optimizer_state(optimizer)


def _is_divided(parameter: Tensor, grad: Tensor | None) -> bool:
    return hasattr(parameter, "_unicomm_groups") and grad is not None and parameter.need_clip


def _clip(kit: Toolkit, settings: Any, whole: _Pairs, divided: _Pairs) -> _Pairs:
    """Paddle clips the whole gradients beside one number, which stands for all the divided ones."""
    grads: dict[clipping.Groups, list[Tensor]] = {}
    for parameter, grad in divided:
        grads.setdefault(parameter._unicomm_groups, []).append(grad)
    norm = clipping.dense_norm(kit, grads, [parameter for parameter, _ in divided]).reshape([1])
    stand_in = divided[0][0], norm.clone()
    *whole, (_, clipped_norm) = _private.clip_by_global_norm(settings, [*whole, stand_in])
    factor = paddle.where(norm == 0, paddle.ones_like(norm), clipped_norm / norm).reshape([])
    for _, grad in divided:
        kit.scale(grad, factor)
    return [*whole, *divided]
