"""What is worked out once for all calls with the same specs and values."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._contracts.backend import PointerRunner, Runner
from .._contracts.framework import Framework
from .._contracts.op import Op, Site, Tensors
from .._contracts.spec import CPU, Spec, Tensor
from .._groups.group import Group
from .._health.history import signature
from .checks import describe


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
        self.runner: Runner | None = None
        self.allocators = tuple(map(self.framework.allocator, checked.outputs))
        self.input_bytes = [spec.nbytes for spec in inputs]
        self.output_bytes = [spec.nbytes for spec in checked.outputs]
        #: For each output, the key of a tensor that has passed as its `out`.
        self.out_keys: list[Hashable] = [None] * len(checked.outputs)
        self._expected = checked.outputs

    def expect(self, outputs: Sequence[Spec]) -> None:
        """Sets what `out` is checked against, where that differs between calls."""
        if outputs != self._expected:
            self.output_bytes = [spec.nbytes for spec in outputs]
            self.out_keys, self._expected = [None] * len(outputs), outputs

    def add_fast_path(self, runner: Runner, args: tuple[Any, ...], out: Any) -> None:
        """Lets calls like this one run natively. The fields are those of FastPath::Entry."""
        op, call, framework = self.op, self.call, self.framework
        run: Callable[..., None] = runner
        needs_python: Callable[[Tensors], bool] = framework.needs_grad
        if op._repeats_any_runner:
            needs_python = functools.partial(_needs_grad_or_cast, framework)
        elif isinstance(runner, PointerRunner):
            run = runner.function
        entry = (
            self.fingerprint,
            self.text,
            op.in_place,
            run,
            needs_python,
            self.allocators,
            functools.partial(op.result, call),
            framework.mark_written,
            *framework.profiler_flag,
            tuple(framework.idle_probes),
            op._repeats_any_runner,
        )
        if call.outputs:
            self.group._owner.fast_path.add(op, args, out, len(call.inputs), entry)

    def with_outputs(self, outputs: list[Tensor]) -> Plan:
        """For a call that has run already: a copy whose `execute` only gives these."""
        made = copy.copy(self)
        made.execute = lambda *_: outputs  # type: ignore[method-assign]
        return made

    def execute(self, tensors: Tensors, state: Any, outputs: list[Tensor] | None) -> list[Tensor]:
        framework = self.framework
        inputs = [*tensors] if self.op.takes_strides else [*map(framework.dense, tensors)]
        if state is not None:
            inputs.append(state)
        if outputs is None:
            outputs = [allocate() for allocate in self.allocators]
        self.runner(inputs, outputs)  # type: ignore[misc]
        return outputs


def _needs_grad_or_cast(framework: Framework, tensors: Tensors) -> bool:
    return framework.needs_grad(tensors) or framework.autocast(tensors) is not tensors
