"""Makes a CPU group choose the forms of the ops that devices use."""

import contextlib
import copy
import dataclasses

import pytest

import unicomm as uc
from unicomm._ops.moe import routes_exchange
from unicomm._registry.plugins import registry


def contiguous_only(call):
    for route in call.params["routes"]:
        assert route.picks is None
        assert all(region.rows == 1 for region in (*route.send, *route.recv))


@contextlib.contextmanager
def like_a_device(me, bytes_only=True):
    """`me` with a new group that has no other implementation than the exchange."""
    (exchange,) = (i for i in registry().implementations if i.label == "shm.exchange")
    if bytes_only:
        exchange = dataclasses.replace(exchange, op="exchange_bytes", declines=contiguous_only)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry(), "implementations", [exchange])
        patch.setattr(routes_exchange, "CPU", None)
        with me.group.split(0) as group, me.group.split(0) as exact:
            uc.adopt(exact, deterministic=True)
            other = copy.copy(me)
            other._groups = {(me.size, False): group, (me.size, True): exact}
            explanation = uc.explain("all_reduce", me.tensor([1]), group=group)
            assert explanation.implementation == "portable"
            yield other
