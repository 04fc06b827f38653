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
