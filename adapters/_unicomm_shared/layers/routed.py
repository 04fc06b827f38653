"""What the layers of experts share: they divide their parameters among ranks with different tokens.

So a data-parallel wrapper may span their group. It must then leave the experts alone, and it
averages the ranks' losses where a dispatch's backward pass sums them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from unicomm.plugin import Tensor

from . import replicas, verifying, wrappers
from .base import Layer, Sliced
from .copies import Copies
from .toolkit import Toolkit
from .wrappers import Wrapper


class Routed(Layer):
    #: Whether the model's loss is the mean of the ranks' losses. None counts as their sum.
    mean: bool | None = None
    #: Whether the next forward pass first looks for wrappers around and beside the layer.
    _must_look = True
    #: What it has seen that only `mean` can settle, and the values that do so.
    _doubt: tuple[str, tuple[bool, ...]] | None = None
    _copies: Copies | None = None

    def _take_mean(self, mean: bool | None) -> None:
        if not isinstance(mean, bool | None):
            raise TypeError(self._message(f"mean must be True, False or None, not {mean!r}"))
        self.mean = mean

    @property
    def _divisor(self) -> int:
        """Of the sum of the ranks' gradients. Without sequence parallelism there is one loss."""
        return self.group.size if self.mean and self.sequence_parallel else 1

    def _through_experts(
        self, compute: Callable[[Tensor, Tensor], Tensor], x: Tensor, weights: Tensor
    ) -> Tensor:
        """`compute(x, weights)`, whose parameters get the gradient of the model's loss."""
        if (
            self._doubt
            and self.mean not in self._doubt[1]
            and self._kit.namespace.is_grad_enabled()
        ):
            raise ValueError(self._message(self._doubt[0]))
        return replicas.as_mean(self._kit, self._divisor, compute, x, weights)

    def _mark(self) -> None:
        super()._mark()
        if self._copies:
            self._copies.follow(filter(self._kit.is_own_part, self._divided_parameters()))

    def _verify(self) -> None:
        if self._must_look and self.group.size > 1 and self.sequence_parallel:
            self._look(self._running_model(*self._kit.wrapped_around(self)))
        self._must_look = False
        super()._verify()

    def _samples(self) -> verifying.Samples:
        """For experts that are stacked along dim 0."""
        stack = getattr(self, next(iter(self._cuts())))
        has_values = self._kit.has_values(stack)
        entries = [stack[n] if has_values else None for n in range(min(2, stack.shape[0]))]
        return verifying.of_experts(self._kit, stack, entries, None)

    def _spans(self, wrapper: Wrapper) -> bool:
        """Collective. Whether the wrapper's ranks hold all parts. Else they must hold the same."""
        count = wrappers.count_parts(self._kit.gather, self.group, wrapper.groups)
        if count == 1:
            return False
        if not self.sequence_parallel:
            raise wrappers.refusal(type(self).__name__, wrapper.name)
        if count != self.group.size:
            way = "Give it all ranks that have a batch of their own, and so whole groups of experts"
            raise wrappers.refusal(type(self).__name__, wrapper.name, way)
        return True

    def _share_batch(self, wrapper: Wrapper, left_out: Sequence[Tensor]) -> None:
        """Collective. Joins a wrapper that spans the group, and has `left_out` these tensors."""
        self._must_look, self._doubt, self._copies = False, None, None
        if not wrapper.averages:
            problem = (
                f"{wrapper.name} has a divisor of its own. Pass mean=True if this layer must also "
                "divide its gradients by its group's size, else mean=False"
            )
            self._doubt = problem, (False, True)
        elif self.mean is None:
            self.mean = True
        if left_out and wrappers.has_copies(self._kit.gather, self.group, wrapper.groups):
            self._copies = Copies(self._kit, self.group, wrapper)
            for tensor in left_out:
                self._copies.share(tensor)
            self._copies.follow(left_out)

    def _look(self, modules: Sequence[Any]) -> None:
        """Collective. A wrapper that leaves the layer out, or has only its siblings, is silent."""
        self._doubt = None
        found = [wrapper for module in modules for wrapper in self._kit.wrappers(module)]
        reduced = {key for wrapper in found for key in wrapper.reduced}
        if spanning := [*filter(self._spans, found)]:
            whole = spanning[0]._replace(
                averages=all(wrapper.averages for wrapper in found),
                leaves=[leaf for wrapper in spanning for leaf in wrapper.leaves],
            )
            parameters = self.parameters()  # type: ignore[attr-defined]
            return self._share_batch(whole, [p for p in parameters if id(p) not in reduced])
        layers: list[Any] = [module for module in modules if isinstance(module, Layer)]
        # Beside tensor-parallel layers, the group's ranks hold shares of one batch.
        sliced = [each for each in layers if isinstance(each, Sliced) and each.group is self.group]
        if sliced:
            if not any(layer.sequence_parallel for layer in sliced):
                self._doubt_own_tokens()
            return
        tensors = (t for module in modules for t in module._parameters.values() if t is not None)
        others = (tensor for tensor in tensors if tensor.requires_grad)
        ours = {id(parameter) for layer in layers for parameter in layer.parameters()}
        if any(id(p) in reduced and id(p) not in ours for p in others):
            problem = (
                f"its ranks have different tokens, but {found[0].name} does not reduce the other "
                "layers' gradients among them. Wrap those over all data-parallel ranks, or pass "
                "mean=False and sum their gradients over this layer's group yourself"
            )
            self._doubt = problem, (False,)

    def _doubt_own_tokens(self) -> None:
        """If they are all the same, the experts would get each one's gradient from every rank."""
        problem = (
            "it expects each rank to have tokens of its own, but tensor-parallel layers share its "
            "group. If the ranks hold the same tokens, pass sequence_parallel=False, or give "
            "GatedExperts mean=True. If they do not, pass mean=False"
        )
        self._doubt = problem, (False, True)


def spanned_by(kit: Toolkit, wrapper: Wrapper, parameters: Iterable[Tensor]) -> list[Routed]:
    """Collective. The parameters' layers of which the wrapper's ranks hold all parts.

    Of any other they must hold the same part.
    """
    layers_of: dict[int, list[Layer]] = {}
    # One inside an expert comes before the layer around it, which has children.
    for layer in sorted(kit.layers, key=lambda layer: len(kit.children(layer))):
        for tensor in layer._divided_parameters():
            layers_of.setdefault(id(tensor), []).append(layer)
    spanned = []
    # In the model's order, which all ranks have.
    for layer in dict.fromkeys(each for p in parameters for each in layers_of.get(id(p), ())):
        if isinstance(layer, Routed):
            spanned += [layer] * layer._spans(wrapper)
        elif wrappers.count_parts(kit.gather, layer.group, wrapper.groups) != 1:
            raise wrappers.refusal(type(layer).__name__, wrapper.name)
    return spanned
