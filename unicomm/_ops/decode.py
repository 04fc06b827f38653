"""The exchanges of decoding: the logits swap, and Helix attention over sharded keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._call.checks import require_dtype, require_shape
from .._call.node import Node
from .._call.run import run
from .._contracts.arguments import integer
from .._contracts.backend import Call, Runner
from .._contracts.op import Checked, Gradients, Site, Tensors
from .._contracts.spec import FLOAT32, Spec, Tensor, widened
from .._registry.frameworks import framework_of
from .._registry.steps import Argument, portable
from .all_to_all import Transposing, cuts_param, even_cut, transpose_by_exchange


def swap_batch_vocab(logits: Tensor, *, tokens_per_request: int = 1, group: Any = None) -> Tensor:
    """Turns logits that are split by vocabulary into logits that are split by request.

    Args:
        logits: `[B * n, V / W]`, of any dtype: this rank's part of the vocabulary, for the n tokens
            of each of the B requests.
        tokens_per_request: n.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `[B / W * n, V]`: the whole vocabulary, for the B / W requests from `r * B / W` on.

    Gradient:
        The same exchange in reverse.

    Raises:
        ValueError: `logits` is not a matrix, or `W * n` does not divide its rows.

    Examples:
        >>> logits = np.array([[0, 1], [10, 11]]) + 2 * rank
        >>> uc.swap_batch_vocab(logits)  # rank 1 gets [[10, 11, 12, 13]]
        array([[0, 1, 2, 3]])
    """
    return run(_SWAP, group, (logits, tokens_per_request))


def helix_all_to_all(partial_o: Any, stats: Any, *, group: Any = None) -> tuple[Any, Any]:
    """Exchanges partial attention outputs and their statistics, as Helix parallelism needs.

    Each rank has attended to its own shard of the keys. Entry p of the W dimension is for rank p.
    `helix_merge` does this exchange and the merge that follows it.

    Args:
        partial_o: `[..., W, D]` of any dtype, or a list or tuple of W tensors of `[..., D]`.
        stats: float32 `[..., W, S]` with S even, or W tensors of `[..., S]`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        Both tensors, in their shapes. On rank r, `result[..., p, :]` is rank p's `[..., r, :]`.
        What was given as W tensors comes back as a list, whose entry p is rank p's entry r.

    Gradient:
        The same exchange in reverse.

    Raises:
        TypeError: `stats` is not float32.
        ValueError: A shape is not as above.

    Examples:
        >>> partial_o = np.array([[0.0], [1.0]]) + 10 * rank
        >>> outputs, stats = uc.helix_all_to_all(partial_o, np.ones((2, 2), np.float32))
        >>> outputs.tolist()
        [[0.0], [10.0]]
        >>> uc.helix_all_to_all([*partial_o], stats)[0]
        [array([0.]), array([10.])]
    """
    has_list = isinstance(partial_o, (list, tuple)) or isinstance(stats, (list, tuple))
    result: tuple[Any, Any] = run(
        _HELIX_LISTS if has_list else _HELIX_ALL_TO_ALL, group, (partial_o, stats)
    )
    return result


def helix_merge(partial_o: Tensor, stats: Tensor, *, group: Any = None) -> Tensor:
    """Does `helix_all_to_all`, and merges the W shards into attention over all the keys.

    A shard with l = 0 or m = -inf is empty, and is ignored whatever its output holds. If all
    shards are empty, the result is 0.

    Args:
        partial_o: `[..., W, D]`, of a float type: attention over this rank's shard of the keys.
            Entry p of the W dimension is for rank p.
        stats: float32 `[..., W, 2]`, holding (m, l). m is the shard's largest scaled logit, and l
            is its sum of `exp(logit - m)`. Pass a natural-log LSE as `(lse, 1)`.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `[..., D]`, in the dtype of `partial_o`: the shards' mean, weighted by `l * exp(m)`.

    Gradient:
        It reaches `partial_o` and `stats`.

    Raises:
        TypeError: `partial_o` is not a float, or `stats` is not float32.
        ValueError: A shape is not as above.

    Examples:
        >>> partial_o = np.full((2, 1), [4.0, 8.0][rank], np.float32)
        >>> stats = np.array([[0, 1 + 2 * rank]] * 2, np.float32)  # l is 1 and 3
        >>> uc.helix_merge(partial_o, stats)
        array([7.], dtype=float32)
    """
    return run(_HELIX_MERGE, group, (partial_o, stats))


class _Swap(Transposing):
    name = "swap_batch_vocab"
    operands = ("logits",)

    def bind(self, logits: Tensor, tokens: int) -> Any:
        return (logits,), (integer("tokens_per_request", tokens),)

    def check(self, site: Site, inputs: Sequence[Spec], tokens: int) -> Checked:
        (logits,) = inputs
        require_shape("logits", logits, len(logits.shape) == 2, "[B*n, V/W]")
        if tokens < 1:
            raise ValueError(f"tokens_per_request must be 1 or more, not {tokens}")
        if logits.shape[0] % (tokens * site.size):
            raise ValueError(
                f"logits {logits} holds {logits.shape[0] / tokens:g} requests with "
                f"tokens_per_request={tokens}, which is not divisible by the {site.size} ranks"
            )
        cuts = [even_cut("logits", logits, 0, 1, site.size)]
        return self.checked(site, inputs, cuts, f"{logits}, tokens_per_request={tokens}")


class _HelixAllToAll(Transposing):
    name = "helix_all_to_all"
    operands = ("partial_o", "stats")

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        partial, stats = inputs
        fits = partial.shape[-2:-1] == (site.size,)
        require_shape("partial_o", partial, fits, f"[..., {site.size}, D] for {site.size} ranks")
        require_dtype("stats", stats, [FLOAT32])
        fits = stats.shape[:-1] == partial.shape[:-1] and stats.shape[-1] % 2 == 0
        leading = ", ".join(map(str, partial.shape[:-1]))
        require_shape("stats", stats, fits, f"[{leading}, S] with S even")
        dim = len(partial.shape) - 2
        cuts = [even_cut("partial_o", partial, dim, dim, site.size)] * 2
        return self.checked(site, inputs, cuts, f"{partial}, {stats}")

    def result(self, call: Call, outputs: Tensors) -> Any:
        return tuple(outputs)


class _HelixLists(_HelixAllToAll):
    """A list travels as one tensor of `[W, ..., D]`."""

    def bind(self, *fields: Any) -> Any:
        are_lists = tuple(isinstance(field, (list, tuple)) for field in fields)
        tensors = [
            _stacked(name, field) if is_list else field
            for name, field, is_list in zip(self.operands, fields, are_lists, strict=True)
        ]
        return tensors, are_lists

    def check(self, site: Site, inputs: Sequence[Spec], *are_lists: bool) -> Checked:
        usual, cuts = [], []
        for name, spec, is_list in zip(self.operands, inputs, are_lists, strict=True):
            if is_list:
                count, *shape = spec.shape
                if count != site.size:
                    raise ValueError(f"{name} holds {count} tensors, for {site.size} ranks")
                require_shape(f"{name}[0]", spec.like(shape), len(shape) > 0, "[..., D]")
                spec = spec.like((*shape[:-1], count, shape[-1]))
            usual.append(spec)
        text = super().check(site, usual).text
        for name, spec, is_list in zip(self.operands, inputs, are_lists, strict=True):
            dim = 0 if is_list else len(spec.shape) - 2
            cuts.append(even_cut(name, spec, dim, dim, site.size))
            text += f", {name} as a list" * is_list
        checked = self.checked(site, inputs, cuts, text)
        return checked._replace(params={**checked.params, "are_lists": are_lists})

    def result(self, call: Call, outputs: Tensors) -> Any:
        return tuple(
            [output[rank] for rank in range(call.size)] if is_list else output
            for output, is_list in zip(outputs, call.params["are_lists"], strict=True)
        )


def _stacked(name: str, tensors: Sequence[Any]) -> Tensor:
    framework = framework_of(tensors[0]) if tensors else None
    if framework is None:
        raise TypeError(f"{name} must be a tensor, or hold a tensor for each rank")
    first = tensors[0]
    for index, tensor in enumerate(tensors):
        if framework_of(tensor) is not framework:
            raise TypeError(f"{name}[{index}] must be a {framework.name} tensor like {name}[0]")
        if tensor.shape != first.shape or tensor.dtype != first.dtype:
            found, wanted = framework.spec(tensor), framework.spec(first)
            raise ValueError(f"{name}[{index}] is {found}, but {name}[0] is {wanted}")
    return framework._stack(tensors)


class _HelixMerge(_HelixAllToAll):
    name = "helix_merge"
    _repeats_any_runner = True

    def check(self, site: Site, inputs: Sequence[Spec]) -> Checked:
        partial, stats = inputs
        checked = super().check(site, inputs)
        require_dtype("partial_o", partial)
        require_shape("stats", stats, stats.shape[-1] == 2, "[..., W, 2]")
        return checked._replace(outputs=[partial.like((*partial.shape[:-2], partial.shape[-1]))])

    def result(self, call: Call, outputs: Tensors) -> Any:
        return outputs[0]

    def saved(self, call: Call, inputs: Tensors, outputs: Tensors) -> Tensors:
        return inputs

    def backward(self, node: Node, saved: Tensors, grads: Tensors) -> Gradients:
        framework, (partial_spec, stats_spec) = node.call.framework, node.call.inputs
        xp, wide = framework.namespace, widened(partial_spec.dtype)
        # With one leading dim, since Paddle computes on fewer dims than a tensor can have.
        rows, batch = node.call.outputs[0].matrix[0], len(partial_spec.shape) - 2
        partial, stats, grad = (
            framework.reshape(framework.cast(tensor, wide), (rows, *tensor.shape[batch:]))
            for tensor in (*helix_all_to_all(*saved, group=node.group), framework.dense(grads[0]))
        )

        def where(condition: Tensor, tensor: Tensor, otherwise: float) -> Tensor:
            return xp.where(condition, tensor, xp.full_like(tensor, otherwise))

        largest, mass = stats[..., 0], stats[..., 1]
        used = (mass != 0) & (largest != -math.inf)
        largest, mass = where(used, largest, -math.inf), where(used, mass, 0)
        scale = where(used, xp.exp(largest - xp.amax(largest, -1)[..., None]), 0)
        scale = where(used, scale / xp.sum(scale * mass, -1)[..., None], 0)
        weights = scale * mass
        # An ignored shard may hold NaN, which a zero weight would not remove.
        if node.is_recorded:  # or it would reach the derivative of the product below
            partial = where(used[..., None], partial, 0)
        agreement = where(used, xp.sum(partial * grad[..., None, :], -1), 0)
        excess = agreement - xp.sum(weights * agreement, -1)[..., None]
        grad_partial, grad_stats = helix_all_to_all(
            framework.cast(weights[..., None] * grad[..., None, :], partial_spec.dtype),
            framework.cast(xp.stack([weights * excess, scale * excess], -1), stats_spec.dtype),
            group=node.group,
        )
        return (
            framework.reshape(grad_partial, partial_spec.shape),
            framework.reshape(grad_stats, stats_spec.shape),
        )


_HELIX_CUTS = cuts_param(-2, -2)


def _check_merge_cuts(cuts: Any, step: Call) -> Any:
    """They describe the exchange before the merge, whose outputs are like its inputs."""
    assert _HELIX_CUTS.check
    return _HELIX_CUTS.check(cuts, replace(step, outputs=step.inputs))


portable("swap_batch_vocab", cuts=cuts_param(0, 1))(transpose_by_exchange)
portable("helix_all_to_all", cuts=_HELIX_CUTS)(transpose_by_exchange)


@portable("helix_merge", cuts=Argument(None, _check_merge_cuts))
def _exchange_then_merge(call: Call) -> Runner:
    move = call.step("helix_all_to_all", call.inputs, call.inputs, **call.params)
    kernels, allocators = call.kernels, [*map(call.framework.allocator, call.inputs)]

    def run(inputs: Tensors, outputs: list[Tensor]) -> None:
        shards = [allocate() for allocate in allocators]
        move(inputs, shards)
        kernels.merge_attention(shards[0], shards[1], outputs[0])

    return run


_SWAP, _HELIX_ALL_TO_ALL, _HELIX_MERGE = _Swap(), _HelixAllToAll(), _HelixMerge()
_HELIX_LISTS = _HelixLists()
