"""A mixture of experts whose experts are divided among the ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import unicomm as uc
from unicomm.plugin import Tensor

from . import replicas, shares, ties, verifying
from .routed import Routed
from .toolkit import Toolkit


class MoE(Routed):
    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        make_expert: Callable[[], Any],
        *,
        normalize: bool = True,
        sequence_parallel: bool = True,
        mean: bool | None = None,
        group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """Collective. Each rank holds the `router`, a Linear, and its share of the `experts`.

        No token is dropped, and an expert with no tokens gets zero gradients. If the input and the
        router need no gradient, either every rank or none must hold a trainable expert.

        Args:
            make_expert: Builds one expert, from `[rows, hidden_size]` to as many rows.
            normalize: A token's outputs are weighted by a float32 softmax of the router's logits:
                over its `top_k` experts if true, and else over all.
            sequence_parallel: Each rank passes its own tokens. If false, all pass the same.
            mean: Whether the model's loss is the mean of the ranks' losses, or their sum. By
                default it is the mean if a data-parallel wrapper spans `group`.
        """
        self._join(group, sequence_parallel)
        self._take_mean(mean)
        mine, kit = self._divide(hidden_size, num_experts, top_k, normalize), self._kit
        if hasattr(type(make_expert), "forward") or not callable(make_expert):
            problem = f"make_expert must build a module, not be a {type(make_expert).__name__}"
            raise TypeError(self._message(problem))
        weight = self._new_weight(self.hidden_size, self.num_experts, device, dtype)
        seed, experts = self._agree_on_seed(weight), {}
        with self._seeded(weight, seed):
            self.router = kit.bare_linear(weight)
        self._draw_router(seed)
        for number in mine:
            with self._expert_seed(seed, number), kit.eagerly():
                experts[str(number)] = make_expert()
        self.experts = kit.module_dict(experts)
        if device is not None:
            self.experts.to(device=device)
        if dtype is not None:
            self.experts.to(dtype=weight.dtype)
        self._vouch()
        kit.announce(self)

    @classmethod
    def from_dense(
        cls,
        dense: Any,
        *,
        top_k: int | None = None,
        normalize: bool | None = None,
        sequence_parallel: bool = True,
        mean: bool | None = None,
        group: Any = None,
    ) -> MoE:
        """Copies the router and this rank's experts from a layer that all ranks hold alike.

        `dense` has a Linear named `router` or `gate`, and a list of `experts`. `top_k` defaults to
        its attribute of that name; `normalize` to its `normalize` or `norm_topk_prob`, else True.
        The rule in its `forward` cannot be seen, so for another one override `route`.
        """
        self = cls.__new__(cls)
        self._join(group, sequence_parallel)
        self._take_mean(mean)
        router, experts = self._take_apart(dense)
        self._require_no_hook("dense", dense)
        if top_k is None:
            top_k = getattr(dense, "top_k", None)
        if normalize is None:
            normalize = getattr(dense, "normalize", getattr(dense, "norm_topk_prob", True))
        hidden_size, num_experts = self._linear_sizes("the router", router)
        if len(experts) != num_experts:
            problem = f"the router scores {num_experts} experts, but dense has {len(experts)}"
            raise ValueError(self._message(problem))
        mine = self._divide(hidden_size, num_experts, top_k, bool(normalize))
        counts = shares.sizes(num_experts, self.group.size)
        holders = [rank for rank, count in enumerate(counts) for _ in range(count)]
        modules = zip([router, *experts], [None, *holders], strict=True)
        self.router, *own = ties.copies_of(self, dense, modules)
        self.experts = self._kit.module_dict(dict(zip(map(str, mine), own, strict=True)))
        self.training = dense.training
        self._vouch()
        self._kit.announce(self)
        return self

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From the `[T, num_experts]` logits of the input's tokens to `[T, K]` ids and weights.

        Override it for another rule, or to keep the logits for a balancing loss.
        """
        softmax = self._kit.namespace.nn.functional.softmax
        logits = self._kit.cast(logits, self._kit.namespace.float32)
        if self.normalize:
            best, ids = logits.topk(self.top_k)
            return ids, softmax(best, -1)
        weights, ids = softmax(logits, -1).topk(self.top_k)
        return ids, weights

    def forward(self, x: Tensor) -> Tensor:
        kit, group = self._kit, self.group
        self._require_plain("the router", self.router, "Linear")  # LoRA's wrapper would not run
        kit.verify(self)
        self._require_features(x, self.hidden_size)
        count = math.prod(x.shape[:-1])
        tokens = x.reshape([count, self.hidden_size])
        scoring: Sequence[Tensor] = self.router.weight, self.router.bias
        if self.sequence_parallel:
            divisor = self._divisor
            tokens, *scoring = replicas.apply_to_parts(
                kit, group, tokens, *scoring, divisor=divisor
            )
            y = self._mix(tokens, *self.route(kit.linear(tokens, *scoring)))
        else:
            # Every rank routes all tokens, so that a balancing loss is the dense one. It then
            # sends only a share, or the experts would work on every token W times.
            sizes = [(count + rank) // group.size for rank in range(group.size)]
            routed = tokens, *self.route(kit.linear(tokens, *scoring))
            y = self._mix(*replicas.take_rows(kit, group, routed, sizes))
            y = replicas.join_parts(kit, group, y, 0, sizes)
        return kit.shape_result(y, [*x.shape[:-1], y.shape[-1]])

    def extra_repr(self) -> str:
        return self._describe("num_experts", "top_k", "normalize", "mean")

    def _mix(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._through_experts(functools.partial(self._send, ids), tokens, weights)

    def _send(self, ids: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
        kit = self._kit
        d = uc.moe_dispatch(tokens, *self._padded(ids, weights), group=self.group)
        counts = d.tokens_per_expert.tolist()[: len(self.experts)]
        # An expert with no rows runs too, so that it gets a gradient and every rank one graph.
        batches = zip(self.experts.values(), kit.split(d.x, counts), strict=True)
        rows = kit.namespace.concat([kit.call_expert(expert, batch) for expert, batch in batches])
        return uc.moe_combine(rows, d.handle, weights=d.topk_weights)

    def _padded(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, int]:
        """The dispatch's arguments. It needs as many ids for each rank, so some are left unused."""
        fewest, fuller_ranks = divmod(self.num_experts, self.group.size)
        if not fuller_ranks:
            return ids, weights, self.num_experts
        gaps_before = (ids - fuller_ranks * (fewest + 1)).clip(min=0) // fewest
        return ids + gaps_before, weights, (fewest + 1) * self.group.size

    def _draw_router(self, seed: int) -> None:
        fill = functools.partial(self._kit.fill_uniform, bound=self.hidden_size**-0.5)
        self._draw(self.router, seed, fill)

    def _expert_seed(self, seed: int, number: int) -> AbstractContextManager[None]:
        return self._seeded(self.router.weight, seed + 1 + number)

    def _expert_parameters(self) -> dict[str, Tensor]:
        return dict(self.experts.named_parameters(prefix="experts"))

    def _samples(self) -> verifying.Samples:
        kit, router = self._kit, self.router.weight

        def first_matrix(expert: Any) -> Tensor | None:
            return next((p for p in expert.parameters() if kit.has_values(p) and p.ndim > 1), None)

        matrices = [*map(first_matrix, [*self.experts.values()][:2])]
        return verifying.of_experts(kit, router, matrices, router.T if kit.out_dim else router)

    def _divide(self, hidden_size: int, num_experts: int, top_k: Any, normalize: bool) -> range:
        """Records the settings. Returns the numbers of this rank's experts."""
        self.hidden_size = self._count("hidden_size", hidden_size)
        self.num_experts = self._count("num_experts", num_experts)
        self.top_k, self.normalize = self._count("top_k", top_k), normalize
        if self.top_k > self.num_experts:
            raise ValueError(self._message(f"top_k={top_k} exceeds num_experts={num_experts}"))
        return self._share("num_experts", self.num_experts)

    def _take_apart(self, dense: Any) -> tuple[Any, list[Any]]:
        name = "router" if hasattr(dense, "router") else "gate"
        experts = getattr(dense, "experts", dense)
        if any(p is not None and p.ndim == 3 for p in getattr(experts, "_parameters", {}).values()):
            problem = "keeps its experts in stacked weights. Divide those with GatedExperts"
            raise TypeError(self._message(f"dense, a {type(dense).__name__}, {problem}"))
        if not hasattr(dense, name) or not hasattr(getattr(dense, "experts", None), "__iter__"):
            problem = "must have a `router` or `gate`, and a list of `experts`"
            raise TypeError(self._message(f"dense, a {type(dense).__name__}, {problem}"))
        lost = [key for key in dense.state_dict() if key.split(".")[0] not in (name, "experts")]
        if lost:
            problem = f"dense holds more than a router and experts: {', '.join(lost)}"
            raise ValueError(self._message(problem))
        trained = [id(p) for expert in experts for p in expert.parameters() if p.requires_grad]
        if len({*trained}) < len(trained):
            problem = "the experts share a trainable parameter, whose copies would part"
            raise ValueError(self._message(f"{problem}. Apply it outside the layer"))
        return getattr(dense, name), [*experts]


def holder_of(kit: Toolkit, module: Any) -> MoE | None:
    """The layer of several ranks whose `experts` the module is."""
    layers = (layer for layer in kit.layers if isinstance(layer, MoE) and layer.group.size > 1)
    return next((layer for layer in layers if layer.experts is module), None)
