"""What each kind of function does with a marked tensor. The rules run with the marks' guard off.

An expert's tensor is whole, so any function is right on it, as in Muon or Lamb. Only a number that
sums it up, such as its norm, must not meet that of another tensor: the other ranks' are missing.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import unicomm as uc
from _unicomm_shared.layers import parts
from _unicomm_shared.layers.parts import Part
from unicomm.plugin import Tensor

from . import _checkpoints, _data_parallel
from ._divided import RULES, Divided, is_distributed, local, mark, part_of
from ._operations import name_of

Function = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]

_CLIPPING = "torch.nn.utils.clip_grad"
#: Between a caller and a rule.
_PLUMBING = (
    *(f"unicomm_torch.{name}" for name in ("_divided", "_rules")),
    *(f"torch.{name}" for name in ("overrides", "_tensor", "functional", "nn.functional")),
    "torch._compile",
    "torch._dynamo",
)


def _rule(rule: Function) -> Function:
    RULES[rule.__name__.lstrip("_")] = rule
    return rule


def _caller() -> FrameType:
    return next(frame for frame in parts.frames() if not parts.is_in(frame, *_PLUMBING))


def _operands(args: Args, kwargs: Kwargs) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def _marked(args: Args, kwargs: Kwargs) -> list[Divided]:
    return [value for value in _operands(args, kwargs) if isinstance(value, Divided)]


def _hand_on(result: Any, part: Part) -> Any:
    """A tensor that was written in place keeps what it is: marked, or a whole parameter."""
    if isinstance(result, torch.Tensor) and not isinstance(result, Divided | torch.nn.Parameter):
        mark(result, part)
    return result


def _sources(args: Args, index: int) -> Iterator[Divided]:
    """The marked tensors behind one result of a function on lists."""
    for value in args:
        if isinstance(value, list | tuple) and value and isinstance(value[index], Divided):
            yield value[index]


def _refusal(function: Function, part: Part) -> RuntimeError:
    problem = f"{name_of(function)} needs the whole tensor"
    for frame in parts.frames():
        if parts.is_in(frame, _CLIPPING):
            return part.refusal("torch's clipping needs every gradient", parts.CLIPPING)
        if parts.is_in(frame, "torch.nn.init"):
            return part.refusal(f"{frame.f_code.co_name} goes by the shape", parts.INITIALISING)
    for stepping in parts.selves():
        if isinstance(stepping, torch.optim.Optimizer):
            return part.refusal(f"in {type(stepping).__name__}, {problem}", parts.STEPPING)
    return part.refusal(problem, "full_state_dict(model) gives the dense model's parameters")


@_rule
def _blind(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return function(*args, **kwargs)


RULES["send"] = _blind


@_rule
def _copy(function: Function, args: Args, kwargs: Kwargs) -> Any:
    result, source = function(*args, **kwargs), args[0] if args else kwargs["input"]
    if not (isinstance(source, Divided) and isinstance(result, torch.Tensor)):
        return result
    # An empty tensor is how torch begins a subclass's copy, whose storage it sets later.
    return (
        _hand_on(result, source._unicomm_part)
        if result.shape in (source.shape, (), (0,))
        else result
    )


@_rule
def _detach(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`Parameter(parameter)` calls it, and insists on a result of the same class."""
    result = _copy(function, args, kwargs)
    if args and type(result) is not type(args[0]) and parts.is_in(_caller(), "torch.nn.parameter"):
        result.__class__ = type(args[0])
    return result


@_rule
def _gradient(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if "torch._dynamo" in sys.modules:  # a compiled optimizer begins here
        _admit_to_graphs()
    return _hand_on(function(*args), args[0]._unicomm_part)


@functools.cache
def _admit_to_graphs() -> None:
    """A graph's first run checks its operators, and refuses any class that is not listed."""
    from torch._functorch._aot_autograd import runtime_wrappers

    runtime_wrappers.HANDLED_TYPES = (*getattr(runtime_wrappers, "HANDLED_TYPES", ()), Divided)


@_rule
def _reshape(function: Function, args: Args, kwargs: Kwargs) -> Any:
    result, part = function(*args, **kwargs), part_of(args[0])
    if part is None:
        return result
    if part.cut and parts.is_in(_caller(), "torch.nn.init"):
        raise _refusal(function, part)
    is_same = result.shape == args[0].shape and result.stride() == args[0].stride()
    return _hand_on(result, part if is_same else part._replace(is_reshaped=True))


@_rule
def _pointwise(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], list | tuple):
        result = function(*args, **kwargs)
        is_new = not name_of(function).endswith("_")
        for index, tensor in enumerate(result if is_new else args[0]):
            if not isinstance(tensor, Divided):
                for source in _sources(args, index):
                    _hand_on(tensor, source._unicomm_part)
        return result
    marked = _marked(args, kwargs)
    if not marked[0].ndim and len({t._unicomm_part.expert for t in marked if not t.ndim}) > 1:
        raise _refusal(function, marked[0]._unicomm_part)
    result = function(*args, **kwargs)
    if isinstance(result, torch.Tensor) and not isinstance(result, Divided):
        for source in marked:
            if source.shape == result.shape:  # else it has been applied to tokens, as a bias is
                return _hand_on(result, source._unicomm_part)
    return result


@_rule
def _other(function: Function, args: Args, kwargs: Kwargs) -> Any:
    marked, caller = _marked(args, kwargs), _caller()
    for part in (tensor._unicomm_part for tensor in marked):
        if parts.is_in(caller, _CLIPPING) or (part.cut and not _is_compiled_code(caller)):
            raise _refusal(function, part)
    result = function(*args, **kwargs)
    if name_of(function).startswith("_foreach_"):
        for index, each in enumerate(result or ()):
            for source in _sources(args, index):
                _hand_on_if_summary(each, source._unicomm_part)
    elif marked:
        _hand_on_if_summary(result, marked[0]._unicomm_part)
    return result


@_rule
def _extreme(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """`max` and `min` reduce one tensor, but compare two element by element, as in AMSGrad."""
    other = args[1] if len(args) > 1 else kwargs.get("other")
    return (_pointwise if isinstance(other, torch.Tensor) else _other)(function, args, kwargs)


def _hand_on_if_summary(result: Any, part: Part) -> None:
    # One that has a gradient is a term of the loss, and each rank rightly adds its own experts'.
    if isinstance(result, torch.Tensor) and not (result.ndim or result.requires_grad):
        _hand_on(result, part._replace(is_reshaped=True))


def _is_compiled_code(frame: FrameType) -> bool:
    """It gets the parameter itself, where the layer's source has `local`."""
    is_graph = frame.f_code.co_filename.startswith("<eval_with_key>")
    return is_graph or parts.is_in(frame, "torch._inductor", "torch._functorch", "torch.fx")


@_rule
def _join(function: Function, args: Args, kwargs: Kwargs) -> Any:
    tensors = [value for value in _operands(args, kwargs) if isinstance(value, torch.Tensor)]
    found = {part and part.expert for part in map(part_of, tensors)}
    is_forward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if len(found) > 1 and (not is_forward or any(map(_is_flattened, tensors))):
        raise _refusal(function, _marked(args, kwargs)[0]._unicomm_part)
    return _other(function, args, kwargs)


def _takes_all(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


@_rule
def _index(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return (_copy if _takes_all(args[1]) else _other)(function, args, kwargs)


@_rule
def _assign_at(function: Function, args: Args, kwargs: Kwargs) -> Any:
    target, index, value = args
    if not isinstance(target, Divided):
        _refuse_packing(value)
    elif not _takes_all(index) and getattr(index, "shape", None) != target.shape:  # not a mask
        return _other(function, args, kwargs)
    return function(*args, **kwargs)


@_rule
def _assign(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], Divided) and args[0]._is_view():
        _refuse_packing(args[-1])
    return _pointwise(function, args, kwargs)


def _refuse_packing(source: Any) -> None:
    """Sharded optimizers and hand-written data parallelism reduce such a buffer next."""
    if _is_flattened(source):
        problem = "a flat buffer would hide what is divided"
        raise source._unicomm_part.refusal(problem, parts.REDUCING)


def _is_flattened(value: Any) -> bool:
    return isinstance(value, Divided) and value._unicomm_part.is_reshaped and value.ndim == 1


@_rule
def _draw(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Draws the dense tensor, or ranks that are seeded alike would hold the same slice."""
    target, *rest = args or [kwargs.pop("tensor")]
    part = part_of(target)
    if part is None or part.cut is None or not name_of(function).endswith("_"):
        return _other(function, (target, *rest), kwargs)
    # Those initialisers that do not come here themselves have taken a scale from the shape.
    is_scaled = function.__name__ in dir(torch.Tensor) and not inspect.isfunction(function)
    is_scaled = is_scaled and parts.is_in(_caller(), "torch.nn.init")
    if is_scaled or part.is_reshaped or is_distributed(target):
        raise _refusal(function, part)
    whole = function(target.new_empty(part.cut.whole_shape(target.shape)), *rest, **kwargs)
    with torch.no_grad():
        return target.copy_(whole[part.cut.where])


@_rule
def _read(function: Function, args: Args, kwargs: Kwargs) -> Any:
    # It is behind `save_pretrained` and accelerate's exports, of which only rank 0's is kept.
    if parts.is_in(_caller(), "safetensors"):
        raise args[0]._unicomm_part.refusal(
            "a safetensors file passes for a whole model", parts.EXPORTING
        )
    return function(*args, **kwargs)


@_rule
def _size(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return _checkpoints.size_for(_caller(), args[0]) or function(*args, **kwargs)


@_rule
def _chunk(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if not parts.is_in(_caller(), "torch.distributed.fsdp"):
        return _other(function, args, kwargs)
    _data_parallel.check_fsdp(args[0]._unicomm_part)
    return function(*args, **kwargs)


@_rule
def _reduce(function: Function, args: Args, kwargs: Kwargs) -> Any:
    if inspect.isfunction(function):
        group = inspect.signature(function).bind(*args, **kwargs).arguments.get("group")
    elif isinstance(group := args[-1], str):  # a functional collective's operator
        group = dist.distributed_c10d._resolve_process_group(group)
    for part in {tensor._unicomm_part for tensor in _marked(args, kwargs) if tensor.ndim}:
        _require_replicas(part, name_of(function), group)
    return function(*args, **kwargs)


@_rule
def _is_complex(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """It is all that `broadcast` asks of a tensor before torch 2.12."""
    if (frame := _caller()).f_code.co_name == "broadcast" and parts.is_in(frame, dist.__name__):
        _require_replicas(args[0]._unicomm_part, "broadcast", frame.f_locals["group"])
    return function(*args, **kwargs)


def _require_replicas(part: Part, name: str, group: Any) -> None:
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        part.require_replicas(f"torch.distributed's {name}", ranks, dist.get_rank())


@_rule
def _gather(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """What `empty_like` has made for the other ranks' parts is no longer this rank's."""
    for value in (*args, *kwargs.values()):
        for target in value if isinstance(value, list) else ():
            if type(target) is Divided:
                target.__class__ = torch.Tensor
                del target._unicomm_part
    return function(*args, **kwargs)


@_rule
def _differentiate(function: Function, args: Args, kwargs: Kwargs) -> Any:
    grads, found = function(*args, **kwargs), map(part_of, args[1])
    # One gradient may serve several inputs, so each mark goes on an alias.
    return tuple(map(_marked_alias, grads, found))


@_rule
def _register_hook(function: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args
    part = tensor._unicomm_part

    @functools.wraps(hook)
    def with_mark(grad: Tensor) -> Tensor | None:
        return local(hook(_marked_alias(grad, part)))

    return function(tensor, with_mark)


def _marked_alias(grad: Tensor | None, part: Part | None) -> Tensor | None:
    if grad is None or part is None:
        return grad
    return mark(grad.view_as(grad) if grad.requires_grad else grad.detach(), part)


@_rule
def _unscale(function: Function, args: Args, kwargs: Kwargs) -> None:
    """GradScaler's check. An overflow in any part makes all ranks skip the step."""
    grads, overflowed, scale = args
    by_mesh: dict[Any, list[Tensor]] = {}
    for grad in grads:  # torch reduces the flag over a DTensor's mesh, and expects only one
        by_mesh.setdefault(getattr(grad, "device_mesh", None), []).append(local(grad))
    for alike in by_mesh.values():
        function(alike, overflowed, scale)
    for group in dict.fromkeys(
        g for grad in _marked(args, kwargs) for g in grad._unicomm_part.groups
    ):
        uc.all_reduce(overflowed, op="max", out=overflowed, group=group)
