"""Checks what an implementation asks of `call.step`. MoE builds steps on every call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._contracts.backend import Call
from .._contracts.params import MISSING, Schema
from .._contracts.spec import Spec
from .._system.spelling import did_you_mean


def name_builder(call: Call) -> str:
    return f"{call._builder or 'the portable form'} for {call.op}"


def require_specs(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
    if not (inputs or outputs):
        raise ValueError("it needs an input or an output, which gives its device")
    for spec in (*inputs, *outputs):
        if not isinstance(spec, Spec):
            raise TypeError(f"its inputs and outputs must be Specs, not {type(spec).__name__}")


def complete_params(step: Call, schema: Schema, passed_on: Mapping[str, Any]) -> None:
    """Replaces `step.params` by the checked values and the defaults.

    Other keys are kept: those `passed_on` from the asking call, and a plugin's notes to its own
    implementations. But one that stands beside a missing parameter was probably meant for it.
    """
    params = step.params = dict(step.params)
    if left_out := [name for name in schema if name not in params]:
        for name in params:
            if name not in schema and name not in passed_on:
                raise TypeError(
                    f"it has no parameter {name!r}, only {', '.join(schema)}"
                    f"{did_you_mean(name, left_out)}"
                )
    for name, param in schema.items():
        value = params.get(name, param.default)
        if value is MISSING:
            raise TypeError(f"{name} must be given")
        if param.check:
            value = param.check(value, step)
        if value is not MISSING:
            params[name] = value
