"""A framework whose reshapes or slices are copies is refused."""

import importlib
import json

import pytest

from customizing import customize, hide
from jobs import UNICOMM
from unicomm._contracts.spec import CPU
from unicomm._registry.frameworks import load_framework
from unicomm._registry.views import missing_views

pytestmark = pytest.mark.cpu_only

PLUGIN = """
    import os
    import numpy as np
    from unicomm.plugin import Device, FrameworkLoader, hookimpl
    from unicomm_numpy._framework import NumPy

    FLAW, DEVICE = os.environ["FLAW"], Device(os.environ.get("DEVICE", "cpu"))
    allocated_on = set()

    class Box:
        def __init__(self, array):
            self.array, self.shape = array, array.shape

        def __getitem__(self, index):
            return derived(self.array[index], "columns" if type(index) is tuple else "rows")

    def derived(view, how):
        if FLAW == "read-only":
            view.flags.writeable = False
        return Box(view.copy() if how == FLAW else view)

    def unboxing(method):
        return lambda self, *args: method(NumPy(), *(box and box.array for box in args))

    class Boxes(NumPy):
        name, tensor_type = "boxes", Box
        pointer, strides, is_dense, is_writable, copy = map(
            unboxing, (NumPy.pointer, NumPy.strides, NumPy.is_dense, NumPy.is_writable, NumPy.copy)
        )
        spec = lambda self, box: NumPy().spec(box.array)._replace(device=DEVICE)
        key = lambda self, box: (Box, self.spec(box))
        reshape = lambda self, box, shape: derived(box.array.reshape(shape), "reshape")
        transpose = lambda self, box: derived(box.array.T, "transpose")
        cast = lambda self, box, dtype: Box(NumPy().cast(box.array, dtype))
        matmul = unboxing(NumPy.matmul)

        def empty(self, spec):
            allocated_on.add(spec.device.type)
            return Box(NumPy().zeros(spec))

    @hookimpl
    def unicomm_frameworks():
        return [FrameworkLoader("vendor_plugin", Boxes)]
"""


@pytest.mark.parametrize(
    ("flaw", "device", "reason"),
    [
        ("reshape", "cpu", "a reshape of its tensors is a copy"),
        ("rows", "cpu", "a slice of rows of its tensors is a copy"),
        ("columns", "tpu", "a slice of columns of its tensors is a copy"),
        ("read-only", "cpu", "a reshape of its tensors is read-only"),
    ],
)
def test_it_is_refused_and_other_frameworks_go_on(jobs, flaw, device, reason):
    body = """
        from vendor_plugin import Box, allocated_on
        x = np.ones(4)
        caught(uc.all_reduce, "no tensor")  # every imported framework is loaded to ask about it
        before = [*allocated_on]
        errors = [caught(uc.all_reduce, Box(x)) for _ in range(2)]
        report(uc.init().rank, [before, [*allocated_on], errors, uc.all_reduce(x).tolist()])
    """
    variables = {"PYTHONPATH": jobs.plugin(PLUGIN), "FLAW": flaw, "DEVICE": device}
    for before, after, errors, total in jobs.ranks(2, body, **variables):
        assert (before, after, total) == ([], [device], [2] * 4)
        assert errors[0] == errors[1]
        assert errors[0]["type"] == "UnsupportedError"
        assert f"the boxes adapter is refused: {reason}" in errors[0]["text"]


def test_info_gives_the_reason(jobs):
    folder = jobs.plugin(PLUGIN)
    customize(folder, hide("torch", "paddle"))
    info = json.loads(jobs.run(*UNICOMM, "info", "--json", PYTHONPATH=folder, FLAW="rows").out)
    reasons = {entry["name"]: entry["reason"] for entry in info["frameworks"]}
    assert reasons["numpy"] is None
    assert "a slice of rows of its tensors is a copy" in reasons["vendor_plugin"]


def test_a_transpose_may_be_a_copy(jobs):
    body = """
        from vendor_plugin import Box
        a, b = np.arange(6.0).reshape(3, 2), np.arange(12.0).reshape(4, 3)
        y = uc.all_gather_matmul(Box(a), Box(b), trans_a=True, trans_b=True)
        report(0, [y.array.tolist(), (a.T @ b.T).tolist()])
    """
    ((found, expected),) = jobs.ranks(1, body, PYTHONPATH=jobs.plugin(PLUGIN), FLAW="transpose")
    assert found == expected


@pytest.mark.frameworks("torch", "paddle", "numpy")
def test_the_built_in_frameworks_have_views(framework):
    importlib.import_module(framework)
    assert missing_views(load_framework(framework), CPU) is None
