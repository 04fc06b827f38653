"""The two matmuls of tensor and sequence parallelism. Each is the other's backward pass."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from ..._call.checks import float_dtype, require_dtype, require_shape, split
from ..._call.node import Node
from ..._call.run import run
from ..._contracts.arguments import named
from ..._contracts.backend import Call
from ..._contracts.op import Checked, Gradients, Op, Site, Tensors
from ..._contracts.spec import BFLOAT16, Spec, Tensor, widened
from ..._registry.frameworks import framework_of
from ..collectives import reduce_scatter
from ..formats import format_of
from ..formats.format import operand_names
from . import runners  # noqa: F401  (declares the portable forms)
from .operands import Operands, compute_dtype, is_token_major, options_text, partial_spec
from .several import as_one_product, inputs_by_weight, specs_as_one_product
from .values import as_matrix, gathered_values, operand_values


def all_gather_matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    trans_a: bool = False,
    trans_b: bool = False,
    out_dtype: Any = None,
    return_gathered: bool = False,
    group: Any = None,
) -> Any:
    """Computes `all_gather(a) @ b + bias`. On a GPU, large operands travel while the GEMM runs.

    It follows torch's autocast, but not Paddle's AMP. On a CPU without 16-bit arithmetic it
    multiplies in float32 and rounds once.

    Args:
        a: This rank's rows, `[S, ..., K]`: a float tensor, an `MXFP8` or an `FP8`.
        b: `[K, N]`. If both operands are plain, they have one dtype. A quantised `b` is `[N, K]`
            with `trans_b`; docs/formats.md has the rules for such operands. A tuple or list of
            weights of one type shares one gather. They may differ in N.
        bias: `[N]`, of any float type. For several weights, a tuple with a bias or None for each.
        trans_a: Transposes `a` first, as for a weight gradient. `a` is then `[K, ..., S]`, and all
            its dims but the last count as K. `b` may have the same leading dims. If one rank has
            several such dims, all must.
        trans_b: Transposes `b` first. It needs a 2-D `b`.
        out_dtype: The result's float type. By default that of `a`, or bfloat16 if an operand is
            quantised.
        return_gathered: Also returns `all_gather(a)`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `[W * S, ..., N]`, or a tuple of such for several weights. With `return_gathered`, the pair
        `(result, all_gather(a))`.

    Gradient:
        It reaches `a`, through one `matmul_reduce_scatter`, and `b` and `bias`. A quantised operand
        has none. Each input must need a gradient on all ranks or on none.

    Raises:
        TypeError: An operand is not a float, or two plain ones differ in dtype.
        ValueError: The operands differ in K, or a shape is not as above.

    Examples:
        >>> a = np.full((1, 3), rank + 1.0)
        >>> uc.all_gather_matmul(a, np.ones((3, 2)))
        array([[3., 3.],
               [6., 6.]])
        >>> q, k = uc.all_gather_matmul(a, (np.ones((3, 4)), np.ones((3, 1))))
        >>> q.shape, k.shape
        ((2, 4), (2, 1))
    """
    op = _GATHER_FOR_SEVERAL if type(b) in (tuple, list) else _GATHER
    return run(op, group, (a, b, bias, trans_a, trans_b, out_dtype, return_gathered))


def matmul_reduce_scatter(
    a: Any,
    b: Any,
    *,
    bias: Tensor | None = None,
    trans_a: bool = False,
    trans_b: bool = False,
    out_dtype: Any = None,
    group: Any = None,
) -> Tensor:
    """Computes `reduce_scatter(a @ b) + bias`. On a GPU, large sums travel while the GEMM runs.

    Dtypes, quantised operands and autocast are as in `all_gather_matmul`.

    Args:
        a: `[W * S, ..., K]`.
        b: `[K, N]`.
        bias: `[N]`. It is added after the reduction, so it counts once.
        trans_a: As in `all_gather_matmul`. For `dy` of `[S, B, M]` and `x` of `[S, B, N]`,
            `matmul_reduce_scatter(dy, x, trans_a=True)` is a share of the `[M, N]` weight gradient.
        trans_b: Transposes `b` first. It needs a 2-D `b`.
        out_dtype: As in `all_gather_matmul`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `[S, ..., N]`: this rank's rows of the sum of all ranks' products.

    Gradient:
        It reaches `a`, through `all_gather_matmul`, and `b` and `bias`. A quantised operand has
        none. Each input must need a gradient on all ranks or on none.

    Raises:
        TypeError: An operand is not a float, or two plain ones differ in dtype.
        ValueError: W does not divide the product's rows, or the operands differ in K.

    Examples:
        >>> a = np.array([[1.0], [10.0]])
        >>> b = np.full((1, 3), rank + 1.0)
        >>> uc.matmul_reduce_scatter(a, b)  # rank 1 gets [[30, 30, 30]]
        array([[3., 3., 3.]])
    """
    return run(_SCATTER, group, (a, b, bias, trans_a, trans_b, out_dtype, False))


_operands = functools.cache(Operands)


class _Matmul(Op):
    takes_strides = True  # a GEMM reads a transposed weight where it lies
    twice_differentiable = True
    _repeats_any_runner = _autocasts = True

    def bind(
        self, a: Any, b: Any, bias: Any, trans_a: Any, trans_b: Any, out_dtype: Any, gathered: Any
    ) -> tuple[Tensors, tuple[Hashable, ...]]:
        format_a, format_b = format_of(a), format_of(b)
        tensors = [*(a if format_a else [a]), *(b if format_b else [b])]
        if bias is not None:
            tensors.append(bias)
        form = _operands(
            format_a, format_b, bias is not None, bool(trans_a), bool(trans_b), bool(gathered)
        )
        if framework := framework_of(tensors[0]):
            tensors = [*framework.autocast(tensors)]
            # Scales keep their type, though it may be one that autocast narrows.
            if format_a:
                tensors[1] = a.scales
            if format_b:
                tensors[2 + form.quantized_a] = b.scales
        return tensors, (form, out_dtype)

    def operand_names(self, count: int, form: Operands, *values: Any) -> Sequence[str]:
        a, b = operand_names("a", form.format_a), operand_names("b", form.format_b)
        return [*a, *b, "bias"][:count]

    def check(self, site: Site, inputs: Sequence[Spec], form: Operands, out_dtype: Any) -> Checked:
        a_parts, b_parts, bias = form.split(inputs)
        a, b = _factors(form, a_parts, b_parts)
        plain = [spec.dtype for spec, parts in ((a, a_parts), (b, b_parts)) if len(parts) == 1]
        if len(set(plain)) > 1:
            raise TypeError(f"a is {a.dtype}, but b is {b.dtype}")
        if bias is not None:
            require_dtype("bias", bias)
            require_shape("bias", bias, bias.shape == b.shape[1:], f"[{b.shape[1]}]")
        result = a.dtype if len(plain) == 2 else BFLOAT16
        if out_dtype is not None:
            result = float_dtype("out_dtype", out_dtype, site.framework)
        params = {
            "form": form,
            "compute_dtype": compute_dtype(form, inputs, result),
            "token_major": is_token_major(form, inputs),
        }
        product = a.like((*a.shape[:-1], b.shape[1]), result)
        checked = self.check_product(site, inputs, a, product, params)
        # These choose the implementation: ranks must agree on them even where they do not travel.
        if options := options_text(params):
            return checked._replace(text=f"{checked.text}, with {options}")
        return checked

    def check_product(
        self, site: Site, inputs: Sequence[Spec], a: Spec, product: Spec, params: dict[str, Any]
    ) -> Checked:
        raise NotImplementedError


def _gradients_of_weight(
    call: Call,
    form: Operands,
    specs: Sequence[Spec],
    needs: Sequence[bool],
    factors: tuple[Any, Tensor],
    own: Tensor,
) -> list[Any]:
    """For b's tensors and the bias, given the two factors of b's and this rank's own gradient."""
    framework = call.framework
    grads: list[Any] = [None]
    if form.format_b:  # scales are constants, but Paddle wants a gradient for any that asks
        grads.append(framework.zeros(specs[1]) if needs[1] else None)
    elif needs[0]:
        left, right = factors[::-1] if form.trans_b else factors
        grads[0] = framework.empty(specs[0])
        left, right = framework.transpose(as_matrix(call, left)), as_matrix(call, right)
        framework.matmul(left, right, as_matrix(call, grads[0]))
    if not form.has_bias:
        return grads
    wide = framework.cast(own, widened(call.outputs[0].dtype)) if needs[-1] else None
    return [*grads, None if wide is None else framework.namespace.sum(as_matrix(call, wide), 0)]


def _gradients_of_a(node: Node, grad: Any) -> list[Any]:
    """For a's tensors, given the gradient of the left factor."""
    call, framework = node.call, node.call.framework
    if call.params["form"].format_a:
        return [None, framework.zeros(call.inputs[1]) if node.needs[1] else None]
    if node.needs[0] and call.params["form"].trans_a:
        grad = framework.reshape(framework.dense(framework.transpose(grad)), call.inputs[0].shape)
    return [grad]


class _AllGatherMatmul(_Matmul):
    name = "all_gather_matmul"

    def check_product(
        self, site: Site, inputs: Sequence[Spec], a: Spec, product: Spec, params: dict[str, Any]
    ) -> Checked:
        product, gathered = (s.resized(0, site.size * a.shape[0]) for s in (product, a))
        form = params["form"]
        if format := form.format_a:
            if form.trans_a:  # its blocks cannot be transposed, so it travels as it is stored
                if form.return_gathered:
                    raise ValueError(
                        f"return_gathered cannot give an {format.name} a with trans_a=True, "
                        "as its blocks would not be along its last dim"
                    )
                gathered = format.elements(inputs[0]).resized(0, site.size * inputs[0].shape[0])
            return Checked([product, *format.specs(gathered)], params, f"a={format.name} {a}")
        return Checked([product, gathered], params, f"a={a}")

    def result(self, call: Call, outputs: Tensors) -> Any:
        form = call.params["form"]
        if not form.return_gathered:
            return outputs[0]
        return outputs[0], form.format_a.pair(*outputs[1:]) if form.format_a else outputs[1]

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        form = call.params["form"]
        return index == 0 or (form.return_gathered and not form.quantized_a)

    def _takes_none(self, call: Call, index: int) -> bool:
        # A returned one's gradient costs a collective, which all ranks must make.
        form = call.params["form"]
        return index == 1 and not (form.return_gathered or form.quantized_a)

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return *outputs[1:], *call.params["form"].split(inputs)[1]

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call, framework = node.call, node.call.framework
        form = call.params["form"]
        first_b = 1 + form.quantized_a
        grad, grad_a = framework.cast(grads[0], call.params["compute_dtype"]), None
        if node.needs[0]:
            weight = as_matrix(call, operand_values(call, form.format_b, saved[first_b:]))
            grad_a = _gradient_of_shard(node, [grad], [weight], grads[1])
        specs, needs = call.inputs[first_b:], node.needs[first_b:]
        a = gathered_values(call, saved[:first_b]) if needs[0] else None
        of_b = _gradients_of_weight(call, form, specs, needs, (a, grad), grads[0])
        return _gradients_of_a(node, grad_a) + of_b


class _AllGatherMatmulOfSeveral(Op):
    name = "all_gather_matmul"
    takes_strides = twice_differentiable = _repeats_any_runner = _autocasts = True

    def bind(
        self, a: Any, weights: Sequence[Any], biases: Any, *options: Any
    ) -> tuple[Tensors, tuple[Hashable, ...]]:
        if not weights:
            raise ValueError("b must hold at least one weight")
        if biases is None:
            biases = [None] * len(weights)
        if not isinstance(biases, (tuple, list)):  # a traced list has a type of its own
            raise TypeError(f"b holds several weights, so bias must be a tuple, not {type(biases)}")
        if len(biases) != len(weights):
            raise ValueError(f"b holds {len(weights)} weights, but bias holds {len(biases)}")
        tensors: list[Tensor] = []
        forms: list[Any] = []
        for b, bias in zip(weights, biases, strict=True):
            own, (form, out_dtype) = _GATHER.bind(a, b, bias, *options)
            forms.append(form)
            if not tensors:
                a = a if forms[0].quantized_a else own[0]  # so that autocast casts it once
            tensors += own[1 + forms[0].quantized_a :] if tensors else own
        return tensors, (tuple(forms), out_dtype)

    def operand_names(self, count: int, forms: Sequence[Operands], *values: Any) -> Sequence[str]:
        names = [*operand_names("a", forms[0].format_a)]
        for index, form in enumerate(forms):
            names += operand_names(f"b[{index}]", form.format_b)
            names += [f"bias[{index}]"] * form.has_bias
        return names

    def check(
        self, site: Site, inputs: Sequence[Spec], forms: Sequence[Operands], out_dtype: Any
    ) -> Checked:
        checks, types = [], []
        for index, own in enumerate(inputs_by_weight(forms, inputs)):
            form = forms[index]
            try:
                checks.append(_GATHER.check(site, own, form, out_dtype))
            except (TypeError, ValueError) as error:
                raise named(f"with b[{index}]", error) from None
            types.append(form.format_b.name if form.format_b else form.split(own)[1][0].dtype.name)
            if types[index] != types[0]:
                raise TypeError(f"b[0] is {types[0]}, but b[{index}] is {types[index]}")
        first = checks[0]
        outputs = [*(checked.outputs[0] for checked in checks), *first.outputs[1:]]
        return Checked(outputs, {**first.params, "forms": forms}, f"{first.text}, several weights")

    def result(self, call: Call, outputs: Tensors) -> Any:
        count = len(call.params["forms"])
        return _GATHER.result(call, [tuple(outputs[:count]), *outputs[count:]])

    def has_gradient(self, call: Call, index: int, output: Spec) -> bool:
        return _GATHER.has_gradient(call, _as_for_one_weight(call, index), output)

    def _takes_none(self, call: Call, index: int) -> bool:
        return _GATHER._takes_none(call, _as_for_one_weight(call, index))

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        forms = call.params["forms"]
        owns = zip(forms, inputs_by_weight(forms, inputs), strict=True)
        return *outputs[len(forms) :], *(part for form, own in owns for part in form.split(own)[1])

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call, framework = node.call, node.call.framework
        forms, form = call.params["forms"], call.params["form"]
        count, first_b, step = len(forms), 1 + form.quantized_a, 1 + form.quantized_b
        cast = [framework.cast(grad, call.params["compute_dtype"]) for grad in grads[:count]]
        grad_a = None
        if node.needs[0]:
            weights = [
                as_matrix(call, operand_values(call, form.format_b, saved[at : at + step]))
                for at in range(first_b, len(saved), step)
            ]
            grad_a = _gradient_of_shard(node, cast, weights, grads[count])
        a = None if form.format_b else gathered_values(call, saved[:first_b])
        found = _gradients_of_a(node, grad_a)
        for one, grad, own in zip(forms, cast, grads, strict=False):
            places = slice(len(found), len(found) + step + one.has_bias)
            specs, needs = call.inputs[places], node.needs[places]
            found += _gradients_of_weight(call, one, specs, needs, (a, grad), own)
        return found


def _as_for_one_weight(call: Call, output: int) -> int:
    return max(output - len(call.params["forms"]) + 1, 0)


def _gradient_of_shard(node: Node, grads: Tensors, weights: Tensors, of_gathered: Any) -> Tensor:
    trans_b = not node.call.params["form"].trans_b
    operands = *grads, *weights
    if len(weights) > 1 and node.is_recorded:
        operands = (*as_one_product(node.call, operands, trans_b),)
    if len(operands) > 2:
        grad_a = run(_SCATTER_OF_SEVERAL, node.group, (*operands, trans_b))
    else:
        grad_a = matmul_reduce_scatter(*operands, trans_b=trans_b, group=node.group)
    if of_gathered is not None:
        node.call.framework.add_to(grad_a, reduce_scatter(of_gathered, group=node.group))
    return grad_a


class _MatmulReduceScatter(_Matmul):
    name = "matmul_reduce_scatter"

    def check_product(
        self, site: Site, inputs: Sequence[Spec], a: Spec, product: Spec, params: dict[str, Any]
    ) -> Checked:
        share = product.resized(0, split("a", a, 0, site.size)[0])
        partial = partial_spec(product, inputs, params)
        return Checked([share], {**params, "partial": partial}, f"a @ b={partial}")

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        call, framework = node.call, node.call.framework
        form = call.params["form"]
        (a, b, _), first_b = form.split(saved), 1 + form.quantized_a
        specs, needs = call.inputs[first_b:], node.needs[first_b:]
        grad, grad_a = framework.cast(grads[0], call.params["compute_dtype"]), None
        if node.needs[0] or needs[0]:
            grad_a, grad = all_gather_matmul(
                grad,
                as_matrix(call, operand_values(call, form.format_b, b)),
                trans_b=not form.trans_b,
                return_gathered=True,
                group=node.group,
            )
        left = operand_values(call, form.format_a, a, form.trans_a) if needs[0] else None
        of_b = _gradients_of_weight(call, form, specs, needs, (left, grad), grads[0])
        return _gradients_of_a(node, grad_a) + of_b


class _MatmulReduceScatterOfSeveral(Op):
    """Scatters a sum of products, for a gradient. Its peers see one product of joined operands."""

    name = "matmul_reduce_scatter"
    takes_strides = _repeats_any_runner = True
    differentiable = False

    def bind(self, *args: Any) -> tuple[Tensors, tuple[Hashable, ...]]:
        """Each `a`, each `b`, and `trans_b`."""
        return args[:-1], args[-1:]

    def operand_names(self, count: int, *values: Any) -> Sequence[str]:
        return sorted("ab" * (count // 2))

    def check(self, site: Site, inputs: Sequence[Spec], trans_b: bool) -> Checked:
        form = _operands(None, None, False, False, trans_b, False)
        checked = _SCATTER.check(site, specs_as_one_product(inputs, trans_b), form, None)
        return checked._replace(params={**checked.params, "terms": len(inputs) // 2})


def _factors(form: Operands, a_parts: Sequence[Spec], b_parts: Sequence[Spec]) -> tuple[Spec, Spec]:
    """The operands as they enter the product: `[S, ..., K]` and `[K, N]`."""
    factors = []
    for name, parts, format in (("a", a_parts, form.format_a), ("b", b_parts, form.format_b)):
        if format:
            format.require(name, *parts, coarse=True, tiled=name == "b")
        else:
            require_dtype(name, parts[0])
        factors.append(format.elements(parts[0]) if format else parts[0])
    a, b = factors
    require_shape("a", a, len(a.shape) >= 2, "[K, ..., M]" if form.trans_a else "[S, ..., K]")
    if form.trans_b:
        if len(b.shape) != 2:
            raise ValueError(f"trans_b needs a 2-D b, not {b}")
        b = b.like(b.shape[::-1])
    elif form.format_b and not form.trans_a:
        raise ValueError(
            f"an {form.format_b.name} b is blocked along K, so it is [N, K] with trans_b=True"
        )
    elif form.trans_a and len(b.shape) > 2:
        if len(a.shape) > 2 and a.shape[:-1] != b.shape[:-1]:
            raise ValueError(f"with trans_a, a {a} and b {b} must agree in all dims but the last")
        b = b.like(b.matrix)
    require_shape("b", b, len(b.shape) == 2, "[K, N]")
    if form.trans_a:
        a = a.like(a.matrix[::-1])
    if a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"{'with trans_a, ' * form.trans_a}a {a_parts[0]} has K={a.shape[-1]}, "
            f"but b {b_parts[0]} has K={b.shape[0]}"
        )
    return a, b


_GATHER, _SCATTER = _AllGatherMatmul(), _MatmulReduceScatter()
_GATHER_FOR_SEVERAL = _AllGatherMatmulOfSeveral()
_SCATTER_OF_SEVERAL = _MatmulReduceScatterOfSeveral()
