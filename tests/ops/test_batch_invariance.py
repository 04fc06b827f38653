"""A row's bits do not depend on the rows beside it, though their number chooses the kernel."""

import pytest

import unicomm as uc

#: They reach each algorithm of each backend, and each shape of the fused norm's grid.
ROW_COUNTS = (1, 2, 9, 40, 300, 700)


def assert_same_in_every_batch(me, op, *operands):
    """`op` takes the first rows of each operand, and returns a tuple."""
    whole = [*map(me.numpy, op(*map(me.tensor, operands)))]
    for count in ROW_COUNTS[:-1]:
        # From the end, so that each row also changes its place.
        results = op(*(me.tensor(operand[-count:]) for operand in operands))
        for found, expected in zip(results, whole, strict=True):
            me.assert_same(found, expected[-count:])


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_all_reduce_and_the_fused_norm(me, dtype):
    width = 4104
    x, residual = (me.each([ROW_COUNTS[-1], width], dtype)[me.rank] for _ in range(2))
    weight = me.tensor(me.random([width], dtype))

    def ops(x, residual):
        normed, h = uc.all_reduce_rmsnorm(x, residual, weight, group=me.exact)
        return uc.all_reduce(x, group=me.exact), normed, h

    assert_same_in_every_batch(me, ops, x, residual)
