"""The class of a divided parameter, of its gradient and of what is computed from them.

Each of torch's functions passes through it. One that treats every element alone hands the mark on,
and so an optimizer's state gets it. One that would take a slice for the whole tensor raises.
"""

from __future__ import annotations

import copy
import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch._C import DisableTorchFunctionSubclass as unguarded
from torch.nn import Parameter
from torch.optim import optimizer

from _unicomm_shared.layers.parts import Part, is_local
from unicomm.plugin import Tensor

from ._checkpoints import Checkpointable
from ._eager import leave_eager
from ._operations import kind_of

#: By the name that `kind_of` gives, `rule(function, args, kwargs)`. `_rules` fills it.
RULES: dict[str, Any] = {}
#: What compiled code may ask without a break in its graph.
_METADATA = (
    *(getattr(torch.Tensor, name) for name in ("dim", "is_floating_point", "numel", "size")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("device", "dtype", "ndim", "requires_grad", "shape")
    ),
)


class Divided(Checkpointable, torch.Tensor):  # type: ignore[misc]
    _unicomm_part: Part

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _apply_rule(function, args, kwargs or {})
        if function not in _METADATA:  # a graph would lose the marks
            return _apply_rule_eagerly(function, args, kwargs or {})
        with unguarded():
            return function(*args, **kwargs or {})

    def _as_operand(self) -> Tensor:
        """unicomm's ops are given a rank's own tensor by their nature."""
        return local(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return mark(unmarked(self), self._unicomm_part)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return mark(copy.deepcopy(unmarked(self), memo), self._unicomm_part)

    def __repr__(self) -> str:
        return repr(unmarked(self))


def _apply_rule(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with unguarded():
        if is_local():
            return function(*args, **kwargs)
        return RULES[kind_of(function)](function, args, kwargs)


_apply_rule_eagerly = torch._disable_dynamo(_apply_rule)
# After a break, dynamo would compile this frame too, and take one builtin `function` for another.
leave_eager(Divided.__torch_function__)


class _DividedAgain(Divided):
    """A part that FSDP has made a DTensor of."""

    def full_tensor(self, **options: Any) -> Tensor:
        """It is still only this rank's part."""
        return mark(local(self).full_tensor(**options), self._unicomm_part)


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


@functools.cache
def _marked_class(plain: type) -> type | None:
    if plain is torch.Tensor:
        marked: type = Divided
    elif plain is Parameter:
        marked = type("DividedParameter", (Divided, Parameter), {})
    elif plain.__name__ == "DTensor":
        marked = type("DividedDTensor", (_DividedAgain, plain), {})
    else:  # another library's, such as a quantised weight, which has its own rules
        return None
    # Otherwise torch's optimizers would fall back to a launch for each tensor. Its clipping has a
    # list of its own, and must stay without: dynamo lets functions on lists past the marks.
    optimizer._foreach_supported_types.append(marked)
    if plain is not Parameter:
        ForkingPickler.register(marked, _for_another_process)
    return marked


def _for_another_process(tensor: Divided) -> Any:
    """`async_save` may write from one, where no group exists."""
    return mark, (unmarked(tensor), tensor._unicomm_part._replace(groups=()))


def mark(tensor: Tensor, part: Part) -> Tensor:
    """In place, so that ties and optimizers keep their objects."""
    if not isinstance(tensor, Divided):
        if (marked := _marked_class(tensor.__class__)) is None:
            return tensor
        tensor.__class__ = marked
    tensor._unicomm_part = part
    return tensor


def part_of(value: Any) -> Part | None:
    return value._unicomm_part if isinstance(value, Divided) else None


def local(tensor: Tensor) -> Tensor:
    """This rank's part as a plain tensor over the same memory. Gradients flow through it."""
    if not isinstance(tensor, Divided):
        return tensor
    with unguarded():
        return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def unmarked(value: Any) -> Any:
    """A leaf over the same memory, which lacks only the mark. Anything else stays as it is."""
    if not isinstance(value, Divided):
        return value
    with unguarded():
        plain = value.detach().requires_grad_(value.requires_grad)
    if isinstance(value, Parameter):
        plain = Parameter(plain, plain.requires_grad)
    vars(plain).update(
        {k: v for k, v in vars(value).items() if k not in ("_unicomm_part", "_loading")}
    )
    return plain
