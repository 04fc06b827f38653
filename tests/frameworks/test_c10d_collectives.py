"""The collectives of the torch.distributed backend, against dense results."""

import functools
import threading
from datetime import timedelta

import pytest

import unicomm as uc
from jobs import come_late, wait_until
from process_groups import each, has_torch, initialized, same
from ranks import TIMEOUT_SECONDS

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(3)]

REDUCTIONS = {
    "float32": "SUM AVG MAX MIN PRODUCT PREMUL_SUM",
    "bfloat16": "SUM MAX PREMUL_SUM",
    "float8_e4m3fn": "SUM MIN",
    "int64": "SUM AVG MAX MIN PRODUCT BAND BOR BXOR",
    "bool": "SUM MAX MIN PRODUCT BAND BOR BXOR",
    "complex64": "SUM",
}


def reduced(torch, name, parts):
    dtype = parts[0].dtype
    stack = torch.stack([part.double() if dtype.is_floating_point else part for part in parts])
    dense = {
        "SUM": lambda: stack.sum(0),
        "AVG": lambda: stack.sum(0).double() / len(parts),
        "MAX": lambda: stack.amax(0),
        "MIN": lambda: stack.amin(0),
        "PRODUCT": lambda: stack.cpu().prod(0).to(stack.device),
        "PREMUL_SUM": lambda: stack.sum(0) / 2,
        "BAND": lambda: functools.reduce(torch.bitwise_and, parts),
        "BOR": lambda: functools.reduce(torch.bitwise_or, parts),
        "BXOR": lambda: functools.reduce(torch.bitwise_xor, parts),
    }
    return dense[name]().to(dtype)


@pytest.mark.sizes(1, 3)
def test_every_reduce_op_in_every_reduction(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        for dtype, names in REDUCTIONS.items():
            for name in names.split():
                op = getattr(dist.ReduceOp, name)
                op = dist._make_nccl_premul_sum(0.5) if name == "PREMUL_SUM" else op
                parts = each(me, (2 * me.size, 5), dtype)
                mine, expected = parts[me.rank], reduced(torch, name, parts)
                everywhere, at_root, share = mine.clone(), mine.clone(), mine[:2].clone()
                dist.all_reduce(everywhere, op)
                dist.reduce(at_root, me.size - 1, op, async_op=True).wait()
                dist.reduce_scatter_tensor(share, mine, op)
                for found, wanted in (
                    (everywhere, expected),
                    (at_root, expected if me.rank == me.size - 1 else mine),
                    (share, expected[2 * me.rank :][:2]),
                ):
                    error = (found.to(torch.complex128) - wanted.to(torch.complex128)).abs().max()
                    assert error <= 1e-6 * (name == "AVG"), (dtype, name, found, wanted)


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize("async_op", [False, True])
def test_uneven_lists_and_strided_outputs(me, tmp_path, async_op):
    with initialized(me, tmp_path) as (torch, dist):
        ranks, root = range(me.size), me.size // 2

        def call(function, *args, **options):
            work = function(*args, **options, async_op=async_op)
            assert work.wait() if async_op else work is None

        def blanks(tensors):
            return [t.new_zeros((*t.shape[::-1], 2))[..., 0].t() for t in tensors]

        for dtype in ("int32", "complex64"):
            uneven = [each(me, (rank, 3), dtype)[0] for rank in ranks]
            call(dist.all_gather, found := blanks(uneven), uneven[me.rank])
            same(found, uneven)

            even = each(me, (4, 3), dtype)
            call(dist.gather, even[me.rank], found := blanks(even) * (me.rank == root), root)
            same(found, even * (me.rank == root))
            call(dist.scatter, found := blanks(even)[0], even * (me.rank == root), root)
            same(found, even[me.rank])
            call(dist.broadcast, found := blanks(even)[0].copy_(even[me.rank]), root)
            same(found, even[root])
            call(dist.all_reduce, found := blanks(even)[0].copy_(even[me.rank]))
            same(found, sum(even))
            call(dist.all_gather_into_tensor, found := blanks([torch.cat(even)])[0], even[me.rank])
            same(found, torch.cat(even))

            table = [[each(me, (a + 2 * b, 3), dtype)[0] for b in ranks] for a in ranks]
            sent, arriving = table[me.rank], [row[me.rank] for row in table]
            call(dist.all_to_all, found := blanks(arriving), sent)
            same(found, arriving)
            sizes = [*map(len, arriving)], [*map(len, sent)]
            found = blanks([torch.cat(arriving)])[0]
            call(dist.all_to_all_single, found, torch.cat(sent), *sizes)
            same(found, torch.cat(arriving))

            terms = [each(me, (rank, 3), dtype) for rank in ranks]
            call(dist.reduce_scatter, found := blanks(uneven)[me.rank], [t[me.rank] for t in terms])
            same(found, sum(terms[me.rank]))


def test_in_place_coalesced_and_short_forms(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        a, b, world = each(me, (6,)), each(me, (3, 2)), dist.group.WORLD
        whole = torch.zeros(3, 6, device=me.device)
        for _ in range(2):  # the second takes the native path
            dist.all_gather_into_tensor(whole, whole[me.rank].copy_(a[me.rank]))
            same(whole, torch.stack(a))
            dist.reduce_scatter_tensor(whole[me.rank], whole)
            same(whole[me.rank], 3 * a[me.rank])

        for device in (None, whole.device):
            found = [a[me.rank].clone(), b[me.rank].clone()]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for tensor in found:
                    dist.all_reduce(tensor)
            manager.wait()
            same(found, [sum(a), sum(b)])
        found = [[torch.empty_like(a[0]), torch.empty_like(b[0])] for _ in range(3)]
        dist.all_gather_coalesced(found, [a[me.rank], b[me.rank]])
        same(found, [[*pair] for pair in zip(a, b, strict=True)])

        world.allreduce(found := a[me.rank].clone(), op=dist.ReduceOp.MAX).wait()
        same(found, torch.stack(a).amax(0))
        same(world.broadcast(a[me.rank].clone(), 2).get_future().wait(), [a[2]])

        dist.all_reduce(sparse := b[me.rank].to_sparse())
        same(sparse.to_dense(), sum(b))
        scale = torch.ones((), device=me.device, requires_grad=True)
        (sparse.coalesce().values() * scale).sum().backward()  # refuses an inference tensor
        same(scale.grad, sum(b).sum())


def test_functional_collectives(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        import torch.distributed._functional_collectives as functional

        a, b, world = each(me, (3, 6)), each(me, (6,), "int64"), dist.group.WORLD
        x, pair = a[me.rank], [a[me.rank], b[me.rank]]
        results = [
            (functional.all_reduce(x, "sum", world), sum(a)),
            (functional.broadcast(x, 1, world), a[1]),
            (functional.all_gather_tensor(x, 1, world), torch.cat(a, 1)),
            (functional.reduce_scatter_tensor(x, "sum", 1, world), sum(a).chunk(3, 1)[me.rank]),
            (functional.all_to_all_single(x, None, None, world), torch.stack(a)[:, me.rank]),
            (functional.permute_tensor(b[me.rank], [1, 2, 0], world), b[me.rank - 1]),
            (functional.all_reduce_coalesced(pair, "sum", world)[1], sum(b)),
            (functional.all_gather_into_tensor_coalesced(pair, world)[1], torch.cat(b)),
            (
                functional.reduce_scatter_tensor_coalesced(pair, "sum", [0, 0], world)[1],
                sum(b).chunk(3)[me.rank],
            ),
        ]
        for found, expected in reversed(results):
            same(found + 0, expected)
        dist.all_reduce(unawaited := functional.all_reduce(x, "sum", world))
        same(unawaited + 0, 3 * sum(a))


def test_a_collective_leaves_autograd_alone(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        weight = torch.nn.Parameter(torch.full([2], float(me.rank), device=me.device))
        loss = (weight * weight).sum()
        dist.broadcast(weight, 2)
        loss.backward()  # raises if the weight's version has changed
        assert weight.tolist() == [2, 2]
        with torch.inference_mode():
            work = dist.all_reduce(x := weight + 1, async_op=True)
        assert work.get_future().wait()[0].tolist() == x.tolist() == [9, 9]


def test_only_the_counts_of_elements_must_agree(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        parts = each(me, (6,))
        for async_op in (False, True):  # each rank takes another way through the backend
            mine = parts[me.rank].clone()
            x = (mine, mine.view(2, 3), torch.stack([mine, mine], 1)[:, 0])[me.rank]
            work = dist.all_reduce(x, async_op=async_op)
            assert not async_op or work.wait()
            same(x.flatten(), sum(parts))


@pytest.mark.cpu_only
def test_a_tracer_sees_a_call_or_is_refused(me, tmp_path):
    from torch.fx.experimental.proxy_tensor import make_fx

    with initialized(me, tmp_path) as (torch, dist):

        def step(x):
            dist.all_reduce(y := x * 2)
            return y + 1

        if has_torch(2, 14):
            same(make_fx(step)(torch.ones(2))(torch.full([2], 5.0)), torch.full([2], 31.0))
        else:
            with pytest.raises(uc.UnsupportedError, match="a tracer cannot see"):
                make_fx(step)(torch.ones(2))


def test_objects_subgroups_and_adoption(me, tmp_path):
    with initialized(me, tmp_path) as (_, dist):
        assert dist.get_backend() == dist.group.WORLD.name() == "unicomm"
        objects = [{"rank": "x" * rank} for rank in range(3)]
        dist.all_gather_object(found := [None] * 3, objects[me.rank])
        assert found == objects
        dist.gather_object(objects[me.rank], found := [None] * 3 if me.rank == 1 else None, 1)
        assert found == (objects if me.rank == 1 else None)
        dist.scatter_object_list(found := [None], objects if me.rank == 2 else None, 2)
        assert found == [objects[me.rank]]
        dist.broadcast_object_list(found, 1)
        assert found == [objects[1]]

        parts = each(me, (5,))
        for ranks in ([0, 2], [1, 2], [1]):
            group = dist.new_group(ranks)
            if me.rank in ranks:
                total = sum(parts[rank] for rank in ranks)
                work = dist.all_reduce(x := parts[me.rank].clone(), group=group, async_op=True)
                same(uc.all_reduce(parts[me.rank], group=group), total)
                work.wait()
                same(x, total)
                with uc.adopt(group) as adopted:
                    assert (adopted.rank, adopted.size) == (ranks.index(me.rank), len(ranks))
                dist.destroy_process_group(group)
                with pytest.raises(uc.CommError, match="destroyed"):
                    group.allreduce([x])


@pytest.mark.cpu_only
def test_async_calls_return_before_the_peers_arrive(me, tmp_path):
    with initialized(me, tmp_path) as (_, dist):
        parts, other = each(me, (5,)), dist.new_group()
        x, y = parts[me.rank].clone(), parts[me.rank].clone()
        if me.rank:
            dist.barrier(other)
        first, second = dist.all_reduce(x, async_op=True), dist.broadcast(y, 1, async_op=True)

        def reduce_again(future):  # as PowerSGD's hook does
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        future = second.get_future().then(reduce_again)
        if me.rank == 0:
            assert (first.is_completed(), future.done()) == (False, False)
            with pytest.raises(uc.CommTimeoutError):
                first.wait(timedelta(milliseconds=10))
            dist.barrier(other)
        same(future.wait(), 3 * parts[1])
        assert first.is_completed()
        assert first.is_success()
        same(first.result(), [sum(parts)])


def test_bad_arguments_are_named_and_leave_the_group_usable(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, world = torch.ones(4, device=me.device), dist.group.WORLD
        for message, function, *args in (
            ("BAND does not take torch.float32", dist.all_reduce, x, dist.ReduceOp.BAND),
            ("AVG does not take torch.bool", dist.all_reduce, x > 0, dist.ReduceOp.AVG),
            ("list of 3 tensors, not 2", dist.all_gather, [x, x], x),
            (r"out is float32\[4\]", dist.all_gather_into_tensor, x.clone(), x),
            ("4 elements in 3 parts", dist.reduce_scatter_tensor, x[:1], x),
            ("4 rows do not split into 3 equal", dist.all_to_all_single, x.clone(), x),
            ("root 7 is not a rank", lambda: world.reduce(x, 7).wait()),
            ("7 is not a rank", world.send, [x], 7, 0),
        ):
            with pytest.raises(ValueError, match=message):
                function(*args)
        dist.all_reduce(x)
        assert x.tolist() == [3] * 4


@pytest.mark.cpu_only
def test_failures_name_the_rank(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x = torch.ones(4)

        def expect(kind, message, function, *args, **options):
            with pytest.raises(kind, match=message) as caught:
                function(*args, **options)
            return getattr(caught.value, "ranks", None)

        group = dist.new_group()
        work = dist.all_reduce(x[: 3 + (me.rank != 1)], group=group, async_op=True)
        assert 1 in expect(uc.MismatchError, r"float32\[3\]", work.wait)
        assert not work.is_success()
        expect(RuntimeError, "MismatchError", work.get_future().wait)

        group = dist.new_group()
        if me.rank == 1:
            expect(ValueError, "BOR", dist.all_reduce, x, dist.ReduceOp.BOR, group)
        assert 1 in expect(uc.MismatchError, "BOR does not take", dist.all_reduce, x, group=group)

        group = dist.new_group()
        if me.rank != 2:
            late = group.barrier(timeout=timedelta(seconds=1))
            assert 2 in expect(uc.CommTimeoutError, "within 1 s", late.wait)
        dist.barrier()

        group = dist.new_group()
        if me.rank == 0:  # while its own collective and receive wait for rank 2
            works = [dist.all_reduce(x, group=group, async_op=True) for _ in range(3)]
            works.append(dist.irecv(x + 0, 2, group))
            own = group._get_backend(x.device)._communicator.on_cpu.group
            wait_until(lambda: own._owner.monitor.calls)  # the first has begun
            dist.distributed_c10d._abort_process_group(group)
            for work in works:
                expect(uc.PeerLostError, "rank 0 aborted", work.wait)
        elif me.rank == 1:
            assert expect(uc.PeerLostError, "aborted", dist.all_reduce, x, group=group) == [0]
        dist.barrier()

        if me.rank == 0:
            options = {"timeout": timedelta(seconds=0.2), "use_local_synchronization": True}
            assert expect(uc.CommTimeoutError, "join", dist.new_group, [0, 1], **options) == [1]


def test_a_group_joins_whatever_earlier_ones_left_in_the_store(me, tmp_path):
    """torchrun keeps its store over a restart, and so does a program that calls init again."""
    import torch
    import torch.distributed as dist

    import unicomm_torch.c10d  # noqa: F401

    def init(size, seconds=TIMEOUT_SECONDS):
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(
            "unicomm", store=store, rank=me.rank, world_size=size, timeout=timeout
        )

    store = dist.FileStore(str(tmp_path / "store"))
    for size in (2, 3, 3):
        if me.rank < size:
            init(size)
            dist.all_reduce(x := torch.ones(1, device=me.device))
            dist.destroy_process_group()
            assert x.item() == size
        me.group.barrier()
        if me.rank == 1:
            with pytest.raises(uc.CommTimeoutError, match="2 did not join"):
                init(3, 0.05)
            dist.distributed_c10d._world.group_count = 0  # as in a new process
        me.group.barrier()


@pytest.mark.cpu_only
def test_a_callback_can_wait_for_a_call_while_the_caller_runs_an_earlier_one(me, tmp_path):
    with initialized(me, tmp_path) as (_, dist):
        parts, other = each(me, (5,)), dist.new_group()
        x, y, z = (parts[me.rank].clone() for _ in range(3))
        entered = threading.Event()
        own = dist.group.WORLD._get_backend(x.device)._communicator.on_cpu.group

        def third(future):
            entered.set()
            wait_until(lambda: own._owner.monitor.calls == 2)  # the second has begun
            work = dist.all_reduce(z, async_op=True)
            dist.barrier(other, async_op=True)  # lets the peers end the second call
            return work.wait()

        if me.rank == 0:
            future = dist.all_reduce(x, async_op=True).get_future().then(third)
            second = dist.all_reduce(y, async_op=True)
            dist.barrier(other)
            entered.wait()
            second.wait()
            future.wait()
        else:
            for tensor in (x, y):
                dist.barrier(other)
                dist.all_reduce(tensor)
            dist.all_reduce(z)
        same([x, y, z], [sum(parts)] * 3)


def test_list_forms_meet_tensor_forms(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        xs, has_lists = each(me, [3, 2]), me.rank == 0
        x, out = xs[me.rank], torch.empty(9, 2, device=me.device)
        dist.all_gather([*out.split(3)], x) if has_lists else dist.all_gather_into_tensor(out, x)
        same(out, torch.cat(xs))
        out, rows = out[:1], [*x.split(1)]
        dist.reduce_scatter(out, rows) if has_lists else dist.reduce_scatter_tensor(out, x)
        same(out[0], sum(xs)[me.rank])
        out = torch.empty_like(x)
        dist.all_to_all([*out.split(1)], rows) if has_lists else dist.all_to_all_single(out, x)
        same(out, torch.stack([part[me.rank] for part in xs]))


@pytest.mark.sizes(2)
def test_the_adopted_group_has_the_process_groups_statistics_and_sets_its_limits(me, tmp_path):
    from unicomm_torch._groups import communicator_of

    with initialized(me, tmp_path) as (torch, dist):
        dist.all_reduce(x := torch.ones(5, device=me.device))
        adopted = uc.adopt(dist.group.WORLD, deterministic=True)
        adopted.configure(max_sms=3)
        assert adopted.stats(reset=True).bytes["all_reduce"] == 20
        order = communicator_of(dist.group.WORLD).order(me.device != "cpu").group
        if me.rank:
            come_late(order, 0.6)
        dist.all_reduce(x)
        same(x.cpu(), torch.full([5], 4.0))
        stats = adopted.stats()
        assert stats.calls == {"all_reduce": 1}
        assert me.rank or stats.waited_for[1] > 0.3
        assert (order._owner.planner.deterministic, order._owner.max_sms) == (True, 3)
