"""All-reduce, all-gather, reduce-scatter and broadcast."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from .._call.checks import (
    dimension,
    keywords,
    lengths,
    require_choice,
    require_dtype,
    require_lengths,
)
from .._call.checks import split as split_lengths
from .._call.node import Node, summed
from .._call.run import run
from .._contracts.arguments import integer
from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Gradients, Op, Site, Tensors
from .._contracts.params import Param
from .._contracts.spec import FLOATS, INTEGERS, Spec, Tensor, widened
from .._registry.steps import Argument, portable
from .exchange import exchange, slices, span, spans, whole
from .formats import FORMATS, QUANTIZABLE, Format, format_of, quantization
from .formats.format import operand_names
from .params import a_rank, one_of, spec_at
from .quantized_reductions import quantized_all_reduce, quantized_reduce_scatter

_REDUCTIONS = ("sum", "avg", "max", "min", "prod")


def all_reduce(
    x: Tensor, *, op: str = "sum", quant: str | None = None, out: Any = None, group: Any = None
) -> Tensor:
    """Reduces `x` over the ranks, and gives every rank the result.

    Args:
        x: Any shape, the same on every rank. float16, bfloat16, float32, float64 or an integer
            type. Integers wrap when they overflow.
        op: "sum", "avg" (floats only), "max", "min" or "prod".
        quant: Quantises the values while they travel: "mxfp8", "mxfp8_ceil", "fp8" or "fp8_pow2".
            It needs "sum" or "avg", and float16, bfloat16 or float32.
        out: A tensor like `x` to write the result to. It may be `x`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        A tensor of the shape and dtype of `x`.

    Gradient:
        The `all_reduce` of the result's gradient. "max", "min" and "prod" have none.

    Raises:
        TypeError: `op` or `quant` cannot take the dtype of `x`.
        ValueError: `op` or `quant` is unknown, or they do not go together.

    Examples:
        >>> x = np.array([1.0, 2.0]) + 10 * rank
        >>> uc.all_reduce(x)
        array([12., 14.])
        >>> uc.all_reduce(x, op="max", out=x)
        array([11., 12.])
    """
    return run(_ALL_REDUCE, group, (x, op, quant), out)


def all_gather(
    x: Any, *, dim: int = 0, sizes: Sequence[int] | None = None, out: Any = None, group: Any = None
) -> Any:
    """Joins the ranks' tensors along `dim`, in rank order, on every rank.

    Args:
        x: A tensor of any dtype, an `MXFP8` or an `FP8`. Ranks have the same shape, except along
            `dim` if `sizes` is given.
        dim: The dimension to join along.
        sizes: `sizes[p]` is rank p's length along `dim`. All ranks pass the same list.
        out: Where to write the result.
        group: The ranks that take part. By default, `init()`.

    Returns:
        The same kind of value as `x`. Along `dim` it is W times as long, or `sum(sizes)`.

    Gradient:
        The `reduce_scatter` of the result's gradient. A quantised `x` has none.

    Raises:
        ValueError: `dim` is out of range, `sizes` does not match `x`, or a gather along the last
            dimension would cut through a block of a quantised `x`.

    Examples:
        >>> uc.all_gather(np.array([rank, rank]))
        array([0, 0, 1, 1])
        >>> uc.all_gather(np.full(1 + rank, rank), sizes=[1, 2])
        array([0, 1, 1])
    """
    return run(_ALL_GATHER, group, (x, dim, sizes), out)


def reduce_scatter(
    x: Tensor,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    op: str = "sum",
    quant: str | None = None,
    out: Any = None,
    group: Any = None,
) -> Tensor:
    """Reduces `x` over the ranks, and gives rank r slice r of the result.

    Args:
        x: The same shape on every rank, in a dtype that `all_reduce` takes.
        dim: The dimension to cut along.
        sizes: The W slices' lengths, the same list on every rank. By default they are equal.
        op: As in `all_reduce`.
        quant: As in `all_reduce`.
        out: Where to write the result.
        group: The ranks that take part. By default, `init()`.

    Returns:
        This rank's slice, in the dtype of `x`.

    Gradient:
        The `all_gather` of the result's gradient. "max", "min" and "prod" have none.

    Raises:
        TypeError: `op` or `quant` cannot take the dtype of `x`.
        ValueError: W does not divide the length along `dim`, or `sizes` does not add up to it.

    Examples:
        >>> uc.reduce_scatter(np.array([1, 2, 3, 4]))  # rank 1 gets [6, 8]
        array([2, 4])
    """
    return run(_REDUCE_SCATTER, group, (x, dim, sizes, op, quant), out)


def broadcast(x: Tensor, *, src: int = 0, out: Any = None, group: Any = None) -> Tensor:
    """Gives every rank the tensor of rank `src`.

    Args:
        x: Any shape and dtype, the same on every rank. Only the values on `src` are read.
        src: The rank that sends.
        out: A tensor like `x` to write the result to. It may be `x`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        A tensor of the shape and dtype of `x`.

    Gradient:
        On `src`, the sum of all ranks' gradients of the result.

    Raises:
        ValueError: `src` is not a rank of the group.

    Examples:
        >>> uc.broadcast(np.full(3, rank), src=1)
        array([1, 1, 1])
    """
    return run(_BROADCAST, group, (x, src), out)


def _require_quant(x: Spec, op: str, quant: str | None) -> None:
    if quantization(quant):
        require_choice("with quant, op", op, ("sum", "avg"))
        require_dtype("x", x, QUANTIZABLE, " with quant")


def _check_quant(quant: Any, step: Call) -> Any:
    _require_quant(spec_at(step.inputs, 0, "inputs"), step.params["op"], quant)
    return quant


def _slicing_params(gathers: bool) -> dict[str, Param]:
    """`dim` and `sizes`, which cut the whole tensor into the ranks' shares."""
    whole_name, share_name = ("the output", "the input") if gathers else ("the input", "the output")

    def whole_and_share(step: Call) -> tuple[Spec, Spec]:
        x, out = spec_at(step.inputs, 0, "inputs"), spec_at(step.outputs, 0, "outputs")
        return (out, x) if gathers else (x, out)

    def check_dim(dim: Any, step: Call) -> int:
        return dimension("dim", integer("dim", dim), whole_name, whole_and_share(step)[0])

    def check_sizes(given: Any, step: Call) -> tuple[int, ...]:
        (joined, share), dim = whole_and_share(step), step.params["dim"]
        sizes = lengths("sizes", given)
        if sizes is None:
            sizes = split_lengths(whole_name, joined, dim, step.size)
        require_lengths("sizes", sizes, step.size)
        if sum(sizes) > joined.shape[dim]:
            raise ValueError(f"sizes={list(sizes)} overrun dim {dim} of {whole_name} {joined}")
        # A gather moves bytes, whatever their type. A reduction may widen them.
        mine = joined.resized(dim, sizes[step.rank])
        if (mine.nbytes != share.nbytes) if gathers else (mine.numel != share.numel):
            raise ValueError(
                f"sizes={list(sizes)} give rank {step.rank} {mine}, but {share_name} is {share}"
            )
        return sizes

    return {"dim": Argument(0, check_dim), "sizes": Argument(None, check_sizes)}


_REDUCTION_PARAMS = {"op": one_of("op", _REDUCTIONS), "quant": Param(None, _check_quant)}


class _Reduction(Op):
    def check_reduction(self, x: Spec, op: str, quant: str | None) -> None:
        require_choice("op", op, _REDUCTIONS)
        _require_quant(x, op, quant)
        require_dtype("x", x, FLOATS if op == "avg" else FLOATS + INTEGERS, f" for op={op!r}")

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return call.params["op"] in ("sum", "avg")


class _AllReduce(_Reduction):
    name = "all_reduce"
    twice_differentiable = True
    in_place = True

    def bind(self, x: Tensor, op: str, quant: str | None) -> Any:
        return (x,), (op, quant)

    def check(self, site: Site, inputs: Sequence[Spec], op: str, quant: str | None) -> Checked:
        self.check_reduction(inputs[0], op, quant)
        params = {"op": op, "quant": quant}
        return Checked(inputs, params, f"{inputs[0]}{keywords(**params)}")

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        return [all_reduce(grads[0], op=node.call.params["op"], group=node.group)]


@portable("all_reduce", **_REDUCTION_PARAMS)
def _scatter_then_gather(call: Call) -> Runner:
    if way := quantization(call.params["quant"]):
        return quantized_all_reduce(call, way)
    framework, size = call.framework, call.size
    flat = call.inputs[0].like([call.inputs[0].numel])
    sizes = tuple((flat.numel + rank) // size for rank in range(size))
    share = flat.like([sizes[call.rank]])
    scatter = call.step("reduce_scatter", [flat], [share], dim=0, sizes=sizes, **call.params)
    gather = call.step("all_gather", [share], [flat], dim=0, sizes=sizes)

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        reduced = [framework.empty(share)]
        scatter([framework.reshape(inputs[0], flat.shape)], reduced)
        gather(reduced, [framework.reshape(outputs[0], flat.shape)])

    return run


class _AllGather(Op):
    name = "all_gather"
    twice_differentiable = True

    def bind(self, x: Any, dim: int, sizes: Any) -> tuple[Tensors, tuple[Hashable, ...]]:
        format = format_of(x)
        return x if format else (x,), (format, integer("dim", dim), lengths("sizes", sizes))

    def operand_names(self, count: int, format: Format | None, *values: Any) -> Sequence[str]:
        return operand_names("x", format)

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        format: Format | None,
        dim: int,
        sizes: tuple[int, ...] | None,
    ) -> Checked:
        if format:
            format.require("x", *inputs)
        x = format.elements(inputs[0]) if format else inputs[0]
        dim = dimension("dim", dim, "x", x)
        if sizes is None:
            shown, joined = str(x), (x.shape[dim],) * site.size
        else:
            shown, joined = x.text(dim), sizes
            require_lengths("sizes", sizes, site.size)
            if sizes[site.rank] != x.shape[dim]:
                raise ValueError(
                    f"sizes={list(sizes)} gives rank {site.rank} length {sizes[site.rank]}, "
                    f"but x {x} has length {x.shape[dim]} along dim {dim}"
                )
        outputs: Sequence[Spec] = [x.resized(dim, sum(joined))]
        if format:
            format.require_whole_blocks(x, dim, joined)
            shown, outputs = f"{format.name} {shown}", format.specs(outputs[0])
            joined = tuple(format.specs(x.resized(dim, n))[0].shape[dim] for n in joined)
        text = f"{shown}{keywords(dim=dim, sizes=sizes)}"
        return Checked(
            outputs, {"dim": dim, "sizes": joined, "format": format and format.name}, text
        )

    def result(self, call: Call, outputs: Tensors) -> Any:
        format = FORMATS.get(call.params["format"])
        return format.pair(*outputs) if format else outputs[0]

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        """Scales may be floats, but are constants."""
        return index == 0 and super().has_gradient(call, index, output)

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        dim, sizes = node.call.params["dim"], node.call.params["sizes"]
        scatter = functools.partial(reduce_scatter, dim=dim, sizes=sizes, group=node.group)
        return [summed(node.call.framework, scatter, grads[0])]


def _check_format(name: Any, step: Call) -> Any:
    """By default, the first format whose tensors the inputs can be."""
    dtypes = [spec.dtype for spec in step.inputs]
    fitting = [key for key, format in FORMATS.items() if dtypes == format.dtypes]
    if name is None and len(dtypes) == 1:
        return None
    if not fitting or name not in (None, *fitting):
        raise ValueError(f"format={name!r} does not fit inputs of {', '.join(map(str, dtypes))}")
    return name or fitting[0]


@portable("all_gather", **_slicing_params(gathers=True), format=Param(None, _check_format))
def _gather_by_exchange(call: Call) -> Runner:
    dim, sizes = call.params["dim"], call.params["sizes"]
    recvs = [slices(call.outputs[0], dim, sizes)]
    if format := FORMATS.get(call.params["format"]):
        pieces = (format.specs(format.elements(call.inputs[0].resized(dim, n)))[1] for n in sizes)
        recvs.append(slices(call.outputs[1], dim, [scales.shape[dim] for scales in pieces]))
    sends = [whole(spec, call.size) for spec in call.inputs]
    return exchange(call, call.inputs, call.outputs, sends, recvs, knows_longest=True)


class _ReduceScatter(_Reduction):
    name = "reduce_scatter"
    twice_differentiable = True

    def bind(self, x: Tensor, dim: int, sizes: Any, op: str, quant: str | None) -> Any:
        return (x,), (integer("dim", dim), lengths("sizes", sizes), op, quant)

    def check(
        self,
        site: Site,
        inputs: Sequence[Spec],
        dim: int,
        sizes: tuple[int, ...] | None,
        op: str,
        quant: str | None,
    ) -> Checked:
        (x,) = inputs
        self.check_reduction(x, op, quant)
        dim = dimension("dim", dim, "x", x)
        parts = split_lengths("x", x, dim, site.size, "sizes", sizes)
        params = {"dim": dim, "sizes": parts, "op": op, "quant": quant}
        text = f"{x}{keywords(dim=dim, sizes=sizes, op=op, quant=quant)}"
        return Checked([x.resized(dim, parts[site.rank])], params, text)

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        params, grad = node.call.params, grads[0]
        # Paddle would move an empty quotient to the CPU on a device that lacks the kernel.
        if params["op"] == "avg" and 0 not in grad.shape:
            framework, dtype = node.call.framework, node.call.inputs[0].dtype
            grad = framework.cast(framework.cast(grad, widened(dtype)) / node.call.size, dtype)
        return [all_gather(grad, dim=params["dim"], sizes=params["sizes"], group=node.group)]


@portable("reduce_scatter", **_slicing_params(gathers=False), **_REDUCTION_PARAMS)
def _exchange_then_reduce(call: Call) -> Runner:
    (x,), (share,), params = call.inputs, call.outputs, call.params
    if way := quantization(params["quant"]):
        return quantized_reduce_scatter(call, way, x, params["dim"], params["sizes"])
    stack = share.like((call.size, share.numel))  # x may have all the dims its framework allows
    sends, recvs = slices(x, params["dim"], params["sizes"]), spans([share.nbytes] * call.size)
    move, kernels = exchange(call, [x], [stack], [sends], [recvs]), call.kernels

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        parts = [call.framework.empty(stack)]
        move(inputs, parts)
        kernels.reduce(parts[0], params["op"], call.framework.reshape(outputs[0], (share.numel,)))

    return run


class _Broadcast(Op):
    name = "broadcast"
    twice_differentiable = True
    in_place = True

    def bind(self, x: Tensor, src: int) -> Any:
        return (x,), (integer("src", src),)

    def check(self, site: Site, inputs: Sequence[Spec], src: int) -> Checked:
        if not 0 <= src < site.size:
            raise ValueError(f"src={src} is not a rank of a group of {site.size}")
        return Checked(inputs, {"src": src}, f"{inputs[0]}, src={src}")

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call, src = node.call, node.call.params["src"]
        (x,), framework = call.inputs, call.framework
        sizes = [x.numel * (rank == src) for rank in range(call.size)]
        flat = framework.reshape(framework.dense(grads[0]), [x.numel])
        scatter = functools.partial(reduce_scatter, sizes=sizes, group=node.group)
        total = summed(framework, scatter, flat)
        if call.rank == src:
            return [framework.reshape(total, x.shape)]
        if node.is_recorded:  # `total` is empty, but the second pass must reach it on every rank
            return [framework.zeros(framework.spec(total).like(x.shape)) + total.sum()]
        return [framework.zeros(x)]


@portable("broadcast", src=a_rank("src", default=0))
def _broadcast_by_exchange(call: Call) -> Runner:
    src, nbytes = call.params["src"], call.inputs[0].nbytes
    sends = (span(0, nbytes * (call.rank == src)),) * call.size
    recvs = tuple(span(0, nbytes * (rank == src)) for rank in range(call.size))
    return exchange(call, call.inputs, call.outputs, [sends], [recvs], knows_longest=True)


_ALL_REDUCE, _ALL_GATHER = _AllReduce(), _AllGather()
_REDUCE_SCATTER, _BROADCAST = _ReduceScatter(), _Broadcast()
