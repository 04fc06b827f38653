"""Paddle's optimizers, clippers and loss scaler take the dense model's step, or raise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle

import unicomm as uc
from _unicomm_shared.layers import clipping, parts
from unicomm.plugin import Tensor

from . import _private
from ._parts import guarded_part, keep_from_plain_checkpoints, part_of, wrap
from ._toolkit import KIT

#: Parameters with their gradients.
_Pairs = list[tuple[Tensor, Tensor]]

#: What is right on a slice, by the class that has the rule. A subclass may bring another.
_ELEMENTWISE = {
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("Momentum", "NAdam", "RAdam", "RMSProp", "Rprop", "SGD"),
    "LookAhead",  # its inner optimizer takes a step of its own
}
_CLIPPERS = {"ClipGradByGlobalNorm", "ClipGradByValue", "HybridParallelClipGrad"}


def _author(tool: Any, method: str) -> str:
    """The name of Paddle's class whose method it runs, or "" if that is not Paddle's."""
    kind = next((kind for kind in type(tool).__mro__ if method in vars(kind)), object)
    return kind.__name__ if kind.__module__.startswith("paddle.") else ""


def _parameters(optimizer: Any) -> Iterator[Tensor]:
    for entry in optimizer._parameter_list or ():
        yield from entry["params"] if isinstance(entry, dict) else [entry]


@wrap(_private.apply_gradients)
def _step(
    original: Any,
    optimizer: Any,
    loss: Any,
    startup_program: Any,
    params_grads: Any,
    **options: Any,
) -> Any:
    is_group = isinstance(params_grads, dict)
    pairs = params_grads["params"] if is_group else params_grads
    clipper = params_grads["grad_clip"] if is_group else optimizer._grad_clip
    _check_step(pairs, optimizer, clipper)
    return original(optimizer, loss, startup_program, params_grads, **options)


@wrap(_private.apply_given_gradients)
def _step_by_hand(original: Any, optimizer: Any, params_grads: _Pairs) -> Any:
    pairs = [*params_grads]
    _check_step(pairs, optimizer, optimizer._grad_clip)
    return original(optimizer, pairs)


def _check_step(pairs: _Pairs, optimizer: Any, clipper: Any) -> None:
    """An expert's tensor is whole, so a rule that looks at one tensor at a time is right on it."""
    found = [guarded_part(pair[0]) for pair in pairs] if paddle.in_dynamic_mode() else []
    if not (divided := [part for part in found if part]):
        return
    part = next((part for part in divided if part.cut), divided[0])
    if part.cut and _author(optimizer, "_append_optimize_op") not in _ELEMENTWISE:
        raise part.refusal(f"{type(optimizer).__name__} may need whole tensors", parts.STEPPING)
    known = _CLIPPERS if part.cut else {*_CLIPPERS, "ClipGradByNorm"}
    if clipper is not None and _author(clipper, "_dygraph_clip") not in known:
        problem = f"{type(clipper).__name__} may need whole gradients"
        raise part.refusal(problem, "Clip with ClipGradByGlobalNorm or ClipGradByValue")


def _search_line(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    for part in filter(None, map(guarded_part, optimizer._params)):
        raise part.refusal("LBFGS needs every gradient", parts.STEPPING)
    return original(optimizer, *args, **kwargs)


for _name in _private.line_searches:
    wrap(_name)(_search_line)


@wrap(_private.unscale)
def _unscale(original: Any, scaler: Any, optimizer: Any) -> None:
    """An overflow in any part makes all ranks skip the step."""
    original(scaler, optimizer)
    if scaler.is_enable():
        divided = filter(None, map(part_of, _parameters(optimizer)))
        for group in dict.fromkeys(group for part in divided for group in part.groups):
            overflowed = uc.all_reduce(scaler._found_inf.astype("int32"), op="max", group=group)
            scaler._found_inf = overflowed.astype("bool")


@wrap(_private.optimizer_state)
def _state_dict(original: Any, optimizer: Any) -> Any:
    divided = {parameter.name: part_of(parameter) for parameter in _parameters(optimizer)}
    for by_name in optimizer._accumulators.values():
        for name, tensor in by_name.items():
            if part := divided.get(name.partition("_fp32_master")[0]):
                keep_from_plain_checkpoints(tensor, part)
    return original(optimizer)


@wrap(_private.clip_by_global_norm)
def _clip(original: Any, settings: Any, pairs: _Pairs) -> Any:
    """Paddle clips the whole gradients beside one number, which stands for all the divided ones."""
    whole, divided = _Pairs(), _Pairs()
    grads: dict[clipping.Groups, list[Tensor]] = {}
    for parameter, grad in pairs:
        if grad is not None and (part := part_of(parameter)) and parameter.need_clip:
            divided.append((parameter, grad))
            grads.setdefault(part.groups, []).append(grad)
        else:
            whole.append((parameter, grad))
    if not divided:
        return original(settings, pairs)
    with paddle.no_grad():
        norm = clipping.dense_norm(KIT, grads, [parameter for parameter, _ in divided]).reshape([1])
        *whole, (_, clipped_norm) = original(settings, [*whole, (divided[0][0], norm.clone())])
        factor = paddle.where(norm == 0, paddle.ones_like(norm), clipped_norm / norm).reshape([])
        for _, grad in divided:
            KIT.scale(grad, factor)
    clipped = {id(pair[0]): pair for pair in (*whole, *divided)}
    return [clipped[id(parameter)] for parameter, _ in pairs if id(parameter) in clipped]
