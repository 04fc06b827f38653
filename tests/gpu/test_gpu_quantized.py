"""Reductions with `quant` in one launch, at the sizes that select each of its kernels."""

import numpy as np
import pytest

import dense
import unicomm as uc
from jobs import on_nccl

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch"), pytest.mark.sizes(3)]


def over_the_whole_range(me, shape, dtype):
    """Neighbouring values have like sizes, from subnormal ones up to the largest."""
    count = int(np.prod(shape))
    exponents = me.rng.integers(
        *((-26, 11) if dtype == "float16" else (-135, 122)), count // 200 + 1
    )
    sizes = np.exp2(exponents.astype(np.float64)).repeat(200)[:count].reshape(shape)
    return [(part * sizes).astype(dtype) for part in me.each(shape)]


@pytest.mark.parametrize(("quant", "dtype"), [("fp8", "bfloat16"), ("mxfp8_ceil", "float32")])
def test_all_reduce_in_place_with_mixed_alignment(me, quant, dtype):
    for elements in (1, 8200, 200_008, 700_001, 9_000_008):
        parts = over_the_whole_range(me, [elements], dtype)
        x = me.mine(parts, "offset" if me.rank == 1 else "dense")
        explanation = uc.explain("all_reduce", x, quant=quant, group=me.exact)
        assert explanation.implementation == ("portable" if on_nccl() else "cuda.quantized")
        uc.all_reduce(x, quant=quant, out=x, group=me.exact)
        total = dense.reduce([dense.through_reduction(quant, part) for part in parts])
        me.assert_same(x, dense.through_reduction(quant, total).astype(dtype))


@pytest.mark.parametrize(("quant", "dtype"), [("fp8_pow2", "float16"), ("mxfp8", "bfloat16")])
def test_reduce_scatter_of_rows_that_end_within_a_block(me, quant, dtype):
    for shape, sizes in [
        ([2, 6, 200], [0, 2, 4]),
        ([3, 150, 2880], [75, 0, 75]),
        ([5, 90, 1024], [30, 30, 30]),
        ([400, 3000], [1000, 1000, 1000]),
        ([60, 1003], [0, 3, 1000]),
        ([200_000, 3], [1, 1, 1]),  # too short to pad
    ]:
        parts, options = over_the_whole_range(me, shape, dtype), {"dim": 1, "sizes": sizes}
        found = uc.reduce_scatter(me.mine(parts), **options, op="avg", quant=quant, group=me.exact)
        mine = [dense.through_reduction(quant, dense.cut(p, sizes, 1)[me.rank]) for p in parts]
        me.assert_same(found, dense.reduce(mine, "avg").astype(dtype))


@pytest.mark.not_on_nccl
@pytest.mark.parametrize("op", [uc.all_reduce, uc.reduce_scatter], ids=lambda op: op.__name__)
@pytest.mark.parametrize("rows", [3, 900, 30_000], ids=["to all", "to owners", "staged"])
def test_a_replay_that_a_rank_misses_gives_nan_and_names_it(torch, op, rows, monkeypatch):
    from unicomm._tools.one_gpu import OneGpu

    monkeypatch.setenv("UNICOMM_BACKENDS", "cuda")
    x, results = torch.full([rows, 256], 7.0, dtype=torch.bfloat16, device="cuda"), {}
    with OneGpu(3, timeout=60) as ranks:

        def call(rank):
            results[rank] = op(x, quant="fp8", group=ranks.groups[rank])

        ranks.each(call)
        graphs = ranks.capture(call)
        ranks.replay(graphs)
        assert all((result == 21).all() for result in results.values())
        for group in ranks.groups:
            group._owner.monitor.timeout = 1
        ranks.each(lambda rank: rank == 1 or graphs[rank].replay())
        assert results[0].isnan().all()
        assert results[2].isnan().all()
        with pytest.raises(uc.CommTimeoutError) as caught:
            ranks.groups[0].check()
        assert list(caught.value.ranks) == [1]
