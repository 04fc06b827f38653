from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import paddle

from unicomm.plugin import Framework, GradientNode, Tensor

from ._to_static import keep_translator_out, refuse_static_graph

_NO_SECOND_DERIVATIVES = "in Paddle, unicomm's ops and layers have no second derivatives"


class _Saving(threading.local):
    #: While a started op runs: where its saving of tensors waits for the thread that started it.
    postponed: list[Callable[[], None]] | None = None


saving = _Saving()

keep_translator_out()  # the ops and the layers both come by this module


class Function:
    """Like a PyLayer, but `paddle.grad` may ask for any subset of its inputs.

    Paddle demands None for each argument that was not asked for, and does not say which those are.
    It demands nothing of a node with one argument, so the tensors go in as one list. There it
    looks only at whether the first has a gradient, which the anchor sees to.
    """

    forward: Callable[..., Any]
    #: Returns a tuple with a gradient or None for each tensor among the arguments.
    backward: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        refuse_static_graph()
        tensors = [arg for arg in args if isinstance(arg, paddle.Tensor)]
        if any(map(paddle.Tensor.is_dist, tensors)):  # Paddle would turn the anchor into one too
            raise TypeError(
                "auto-parallel's distributed tensors cannot pass through tensor-parallel layers on "
                "unicomm. Leave the layers out of shard_layer, and use fleet.distributed_model"
            )
        anchor = _anchor(stop_gradient=all(tensor.stop_gradient for tensor in tensors))
        guard, call = _OnePass(), lambda ctx: cls.forward(ctx, *args)
        outputs = _OneArgument.apply(cls, guard, call, [anchor, *tensors])
        for output in outputs if isinstance(outputs, tuple) else (outputs,):
            if not output.stop_gradient:
                output._register_grad_hook(guard)
        return outputs


class _OnePass:
    """A PyLayer frees its context in one backward pass, and crashes in the next after its hooks."""

    has_run = False

    def __call__(self, grad: Tensor) -> None:
        if self.has_run:
            raise RuntimeError(
                "in Paddle, a backward pass can go through unicomm's ops and layers only once, "
                "also with retain_graph=True. Add the losses up, or run the forward pass again"
            )


@functools.cache
def _anchor(stop_gradient: bool) -> Tensor:
    return paddle.to_tensor(0.0, place=paddle.CPUPlace(), stop_gradient=stop_gradient)


class _OneArgument(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        function: type[Function],
        guard: _OnePass,
        call: Callable[[Any], Any],
        tensors: list[Tensor],
    ) -> Any:
        ctx.function, ctx.guard = function, guard
        return call(ctx)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> list[Tensor | None]:
        ctx.guard.has_run = True
        return [None, *ctx.function.backward(ctx, *grads)]


def differentiate(
    framework: Framework, node: GradientNode, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    contexts: list[Any] = []
    outputs = Bridge.apply(framework, node, contexts.append, *inputs)
    ctx = contexts.pop()
    ctx.mark_non_differentiable()  # lets go of the outputs
    # What it has saved is detached, so `paddle.grad` would see no second derivative through that.
    ctx.origins = [_Origin.apply(*inputs)] if ctx.versions else []
    return outputs if isinstance(outputs, tuple) else (outputs,)


class _Origin(Function):
    """A scalar that depends on the inputs in Paddle's graph, and keeps none of their memory."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return _anchor(stop_gradient=True).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(_NO_SECOND_DERIVATIVES)


class Stack(Function):
    """`paddle.stack` lacks float8, and its gradient crashes if only some empty tensors need one."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return paddle.concat([tensor.unsqueeze(0) for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return last_derivative(lambda: [grad[index] for index in range(grad.shape[0])], grad)


def _on(place: Any, grad: Tensor | None) -> Tensor | None:
    """Where a device borrows the CPU's kernel, Paddle leaves an empty gradient on the CPU."""
    if grad is None or 0 not in grad.shape:
        return grad
    return paddle._C_ops.empty(grad.shape, grad.dtype, place)


def _packed(framework: Framework, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """What to save in the tensor's place, and how to get the tensor back from that.

    `recompute(use_reentrant=False)` gives a PyLayer only the memory of what it has saved. That
    counts as dense whatever its strides were, and is on no device if it is empty.
    """
    if 0 in tensor.shape:  # with nothing saved, this rank would recompute later than its peers
        spec = framework.spec(tensor)
        return _anchor(stop_gradient=True).detach(), lambda _: framework.empty(spec)
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.strides.__getitem__, reverse=True)
        if (base := paddle._C_ops.transpose(tensor, order)).is_contiguous():
            back = [*map(order.index, range(tensor.ndim))]
            return base, lambda saved: paddle._C_ops.transpose(saved, back)
    return framework.dense(tensor), lambda saved: saved


class Bridge(Function):
    """Records any unicomm op in Paddle's graph.

    The context must keep no output. Each holds the context, in a cycle that no collector sees.
    """

    @staticmethod
    def forward(
        ctx: Any,
        framework: Framework,
        node: GradientNode,
        reveal: Callable[[Any], None],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        reveal(ctx)
        ctx.node, ctx.needs = node, [not tensor.stop_gradient for tensor in inputs]
        # New objects, as the op may save its outputs or keep them in a handle.
        outputs, saved = ([t.detach() for t in tensors] for tensors in node.forward(inputs))
        packed = [_packed(framework, tensor) for tensor in saved]
        saved, ctx.unpackers = [tensor for tensor, _ in packed], [way for _, way in packed]
        if saving.postponed is None:
            ctx.save_for_backward(*saved)
        else:
            saving.postponed.append(functools.partial(ctx.save_for_backward, *saved))
        ctx.versions = [(weakref.ref(tensor), tensor.inplace_version) for tensor in saved]
        ctx.places = [tensor.place for tensor in outputs]
        ctx.mark_non_differentiable(*node.constants(outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensor() or ()
        # PyLayer checks no versions. Under recomputation the originals have gone.
        for original, version in ctx.versions:
            if (tensor := original()) is not None and tensor.inplace_version != version:
                raise RuntimeError(
                    f"{ctx.node.name}: a tensor of shape {list(tensor.shape)} that the gradient "
                    "needs has been modified by an inplace operation"
                )
        grads = tuple(map(_on, ctx.places, grads))
        with paddle.amp.auto_cast(enable=False):
            saved = [unpack(tensor) for unpack, tensor in zip(ctx.unpackers, saved, strict=True)]
            compute = functools.partial(ctx.node.backward, saved, grads, ctx.needs)
            return last_derivative(compute, *grads, *ctx.origins)


def last_derivative(
    compute: Callable[[], Sequence[Tensor | None]], *sources: Tensor | None
) -> tuple[Tensor | None, ...]:
    """`compute()`, whose own derivative raises. Paddle would take it for zero."""
    with paddle.no_grad():
        grads = tuple(compute())
    if not paddle.is_grad_enabled():  # it is only under `create_graph`
        return grads
    links = [_anchor(stop_gradient=False), *(t for t in sources if t is not None)]
    return tuple(None if g is None else _Last.apply(g.clone, *links) for g in grads)


class _Last(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(_NO_SECOND_DERIVATIVES)
