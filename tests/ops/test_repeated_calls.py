"""From its third time, a call skips the Python checks. It must still notice every change."""

import numpy as np
import pytest

import dense
import unicomm as uc

pytestmark = pytest.mark.sizes(2)


def test_changed_values_and_strides_are_noticed(me):
    parts = me.each((4, 4))
    for _ in range(3):
        for layout in ("dense", "transposed"):
            x = me.mine(parts, layout)
            for op in ("sum", "max"):
                me.assert_same(uc.all_reduce(x, op=op, group=me.exact), dense.reduce(parts, op))
            for dim in (0, 1):
                me.assert_same(
                    uc.all_gather(x, dim=dim, group=me.exact), np.concatenate(parts, dim)
                )


def test_a_list_of_sizes_counts_by_its_values(me):
    parts, sizes = me.each((4,)), [1, 3]
    for _ in range(6):
        sizes.reverse()
        share = uc.reduce_scatter(me.mine(parts), sizes=sizes, group=me.exact)
        me.assert_same(share, np.split(dense.reduce(parts), sizes[:1])[me.rank])


@pytest.mark.parametrize("with_out", [False, True])
def test_an_all_to_all_whose_sizes_are_new_each_time(me, with_out):
    def exchange(table, extra_rows=0):
        """Rank s sends `table[s][t]` rows to rank t."""
        parts = [np.arange(3.0 * sum(row), dtype="f4").reshape(-1, 3) + sum(row) for row in table]
        sends, recvs = table[me.rank], [row[me.rank] for row in table]
        out = me.tensor(np.zeros((sum(recvs) + extra_rows, 3), "f4")) if with_out else None
        x = me.tensor(
            parts[me.rank] if with_out else np.pad(parts[me.rank], [(0, extra_rows), (0, 0)])
        )
        found = uc.all_to_all(x, send_sizes=sends, recv_sizes=recvs, out=out, group=me.group)
        cut = [np.split(part, row[:1])[me.rank] for part, row in zip(parts, table, strict=True)]
        me.assert_same(found, np.concatenate(cut))

    for step in (1, 2, 3, 4, 0, 5, 5, 5, 5, 6):
        exchange([[step, 2], [step % 3, 2 * step]])
    with pytest.raises(ValueError, match="out is" if with_out else "add up to"):
        exchange([[7, 2], [2, 7]], extra_rows=1)


def test_an_out_that_overlaps_the_input_after_one_that_did_not(me):
    parts = me.each((200_000,))
    for _ in range(3):
        uc.all_to_all(me.mine(parts), out=me.mine(parts), group=me.group)
    x = me.mine(parts)
    uc.all_to_all(x, out=x, group=me.group)
    me.assert_same(x, np.concatenate([np.split(part, 2)[me.rank] for part in parts]))


@pytest.mark.frameworks("numpy")
def test_records_that_differ_only_in_padding(me):
    for itemsize in (8, 8, 8, 4):
        x = np.ones(100, {"names": ["a"], "formats": ["i4"], "itemsize": itemsize})
        gathered = uc.all_gather(x, group=me.group)
        assert gathered.dtype == x.dtype
        assert gathered["a"].tolist() == [1] * 200


@pytest.mark.frameworks("torch")
def test_dtypes_that_dlpack_does_not_tell_apart(me):
    import torch

    x = me.tensor(np.ones(4, np.uint8))
    for dtype in (torch.uint8, torch.uint4) * 3:
        assert uc.all_gather(x.view(dtype), group=me.group).dtype == dtype


def test_a_wrong_out_after_a_right_one(me):
    x = me.tensor(np.ones(4, np.float32))
    for _ in range(3):
        uc.all_reduce(x, out=x, group=me.group)
    with pytest.raises(TypeError, match="out is int32"):
        uc.all_reduce(x, out=me.tensor(np.ones(4, np.int32)), group=me.group)
    me.assert_same(x, np.full(4, 8, np.float32))


@pytest.mark.frameworks("torch", "paddle")
def test_a_tensor_that_needs_a_gradient_after_one_that_did_not(me):
    ones = np.ones(4, np.float32)
    for _ in range(3):
        uc.all_reduce(me.tensor(ones), group=me.group)
    x = me.tensor(ones, grad=True)
    uc.all_reduce(x, group=me.group).sum().backward()
    me.assert_same(x.grad, 2 * ones)


@pytest.mark.fails_group
def test_two_known_calls_still_mismatch(me):
    tensors = [me.tensor(np.ones(n, np.float32)) for n in (8, 6)]
    for x in tensors * 2:
        uc.all_reduce(x, group=me.group)

    def disagree():
        uc.all_reduce(tensors[me.rank], group=me.group)
        me.group.check()

    with pytest.raises(uc.MismatchError, match=r"(?s)float32\[8\].*float32\[6\]"):
        disagree()


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize("offset", [0, 4, 1 << 20])
def test_a_freed_storage_after_a_live_one(me, offset):
    live, freed = (me.tensor(np.ones(offset + 4, np.float32))[offset:] for _ in range(2))
    freed.untyped_storage().resize_(0)
    for _ in range(3):
        me.assert_same(uc.all_reduce(live, group=me.group), np.full(4, 2, np.float32))
        uc.all_reduce(live, out=live.clone(), group=me.group)
    for x, out in [(freed, None), (live, freed), (freed, freed)]:
        with pytest.raises(TypeError, match="storage was freed"):
            uc.all_reduce(x, out=out, group=me.group)


@pytest.mark.frameworks("paddle")
@pytest.mark.cpu_only
def test_a_sparse_or_emptied_tensor_after_a_dense_one(me):
    x, emptied = (me.tensor(np.ones((2, 2), np.float32)) for _ in range(2))
    emptied._clear_dataptr()
    for _ in range(3):
        uc.all_reduce(x, out=x.clone(), group=me.group)
    for given, out in [(emptied, None), (x.to_sparse_coo(2), None), (x, x.to_sparse_coo(2))]:
        with pytest.raises(TypeError, match="not a plain one"):
            uc.all_reduce(given, out=out, group=me.group)


@pytest.mark.frameworks("torch")
def test_a_lazily_negated_view_after_a_plain_tensor(me):
    import torch

    parts = me.each((4,))
    x, total = me.mine(parts), dense.reduce(parts)
    for _ in range(3):
        uc.all_reduce(x, group=me.exact)
        uc.all_reduce(x, out=x.clone(), group=me.exact)
    me.assert_same(uc.all_reduce(torch._neg_view(x), group=me.exact), -total)
    out = torch._neg_view(x.clone())
    me.assert_same(uc.all_reduce(x, out=out, group=me.exact).resolve_neg(), total)
    both = torch._neg_view(x.clone())
    uc.all_reduce(both, op="max", out=both, group=me.exact)
    me.assert_same(both.resolve_neg(), -dense.reduce(parts, "min"))


@pytest.mark.frameworks("numpy")
@pytest.mark.fails_group
@pytest.mark.cpu_only
def test_long_calls_that_differ_at_their_ends(me):
    fields = [(f"field_{index}", "i1") for index in range(60)]
    tensors = [np.zeros(n, fields) for n in (8, 6)]
    for x in tensors * 2:
        uc.all_gather(x, group=me.group)
    with pytest.raises(uc.MismatchError, match=r"(?s)field_0.*\.\.\..*\[8\].*\.\.\..*\[6\]"):
        uc.all_gather(tensors[me.rank], group=me.group)
