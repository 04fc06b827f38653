"""The cases of `unicomm conformance` in the family attention."""

import pytest

import unicomm as uc
from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.attention))


@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.parametrize("started", [False, True])
def test_the_gradient_of_a_list_goes_back_to_its_entries(me, started):
    given = [me.tensor(part, grad=True) for part in me.each([3, 4])]
    arguments = given, me.tensor(me.random([3, 2, 2]))
    if started:
        found, _ = uc.start(uc.helix_all_to_all, *arguments, group=me.group).wait()
    else:
        found, _ = uc.helix_all_to_all(*arguments, group=me.group)
    sum((10 * me.rank + peer) * part.sum() for peer, part in enumerate(found)).backward()
    for peer, tensor in enumerate(given):
        me.assert_close(tensor.grad, [[10 * peer + me.rank] * 4] * 3)


@pytest.mark.cpu_only
@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.parametrize("rows", [3, 0])
def test_only_some_entries_of_a_list_may_need_a_gradient(me, rows):
    parts = me.each([rows, 4], "bfloat16")
    given = [me.tensor(parts[0]), me.tensor(parts[1], grad=True)]
    found, _ = uc.helix_all_to_all(given, me.tensor(me.random([rows, 2, 2])), group=me.group)
    me.kit.module.autograd.backward(found, [*map(me.tensor, parts)])
    assert given[0].grad is None
    me.assert_same(given[1].grad, parts[me.rank])


@pytest.mark.cpu_only
@pytest.mark.sizes(2)
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float8_e4m3fn"])
def test_a_list_keeps_its_dtype_under_autocast(me, dtype):
    parts, stats = me.each([3, 4], dtype), me.each([3, 2])
    with me.kit.module.autocast(me.device, dtype=me.kit.dtype("bfloat16")):
        found = uc.helix_all_to_all(*([*map(me.tensor, f)] for f in (parts, stats)), group=me.group)
    for tensors, expected in zip(found, (parts, stats), strict=True):
        for tensor in tensors:
            me.assert_same(tensor, expected[me.rank])
