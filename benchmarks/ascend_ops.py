"""What a warm fused call on an NPU asks of the host, beside the portable form. Nothing is timed.

    unicomm run -n 2 benchmarks/ascend_ops.py

Without an NPU, put `python tests/ascend/on_stand_in.py A2` before that.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import unicomm as uc
from unicomm.plugin import Peers
from unicomm_ascend import _cann

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 16, 1024, 8, 8
COLUMNS = "device ops", "with views", "HCCL calls", "host waits", "host meetings"
_ALLOCATIONS = ("aten::empty", "aten::new_empty")
_VIEWS = {
    *("as_strided", "detach", "reshape", "select", "slice", "t", "transpose", "unsqueeze"),
    *("alias", "detach_", "lift_fresh", "resolve_conj", "resolve_neg", "view"),
}

Step = Callable[[], None]


def moe(group: uc.Group, max_tokens: int | None) -> tuple[Step, Step]:
    """A call, and the check of its latest result."""
    experts, found = LOCAL_EXPERTS * group.size, []
    x, weights = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, TOP_K)
    ids = torch.rand(TOKENS, experts).argsort(1)[:, :TOP_K].contiguous()
    inputs = [tensor.npu() for tensor in (x, ids, weights)]

    def call() -> None:
        d = uc.moe_dispatch(*inputs, experts, max_tokens=max_tokens, group=group)
        found.append(uc.moe_combine(d.x, d.handle, weights=d.topk_weights))

    return call, lambda: require_close(found[-1], x.float() * weights.sum(1, keepdim=True))


def matmul(group: uc.Group, op: Any) -> tuple[Step, Step]:
    """All ranks have the same operands."""
    seeded, found = torch.Generator().manual_seed(0), []
    a, b = (torch.randn(rows, HIDDEN, generator=seeded).bfloat16() for rows in (group.size, HIDDEN))
    inputs, product = (a.npu(), b.npu()), a.float() @ b.float()
    if op is uc.all_gather_matmul:
        expected = product.repeat(group.size, 1)
    else:
        expected = group.size * product[group.rank, None]
    return lambda: found.append(op(*inputs, group=group)), lambda: require_close(
        found[-1], expected
    )


def require_close(found: Any, expected: Any) -> None:
    bound = 0.02 * float(expected.abs().max())
    torch.testing.assert_close(found.cpu().float(), expected, rtol=0, atol=bound)


def counts(call: Step) -> list[int]:
    with (
        mock.patch.object(_cann, "call", wraps=_cann.call) as cann,
        spy(Peers, "gather") as meetings,
        spy(torch.Tensor, "tolist") as reads,
        spy(torch.npu.Stream, "synchronize") as waits,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        call()
    ops = [event for event in profile.events() if is_ours(event)]
    functions = [each.args[0] for each in cann.call_args_list]
    hccl = sum(name.startswith("Hccl") and not name.startswith("HcclGet") for name in functions)
    host_waits = reads.call_count + waits.call_count
    return [sum(map(launches, ops)), len(ops), hccl, host_waits, meetings.call_count]


def spy(owner: Any, name: str) -> Any:
    original = getattr(owner, name)
    return mock.patch.object(
        owner, name, mock.create_autospec(lambda *args: None, side_effect=original)
    )


def is_ours(event: Any) -> bool:
    """Whether unicomm itself has called this op of torch or torch_npu."""
    parent = event.cpu_parent
    is_op = event.name.startswith(("aten::", "npu::"))
    return is_op and parent is not None and parent.name.startswith("unicomm.")


def launches(event: Any) -> bool:
    if event.name == "aten::to":  # only if it has to copy
        return bool(event.cpu_children)
    return not (event.name.startswith(_ALLOCATIONS) or event.name[len("aten::") :] in _VIEWS)


def main() -> None:
    world = uc.init()
    torch.npu.set_device(world.rank % torch.npu.device_count())
    cases = {
        "dispatch and combine, max_tokens": functools.partial(moe, max_tokens=TOKENS),
        "dispatch and combine": functools.partial(moe, max_tokens=None),
        "all_gather_matmul": functools.partial(matmul, op=uc.all_gather_matmul),
        "matmul_reduce_scatter": functools.partial(matmul, op=uc.matmul_reduce_scatter),
    }
    lines = [f"| Call | Form | {' | '.join(COLUMNS)} |", "|---" * (2 + len(COLUMNS)) + "|"]
    for name, case in cases.items():
        for form, setting in (("fused", "1"), ("portable", "0")):
            os.environ["UNICOMM_ASCEND_FUSED"] = setting
            with world.split(0) as group:
                call, check = case(group)
                for _ in range(2):
                    call()
                lines.append(f"| {name} | {form} | {' | '.join(map(str, counts(call)))} |")
                check()
    if world.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
