"""No plan loads a link more than the plain NCCL calls that it replaces, but as the docs say."""

import numpy as np
import pytest

from link_bytes import GPU, Machine, all_pairs, chain, planned_traffic, ring
from unicomm.plugin import DType, Spec, framework_of
from unicomm_nccl import _packed

pytestmark = pytest.mark.cpu_only

MACHINES = {
    "NVSwitch": Machine(8, 1, None, (1,)),
    "two GPUs on PCIe": Machine(2, 1, "none", (1,)),
    "bridged pairs": Machine(8, 1, "only pairs", (1, 2)),
    "PCIe on two sockets": Machine(8, 1, "none", (1, 4)),
    "two hosts": Machine(16, 2, None, (1, 8)),
}
#: A call is latency-bound while its busiest link carries no more than this.
LATENCY_BOUND_BYTES = 2 << 20
WIDTH = 4096
ROWS = [16 << power for power in range(12)]  # from 128 KiB to 256 MiB


def tensor(*shape, dtype=("bfloat16", 2)):
    return Spec(shape, DType(*dtype), GPU)


def cases(size, rows):
    """By name: the op, its inputs, outputs and parameters, and the traffic of plain NCCL calls."""
    x, share, columns = (
        tensor(rows, WIDTH),
        tensor(rows // size, WIDTH),
        tensor(rows, WIDTH // size),
    )
    gathering = ring(size, (size - 1) * share.nbytes)
    by_rows, by_columns = [rows // size] * size, [WIDTH // size] * size
    to_root = [rows] + [0] * (size - 1)
    weight = tensor(WIDTH, WIDTH)

    def fp8(count):
        scales = tensor(count, WIDTH // 128, dtype=("float32", 4))
        return [tensor(count, WIDTH, dtype=("uint8", 1)), scales]

    partial = tensor(rows * WIDTH // 128 // size, size, 128)
    stats = tensor(*partial.shape[:2], 2, dtype=("float32", 4))
    return {
        "all_reduce": ("all_reduce", [x], [x], {}, gathering + gathering),
        "all_gather": ("all_gather", [share], [x], {"sizes": by_rows}, gathering),
        "all_gather of columns": (
            "all_gather", [columns], [x], {"dim": 1, "sizes": by_columns}, gathering,
        ),
        "all_gather of FP8": (
            "all_gather", fp8(rows // size), fp8(rows), {"sizes": by_rows},
            ring(size, (size - 1) * sum(spec.nbytes for spec in fp8(rows // size))),
        ),
        "reduce_scatter": ("reduce_scatter", [x], [share], {"sizes": by_rows}, gathering),
        "reduce_scatter of columns": (
            "reduce_scatter", [x], [columns], {"dim": 1, "sizes": by_columns}, gathering,
        ),
        "reduce": (
            "reduce_scatter", [x], lambda rank: [tensor(to_root[rank], WIDTH)], {"sizes": to_root},
            chain(size, 1, x.nbytes),
        ),
        "broadcast": ("broadcast", [x], [x], {}, chain(size, 0, x.nbytes)),
        "all_gather_matmul": ("all_gather_matmul", [share, weight], [x, x], {}, gathering),
        "matmul_reduce_scatter": ("matmul_reduce_scatter", [x, weight], [share], {}, gathering),
        "swap_batch_vocab": (
            "swap_batch_vocab", [x], [tensor(rows // size, size * WIDTH)], {},
            all_pairs(size, share.nbytes),
        ),
        "helix_merge": (
            "helix_merge", [partial, stats], [tensor(partial.shape[0], 128)], {},
            all_pairs(size, (partial.nbytes + stats.nbytes) // size),
        ),
        "all_reduce_rmsnorm": (
            "all_reduce_rmsnorm", [x, x, tensor(WIDTH)], [x, x], {}, gathering + gathering,
        ),
        "quantised all_reduce": ("all_reduce", [x], [x], {"quant": "fp8"}, gathering + gathering),
    }  # fmt: skip


def worst_ratio(machine, name):
    """Our bytes over NCCL's, on any link and at any size beyond the latency-bound ones."""
    ratios = []
    for rows in ROWS:
        op, inputs, outputs, params, plain = cases(machine.size, rows)[name]

        def shapes(rank, inputs=inputs, outputs=outputs, params=params):
            return inputs, outputs(rank) if callable(outputs) else outputs, params

        ours = machine.busiest_links(planned_traffic(machine, op, shapes))
        if max(ours) > LATENCY_BOUND_BYTES:
            ratios += [a / b for a, b in zip(ours, machine.busiest_links(plain), strict=True)]
    return round(max(ratios), 1)


@pytest.mark.parametrize("machine", MACHINES)
def test_bytes_on_each_link(machine):
    ratios = {name: worst_ratio(MACHINES[machine], name) for name in cases(2, 2)}
    above_nccl = {name: ratio for name, ratio in ratios.items() if ratio > 1}
    # The norm's sum may not be rounded, so it travels in float32. A quantised all-reduce
    # has half the bytes, but sends them between all pairs.
    assert above_nccl == {
        "NVSwitch": {"all_reduce_rmsnorm": 1.5},
        "two GPUs on PCIe": {},
        "bridged pairs": {"all_reduce_rmsnorm": 2.0},
        "PCIe on two sockets": {"all_reduce_rmsnorm": 2.0, "quantised all_reduce": 1.2},
        "two hosts": {"all_reduce_rmsnorm": 2.0, "quantised all_reduce": 2.2},
    }[machine]  # fmt: skip


@pytest.mark.sizes(3)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_packed_slices_keep_their_values(me, dim):
    def run(op, x, expected, /, **params):
        framework, planner = framework_of(x), me.group._owner.planner
        out = framework.empty(framework.spec(me.tensor(expected)))
        specs = [framework.spec(x)], [framework.spec(out)]
        call = planner.call(op, *specs, {"dim": dim, **params}, framework)
        me.group._owner.collective(op, str, lambda: getattr(_packed, op)(call, None)([x], [out]))
        me.assert_same(out, expected)

    parts = me.each([3, 6, 9], "int32")
    run("all_gather", me.mine(parts), np.concatenate(parts, dim))
    run("reduce_scatter", me.mine(parts), np.split(sum(parts), 3, dim)[me.rank], op="sum")
