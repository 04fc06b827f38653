"""Makes `ClipGradByGlobalNorm` take the dense model's norm, where Fleet has not replaced it."""

from __future__ import annotations

from typing import Any

import paddle

from _unicomm_layers import clipping
from _unicomm_layers.toolkit import Toolkit
from unicomm.plugin import Tensor

from . import _private

#: Parameters with their gradients.
_Pairs = list[tuple[Tensor, Tensor]]


def follow_global_norm(kit: Toolkit) -> None:
    def clip(settings: Any, pairs: _Pairs) -> Any:
        divided = [pair for pair in pairs if _is_divided(*pair)]
        if not divided:
            return _private.clip_by_global_norm(settings, pairs)
        whole = [pair for pair in pairs if not _is_divided(*pair)]
        with paddle.no_grad():
            clipped = {id(pair[0]): pair for pair in _clip(kit, settings, whole, divided)}
        return [clipped[id(parameter)] for parameter, _ in pairs if id(parameter) in clipped]

    if not _private.clip_by_global_norm.problem():
        _private.clip_by_global_norm.replace(clip)


def _is_divided(parameter: Tensor, grad: Tensor | None) -> bool:
    return hasattr(parameter, "_unicomm_groups") and grad is not None and parameter.need_clip


def _clip(kit: Toolkit, settings: Any, whole: _Pairs, divided: _Pairs) -> _Pairs:
    """One number stands for the divided gradients, so Paddle finds the same norm on every rank."""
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
