"""The `hccl` backend: what goes to HCCL, streams and the task queue, and failures."""

import ctypes
import itertools

import numpy as np
import pytest
from stand_in import cann
from stand_in.counting import communicators, hccl_calls, variables

import unicomm as uc
from jobs import KILL, UNICOMM, blame
from unicomm._conformance import dense
from unicomm._conformance.cases import CASES

everywhere = pytest.mark.frameworks("torch", "paddle", "mixed")
in_torch = pytest.mark.frameworks("torch")


def test_the_op_contract_in_torch(jobs, machine):
    command = "conformance", "--backend=hccl", "--framework=torch"
    ended = jobs.finish(jobs.start(*UNICOMM, *command, **machine()), seconds=600)
    assert "fall back to run on the CPU" not in ended.err


def paddles_cases(size):
    cases = [case for case in CASES if case.size_within(2) == size and not case.cpu_only]
    return {case.name: case for case in cases if "paddle" in case.frameworks}


def run_in_paddle(me, names):
    from stand_in import halves_paddle

    halves_paddle.install()
    assert names
    for case in map(paddles_cases(me.size).get, names):
        case.body(me, **case.arguments)


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(2)
@pytest.mark.parametrize("name", paddles_cases(2))
def test_the_op_contract_in_paddle(me, name):
    run_in_paddle(me, [name])


@pytest.mark.frameworks("paddle")
@pytest.mark.sizes(1)
def test_the_cases_for_one_rank_in_paddle(me):
    run_in_paddle(me, paddles_cases(1))


@everywhere
@pytest.mark.sizes(1, 3, 4)
def test_hccl_runs_the_collectives_that_it_has(me):
    floats = itertools.product(("float32", "float16", "bfloat16"), ["sum"])
    integers = itertools.product(("int32", "int64"), ("sum", "prod", "max", "min"))
    for dtype, op in (*floats, *integers, ("float32", "prod"), ("int8", "max"), ("int16", "min")):
        x = [me.rng.integers(-9, 9, (me.size, 5)).astype(dtype) for _ in range(me.size)]
        total, mine = dense.reduce(x, op), me.mine(x)
        with hccl_calls("ReduceScatter"):
            me.assert_same(uc.reduce_scatter(mine, op=op, group=me.group), total[me.rank, None])
        with hccl_calls("AllReduce"):
            me.assert_same(uc.all_reduce(mine, op=op, out=mine, group=me.group), total)
    for dtype in ("bool", "uint8", "float8_e4m3fn", "complex64"):
        x = me.each([3, 5], dtype)
        with hccl_calls("AllGather", "Broadcast"):
            me.assert_same(uc.all_gather(me.mine(x), group=me.group), np.concatenate(x))
            me.assert_same(uc.broadcast(me.mine(x), src=me.size - 1, group=me.group), x[-1])


@everywhere
@pytest.mark.sizes(3)
def test_what_hccl_lacks_runs_in_the_portable_form(me):
    for dtype, op, group, reason in (
        ("float32", "avg", me.group, "op='avg'"),
        ("uint8", "sum", me.group, "no sum of uint8"),
        ("bfloat16", "prod", me.group, "no prod of bfloat16"),
        ("int8", "sum", me.group, "wraps around"),
        ("float32", "max", me.group, "keep NaN"),
        ("bfloat16", "sum", me.exact, "deterministic"),
    ):
        x = me.each([100], dtype)
        declined = uc.explain("all_reduce", me.mine(x), op=op, group=group).declined
        assert reason in declined["hccl.all_reduce"]
        with hccl_calls("AlltoAllV"):
            me.assert_same(uc.all_reduce(me.mine(x), op=op, group=group), dense.reduce(x, op))
    assert (
        me.numpy(uc.all_reduce(me.mine(x), group=me.group)).tobytes() != dense.reduce(x).tobytes()
    )


@in_torch
@pytest.mark.sizes(1)
def test_the_stand_in_refuses_what_the_manual_rules_out(me):
    import torch

    from unicomm_ascend import _cann

    x, comm, root = torch.zeros(8, device="npu"), ctypes.c_void_p(), bytes(_cann.ROOT_INFO_BYTES)
    with pytest.raises(_cann.CannError, match="returned 1 "):
        _cann.call("HcclCommInitRootInfo", 1, root, 0, ctypes.byref(comm))
    _cann.call("HcclGetRootInfo", root := ctypes.create_string_buffer(len(root)))
    _cann.call("HcclCommInitRootInfo", 1, root, 0, ctypes.byref(comm))
    at, stream = x.data_ptr(), torch.npu.current_stream().npu_stream
    for code, pointer, dtype, op, queue in (
        (5, at, 7, 0, stream),  # uint8
        (5, at, 15, 0, stream),  # fp8
        (5, at, 10, 0, stream),  # float64, before the 950
        (5, at, 11, 1, stream),  # a product of bfloat16
        (5, at, 4, 4, stream),  # no fifth op, such as an average
        (1, at + 1, 4, 0, stream),
        (2, at, 4, 0, None),
    ):
        with pytest.raises(_cann.CannError, match=f"returned {code} "):
            _cann.call("HcclAllReduce", pointer, at, 1, dtype, op, comm, queue)
    _cann.call("HcclCommDestroy", comm)


def after_a_queued_op(me):
    """Whether an all-reduce saw the result of an op that was still in the task queue."""
    x = me.tensor(np.zeros(4, np.float32))
    uc.all_reduce(x, group=me.group)
    return (me.numpy(uc.all_reduce(x.cosh_(), group=me.group)) == me.size).all()


@in_torch
@pytest.mark.sizes(2)
def test_a_call_waits_for_the_task_queue_as_a_cached_stream_would_not(me):
    from unittest import mock

    from unicomm_torch._framework import Torch

    assert after_a_queued_op(me)
    cached = me.kit.module.npu.current_stream().npu_stream
    with mock.patch.object(Torch, "stream", return_value=cached):
        assert not all(after_a_queued_op(me) for _ in range(5))


@in_torch
@pytest.mark.sizes(2)
def test_calls_keep_their_order_across_streams(me):
    npu, x = me.kit.module.npu, me.tensor(np.zeros(4, np.float32))
    uc.all_reduce(x, group=me.group)
    first = uc.all_reduce(x.cosh_(), group=me.group)
    with npu.stream(npu.Stream()):
        me.assert_same(uc.all_reduce(first, group=me.group), np.full(4, 4, np.float32))


@in_torch
@pytest.mark.sizes(2)
def test_an_external_stream_may_be_destroyed_after_a_call(me):
    npu, x = me.kit.module.npu, me.tensor(np.ones(4, np.float32))
    uc.all_reduce(x, out=x, group=me.group)
    handle = ctypes.c_void_p()
    cann().aclrtCreateStream(ctypes.byref(handle))
    with npu.stream(npu.ExternalStream(handle.value)):
        uc.all_reduce(x, out=x, group=me.group)
    cann().aclrtDestroyStream(handle)
    me.group.check()
    me.assert_same(uc.all_reduce(x, group=me.group), np.full(4, 8, np.float32))


@in_torch
@pytest.mark.sizes(2)
def test_check_waits_for_queued_work(me):
    x = me.tensor(np.zeros(1, np.float32))
    total = uc.all_reduce(x.cosh_(), group=me.group)
    me.group.check()
    assert ctypes.c_float.from_address(total.data_ptr()).value == 2


@in_torch
@pytest.mark.sizes(2)
def test_a_call_from_a_thread_that_has_no_device(me):
    from concurrent.futures import ThreadPoolExecutor

    x = me.tensor(np.ones(3, np.float32))
    with ThreadPoolExecutor() as threads:
        threads.submit(uc.all_reduce, x, out=x, group=me.group).result()
    me.assert_same(x, np.full(3, 2, np.float32))


@everywhere
@pytest.mark.sizes(2)
def test_close_destroys_the_communicators(me):
    x, before = me.tensor(np.ones(3, np.float32)), communicators()
    megabytes = cann().StandInMegabytes()
    with me.group.split(0) as group:
        uc.recv(x, 0, group=group) if me.rank else uc.send(x, 1, group=group)
        uc.all_reduce(x, group=group)
        assert communicators() == before + 2
        assert cann().StandInMegabytes() == megabytes + 400 + 40
    assert communicators() == before


@in_torch
@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("setting", "ranks", "reason"),
    [
        ({"STAND_IN_CHIP": "Ascend910_9391"}, [1], "not Ascend910B1, Ascend910_9391"),
        ({"STAND_IN_CHIP": "Ascend910B"}, [0, 1], "A2, A3 or 950, not Ascend910B\n"),
        ({"STAND_IN_FAILS_INIT": "1"}, [0, 1], "HcclCommInitRootInfo returned 24"),
    ],
)
def test_all_ranks_learn_why_hccl_cannot_connect(me, setting, ranks, reason):
    x = me.tensor(np.ones(3, np.float32))
    with me.group.split(0) as group, variables(**setting if me.rank in ranks else {}):
        with pytest.raises(uc.UnsupportedError, match=reason):
            uc.all_reduce(x, group=group)
        group.barrier()


@pytest.mark.frameworks("mixed")
@pytest.mark.sizes(2)
def test_paddle_with_tiled_formats_is_refused(me):
    x, set_flags = me.tensor(np.ones(3, np.float32)), getattr(me.kit.module, "set_flags", len)
    set_flags({"FLAGS_npu_storage_format": True})
    try:
        refused = pytest.raises(uc.UnsupportedError, match=r"FLAGS_npu_storage_format=0 \(rank 1")
        with me.group.split(0) as group, refused:
            uc.all_reduce(x, group=group)
    finally:
        set_flags({"FLAGS_npu_storage_format": False})


@in_torch
@pytest.mark.sizes(1)
@pytest.mark.fails_group
def test_a_tiled_tensor_is_refused(me):
    from stand_in.fused_torch import empty_tiled

    x = empty_tiled(32, 32)
    with pytest.raises(TypeError, match="private format"):
        uc.all_reduce(x, group=me.group)


@in_torch
@pytest.mark.sizes(2)
@pytest.mark.fails_group
def test_a_failed_launch_fails_the_group(me):
    x = me.tensor(np.ones(3, np.float32))
    me.numpy(uc.all_reduce(x, group=me.group))
    failed = pytest.raises(uc.CommError, match="HcclAllReduce returned 15")
    with variables(STAND_IN_FAILS_LAUNCH="1"), failed:
        uc.all_reduce(x, group=me.group)
    with pytest.raises(uc.CommError):
        me.group.barrier()


def test_an_asynchronous_error_a_late_rank_a_lost_rank_and_exit(jobs, machine):
    body = f"""
        import torch
        from stand_in import cann
        world, x = uc.init(), torch.zeros(4, device="npu")
        broken, lost, alone = world.split(0), world.split(0), world.split(world.rank)
        uc.all_reduce(x, group=broken)
        broken.check()
        world.barrier()
        if world.rank == 0:
            cann().StandInBreakLinks()
        else:
            wait_for("broken0")
        report(f"broken{{world.rank}}", caught(broken.check))

        for group in (world, lost):
            uc.all_reduce(x, group=group)
            group.check()
        lost.barrier()
        if world.rank == 1:
            wait_for("late")
            {KILL}
        uc.all_reduce(x, group=lost)
        uc.init(timeout=0.5)
        uc.all_reduce(x)
        error = caught(world.check)
        world.close()  # though its stream is stuck
        report("late", error)
        torch.npu.synchronize()  # the work ends with an error that names no rank
        report("lost", caught(lost.check))
        uc.all_reduce(x.cosh_(), group=alone)  # left to close at exit, before torch_npu shuts down
    """
    jobs.ranks(2, body, killed=[1], **machine())
    assert all(
        "HCCL failed on rank 0: 21" in jobs.read(f"broken{r}").get("text", "") for r in (0, 1)
    )
    assert blame(jobs.read("late")) == ("CommTimeoutError", [1])
    assert blame(jobs.read("lost")) == ("PeerLostError", [1])


def test_info_says_that_cann_is_missing(jobs):
    assert "install CANN" in " ".join(jobs.run(*UNICOMM, "info", "--json").out.split())
