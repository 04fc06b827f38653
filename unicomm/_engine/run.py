"""What an op defines, and the path that every call takes from its arguments to a runner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._contracts.backend import Call, PointerRunner, Runner
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.spec import FLOAT32, FLOATS, Spec, Tensor
from .._groups.group import Group
from .._groups.join import resolve
from .._health.monitor import signature
from .._registry.plugins import FRAMEWORK_BY_TYPE
from .checks import describe
from .outputs import admit_out

_MAX_PLANS = 4096

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]

#: The states that compiled calls have made, by group and ticket. See _tracing/steps.py.
TICKETED: dict[tuple[Group, int], Any] = {}


class Site(NamedTuple):
    """Where a call is made."""

    rank: int
    size: int
    framework: Framework


class Checked(NamedTuple):
    outputs: Sequence[Spec]
    #: The arguments as implementations see them.
    params: dict[str, Any]
    #: The arguments that all ranks must agree on, as errors show them.
    text: str


class Op:
    name: str
    operands: tuple[str, ...] = ("x",)
    #: Implementations cope with an output that is the input.
    in_place = False
    #: The runner gets the inputs with their strides.
    takes_strides = False
    differentiable = True

    def bind(self, *args: Any) -> tuple[Tensors, tuple[Hashable, ...]]:
        """Splits the arguments into tensors and values. It runs on every call."""
        count = len(self.operands)
        return args[:count], args[count:]

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return self.operands

    def check(self, site: Site, inputs: Sequence[Spec], *values: Any) -> Checked:
        """Raises ValueError or TypeError for bad arguments. It runs once for each plan."""
        raise NotImplementedError

    def admit(self, plan: Plan, tensors: Tensors, state: Any) -> int:
        """Checks what can differ between calls with one plan.

        Only an op that is given a `state` needs it. Returns the number of the earlier call that
        this one refers to, or 0.
        """
        raise NotImplementedError

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs[0]

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return carries_gradient(output)

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        """The tensors that `backward` needs."""
        return ()

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        """The gradient of the sum of all ranks' losses, written in terms of other ops."""
        raise NotImplementedError


def carries_gradient(spec: Spec) -> bool:
    return spec.dtype in FLOATS or spec.dtype.name.startswith(("complex", "float8"))


def summed(framework: Framework, add: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    """`add(grad)`, also for the dtypes that can travel and have gradients, but not be reduced."""
    dtype, xp = framework.spec(grad).dtype, framework.namespace
    if dtype.name.startswith("complex"):
        return xp.complex(*(add(framework.dense(part(grad))) for part in (xp.real, xp.imag)))
    return add(grad if dtype in FLOATS else framework.cast(grad, FLOAT32))


class Plan:
    """Everything about a call that follows from its specs and values."""

    def __init__(self, op: Op, group: Group, tensors: Tensors, values: tuple[Any, ...]) -> None:
        names = op.operand_names(len(tensors), *values)
        self.framework, inputs = describe(names, tensors, group)
        checked = op.check(Site(group.rank, group.size, self.framework), inputs, *values)
        self.op, self.group = op, group
        self.call = group._planner.call(
            op.name, inputs, checked.outputs, checked.params, self.framework
        )
        mode = ", deterministic" if self.call.deterministic else ""
        self.fingerprint, self.text = signature(
            f"{op.name}({checked.text}) on {self.call.device.type}{mode}"
        )
        self.runner: Runner | None = None
        self.has_fast_path = False
        self.allocators = tuple(map(self.framework.allocator, checked.outputs))
        self.input_bytes = [spec.nbytes for spec in inputs]
        self.output_bytes = [spec.nbytes for spec in checked.outputs]
        #: For each output, the key of a tensor that has passed as its `out`.
        self.out_keys: list[Hashable] = [None] * len(checked.outputs)

    def add_fast_path(self, runner: PointerRunner, args: tuple[Any, ...], out: Any) -> None:
        """Lets calls like this one run natively. The fields are those of FastPath::Entry."""
        op, call, framework = self.op, self.call, self.framework
        entry = (
            self.fingerprint,
            self.text,
            op.in_place,
            runner.function,
            framework.needs_grad,
            self.allocators,
            functools.partial(op.result, call),
            framework.mark_written,
            *framework.profiler_flag,
        )
        self.has_fast_path = True
        self.group._fast_path.add(op, args, out, len(call.inputs), entry)

    def execute(self, tensors: Tensors, state: Any, outputs: list[Tensor] | None) -> list[Tensor]:
        framework = self.framework
        inputs = [*tensors] if self.op.takes_strides else [*map(framework.dense, tensors)]
        if state is not None:
            inputs.append(state)
        if outputs is None:
            outputs = [allocate() for allocate in self.allocators]
        self.runner(inputs, outputs)  # type: ignore[misc]
        return outputs


class Node:
    """A differentiable call. It outlives the forward pass, so it holds no input or output."""

    def __init__(self, plan: Plan, state: Any) -> None:
        self._plan, self._op, self.state = plan, plan.op, state
        self.name, self.call, self.group = plan.op.name, plan.call, plan.group
        self._call_log = plan.group._monitor.call_log
        self._number = plan.group._monitor.calls
        self.needs: Sequence[bool] = ()
        #: Whether this rank has done its part of the forward call.
        self.ran = False
        #: The spec of each output that has a gradient, else None.
        self._outputs: list[Spec | None] = []

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        op = self._op
        outputs = self._plan.execute(inputs, self.state, None)
        self.ran = True
        self._outputs = [
            spec if op.has_gradient(self.call, index, spec) else None
            for index, spec in enumerate(
                self.call.outputs or map(self.call.framework.spec, outputs)
            )
        ]
        return outputs, op.saved(self.call, inputs, outputs)

    def constants(self, outputs: Tensors) -> list[Tensor]:
        return [t for t, spec in zip(outputs, self._outputs, strict=True) if spec is None]

    def backward(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        framework = self.call.framework
        # An output that this rank's loss ignores may count in another's: its zeros must travel.
        whole = [
            None if spec is None else framework.zeros(spec) if grad is None else grad
            for grad, spec in zip(grads, self._outputs, strict=True)
        ]
        return self._propagate(saved, whole, needs)

    def _propagate(self, saved: Tensors, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        framework = self.call.framework
        self.needs = needs
        flags, key = framework.profiler_flag
        with self.group._lock:
            end_span = framework.begin_span(f"unicomm.{self.name}.backward") if flags[key] else None
            self._call_log.origin = self._number
            try:
                results = self._op.backward(self, saved, grads)
            finally:
                self._call_log.origin = 0
                if end_span:
                    end_span()
        return [
            framework.cast(result, spec.dtype) if needed and result is not None else None
            for result, spec, needed in zip(results, self.call.inputs, needs, strict=True)
        ]


class Intercepted(Exception):
    """Given as `group=`, the class stops a call, which raises it with the op and its arguments."""


def run(op: Op, group: Any, args: tuple[Any, ...], out: Any = None, state: Any = None) -> Any:
    """Makes one collective call. Small messages pay for every line here."""
    if type(group) is not Group:
        if group is Intercepted:
            raise Intercepted(op, args)
        group = resolve(group)
    try:
        result = group._fast_path.call(op, args, out)
    except BaseException as error:
        group._monitor.abandon(op.name, error)
        raise
    return _check_and_run(op, group, args, out, state) if result is None else result


def _check_and_run(op: Op, group: Group, args: tuple[Any, ...], out: Any, state: Any) -> Any:
    with group._lock:
        try:
            tensors, values = op.bind(*args)
            try:
                framework = FRAMEWORK_BY_TYPE[type(tensors[0])]
                plan = group._plans[(op, values, *map(framework.key, tensors))]
            except Exception:  # a new call or a bad one; planning says which
                plan = None
            if plan is None:
                group._require_open()
                plan = Plan(op, group, tensors, values)
                framework = plan.framework
                remember(group, (op, values, *map(framework.key, tensors)), plan)
            subject = 0
            if state is not None:
                if hasattr(state, "_ticket"):  # it comes from compiled code
                    state = TICKETED[group, state._ticket.item()]
                subject = op.admit(plan, tensors, state)
            if out is not None:
                targets, direct = admit_out(plan, tensors, out)
        except Exception as error:
            if not group._ended:
                group._monitor.refuse(op.name, error)
            raise named(op.name, error) from error.__cause__

        monitor = group._monitor
        if not monitor.call_log.enter(plan.fingerprint, plan.text, subject):
            monitor.reject()
        node = end_span = None
        try:
            flags, key = framework.profiler_flag
            if flags[key]:
                end_span = framework.begin_span(f"unicomm.{op.name}")
            if plan.runner is None:
                plan.runner = group._planner.whole_call_runner(plan.call)
            if (
                type(plan.runner) is PointerRunner
                and (group._fast_path.lacks_entry or not plan.has_fast_path)
                and plan.call.outputs
            ):
                plan.add_fast_path(plan.runner, args, out)
            if out is not None:
                results = plan.execute(tensors, None, targets if direct else None)
                for index, target in enumerate(targets):
                    if not direct:
                        framework.copy(target, results[index])
                    framework.mark_written(target)
                return tuple(out) if type(out) is list else out
            if framework.needs_grad(tensors) and op.differentiable:
                node = Node(plan, state)
                return op.result(plan.call, framework.differentiate(node, tensors))
            return op.result(plan.call, plan.execute(tensors, state, None))
        except BaseException as error:
            if node is not None and node.ran:
                raise  # no peer is left waiting; torch's checkpoint ends a recomputation this way
            # Every rank finds a call unsupported alike, before any has sent anything.
            if plan.runner is not None or not isinstance(error, UnsupportedError):
                monitor.abandon(op.name, error)
            raise
        finally:
            if end_span:
                end_span()


def named(op: str, error: Exception) -> Exception:
    """Puts the op's name before the message of a bad-argument error."""
    if type(error) in (TypeError, ValueError):
        error.args = (f"{op}: {error}",)
    return error


def remember(group: Group, key: Hashable, plan: Any) -> Any:
    if len(group._plans) >= _MAX_PLANS:  # token counts make new keys without end
        group._forget_plans()
    group._plans[key] = plan
    return plan
