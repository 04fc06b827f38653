"""Paddle's global flags."""

import numpy as np
import pytest

import unicomm as uc


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
def test_without_views_new_and_repeated_calls_are_refused(me):
    parts = me.each([2, 3])
    x, stepped = me.mine(parts), me.mine(parts, "stepped")

    def gather():
        me.assert_same(uc.all_gather(stepped, dim=1, group=me.group), np.concatenate(parts, 1))

    gather()
    me.kit.module.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        for call in (
            gather,
            lambda: uc.all_gather_matmul(x, x, trans_b=True, group=me.group),
            lambda: uc.mxfp8_quantize(x),
        ):
            with pytest.raises(uc.UnsupportedError, match="FLAGS_use_stride_kernel=1"):
                call()
    finally:
        me.kit.module.set_flags({"FLAGS_use_stride_kernel": True})
    gather()
