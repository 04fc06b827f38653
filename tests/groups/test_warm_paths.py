"""A warm call passes through few of our files, so that a reader can follow it."""

import sys

import pytest

import unicomm as uc
from process_groups import initialized

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.one_host,
    pytest.mark.sizes(2),
    pytest.mark.frameworks("torch"),
]


def modules_of(call):
    """The fewest in some calls, as a group's thread may take a started one over."""

    def once():
        def note(frame, event, arg):
            name = frame.f_globals.get("__name__", "")
            if event == "call" and name.startswith(("unicomm", "_unicomm")):
                found.add(name)

        found = set()
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(None)
        return found

    return min((once() for _ in range(20)), key=len)


def test_the_number_of_files(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, leaf, group = torch.ones(4, 2), torch.ones(4, requires_grad=True), me.group
        ids = torch.tensor([[0, 1]] * 4)
        limits = {
            lambda: uc.all_reduce(x, group=group): 6,
            lambda: uc.all_reduce(leaf, group=group): 10,
            lambda: uc.start(uc.all_reduce, x, group=group).wait(): 12,
            lambda: dist.all_reduce(x.clone(), async_op=True).wait(): 10,
            lambda: uc.moe_dispatch(x, ids, x, 2, group=group): 22,
        }
        for call, limit in limits.items():
            assert 0 < len(found := modules_of(call)) <= limit, sorted(found)
