"""`explain` names what would run, and takes no turn in the group."""

import numpy as np
import pytest

import unicomm as uc
from ranks import Pool, Team

pytestmark = pytest.mark.sizes(2)


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_the_algorithm_follows_the_size(me):
    small, large = (
        uc.explain("all_reduce", me.tensor(np.ones(n, np.float32)), group=me.group)
        for n in (1, 2**20)
    )
    assert (small.implementation, large.implementation) == ("shm.one_shot", "shm.two_shot")
    assert small.backends == large.backends == ["shm"]
    assert "shm.one_shot is preferred" in small.declined["shm.two_shot"]
    assert large.declined["shm.one_shot"] in large


def test_every_op_on_one_rank_alone(me):
    x, row, ids = me.tensor(me.random([2, 2])), me.tensor(me.random([2])), me.tensor([[0, 1]] * 2)
    d = uc.moe_dispatch(x, ids, x, 2, group=me.group)
    calls = {
        **dict.fromkeys(["all_reduce", "all_gather", "reduce_scatter", "broadcast"], (x,)),
        **dict.fromkeys(["all_to_all", "swap_batch_vocab"], (x,)),
        **dict.fromkeys(["all_gather_matmul", "matmul_reduce_scatter"], (x, x)),
        **dict.fromkeys(["helix_all_to_all", "helix_merge"], (x, x)),
        **dict.fromkeys(["send", "recv"], (x, 1)),
        "all_reduce_rmsnorm": (x, x, row),
        "moe_dispatch": (x, ids, x, 2),
        "moe_combine": (d.x, d.handle),
    }
    if me.rank == 0:
        for op, args in calls.items():
            explanation = uc.explain(op, *args, group=me.group)
            assert explanation.startswith(f"{op}: "), explanation
            assert explanation.implementation is not None
            assert explanation.backends
        assert uc.explain("all_reduce", x, quant="mxfp8", group=me.group).backends
        assert uc.explain("all_to_all", x, send_sizes=[0, 2], group=me.group).backends
        with pytest.raises(ValueError, match="reduce_scatter: dim=2"):
            uc.explain("reduce_scatter", x, dim=2, group=me.group)
        with pytest.raises(ValueError, match=r"explain: op.*'allreduce'"):
            uc.explain("allreduce", x, group=me.group)
        with pytest.raises(ValueError, match="send: dst=5"):
            uc.explain("send", x, 5, group=me.group)
    me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [2])


@pytest.mark.cpu_only
def test_when_no_backend_is_allowed():
    def body(me):
        explanation = uc.explain("all_reduce", np.ones(2), group=me.group)
        assert explanation.backends == []
        assert "UNICOMM_BACKENDS=nccl" in explanation.declined["shm.one_shot"]
        with pytest.raises(uc.UnsupportedError, match=r"(?s)all_reduce.*shm.*UNICOMM_BACKENDS"):
            uc.all_reduce(np.ones(2), group=me.group)
        me.group.barrier()

    with Pool(size=2, env={"UNICOMM_BACKENDS": "nccl"}) as pool:
        pool.run(body, Team("numpy", 2))
