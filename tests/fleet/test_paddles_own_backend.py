"""The calls that stay in Paddle's C++, as docs/paddle.md lists them. None may crash."""

import pytest

import unicomm as uc
from paddle_world import close, start

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]


def test_ops_that_need_a_device_raise(me):
    paddle, dist = start(me)
    from paddle.distributed.fleet.layers.mpu import mp_ops
    from paddle.distributed.utils import moe_utils

    ops, functional = paddle._C_ops, paddle.nn.functional
    x, ids, counts = paddle.ones([4, 4]) / 2, paddle.arange(4), paddle.ones([4], "int64")
    for call in (
        lambda: functional.margin_cross_entropy(x, ids),
        lambda: functional.class_center_sample(ids, 4, 2),
        lambda: ops.all_gather(x, 0, 4),
        lambda: ops.c_scatter(x, 0, 0, 4, True),
        lambda: ops.c_split(x, me.rank, 4, 0, True),
        lambda: ops.partial_allgather(x, 4, me.rank, 0),
        lambda: ops.partial_allgather_(x, 4, me.rank, 0),
    ):
        with pytest.raises(uc.UnsupportedError, match=r"inside Paddle's C\+\+"):
            call()
    for call in (
        lambda: paddle.nn.SyncBatchNorm(4)(x),
        lambda: moe_utils.global_scatter(x, counts, counts),
        lambda: moe_utils.global_gather(x, counts, counts),
        lambda: mp_ops._c_softmax_with_multi_label_cross_entropy(x, ids, x[:, :1]),
        lambda: ops.all_reduce(x, 0, 0),
        lambda: ops.all_to_all(x, 0),
        lambda: ops.barrier(counts.astype("int32"), 0),
        lambda: ops.broadcast(x, 0, 0),
        lambda: ops.c_allreduce_sum(x, 0, True, True),
        lambda: ops.mp_allreduce_sum(x, 0),
        lambda: ops.reduce(x, 0, 0, 0),
        lambda: ops.reduce_scatter(x, 0, 4),
    ):
        with pytest.raises((RuntimeError, AttributeError), match=r"(?i)cpu|kernel|multi_label"):
            call()
    alone = functional.class_center_sample(ids[:2], 4, 2, group=False)
    assert alone[1].tolist() == [0, 1]
    with pytest.raises(uc.UnsupportedError, match="restarted"):
        dist.shutdown_process_group(dist.get_group())


def test_auto_parallel_keeps_its_own_gloo(me):
    paddle, dist = start(me)
    mesh, x = dist.ProcessMesh([0, 1, 2, 3], dim_names=["x"]), paddle.arange(8.0).reshape([4, 2])
    sharded = dist.shard_tensor(x, mesh, [dist.Shard(0)])
    close(dist.reshard(sharded, mesh, [dist.Replicate()])._local_value(), x)
    with pytest.raises(TypeError, match="distributed tensor"):
        dist.all_reduce(sharded)
