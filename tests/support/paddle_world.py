"""Pooled ranks on which paddle.distributed runs on unicomm. They need a pool of their own."""

import os

import numpy as np

from jobs import free_port
from ranks import TIMEOUT_SECONDS, WORLD

_AXES = ("dp", "mp", "pp", "sharding", "ep", "moe_sharding")


def variables():
    """For the pool. Each rank adds its number later, so that unicomm's own launcher counts."""
    addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(1 + WORLD))
    return {"PADDLE_ADDRESSES": addresses, "PADDLE_PG_TIMEOUT": str(1000 * TIMEOUT_SECONDS)}


def start(me):
    """paddle.distributed, initialised."""
    import paddle
    import paddle.distributed as dist

    import unicomm_paddle

    if not dist.is_initialized():
        master, *endpoints = os.environ["PADDLE_ADDRESSES"].split(",")[: 1 + me.size]
        os.environ.setdefault("PADDLE_MASTER", master)
        os.environ["PADDLE_TRAINER_ID"] = str(me.rank)
        os.environ["PADDLE_TRAINERS_NUM"] = str(me.size)
        os.environ["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
        os.environ["PADDLE_CURRENT_ENDPOINT"] = endpoints[me.rank]
        unicomm_paddle.install()
        dist.init_parallel_env()
    paddle.seed(0)
    return paddle, dist


def start_fleet(me, strategy=None, **degrees):
    """Fleet's topology, made anew."""
    paddle, dist = start(me)
    from paddle.distributed.fleet.base import topology

    strategy = strategy or dist.fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{name}_degree": degrees.get(name, 1) for name in _AXES}
    if "ep" in degrees:
        strategy.hybrid_parallel_order = ["pp", "moe_sharding", "ep", "dp", "sharding", "sep", "mp"]
    topology._HYBRID_PARALLEL_GROUP = None
    dist.fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    tracker = dist.fleet.meta_parallel.get_rng_state_tracker()
    tracker.reset()
    tracker.add("model_parallel_rng", 1)
    paddle.seed(0)
    return dist.fleet.get_hybrid_communicate_group()


def to_static(function):
    """Paddle's default mode. Left alone, it would run graphs as small as a test's eagerly."""
    import paddle
    from paddle.jit.sot.utils import min_graph_size_guard

    return min_graph_size_guard(0)(paddle.jit.to_static(function))


def close(got, want, tolerance=1e-5):
    got, want = (np.asarray(x.numpy() if hasattr(x, "numpy") else x) for x in (got, want))
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
