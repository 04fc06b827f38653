"""DeepEP's `*_wait_recv_cost_stats`: by rank, the time that calls have waited for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor, device_waits, framework_of

from .scheduling import Step


def adding_waits(group: uc.Group, step: Step) -> Step:
    """The step with one more operand, to which it adds the nanoseconds of its own waits."""

    def timed(*operands: Any) -> Sequence[Tensor]:
        *operands_of_step, totals = operands
        framework = framework_of(totals)
        assert framework is not None
        device = framework.device(totals)

        def seen_by_host() -> list[float]:
            totals.tolist()  # waits for the device, so that no wait goes to another call
            return group.stats().waited_for

        before = device_waits(group, framework, device)
        seconds = seen_by_host() if before is None else []
        made = step(*operands_of_step)  # the first one connects, and a device then counts from 0
        if (after := device_waits(group, framework, device)) is not None:
            totals.add_(after if before is None else after - before)
        else:
            waits = zip(seen_by_host(), seconds, strict=True)
            totals.add_(framework.from_ints([round((a - b) * 1e9) for a, b in waits], device))
        return made

    return timed
