"""The bytes between two ranks on a backend that only carries bytes, such as `nccl`.

t of a rank's tokens have s slots on the peer. A token has X bytes, and a row of `y` H' columns and
Y bytes, plus 4 if it is weighted. N is `max_tokens`.

                        dispatch                    combine    in "rank", or with `presum`
CPU, or without N       t (X + 8K), 16 of counts    s Y        t Y
a device, with N        N (X + 8K)                  N K Y      N Y

Where the experts' rank adds first, N K Y becomes 4 N H', or 8 N H' in float64.
"""

import contextlib
import dataclasses

import numpy as np
import pytest

import unicomm as uc
from device_forms import like_a_device
from unicomm._registry.plugins import registry

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host, pytest.mark.sizes(2)]

N, H = 5, 16


def counting(exchange, sent):
    def build(call, connection):
        run, peer = exchange.build(call, connection), 1 - call.rank
        nbytes = sum(route.send[peer].nbytes for route in call.params["routes"])
        return lambda inputs, outputs: sent.append(nbytes) or run(inputs, outputs)

    return dataclasses.replace(exchange, build=build)


@contextlib.contextmanager
def counted(sent):
    with pytest.MonkeyPatch.context() as patch:
        (exchange,) = (i for i in registry().implementations if i.label == "shm.exchange")
        patch.setattr(registry(), "implementations", [counting(exchange, sent)])
        yield


@pytest.mark.parametrize(
    ("layout", "top_k", "bytes_only", "deterministic", "presum", "back"),
    [
        ("expert", 4, True, False, False, N * 4 * H),
        ("padded", 4, True, False, False, N * 4 * H),
        ("expert", 1, True, False, False, N * (2 * H + 4)),
        ("expert", 4, True, True, True, N * 4 * (2 * H + 4)),
        ("expert", 4, False, False, False, N * 4 * (2 * H + 4)),
        ("expert", 4, False, False, True, N * 2 * H),
        ("padded", 4, True, False, True, N * 2 * H),
        ("rank", 4, True, False, False, N * 2 * H),
    ],
)
def test_bytes_to_a_peer(me, layout, top_k, bytes_only, deterministic, presum, back):
    sent = []
    x, weights = me.tensor(np.ones((3, H), "bfloat16")), me.tensor(np.ones((3, top_k), np.float32))
    ids = me.tensor(np.tile(np.arange(top_k), (3, 1)))
    with counted(sent), like_a_device(me, bytes_only) as me:
        group = me.exact if deterministic else me.group
        d = uc.moe_dispatch(x, ids, weights, 4, layout, max_tokens=N, presum=presum, group=group)
        assert sent == [N * (2 * H + 8 * top_k)]
        y = uc.moe_combine(d.x, d.handle, weights=None if layout == "rank" else d.topk_weights)
        assert sent[1:] == [back]
    me.assert_same(y, np.full((3, H), 2 if layout == "rank" else top_k, "bfloat16"))


def test_only_real_rows_and_lent_experts_cross_where_the_host_has_the_counts(me):
    sent, x = [], me.tensor(np.ones((3, H), "bfloat16"))
    ids, weights = me.tensor([[0, 1, 2, 2]] * 3), me.tensor(np.ones((3, 4), np.float32))
    with counted(sent), me.group.split(0) as group:
        d = uc.moe_dispatch(x, ids, weights, 6, presum=True, group=group)
        uc.moe_combine(d.x, d.handle, weights=d.topk_weights)
        assert sent[-1] == [3 * 2 * H, 0][me.rank]
        # Rank 1 takes half of the rows, which are those of expert 2.
        d = uc.moe_dispatch(x, ids, weights, 6, spare_experts=3, group=group)
        sent.clear()
        uc.moe_borrow(me.tensor(np.ones((3, 100), np.float32)), d.handle)
        assert sent == [[400, 0][me.rank]]
