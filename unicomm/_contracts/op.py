"""What an op defines: its checks, the shapes of its results, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .backend import Call, Runner
from .framework import Framework
from .params import Schema
from .spec import FLOATS, Spec, Tensor

if TYPE_CHECKING:
    from .._call.node import Node
    from .._call.plan import Plan

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]


class Site(NamedTuple):
    """Where a call is made, as `Op.check` sees it."""

    rank: int
    size: int
    framework: Framework


class Checked(NamedTuple):
    """What `Op.check` has worked out about a call."""

    #: The tensors that the runner fills.
    outputs: Sequence[Spec]
    #: The arguments as implementations see them.
    params: dict[str, Any]
    #: The arguments that all ranks must agree on, as errors show them.
    text: str


class Op:
    """An op's definition, for every framework and backend: its checks, result and gradient.

    Set `name`, and `operands` to the names of the leading tensor arguments. Implement `check`, and
    `backward` unless `differentiable` is false. Offer one instance in a `NewOp`, and pass it to
    `run` from the function that users call.
    """

    name: str
    operands: tuple[str, ...] = ("x",)
    #: Implementations cope with an output that is the input.
    in_place = False
    #: The runner gets the inputs with their strides.
    takes_strides = False
    differentiable = True
    #: False for a call that only finds the sizes of the next one. Dispatch modes do not see it.
    _is_operator = True
    #: Repeated calls skip to the runner, even if it needs more than addresses. So `bind` must give
    #: the leading arguments as they are, unless it `_autocasts` them.
    _repeats_any_runner = _autocasts = False
    #: `backward` uses only ops, the framework's methods and what `saved` gives, so that autograd
    #: can record it. Otherwise a second derivative raises.
    twice_differentiable = False
    #: For a plugin's op: what `call.step` accepts for it. With None, anything passes unchecked.
    step_params: Schema | None = None
    #: `_shown(request, queue)` makes a call that a tool is watching, if the usual way does not do.
    _shown: Callable[..., Any] | None = None

    def bind(self, *args: Any) -> tuple[Tensors, tuple[Hashable, ...]]:
        """Splits the arguments into tensors and values. It runs on every call."""
        count = len(self.operands)
        return args[:count], args[count:]

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        """The tensors' names, for errors."""
        return self.operands

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        """Raises ValueError or TypeError for bad arguments. It runs once for each plan."""
        raise NotImplementedError

    def admit(self, plan: Plan, tensors: Tensors, state: Any) -> int:
        """Checks what can differ between calls with one plan.

        Only an op that is given a `state` needs it. Returns the number of the earlier call that
        this one refers to, or 0. For a started call on CPU it also runs once beforehand, outside
        the group's turn, so it must change nothing but the `state`.
        """
        raise NotImplementedError

    def _family(self, *values: Any) -> Hashable:
        """Equal for values that change with the row counts, at most. None if plans are not shared.

        Calls of one family whose specs differ only in dim 0 get their plans through `_resized`.
        """
        return None

    def _resized(self, model: Call, inputs: Sequence[Spec], *values: Any) -> Checked | None:
        """A quick `check`, given that of another call of the family, whose text it keeps.

        None leaves the call to `check`, so only that has to say what is wrong.
        """
        return Checked([], dict(model.params), "")

    def _refit(self, call: Call, runner: Runner) -> Callable[..., Any] | None:
        """What lets the fast path make the family's calls with no plan of their own.

        It gets their arguments, whose sizes are lists of ints, and the bytes of the input and of
        `out`, if any. It gives a function of the addresses and the outputs' allocators, or None.
        """
        return None

    def _traced_outputs(self, call: Call, sizes: Any) -> Sequence[Spec]:
        """For a traced call with a state, whose `_sizes` may be known. Empty if not fixed."""
        return []

    def _traced_sizes(self, args: tuple[Any, ...], result: Any) -> Any:
        """The `_sizes` of the state that a traced call leaves."""
        return None

    def _runner(self, plan: Plan) -> Runner:
        return plan.group._owner.planner.whole_call_runner(plan.call)

    def _explained(self, plan: Plan) -> tuple[Call, Callable[[Call], object] | None]:
        """The call that `explain` shows, and what stands in for its portable form, if anything."""
        return plan.call, None

    def _bytes(self, of_inputs: Sequence[int]) -> int:
        """What a call adds to `Group.stats`."""
        return sum(of_inputs)

    def _late_outputs(self, call: Call, state: Any) -> Sequence[Spec]:
        """What `out=` must be, for an op whose runner appends outputs that its state sizes."""
        return call.outputs

    def result(self, call: Call, outputs: Tensors) -> Any:
        """What the user gets. By default, the first output."""
        return outputs[0]

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        """Whether autograd follows this output. By default its dtype decides."""
        return carries_gradient(output)

    def _takes_none(self, call: Call, index: int) -> bool:
        """Whether `backward` takes None, and not zeros, for an output that has had no gradient.

        Autograd then follows that output, even if only a second derivative can reach it.
        """
        return False

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The tensors that `backward` needs."""
        return ()

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        """The gradient of the sum of all ranks' losses, written in terms of other ops."""
        raise NotImplementedError


def carries_gradient(spec: Spec) -> bool:
    return spec.dtype in FLOATS or spec.dtype.name.startswith(("complex", "float8"))
