"""All-reduce, all-gather, reduce-scatter and broadcast against dense results."""

import numpy as np
import pytest

import dense
import unicomm as uc
from contract import as_tests
from ranks import Pool, Team
from unicomm._conformance import cases

globals().update(as_tests(cases.collectives))


@pytest.mark.cpu_only
@pytest.mark.sizes(4)
def test_the_default_group_is_the_world(me):
    me.assert_same(uc.all_gather(me.tensor([me.rank])), [0, 1, 2, 3])


@pytest.mark.cpu_only
@pytest.mark.frameworks("numpy")
@pytest.mark.sizes(2)
def test_offsets_past_2_gib(me):
    # Pages of zeros that are only read take no memory.
    length, tail = 2**31 + 64, np.arange(1, 65, dtype=np.uint8)
    x = np.zeros(length, np.uint8)
    x[-64:] = tail * (me.rank + 1)
    share = uc.reduce_scatter(x.reshape(-1, 64), sizes=[2**25, 1], group=me.group)
    me.assert_same(share[-1], 3 * tail * me.rank)
    del share
    sizes = [length - 64, 64]
    joined = uc.all_gather(dense.cut(x, sizes)[me.rank], sizes=sizes, group=me.group)
    me.assert_same(joined[-64:], 2 * tail)
    assert not joined[:-64].any()
    del joined
    uc.all_reduce(x, out=x, group=me.group)
    me.assert_same(x[-64:], 3 * tail)
    assert not x[:-64].any()


@pytest.mark.cpu_only
@pytest.mark.parametrize("direct", ["0", "1"])
def test_large_exchanges_with_and_without_direct_reads(direct):
    def body(me):
        for _ in range(6):  # past the calls that try each kind of store
            parts = me.each((6, 300_001))
            swapped = uc.all_to_all(me.mine(parts), concat_dim=1, group=me.group)
            me.assert_same(swapped, np.split(np.concatenate(parts, 1), me.size)[me.rank])
            me.assert_same(uc.all_reduce(me.mine(parts), group=me.group), dense.reduce(parts))

    with Pool(size=3, env={"UNICOMM_DIRECT_READS": direct}) as pool:
        for size in (2, 3):
            pool.run(body, Team("numpy", size))
