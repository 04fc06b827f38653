"""Whole ops on the CPU, made to look like a device that has a backend but no kernels of ours."""

import contextlib

import numpy as np
import pytest

import dense
import test_moe
import unicomm as uc
from device_forms import like_a_device
from moe_layer import Placed, check_layer, random_routing, routing_without_repeats
from tensors import kit_for
from unicomm._ops.moe import ids as moe_ids
from unicomm._registry.fallback_kernels import FrameworkKernels
from unicomm._registry.frameworks import framework_of, kernels_for
from unicomm._registry.plugins import registry

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host, pytest.mark.sizes(3)]


@contextlib.contextmanager
def fresh_kernels():
    with pytest.MonkeyPatch.context() as patch:
        kernels_for.cache_clear()
        try:
            yield patch
        finally:
            kernels_for.cache_clear()


@contextlib.contextmanager
def without_kernels(me):
    with fresh_kernels() as patch, like_a_device(me) as me:
        patch.setattr(registry(), "kernels", {})
        patch.setattr(moe_ids, "CPU", None)
        yield me


class HostInvolvedError(AssertionError):
    pass


@contextlib.contextmanager
def host_kept_out():
    """Refuses all that would make a device wait, or move values between it and the host."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    def refuse(*args):
        raise HostInvolvedError(args)

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            if name in ("cpu", "numpy", "tolist", "tensor", "as_tensor", "__array__", "__dlpack__"):
                refuse(name)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda cls: False)  # which takes seconds to import

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
                refuse(operator)
            return operator(*args, **kwargs or {})

    with pytest.MonkeyPatch.context() as patch, Functions(), Operators():
        patch.setattr(FrameworkKernels, "synchronize", refuse)
        # The modes must see inside the ops.
        patch.setattr("unicomm_torch._modes.is_idle", lambda: True)
        yield


@pytest.mark.frameworks("torch")
def test_nothing_goes_through_the_host(me):
    tokens, parts = dense.uneven(me.size), me.each([6, 64], "bfloat16")
    x = [me.random([count, 40]) for count in tokens]
    ids, weights = random_routing(me, tokens, 3, 6)
    gates = np.where(ids[me.rank] < 0, 0, weights[me.rank]).sum(1, keepdims=True)
    with without_kernels(me) as me:
        inputs, part = [me.mine(x, grad=True), me.mine(ids), me.mine(weights)], me.mine(parts)
        with host_kept_out():
            d = uc.moe_dispatch(*inputs, 6, max_tokens=5, group=me.group)
            y = uc.moe_combine(2 * d.x, d.handle, weights=d.topk_weights)
            y.sum().backward()
            uc.moe_dispatch(*inputs, 6, "rank", "mxfp8", max_tokens=5, group=me.group)
            total = uc.all_reduce(part, quant="mxfp8", group=me.group)
            share = uc.reduce_scatter(part, dim=1, sizes=[30, 4, 30], group=me.exact)
            for reads in (part.tolist, part.nonzero, lambda: bool(part[0, 0])):
                with pytest.raises(HostInvolvedError):
                    reads()
    me.assert_close(y, 2 * gates * x[me.rank])
    me.assert_close(inputs[0].grad, 2 * gates * np.ones_like(x[me.rank]))
    summed = dense.reduce([dense.through_mxfp8(part) for part in parts])
    me.assert_same(total, dense.through_mxfp8(summed).astype("bfloat16"))
    me.assert_same(share, dense.cut(dense.reduce(parts), [30, 4, 30], 1)[me.rank])


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize("options", [{"align": 4}, {"layout": "padded"}], ids=str)
def test_moe_options_keep_the_host_out(me, options):
    x, (ids, weights) = me.each([4, 8], "bfloat16"), routing_without_repeats(me, [4] * 3, 3, 6)
    placed = Placed(me, ids, weights, 6, max_tokens=5, **options)
    with without_kernels(me) as me:
        inputs = [*map(me.mine, (x, ids, weights))]
        with host_kept_out():
            d = uc.moe_dispatch(*inputs, 6, max_tokens=5, **options, group=me.group)
            y = uc.moe_combine(uc.moe_redispatch(inputs[0], d.handle), d.handle, bias=inputs[0])
    placed.assert_routing(d)
    placed.assert_tokens(d.x, x)
    copies = 1 + (ids[me.rank] >= 0).sum(1, keepdims=True)
    me.assert_same(y, (dense.wide(x[me.rank]) * copies).astype("bfloat16"))


@pytest.mark.frameworks("torch", "paddle")
def test_moe_layer_under_mixed_precision(me):
    tokens, module = dense.uneven(me.size), me.kit.module
    x, routing = [me.random([count, 40]) for count in tokens], random_routing(me, tokens, 3, 6)
    if me.framework == "torch":
        mixed_precision = module.autocast("cpu")
    else:
        mixed_precision = module.amp.auto_cast(level="O2", dtype="bfloat16")
    with without_kernels(me) as me, mixed_precision:
        for layout in ("expert", "rank"):
            for quant, max_tokens in ((None, None), ("mxfp8", 7)):
                check_layer(me, x, *routing, 6, layout, quant, max_tokens)
        for placement in ("aligned_and_fixed", "padded"):
            test_moe.test_payloads_bias_and_out(me, placement)


@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.sizes(1)
def test_stray_ids(me):
    x, weights = me.tensor(me.random([1, 4])), me.tensor(me.random([1, 2]))
    good, stray = me.tensor([[0, 1]]), me.tensor([[0, 7]])
    with without_kernels(me) as me:
        with pytest.raises(ValueError, match="topk_ids holds 7"):
            uc.moe_dispatch(x, stray, weights, 2, group=me.group)
        assert len(uc.moe_dispatch(x, good, weights, 2, group=me.group).x) == 2
        with contextlib.suppress(uc.CommError):  # the watchdog may be that quick
            uc.moe_dispatch(x, stray, weights, 2, max_tokens=1, group=me.group)
        with pytest.raises(uc.CommError, match="rank 0's topk_ids held 7"):
            me.group.check()


@pytest.mark.frameworks("torch", "paddle", "numpy")
@pytest.mark.sizes(1)
def test_the_variable_forces_the_framework_kernels(me):
    x = me.tensor(me.random([2, 32]))
    framework = framework_of(x)
    with fresh_kernels() as patch:
        patch.setenv("UNICOMM_KERNELS", "fast")
        with pytest.raises(ValueError, match="UNICOMM_KERNELS must be 'framework' or unset"):
            uc.mxfp8_quantize(x)
        patch.setenv("UNICOMM_KERNELS", "framework")
        if me.framework == "numpy":
            with pytest.raises(uc.UnsupportedError, match="numpy adapter has no tensor_ops"):
                uc.mxfp8_quantize(x)
        else:
            assert type(kernels_for(framework, framework.spec(x).device)) is FrameworkKernels


@pytest.mark.frameworks("mixed")
@pytest.mark.sizes(2)
def test_two_frameworks_take_turns_on_one_group(me):
    with without_kernels(me) as me:
        for kit in (kit_for("torch", "cpu"), kit_for("paddle", "cpu")):
            x, ids = kit.tensor(np.float32([[me.rank]])), kit.tensor([[1 - me.rank]])
            d = uc.moe_dispatch(x, ids, x, 2, group=me.group)
            assert kit.numpy(d.x).tolist() == [[1 - me.rank]]
