"""One process as rank 5 of eight, on torch's fake process group."""

import contextlib

import numpy as np
import pytest

import unicomm as uc
from deep_ep_checks import module_for
from dense_modules import HIDDEN, new_layers
from unicomm._conformance.layers import LAYERS, as_tuple
from unicomm._conformance.rank import Rank, Team

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(1)]


@contextlib.contextmanager
def fake_job(rank=5, size=8):
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield torch, dist
    finally:
        dist.destroy_process_group()


def test_every_op_has_its_shapes_and_gradients(me):
    with fake_job(1, 3) as (_, dist):
        group = uc.adopt(dist.group.WORLD)
        dry = Rank(1, Team("torch", 3), me.device, {(3, False): group})
        for name, build in LAYERS.items():
            layer = build(dry, "float32")
            inputs = [dry.mine(parts, grad=True) for parts in layer.operands]
            outputs = as_tuple(layer.distributed(*inputs))
            if name != "all_to_all of several":  # its peers choose its shapes
                expected = as_tuple(layer.model(1, *layer.operands))
                assert [y.shape for y in outputs] == [y.shape for y in expected], name
            sum(y.sum() for y in outputs).backward()
            assert [x.grad.shape for x in inputs] == [x.shape for x in inputs], name
    with pytest.raises(uc.CommError, match="closed"):
        group.barrier()


def test_the_group_waits_for_no_one(me):
    with fake_job() as (_, dist):
        group, x = uc.adopt(dist.group.WORLD), me.tensor(np.arange(2.0))
        assert (group.rank, group.size) == (5, 8)
        me.assert_same(uc.start(uc.all_gather, x, group=group).wait(), np.tile(np.arange(2.0), 8))
        uc.send(x, 0, group=group)
        me.assert_same(uc.recv(x, 7, group=group), np.zeros(2))
        group.barrier()
        group.configure(max_sms=8)
        with group.subgroup([7, 5]) as pair:
            assert (pair.rank, uc.all_gather(x, group=pair).shape) == (1, (4,))
        assert group.stats().waited_for == [0] * 8


def test_the_styles_and_layers(me):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, parallel

    from unicomm_torch.parallel import ColwiseParallel, RowwiseParallel

    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "1": RowwiseParallel(output_layouts=Shard(0)),
    }
    with fake_job() as (torch, _):
        mesh = init_device_mesh(me.device, (2, 4), mesh_dim_names=("dp", "tp"))["tp"]
        dense = torch.nn.Sequential(torch.nn.Linear(HIDDEN, 16), torch.nn.Linear(16, HIDDEN))
        styled = parallel.parallelize_module(dense.to(me.device), mesh, plan)
        for model in (styled, new_layers(me, mesh)):
            y = model(me.tensor(me.random([3, HIDDEN])))
            y.sum().backward()
            assert y.shape == (3, HIDDEN)
            assert all(p.grad.shape == p.shape for p in model.parameters())


def test_deep_ep(me):
    deep_ep = module_for(me)
    with fake_job() as (torch, dist):
        buffer = deep_ep.Buffer(dist.group.WORLD)
        x, ids = me.tensor(me.random([6, 128], "bfloat16")), me.tensor(np.arange(12).reshape(6, 2))
        by_rank, _, by_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, 16)
        rows, _, _, counts, handle, _ = buffer.dispatch(
            x,
            num_tokens_per_rank=by_rank,
            is_token_in_rank=is_in_rank,
            num_tokens_per_expert=by_expert,
            topk_idx=ids,
            topk_weights=torch.ones_like(ids, dtype=torch.float32),
        )
        assert (rows.shape, counts) == ((8, 128), [8, 8])  # each rank sends its last token
        assert buffer.combine(rows, handle)[0].shape == x.shape
