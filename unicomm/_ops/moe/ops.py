"""Mixture of experts: sending tokens to their experts, and summing what comes back."""

from __future__ import annotations

from operator import index
from typing import Any, NamedTuple

from ..._call.run import run
from ..._contracts.spec import Tensor
from .borrow import BORROW
from .combine import COMBINE
from .dispatch import DISPATCH
from .handle import Handle
from .mlp import MLP
from .mlp_passes import Kept
from .redispatch import REDISPATCH


class Dispatched(NamedTuple):
    """What `moe_dispatch` delivers to this rank's experts."""

    #: The rows, in the form of the given `x` or of `quant`. `[rows, H]`, but
    #: `[L, W * max_tokens, H]` in the "padded" layout.
    x: Any
    #: The rows' experts, counted from 0 on this rank, with -1 for none. `[rows, 1]`, but
    #: `[L, W * max_tokens, 1]` in the "padded" layout and `[rows, K]` in the "rank" layout.
    topk_ids: Tensor
    #: float32, shaped like `topk_ids`.
    topk_weights: Tensor
    #: int64 `[L]`: the used slots of each expert on this rank. `[L + S]` with S spare experts.
    tokens_per_expert: Tensor
    #: The routes, for `moe_combine`, `moe_redispatch` and `moe_borrow`. It may be reused until
    #: its group closes. All ranks must use their handles in the same order.
    handle: Handle


def moe_dispatch(
    x: Any,
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    layout: str = "expert",
    quant: str | None = None,
    max_tokens: int | None = None,
    *,
    align: int = 1,
    zero_fill: bool = True,
    presum: bool = False,
    spare_experts: int = 0,
    group: Any = None,
) -> Dispatched:
    """Sends each token to the ranks that hold its experts. No token is dropped.

    Each rank holds L = `num_experts / W` experts, so expert e is on rank `e // L`. A *slot* is one
    of a token's K choices. docs/moe.md compares the layouts.

    Args:
        x: `[T, H]`, of any dtype. T may differ between ranks, and may be 0. It may also be an
            `FP8`, an `MXFP8` or a tuple of `[T, ...]` tensors, which travel together.
        topk_ids: int32 or int64 `[T, K]`. Id -1 marks an unused slot. An id may repeat in a row,
            except in the "padded" layout.
        topk_weights: `[T, K]`, of a float type.
        num_experts: The number on all ranks together, a multiple of W.
        layout: How the rows that arrive are arranged. "expert" has a row for each used slot, sorted
            by local expert, source rank, token and slot. "padded" has the same rows as
            `[L, W * max_tokens, H]`, with each expert's used rows first. "rank" has a row for each
            token that has an expert here, sorted by source rank and token.
        quant: Quantises a plain `x` on the way: "mxfp8", "mxfp8_ceil", "fp8" or "fp8_pow2".
        max_tokens: A bound on every rank's T. The result then has the shape of the worst case, with
            unused rows. So the host never waits for the GPU, and CUDA graphs and `torch.compile`
            can capture the call. The "padded" layout needs it.
        align: In the "expert" layout, pads each expert's rows to a multiple of this.
        zero_fill: Whether unused rows hold zeros. If false, they may hold anything.
        presum: In the combine and in this call's gradient, the experts' rank first adds a token's
            rows in float32 and rounds them, so that one row crosses for each token and rank. The
            result is rounded twice and depends on W, so a deterministic group ignores the option.
        spare_experts: S, in the "expert" layout. Each rank also serves up to S experts of busier
            ranks, as its experts L to L + S - 1, which evens the ranks' rows. `moe_borrow` gets
            their weights. Without `presum`, a combine of the same rows keeps its bits. From S = L
            on no rank has more rows than the mean, rounded up, and the worst case shrinks to that.
            With `max_tokens` on a device, lending takes scratch for W experts, and on `nccl` or
            `hccl` twice that, with S experts sent to every peer.
        group: The ranks that take part. By default, `init()`.

    Returns:
        The rows, their experts and weights, and a handle for `moe_combine`. Unused rows have id -1
            and weight 0. They reach no result or gradient of the MoE ops, even if they hold NaN.

    Gradient:
        It reaches `topk_weights`, and each float tensor of a plain or tuple `x`. Quantised rows
        have none.

    Raises:
        TypeError: A dtype is not as above.
        ValueError: A shape or number is not as above, or an id is out of range or wrongly repeated.
            On a GPU with `max_tokens` the host cannot see a bad id in time, so the group fails.

    Examples:
        >>> x = np.array([[1.0], [2.0]]) + 10 * rank
        >>> ids = np.array([[1, 2], [0, -1]])  # rank 0 holds experts 0 and 1
        >>> d = uc.moe_dispatch(x, ids, np.ones((2, 2)), num_experts=4)
        >>> d.x.tolist(), d.tokens_per_expert
        ([[2.0], [12.0], [1.0], [11.0]], array([2, 2]))
    """
    handle = Handle()
    args = (x, topk_ids, topk_weights, num_experts, layout, quant, max_tokens, align, zero_fill)
    rows, ids, weights, counts = run(DISPATCH, group, (*args, presum, spare_experts), None, handle)
    if spares := index(spare_experts):
        handle._experts = counts.shape[0] - spares, spares
    return Dispatched(rows, ids, weights, counts, handle)


def moe_redispatch(x: Any, handle: Handle, *, group: Any = None) -> Any:
    """Sends other tokens along the routes of an earlier dispatch, without routing them again.

    It keeps the dispatch's `zero_fill`, and does not quantise.

    Args:
        x: As many tokens as this rank dispatched, in any form that `moe_dispatch` takes.
        handle: The dispatch's `d.handle`.
        group: If given, it must be that of the dispatch.

    Returns:
        Their rows, arranged like the dispatch's `d.x`, in the form of this `x`.

    Gradient:
        It reaches each float tensor of a plain or tuple `x`.

    Raises:
        TypeError: `handle` is not a handle.
        ValueError: `x` has another number of tokens, or `group` is another one.

    Examples:
        >>> ids = np.array([[1], [0]])
        >>> d = uc.moe_dispatch(np.zeros((2, 4)), ids, np.ones((2, 1)), num_experts=2)
        >>> uc.moe_redispatch(np.array([[1], [2]]) + 10 * rank, d.handle).tolist()
        [[2], [12]]
    """
    return run(REDISPATCH, _group_for("moe_redispatch", handle, group), (x,), None, handle)


def moe_combine(
    y: Tensor,
    handle: Handle,
    *,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """Returns the experts' outputs to their tokens' ranks, and sums each token's.

    A token's rows are multiplied by their weights, and added in float32 (float64 for that type) by
    rising expert. The bias is added last, and the sum is rounded once. A token with no expert gets
    0, or its bias. A dispatch with `presum` changes that order: each experts' rank adds by rising
    local expert, and the token's rank by rising rank. So may `max_tokens` without spares on a
    backend that only carries bytes, such as `nccl`, though that sum still rounds once. The last
    bits then depend on W. A deterministic group does neither.

    Args:
        y: Floats, with a row of H' values for each row of the dispatch's `d.x`: `[rows, H']`, or
            `[L, W * max_tokens, H']` in the "padded" layout.
        handle: The dispatch's `d.handle`.
        weights: Floats in the shape of `y`, but with one column. `d.topk_weights` is that, except
            in the "rank" layout, where the experts' rank applies the weights itself.
        bias: Floats, `[T, H']`, such as a shared expert's output.
        out: Where to write the result.
        group: If given, it must be that of the dispatch.

    Returns:
        `[T, H']`, in the dtype of `y`.

    Gradient:
        It reaches `y`, `weights` and `bias`.

    Raises:
        TypeError: `handle` is not a handle, or a tensor is not a float.
        ValueError: A shape does not match the dispatch, or `group` is another one.

    Examples:
        >>> x, ids = np.array([[1.0], [2.0]]), np.array([[0, 1], [1, -1]])
        >>> d = uc.moe_dispatch(x, ids, np.full((2, 2), 0.5), num_experts=2)
        >>> y = d.x * [10, 100][rank]  # this rank's one expert
        >>> uc.moe_combine(y, d.handle, weights=d.topk_weights).tolist()
        [[55.0], [100.0]]
    """
    return run(COMBINE, _group_for("moe_combine", handle, group), (y, weights, bias), out, handle)


def moe_borrow(w: Any, handle: Handle, *, group: Any = None) -> Any:
    """Gets the weights of the experts that this rank serves as spares in one dispatch.

    Args:
        w: `[L, ...]`, of any dtype, with an entry for each own expert. Or a tuple of such.
        handle: The `d.handle` of a dispatch with `spare_experts=S`.
        group: If given, it must be that of the dispatch.

    Returns:
        `[S, ...]`, in the form of `w`: the entry of the expert that each spare serves, or zeros for
            an idle spare.

    Gradient:
        It returns to the owners, who add it in the type of `w` by rising spare and then rank.

    Raises:
        TypeError: `handle` is not a handle.
        ValueError: The dispatch had no spares, `w` has not L entries, or `group` is another one.

    Examples:
        >>> ids = np.zeros((2, 1), int)  # all four tokens choose rank 0's expert
        >>> d = uc.moe_dispatch(np.ones((2, 3)), ids, np.ones((2, 1)), 2, spare_experts=1)
        >>> d.tokens_per_expert.tolist()  # rank 1 has [0, 2], and borrows the 10
        [2, 0]
        >>> uc.moe_borrow(np.array([10 + rank]), d.handle).tolist()
        [0]
    """
    group = _group_for("moe_borrow", handle, group)
    return run(BORROW, group, (w, *handle._experts), None, handle)


def moe_mlp(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    max_tokens: int | None = None,
    spare_experts: int = 0,
    group: Any = None,
) -> Tensor:
    """A whole MoE layer after its router: the dispatch, the experts' gated MLPs and the combine.

    A token's result is the sum over its slots of `weight * down[e] @ (act(gate[e] @ x) * (up[e] @
    x))`, added as with `presum`. Each rank holds L experts, so expert e is on rank `e // L`. It
    follows torch's autocast, but not Paddle's AMP.

    Args:
        x: Floats, `[T, H]`. T may differ between ranks, and may be 0.
        topk_ids: int32 or int64 `[T, K]`. Id -1 marks an unused slot, and an id may repeat.
        topk_weights: `[T, K]`, of a float type. They count as float32.
        gate_up: `[L, 2 * I, H]` in the dtype of `x`, with the gate's I rows first.
        down: `[L, H, I]` in the dtype of `x`.
        activation: "silu", "gelu" or "gelu_tanh".
        max_tokens: A bound on every rank's T. `torch.compile` can then capture the call. Where the
            framework has a grouped GEMM, the host never waits, and a CUDA graph can hold it too.
            torch has one from 2.9 for bfloat16 on Hopper and data-centre Blackwell, with H and I
            multiples of 8, and L and the spares below 1,024. On Ascend it has one except for
            float64, with H and 2I below 65,536, and L and the spares up to 1,024.
        spare_experts: How many experts of busier ranks each rank may also serve in this call, which
            evens the ranks' work, from L on to within 2%. Their weights and gradients travel.
        group: The ranks that take part. By default, `init()`.

    Returns:
        `[T, H]`, in the dtype of `x`.

    Gradient:
        It reaches `x`, `topk_weights`, `gate_up` and `down`. A second derivative raises.

    Raises:
        TypeError: A dtype is not as above.
        ValueError: A shape or number is not as above, or an id is out of range. On a GPU with
            `max_tokens` the host cannot see a bad id in time, so the group fails.
        UnsupportedError: A graph is being captured, and there is no grouped GEMM for the weights.

    Examples:
        >>> gate_up, down = np.array([[[50.0], [1.0]]]), np.array([[[1.0 + rank]]])
        >>> ids, weights = np.array([[0, 1]]), np.array([[1.0, 0.5]])
        >>> uc.moe_mlp(np.ones((1, 1)), ids, weights, gate_up, down).tolist()
        [[100.0]]
    """
    args = x, topk_ids, topk_weights, gate_up, down, activation, max_tokens, spare_experts
    return run(MLP, group, args, None, Kept())


def _group_for(op: str, handle: Handle, group: Any) -> Any:
    if not isinstance(handle, Handle):
        raise TypeError(f"{op}: handle must come from moe_dispatch, not be {type(handle).__name__}")
    return handle._group if group is None else group
