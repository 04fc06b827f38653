"""The forms of spares and `moe_mlp` that devices use: a grouped GEMM, and a plan left unread."""

import contextlib
from itertools import pairwise

import pytest

from device_forms import like_a_device
from unicomm._conformance.cases import experts
from unicomm._ops.moe import ids as moe_ids
from unicomm._registry.frameworks import framework_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host, pytest.mark.sizes(3)]


@contextlib.contextmanager
def on_a_device(me, bytes_only=False):
    with pytest.MonkeyPatch.context() as patch, like_a_device(me, bytes_only) as other:
        patch.setattr(moe_ids, "CPU", None)
        yield other


def grouped_gemm(a, b, ends):
    """With NaN wherever the contract allows anything."""
    assert (len(b) if b.ndim == 2 else len(a)) >= max(ends[-1], 1)
    shape = (len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1])
    out = a.new_full(shape, float("nan"))
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            out[start:end] = a[start:end] @ b[group]
        elif start < end:
            out[group] = a[:, start:end] @ b[start:end]
    return out


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize(("spares", "max_tokens"), [(0, None), (0, 9), (1, None), (1, 9), (2, 9)])
def test_with_a_grouped_gemm(me, spares, max_tokens):
    framework, asked = framework_of(me.tensor([1])), []
    with pytest.MonkeyPatch.context() as patch, on_a_device(me) as me:
        patch.setattr(type(framework), "grouped_gemm", lambda _, b: asked.append(b) or grouped_gemm)
        experts.layer_gradients(me, spares, max_tokens)
    assert asked


@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.parametrize("bytes_only", [False, True])
def test_loans_that_the_host_does_not_read(me, bytes_only):
    with on_a_device(me, bytes_only) as me:
        for spares in (1, 3):
            experts.every_slot_is_served_once(me, spares, 9)
        experts.spares_keep_the_bits_of_a_combine(me, 2, 9)
        experts.gradients_through_borrowed_weights(me, 9)
        experts.layer(me, 1, 9)
