"""What is worked out once for all calls with the same specs and values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from .._contracts.backend import Call, PointerRunner, Runner
from .._contracts.framework import Framework
from .._contracts.op import Op, Site, Tensors
from .._contracts.spec import CPU, Spec, Tensor
from .._groups.group import Group
from .._health.history import signature
from .._queue.operands import leaves
from .checks import describe
from .node import OutputRoles, record

if TYPE_CHECKING:
    from .request import Request

#: A named tuple's own constructor is slow.
_new = tuple.__new__


class Plan:
    """Everything about a call that follows from its specs and values."""

    def __init__(self, op: Op, group: Group, tensors: Tensors, values: tuple[Any, ...]) -> None:
        names = op.operand_names(len(tensors), *values)
        self.framework, inputs = describe(names, tensors, group)
        checked = op.check(Site(group.rank, group.size, self.framework), inputs, *values)
        self.op, self.group = op, group
        self.call = group._owner.planner.call(
            op.name, inputs, checked.outputs, checked.params, self.framework
        )
        self.on_cpu = self.call.device == CPU
        mode = ", deterministic" if self.call.deterministic else ""
        self.fingerprint, self.text = signature(
            f"{op.name}({checked.text}) on {self.call.device.type}{mode}"
        )
        #: The op's calls and bytes in `Group.stats`.
        self.totals = group._owner.totals[op.name]
        self.runner: Runner | None = None
        self._refit: Callable[..., Any] | None = None
        self._size()

    def resized(self, rows: Sequence[tuple[int, ...]], values: tuple[Any, ...]) -> Plan | None:
        """The plan of a call that differs in its row counts, if the op finds nothing wrong.

        A runner with a method `resized(call)` is not chosen and built again.
        """
        model = self.call
        inputs = [
            _new(Spec, (first + shape[1:], dtype, device))
            for first, (shape, dtype, device) in zip(rows, model.inputs, strict=False)
        ]
        if (checked := self.op._resized(model, inputs, *values)) is None:
            return None
        plan, call = object.__new__(Plan), object.__new__(Call)
        vars(call).update(
            vars(model), inputs=inputs, outputs=checked.outputs, params=checked.params
        )
        vars(plan).update(vars(self), call=call)
        resize = getattr(self.runner, "resized", None)
        plan.runner = resize(plan.call) if resize else None
        plan._size()
        return plan

    def _size(self) -> None:
        self._allocators: tuple[Callable[[], Tensor], ...] | None = None
        self._is_repeated = False
        self.input_bytes = [prod(shape) * dtype.itemsize for shape, dtype, _ in self.call.inputs]
        self.nbytes = self.op._bytes(self.input_bytes)
        #: By index of an output: its spec and bytes, and the key of a tensor that has passed as it.
        self.known_outs: dict[int, tuple[Spec, int, Hashable]] = {}
        self.output_roles: OutputRoles | None = None

    def allocators(self) -> tuple[Callable[[], Tensor], ...]:
        """Made when first needed, as a call with `out` has no use for them."""
        if self._allocators is None:
            self._allocators = tuple(map(self.framework.allocator, self.call.outputs))
        return self._allocators

    def choose(self) -> None:
        """Collective, as it may connect a backend."""
        runner = self.op._runner(self)
        if getattr(runner, "allocates_outputs", False):
            self._allocators = ()
        self.runner, self._refit = runner, self.op._refit(self.call, runner)

    def offer_to_fast_path(self, request: Request) -> None:
        op, fast_path, runner = self.op, self.group._owner.fast_path, self.runner
        is_repeated, self._is_repeated = self._is_repeated, True
        if runner is None:
            for tensor in request.tensors if op._repeats_any_runner else ():
                fast_path.add_type_of(tensor)  # a weight often has a type of its own
        elif is_repeated and fast_path.lacks_entry:
            if type(runner) is PointerRunner and not op._autocasts:
                self._add_entry(request, runner.function)
            elif op._repeats_any_runner and self._takes_arguments_plainly(request):
                self._add_entry(request, runner)
        if fast_path.lacks_family and self._refit and op._family(*request.values):
            self._add_entry(request, None, self._refit)

    def _takes_arguments_plainly(self, request: Request) -> bool:
        """Whether its tensors are the arguments, or only their casts."""
        if _has_arguments_as_given(request):
            return True
        if not self.op._autocasts or len({spec.dtype for spec in self.call.inputs}) > 1:
            return False  # scales keep their type, which only `bind` knows
        given = leaves(request.args)[: len(request.tensors)]
        return self.framework.intercept(given)[0] is given

    def _add_entry(self, request: Request, run: object, refit: object = None) -> None:
        """Lets calls like this one run natively. The fields are those of FastPath::Entry."""
        op, call, framework = self.op, self.call, self.framework
        entry = (
            self.fingerprint,
            self.text,
            op.in_place,
            run,
            _own(framework.needs_grad, Framework),
            self.allocators(),
            _own(op.result, Op) and partial(op.result, call),
            _own(framework.mark_written, Framework),
            *framework.profiler_flag,
            tuple(framework.idle_probes),
            run is self.runner,
            partial(record, self, None) if op.differentiable else None,
            self.totals.buffer_info()[0],
            self.nbytes,
            (framework, call.device),
            refit,
            _autocast_like(request, framework) if op._autocasts else None,
        )
        if call.outputs:
            fast_path = self.group._owner.fast_path
            fast_path.add(op, request.args, request.out, len(call.inputs), entry)

    def execute(self, tensors: Tensors, state: Any, outputs: list[Tensor] | None) -> list[Tensor]:
        framework = self.framework
        inputs = [*tensors] if self.op.takes_strides else [*map(framework.dense, tensors)]
        if state is not None:
            inputs.append(state)
        if outputs is None:
            outputs = [allocate() for allocate in self.allocators()]
        self.runner(inputs, outputs)  # type: ignore[misc]
        return outputs


def _has_arguments_as_given(request: Request) -> bool:
    return all(map(operator.is_, request.tensors, leaves(request.args)))


def _autocast_like(request: Request, framework: Framework) -> Callable[[Tensors], Tensors | None]:
    """Casts a later call's tensors, or gives None if autocast now treats them otherwise."""
    planned = None if _has_arguments_as_given(request) else [t.dtype for t in request.tensors]

    def autocast(tensors: Tensors) -> Tensors | None:
        cast = framework.autocast(tensors)
        found = None if cast is tensors else [tensor.dtype for tensor in cast]
        return cast if found == planned else None

    return autocast


def _own(method: Any, base: type) -> Any:
    """None if it is the base class's, which the fast path need not call."""
    inherited = getattr(base, getattr(method, "__name__", ""), None)
    return None if inherited and getattr(method, "__func__", None) is inherited else method
