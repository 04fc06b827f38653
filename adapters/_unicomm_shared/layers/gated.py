"""`moe_mlp` as a layer: gated experts in two stacks, which are divided by expert."""

from __future__ import annotations

from typing import Any

import numpy as np

import unicomm as uc
from unicomm.plugin import Tensor

from . import stacks, ties
from .routed import Routed
from .shares import Cut


class Experts(Routed):
    #: The names of the two stacks. A layer keeps those of its dense one, and so its keys.
    _names = ("gate_up", "down")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        *,
        activation: str = "silu",
        spare_experts: int = 0,
        max_tokens: int | None = None,
        mean: bool | None = None,
        group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """Collective. The sizes are those of the whole layer.

        `activation`, `spare_experts` and `max_tokens` are those of `moe_mlp`, and `mean` is that of
        `ExpertParallelMoE`.
        """
        self._join(group, True)
        self._take_mean(mean)
        self._divide(hidden_size, intermediate_size, num_experts)
        self._take_options(activation, spare_experts, max_tokens)
        count, new = self._cut.stop - self._cut.start, self._kit.new_parameter
        self.gate_up = new([count, 2 * self.intermediate_size, self.hidden_size], device, dtype)
        self.down = new([count, self.hidden_size, self.intermediate_size], device, dtype)
        self.reset_parameters()
        self._kit.announce(self)

    @classmethod
    def from_dense(
        cls,
        dense: Any,
        *,
        activation: str | None = None,
        spare_experts: int = 0,
        max_tokens: int | None = None,
        mean: bool | None = None,
        group: Any = None,
    ) -> Experts:
        """Copies this rank's experts from a module of stacked experts that all ranks hold alike.

        `dense` holds only `gate_up` and `down`, or `gate_up_proj` and `down_proj`, in the layout of
        `moe_mlp`. `activation` defaults to its `act_fn` or `activation`, else to "silu". It is
        tried on two tokens, and refused if it computes something else, as with a clamp.
        """
        self = cls.__new__(cls)
        self._join(group, True)
        self._take_mean(mean)
        self._take_options(activation or "silu", spare_experts, max_tokens)
        self._require_no_hook("dense", dense)
        found = self._recognise(dense, activation)
        self._names, self.activation = (found.gate_up, found.down), found.activation
        num_experts, hidden_size, intermediate_size = getattr(dense, found.down).shape
        self._divide(hidden_size, intermediate_size, num_experts)
        for name in self._names:
            setattr(self, name, ties.part_of(self, dense, name))
        self.training = dense.training
        self._vouch()
        self._kit.announce(self)
        return self

    def reset_parameters(self) -> None:
        """Collective. Draws each expert as two Linears, from a seed that does not depend on W."""
        kit, own = self._kit, [self._kit.local(getattr(self, name)) for name in self._names]
        seed = self._agree_on_seed(own[0])

        def draw(which: int, number: int) -> Tensor:
            stack = own[which]
            matrix = kit.new_parameter(stack.shape[1:], stack.device, stack.dtype)
            with self._seeded(matrix, seed + 1 + 2 * number + which):
                kit.fill_uniform(matrix, stack.shape[2] ** -0.5)
            return matrix

        numbers = range(self._cut.start, self._cut.stop)
        with kit.namespace.no_grad():
            for which, stack in enumerate(own):
                if kit.has_values(stack):
                    for index, number in enumerate(numbers):
                        stack[index] = draw(which, number)
                elif kit.generators(stack):  # FSDP has divided it further
                    kit.assign(stack, np.stack([kit.to_numpy(draw(which, n)) for n in numbers]))
        self._vouch()

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """From this rank's `[..., hidden_size]` tokens, and their `[..., K]` choices."""
        kit = self._kit
        kit.verify(self)
        self._require_features(x, self.hidden_size)
        rows, ids, weights = stacks.as_rows(self._message, x, topk_ids, topk_weights)
        rows, *own = kit.autocast(rows, *(kit.local(getattr(self, name)) for name in self._names))

        def compute(rows: Tensor, weights: Tensor) -> Tensor:
            return uc.moe_mlp(
                rows,
                ids,
                weights,
                *own,
                activation=self.activation,
                max_tokens=self.max_tokens,
                spare_experts=self.spare_experts,
                group=self.group,
            )

        y = self._through_experts(compute, rows, weights)
        return kit.shape_result(y, x.shape) if x.ndim > 2 else y

    def extra_repr(self) -> str:
        return self._describe("hidden_size", "intermediate_size", "num_experts", "activation")

    def _cuts(self) -> dict[str, Cut]:
        return dict.fromkeys(self._names, self._cut)

    def _divide(self, hidden_size: int, intermediate_size: int, num_experts: int) -> None:
        self.hidden_size = self._count("hidden_size", hidden_size)
        self.intermediate_size = self._count("intermediate_size", intermediate_size)
        self.num_experts = self._count("num_experts", num_experts)
        if self.num_experts % self.group.size:
            problem = f"num_experts={num_experts} is not divisible by the {self.group.size} ranks"
            raise ValueError(self._message(problem))
        mine = self._share("num_experts", self.num_experts)
        self._cut = Cut(0, mine.start, mine.stop, self.num_experts)

    def _take_options(self, activation: str, spare_experts: int, max_tokens: int | None) -> None:
        if activation not in (known := [*stacks.activations(self._kit)]):
            problem = f"activation must be one of {', '.join(known)}, not {activation!r}"
            raise ValueError(self._message(problem))
        self.spare_experts = self._count("spare_experts", spare_experts, least=0)
        self.activation, self.max_tokens = activation, max_tokens

    def _recognise(self, dense: Any, activation: str | None) -> stacks.Stacks:
        try:
            found = stacks.recognise(self._kit, dense, activation)
        except stacks.OtherExpertsError as error:
            problem = str(error)
        else:
            if (
                stacks.is_declared(dense)
                or stacks.passes_trial(self._kit, dense, found) is not False
            ):
                return found
            problem = f"its forward is not that of moe_mlp with activation={found.activation!r}"
        raise TypeError(
            self._message(
                f"dense, a {type(dense).__name__}, cannot be divided: {problem}. Other stacked "
                "experts can run through moe_dispatch and moe_combine, as "
                "unicomm_torch.parallel.ExpertParallel does with any"
            )
        )
