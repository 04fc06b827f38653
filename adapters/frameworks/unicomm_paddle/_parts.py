"""The marks on divided parameters, and the tools other than optimizers that must heed them.

Paddle's functions do not pass through a tensor's class, so each is met where it is called.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base.framework import EagerParamBase
from paddle.nn.initializer.lazy_init import lazy_init_helper

from _unicomm_shared.layers import parts
from _unicomm_shared.layers.parts import Part
from _unicomm_shared.layers.shares import is_under_own_key
from unicomm.plugin import Tensor

from . import _private


def mark(parameter: Tensor, part: Part) -> None:
    if (known := vars(parameter).get("_unicomm_part")) is None:
        parameter.is_distributed = True  # for Fleet's wrappers and its clipping
    _put_mark(parameter, part.added_to(known))


def _put_mark(tensor: Tensor, part: Part) -> None:
    tensor._unicomm_part = part
    if part.cut:
        keep_from_plain_checkpoints(tensor, part)


def part_of(tensor: Tensor) -> Part | None:
    """Of a parameter, its copies and gradient. A name cannot tell: another model may repeat it."""
    return getattr(tensor, "_unicomm_part", None)


def guarded_part(tensor: Tensor) -> Part | None:
    return None if parts.is_local() else part_of(tensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part as a plain tensor over the same memory. Gradients flow through it."""
    return tensor if part_of(tensor) is None else tensor.view(tensor.shape)


def require_replicas(part: Part, tool: str, group: Any) -> None:
    part.require_replicas(tool, (group or dist.get_group(0)).ranks, dist.get_rank())


def keep_from_plain_checkpoints(tensor: Any, part: Part) -> None:
    tensor.is_dist = functools.partial(_refuse_plain_checkpoint, part.rank)


def _refuse_plain_checkpoint(rank: int) -> bool:
    """A slice's `is_dist`, which is the one thing that `save_state_dict` asks of a tensor."""
    caller = sys._getframe(1)
    if caller.f_code.co_name == _private.describe_for_checkpoint.name and caller.f_back:
        key = caller.f_back.f_locals.get("key", "")
        if not is_under_own_key(key, rank):
            raise ValueError(
                f"{key} differs between the ranks of a unicomm layer, and save_state_dict would "
                "keep only one. Give it the model's and the optimizer's sharded_state_dict()"
            )
    return False


def wrap(name: _private.Name) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function runs in the place of Paddle's, which is its first argument."""

    def replace(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        if not name.problem():  # the layers, unlike `install`, take any version of Paddle
            original = name.current

            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            name.replace(wrapped)
        return wrapper

    return replace


def _initialise(original: Any, initializer: Any, parameter: Tensor, block: Any = None) -> Any:
    """Draws the dense tensor, as the scale goes by its shape and the ranks may share a seed."""
    part = isinstance(parameter, EagerParamBase) and guarded_part(parameter)
    if not part or part.cut is None or lazy_init_helper().state:
        return original(initializer, parameter, block)
    whole = EagerParamBase([*part.cut.whole_shape(tuple(parameter.shape))], parameter.dtype)
    original(initializer, whole, block)
    is_part = whole.shape == parameter.shape  # `Assign` gives it the shape of its values
    return parameter.set_value(
        whole.detach() if is_part else whole.detach()[part.cut.where].clone()
    )


def _among_copies(position: int, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, paddle.Tensor) and (part := guarded_part(tensor)):
        group = args[position] if len(args) > position else kwargs.get("group")
        require_replicas(part, f"paddle.distributed's {original.__name__}", group)
    return original(tensor, *args, **kwargs)


for _name in _private.initialisers:
    wrap(_name)(_initialise)
for _name, _position in _private.calls_among_copies:
    wrap(_name)(functools.partial(_among_copies, _position))


def _marked_like(parameter: Tensor, derived: Tensor | None) -> Tensor:
    if derived is not None and (part := part_of(parameter)):
        _put_mark(derived, part)
    return derived


@wrap(_private.copy_to_device)
def _mark_copy(original: Any, parameter: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """It is behind `cpu()`, with which an export begins."""
    return _marked_like(parameter, original(parameter, *args, **kwargs))


@wrap(_private.new_piece)
def _mark_piece(original: Any, optimizer: Any, param: Tensor) -> Tensor:
    """With `split_param`, Fleet clips and steps this in the parameter's place."""
    return _marked_like(param, original(optimizer, param))


@wrap(_private.is_contiguous)
def _refuse_export(original: Any, parameter: Tensor) -> Any:
    """It is the first thing that safetensors asks. A distributed checkpoint may use that too."""
    if (part := guarded_part(parameter)) and parts.is_in(sys._getframe(2), "safetensors"):  # noqa: SIM102
        if not any(parts.is_in(frame, "paddle.distributed") for frame in parts.frames()):
            raise part.refusal("a safetensors file passes for a whole model", parts.EXPORTING)
    return original(parameter)


def _mark_detached(parameter: Tensor, detached: Tensor) -> Tensor:
    """`state_dict(keep_vars=False)` holds such tensors, and programs broadcast them."""
    if part := guarded_part(parameter):
        _put_mark(detached, part)
        detached.is_contiguous = parameter.is_contiguous  # its own class is not a parameter's
    return detached


def _wrap_property(name: _private.Name, wrapper: Callable[[Tensor, Any], Any]) -> None:
    """`wrapper(parameter, value)` gives the property's value."""
    if not name.problem():
        get = name.original.__get__
        name.replace(property(lambda self: wrapper(self, get(self)), name.original.__set__))


def _refuse_clipping(parameter: Tensor, grad: Tensor | None) -> Tensor | None:
    """Paddle's `clip_grad_norm_` alone reads `grad_`, and a program may import it before us."""
    if part := guarded_part(parameter):
        raise part.refusal("Paddle's clip_grad_norm_ needs every gradient", parts.CLIPPING)
    return grad


wrap(_private.detach)(lambda original, parameter: _mark_detached(parameter, original(parameter)))
_wrap_property(_private.data, _mark_detached)
_wrap_property(_private.public_gradient, _marked_like)
_wrap_property(_private.gradient_for_clipping, _refuse_clipping)
