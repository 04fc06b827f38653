"""Chooses an implementation for each call, the same one on every rank."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._contracts.arguments import named
from .._contracts.backend import Call, Connection, Implementation, Runner
from .._contracts.errors import UnsupportedError
from .._contracts.framework import Framework
from .._contracts.kernels import Kernels
from .._contracts.spec import Device, Spec
from .._health.monitor import Monitor
from .._registry.frameworks import kernels_for
from .._registry.plugins import registry
from .._registry.steps import not_understood
from .._system.interrupts import reraise_interrupt
from .._system.log import apply_log_setting, log
from .._system.spelling import did_you_mean
from .._transport.peers import Peers
from . import crosscheck
from .capabilities import Capabilities
from .step_checks import complete_params, name_builder, require_specs
from .tuning import Table, agreed_table, tuned_ops


class Planner:
    def __init__(
        self, peers: Peers, monitor: Monitor, capabilities: Capabilities, deterministic: bool
    ) -> None:
        apply_log_setting()
        self.peers, self.monitor, self.capabilities = peers, monitor, capabilities
        self.deterministic = deterministic
        #: The planner for this host's share of a group that spans several.
        self.on_host: Planner | None = None
        #: By backend: the connection and its device.
        self.connections: dict[str, tuple[Connection, Device]] = {}
        #: By device type: the tuning that all ranks use.
        self.tables: dict[str, Table] = {}
        #: What ops keep for as long as the group lives, under keys of their own.
        self.op_state: dict[object, Any] = {}
        #: By backend: why it could not connect.
        self._unconnectable: dict[str, str] = {}
        self._logged: set[tuple[str, Device, str]] = set()
        #: By op: each implementation, and why the group cannot use it.
        self._candidates = self._vetoed_candidates()

    def configured(self, backends: list[str]) -> Planner:
        """A planner with the same connections that uses only these backends, or all if none.

        This one stays as it is, for the handles and backward passes of the calls that it planned.
        """
        other = copy.copy(self)
        other.capabilities = self.capabilities.configured(backends)
        other._candidates = other._vetoed_candidates()
        other.on_host = self.on_host and self.on_host.configured(backends)
        return other

    def call(
        self,
        op: str,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        params: Mapping[str, Any],
        framework: Framework,
    ) -> Call:
        device = (inputs or outputs)[0].device
        rank, size = self.peers.rank, self.peers.size
        return Call(
            op, inputs, outputs, params, framework, device, rank, size, self.deterministic, self
        )

    def step_call(
        self,
        asker: Call,
        op: str,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        params: Mapping[str, Any],
    ) -> Call:
        """A part of another call, checked against its schema and with its defaults."""
        try:
            require_specs(inputs, outputs)
            step = self.call(op, inputs, outputs, params, asker.framework)
            if schema := registry().schema(op):
                complete_params(step, schema, asker.params)
        except (TypeError, ValueError) as error:
            raise named(f"step {op}, asked for by {name_builder(asker)}", error) from None
        return step

    def step_runner(
        self,
        asker: Call,
        op: str,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        params: Mapping[str, Any],
    ) -> Runner:
        # A plugin may have a step of its own that only an implementation names.
        if op not in self._candidates and op not in (known := registry().step_names()):
            raise UnsupportedError(
                f"step {op}, asked for by {name_builder(asker)}: there is no such step"
                f"{did_you_mean(op, known)}"
            )
        return self.runner(self.step_call(asker, op, inputs, outputs, params))

    def kernels(self, call: Call) -> Kernels:
        return kernels_for(call.framework, call.device).with_threads(self.peers.threads)

    def has_backend_for(self, call: Call) -> bool:
        """Collective, like `runner`: whether some backend has its own form of the call."""
        return self.choose(call, self._connect)[0] is not None

    def portable(self, call: Call) -> Runner:
        build = registry().portable_form(call.op)
        if build is None:
            raise UnsupportedError(f"{call.op} has no portable form")
        self._log_choice(call, "portable")
        return build(replace(call, _builder=None) if call._builder else call)

    def reaches(self, device: Device) -> bool:
        """Whether a backend that the group may use has connected on the device."""
        return any(
            connected == device and self.capabilities.allows(name)
            for name, (_, connected) in self.connections.items()
        )

    def whole_call_runner(self, call: Call) -> Runner:
        runner = self.runner(call)
        if not any(self.peers.hosts):
            return runner
        if self.capabilities.checks:
            runner = crosscheck.after(self.peers._barrier, runner)

        def on_cpu(inputs: Sequence[Any], outputs: list[Any]) -> None:
            runner(inputs, outputs)
            self.monitor.pass_on_wait()

        return on_cpu if call.device.type == "cpu" else runner

    def runner(self, call: Call) -> Runner:
        chosen, reasons = self.choose(call, self._connect)
        if chosen is not None:
            self._log_choice(call, chosen.label)
            return self._built(chosen, call)
        lines = [f"\n  {call.op} on {label}: {reason}" for label, reason in reasons.items()]
        try:
            if registry().portable_form(call.op):
                return self.portable(call)
        except UnsupportedError as error:
            reraise_interrupt(error)
            lines.append(f"\n  {error}")
        broken = ((name, why) for name, why in registry().plugins.items() if why)
        lines += (f"\n  plugin {name} failed to load: {why}" for name, why in broken)
        raise UnsupportedError(f"no backend can run {call.op} on {call.device}{''.join(lines)}")

    def choose(
        self, call: Call, unusable: Callable[[str, Device], str | None]
    ) -> tuple[Implementation | None, dict[str, str]]:
        """The implementation to run, if any, and why each other one will not."""
        chosen, reasons = None, {}
        tuned, candidates = self.tuned(call), self._candidates.get(call.op, ())
        for found, veto in sorted(candidates, key=lambda pair: pair[0].label != tuned):
            backend = registry().backends.get(found.backend)
            reason: str | None
            call._builder = found.label  # its `declines` may ask about steps too
            if backend is None:
                reason = "its backend is not installed"
            elif backend.device_type != call.device.type:
                reason = f"it serves {backend.device_type} tensors"
            else:
                reason = (
                    veto
                    or self._unconnectable.get(found.backend)
                    or not_understood(found, call)
                    or found.declines(call)
                )
            if reason is None and chosen:
                reason = f"{chosen.label} is preferred"
            if reason is None and found.label != tuned:
                reason = found.defers(call)
            reason = reason or unusable(found.backend, call.device)
            if reason is None and found.label != tuned:
                reason = self._deferred_once_connected(found, call, unusable)
            if reason is None:
                chosen = found
            else:
                reasons[found.label] = reason
        call._builder = chosen.label if chosen else None
        return chosen, reasons

    def _deferred_once_connected(
        self, found: Implementation, call: Call, unusable: Callable[[str, Device], str | None]
    ) -> str | None:
        """A whole backend defers a call only if another one can take it."""
        if (name := found.backend) not in self.connections:
            return None
        connection, _ = self.connections[name]
        reason = connection.defers_call(call)
        for carrier, veto in self._candidates.get("exchange_bytes", ()) if reason else ():
            other = registry().backends.get(carrier.backend)
            if veto or other is None or other.name in (name, *self._unconnectable):
                continue
            if other.device_type == call.device.type and unusable(other.name, call.device) is None:
                return reason
        return connection.defers_implementation(found.name, call)

    def tuned(self, call: Call) -> str | None:
        """The label of the implementation that was measured to be fastest for the call."""
        if call.op not in tuned_ops(call.device.type):
            return None
        return self.table(call.device).fastest(call)

    def table(self, device: Device) -> Table:
        """Collective the first time for each device type."""
        if device.type not in self.tables:
            self.peers._barrier()  # unlike a gather, it names a late rank and its latest calls
            self.tables[device.type] = agreed_table(self.peers, device)
        return self.tables[device.type]

    def connect_all(self, device: Device) -> None:
        """Collective. Afterwards two ranks can plan a send on the device without the others."""
        usable = {found.backend for found, veto in self._candidates.get("send", ()) if veto is None}
        for name, backend in sorted(registry().backends.items()):
            if name in usable and backend.device_type == device.type:
                self._connect(name, device)

    def synchronize(self) -> None:
        for connection, _ in list(self.connections.values()):
            connection.synchronize()

    def close(self) -> None:
        while self.connections:
            self.connections.popitem()[1][0].close()

    def _built(self, chosen: Implementation, call: Call) -> Runner:
        connection = self.connections[chosen.backend][0]
        runner = chosen.build(call, connection)
        if connection.asynchronous:
            ledger = self.monitor.history.ledger
            runner = crosscheck.recorded(ledger, self.peers.names, call, runner)
        if self.capabilities.checks and call.op == "exchange_bytes":
            return crosscheck.after(lambda: crosscheck.compare_sizes(self.peers, call), runner)
        return runner

    def _log_choice(self, call: Call, label: str) -> None:
        """Not for each new shape: token counts make those without end."""
        choice = call.op, call.device, label
        if log.isEnabledFor(logging.DEBUG) and choice not in self._logged:
            self._logged.add(choice)
            specs = ", ".join(map(str, call.inputs or call.outputs))
            log.debug("%s: %s(%s) on %s: %s", self._who(), call.op, specs, call.device, label)

    def _who(self) -> str:
        return f"rank {self.monitor.rank} of {self.monitor.size}"

    def _vetoed_candidates(self) -> dict[str, list[tuple[Implementation, str | None]]]:
        candidates: dict[str, list[tuple[Implementation, str | None]]] = {}
        for found in registry().implementations:
            candidates.setdefault(found.op, []).append((found, self._veto(found)))
        return candidates

    def _veto(self, found: Implementation) -> str | None:
        backend = registry().backends.get(found.backend)
        return self.capabilities.objection(found) or (
            backend.unfit(self.peers) if backend else None
        )

    def _connect(self, name: str, device: Device) -> str | None:
        """Collective the first time: all ranks get here in the same call, as they choose alike."""
        if name not in self.connections:
            backend = registry().backends[name]
            try:
                with self.peers._setting_up():
                    self.peers.agree(backend.unavailable())
                    connection = backend.connect(self.peers, device)
            except UnsupportedError as error:
                reraise_interrupt(error)
                log.info("%s: backend %s is unavailable: %s", self._who(), name, error)
                return self._unconnectable.setdefault(name, str(error))
            self.connections[name] = connection, device
            if connection.asynchronous:
                self.monitor.supervise(connection.fault, connection.abort)
        return None
