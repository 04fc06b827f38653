"""The three ways of the cuda backend's exchange: pushed, staged, and read where it lies."""

import contextlib

import pytest

import unicomm as uc

pytestmark = [pytest.mark.gpu, pytest.mark.not_on_nccl]

#: Each rank's share: empty, ragged, whole vectors, around the longest push, and many rounds.
SHARES = [(0, 3), (1, 1), (3, 7), (4, 64), (5, 1001), (16, 512), (17, 4096), (700, 4096)]
#: What the inbox scrambles to its mark of an empty cell, and to the next value.
AWKWARD = [~0x9E3779B9, ~0x9E3779B9 ^ 1, -1, 0]


def any_bits(torch, ranks, *shape):
    awkward = torch.tensor(AWKWARD).int().cuda()
    tensors = torch.randint(-(2**31), 2**31, (ranks.size, *shape), device="cuda").int()
    return [torch.where(x % 16 < 4, awkward[x % 4], x) for x in tensors]


def cases(torch, ranks, rows, width):
    """Each is a call, and the result that a rank expects."""
    size, x = ranks.size, any_bits(torch, ranks, rows * ranks.size, width)
    floats = [torch.randn(rows, width * size, device="cuda").bfloat16() for _ in x]
    odd = [part.view(torch.uint8).flatten()[rank % 3 :] for rank, part in enumerate(x)]
    sizes = [rows * rank // size for rank in range(size)]

    def share(tensor, rank, dim=0):
        return tensor.tensor_split(size, dim)[rank]

    def total(tensors):
        return sum(part.float() for part in tensors).bfloat16()

    return {
        "gather": (
            lambda r, g: uc.all_gather(share(x[r], r), group=g),
            lambda r: torch.cat([*map(share, x, range(size))]),
        ),
        "gather columns": (
            lambda r, g: uc.all_gather(x[r][:rows], dim=1, group=g),
            lambda r: torch.cat([part[:rows] for part in x], 1),
        ),
        "uneven gather": (
            lambda r, g: uc.all_gather(
                odd[r][: sizes[r] * width], sizes=[n * width for n in sizes], group=g
            ),
            lambda r: torch.cat([part[: n * width] for part, n in zip(odd, sizes, strict=True)]),
        ),
        "broadcast": (
            lambda r, g: uc.broadcast(x[r][:rows], src=1, group=g),
            lambda r: x[1][:rows],
        ),
        "all_to_all": (
            lambda r, g: uc.all_to_all(x[r], group=g),
            lambda r: torch.cat([share(part, r) for part in x]),
        ),
        "second of a pair": (
            lambda r, g: uc.all_to_all((x[r], x[r - 1]), concat_dim=1, group=g)[1],
            lambda r: torch.cat([share(x[p - 1], r) for p in range(size)], 1),
        ),
        "scatter integers": (
            lambda r, g: uc.reduce_scatter(x[r], op="max", group=g),
            lambda r: share(torch.stack(x).amax(0), r),
        ),
        "scatter": (
            lambda r, g: uc.reduce_scatter(floats[r].flatten(), group=g),
            lambda r: share(total(floats).flatten(), r),
        ),
        "scatter columns": (
            lambda r, g: uc.reduce_scatter(floats[r], dim=1, group=g),
            lambda r: share(total(floats), r, 1),
        ),
        "all_reduce of integers": (
            lambda r, g: uc.all_reduce(x[r], op="min", group=g),
            lambda r: torch.stack(x).amin(0),
        ),
    }


def check(torch, ranks, found, results, *context):
    ranks.check()
    for rank, tensors in enumerate(results):
        for (name, (_, expected)), tensor in zip(found.items(), tensors, strict=True):
            assert torch.equal(tensor, expected(rank)), (name, rank, *context)
            tensor.fill_(1)


@pytest.mark.parametrize("share", SHARES, ids=str)
def test_every_bit_arrives_eagerly_in_a_graph_and_under_any_bound(torch, ranks, share):
    found, results = cases(torch, ranks, *share), [None] * ranks.size

    def run(rank, max_sms=None):
        group = ranks.groups[rank]
        results[rank] = group._owner.together(
            "test", lambda: [call(rank, group) for call, _ in found.values()], 0, max_sms
        )

    for bound in (lambda rank: None, lambda rank: [1, None, 3][rank % 3]):
        ranks.each(lambda rank, bound=bound: run(rank, bound(rank)))
        check(torch, ranks, found, results, bound(0))
    graphs = ranks.capture(run)
    for turn in range(3):
        ranks.replay(graphs)
        check(torch, ranks, found, results, turn)


@pytest.mark.parametrize("lenders", [1, 2], ids=["all ranks", "even ranks"])
def test_shared_sources_are_read_beside_staged_ones(torch, ranks, lenders):
    inputs = any_bits(torch, ranks, ranks.size, 1_200_000)
    shared = ranks.each(lambda r: uc.shared_like(inputs[r], group=ranks.groups[r]))
    x = [y if r % lenders else shared[r].copy_(y) for r, y in enumerate(inputs)]
    moved = ranks.each(lambda r: uc.all_to_all(x[r], group=ranks.groups[r]))
    most = ranks.each(lambda r: uc.reduce_scatter(x[r], op="max", group=ranks.groups[r]))
    assert torch.equal(torch.stack(moved), torch.stack(x).transpose(0, 1))
    assert torch.equal(torch.cat(most), torch.stack(x).amax(0))


def test_a_lent_stream_of_the_wrong_length_is_not_read(torch):
    from unicomm._tools.one_gpu import OneGpu

    with OneGpu(2) as ranks:
        like, out = torch.ones(8, device="cuda"), torch.zeros(2**26, device="cuda")
        x = ranks.each(lambda r: uc.shared_like(like, group=ranks.groups[r]).copy_(like))
        outputs, sizes = [out, like], [[4, len(out) - 4], [4, 4]]

        def call(r):
            options = {"send_sizes": [4, 4], "recv_sizes": sizes[r], "out": outputs[r]}
            with contextlib.suppress(uc.MismatchError):
                uc.all_to_all(x[r], **options, group=ranks.groups[r])

        ranks.each(call)
        with pytest.raises(uc.MismatchError, match="rank 1 sends another length than rank 0"):
            ranks.groups[0].check()
        assert out.isnan().all()
