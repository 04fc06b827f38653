"""Says which implementation a call would get, without making the call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ._call.checks import require_choice
from ._call.plan import Plan
from ._call.request import Request
from ._contracts.arguments import named
from ._contracts.backend import Call, Runner
from ._contracts.spec import Device
from ._ops.start import group_of
from ._planning.planner import Planner
from ._planning.tuning import Table, local_table, tuned_ops
from ._queue.operands import leaves
from ._registry.plugins import registry
from ._registry.steps import PORTABLE


class Explanation(str):
    """Text for people, with the same facts as attributes."""

    #: The backends that would move the call's data. Empty if none can.
    backends: list[str]
    #: `backend.name`, or "portable" for the op's form in terms of other ops.
    implementation: str | None
    #: Why each other implementation would not run.
    declined: dict[str, str]


def explain(op: str, /, *args: Any, group: Any = None, **kwargs: Any) -> Explanation:
    """Says which implementation would run a call, and why the others would not.

    It communicates nothing, so one rank may call it alone.

    Args:
        op: The op's name, such as "all_reduce".
        *args: The op's arguments.
        group: The group of the call. By default, `init()`.
        **kwargs: The op's other keywords.

    Returns:
        Text to print, with the same facts as attributes.

    Raises:
        ValueError: There is no such op, or it refuses an argument.
        TypeError: An argument has the wrong type.

    Examples:
        >>> uc.explain("all_reduce", np.ones(8)).backends
        ['shm']
    """
    package, added = sys.modules[__name__.partition(".")[0]], registry().ops
    built_in = [name for name in package.__all__ if name in (*PORTABLE, "send", "recv")]
    require_choice("explain: op", op, [*built_in, *added])
    function = added[op].function if op in added else getattr(package, op)
    group = group_of(group, leaves((*args, *kwargs.values())))
    request = Request.of(partial(function, *args, **kwargs), group)
    assert request
    try:
        plan = Plan(request.op, group, *request.op.bind(*request.args))
    except (TypeError, ValueError) as error:
        raise named(op, error) from None
    call, stand_in = request.op._explained(plan)
    return _Rehearsal(call._planner, stand_in).explain(call)


class _Rehearsal(Planner):
    """Records a planner's choices for a call and its steps. It connects and builds nothing."""

    def __init__(self, planner: Planner, stand_in: Callable[[Call], object] | None) -> None:
        self.__dict__.update(planner.__dict__)
        self._stand_in = stand_in
        self._lines: list[str] = []
        self._backends: list[str] = []
        self._choices: list[tuple[str | None, dict[str, str]]] = []
        self._depth = 0

    def explain(self, call: Call) -> Explanation:
        self.runner(self.call(call.op, call.inputs, call.outputs, call.params, call.framework))
        explanation = Explanation("\n".join(self._lines))
        explanation.backends = sorted(set(self._backends))
        explanation.implementation, explanation.declined = self._choices[0]
        return explanation

    def kernels(self, call: Call) -> Any:
        return None

    def table(self, device: Device) -> Table:
        return self.tables.get(device.type) or local_table(device, self.peers.size)

    def has_backend_for(self, call: Call) -> bool:
        chosen, reasons = self.choose(call, _unavailable_here)
        if chosen:
            self.runner(call)
        elif relevant := [label for label in reasons if _serves(label, call.device)]:
            indent = "  " * self._depth
            self._lines.append(f"{indent}without {call.op}")
            self._lines += (f"{indent}  not {label}: {reasons[label]}" for label in relevant)
        return chosen is not None

    def runner(self, call: Call) -> Runner:
        chosen, reasons = self.choose(call, _unavailable_here)
        portable = registry().portable_form(call.op)
        label = chosen.label if chosen else "portable" if portable else None
        self._choices.append((label, reasons))
        indent, verdict = "  " * self._depth, label or "no backend can run it"
        if chosen:
            self._backends.append(chosen.backend)
            verdict += "" if chosen.backend in self.connections else ", if all ranks can connect"
        self._lines.append(f"{indent}{call.op}: {verdict}")
        if call.op in tuned_ops(call.device.type):
            self._lines += (f"{indent}  {line}" for line in self._tuning_notes(call, label))
        self._lines += (f"{indent}  not {other}: {reason}" for other, reason in reasons.items())
        if portable and not chosen:
            self._depth += 1
            ((self._depth == 1 and self._stand_in) or portable)(call)
            self._depth -= 1
        return lambda inputs, outputs: None

    def _tuning_notes(self, call: Call, label: str | None) -> Iterator[str]:
        table = self.table(call.device)
        is_final = call.device.type in self.tables or self.peers.rank == 0
        proviso = "" if is_final else ", if rank 0 has the same file"
        if table.problem:
            yield table.problem + proviso
        elif tuned := table.fastest(call):
            verdict = "chosen by tuning" if tuned == label else f"tuning prefers {tuned}"
            yield f"{verdict} ({table.path}){proviso}"


def _serves(label: str, device: Device) -> bool:
    backend = registry().backends.get(label.partition(".")[0])
    return backend is not None and backend.device_type == device.type


def _unavailable_here(backend: str, device: Device) -> str | None:
    return registry().backends[backend].unavailable()
