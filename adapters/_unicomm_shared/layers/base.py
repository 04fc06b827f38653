"""What every layer has: a group, a framework's toolkit, and seeds that the ranks agree on."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import unicomm as uc
from unicomm.plugin import Tensor

from . import parts, shares, ties, verifying
from .parts import Part
from .shares import Cut
from .toolkit import Toolkit


def group_of(group: Any) -> uc.Group:
    return uc.init() if group is None else uc.adopt(group)


class Layer:
    """Comes before the framework's module class among a layer's bases."""

    _kit: ClassVar[Toolkit]
    group: uc.Group
    sequence_parallel: bool
    training: bool
    _parameters: dict[str, Tensor | None]
    #: Whether the next forward pass first compares the ranks' parameters.
    _unverified = True
    _vouched = b""

    def _cuts(self) -> dict[str, Cut]:
        """The layer's own parameters that are slices, by name."""
        return {}

    def _require_stored(self, names: Iterable[str]) -> None:
        """For a tool that finds the slices by name, and would take a renamed one to be whole."""
        stored = self._kit.own_tensors(self)
        for name in names:
            if name not in stored and getattr(self, name, None) is not None:
                problem = f"its {name} is computed, as by a parametrization. Remove that first"
                raise TypeError(self._message(problem))

    def _stored_cuts(self) -> dict[str, Cut]:
        """`_cuts`, for such a tool."""
        cuts = self._cuts()
        if self.group.size > 1:
            self._require_stored(cuts)
        return cuts

    def _expert_parameters(self) -> dict[str, Tensor]:
        """The parameters that no other rank has a part of, by their names in the layer."""
        return {}

    def _divided_parameters(self) -> list[Tensor]:
        """Those of both kinds that differ from another rank's."""
        slices = [tensor for name in self._cuts() if (tensor := getattr(self, name)) is not None]
        return [*slices, *self._expert_parameters().values()] if self.group.size > 1 else []

    def _parts(self) -> Iterator[tuple[str, Tensor, Part]]:
        """Those parameters, each with its name and its mark."""
        group = self.group
        if group.size > 1:
            known = type(self).__name__, group.rank, (group,)
            for name, cut in self._cuts().items():
                if (tensor := self._parameters.get(name)) is not None:
                    yield name, tensor, Part(*known, cut)
            for name, tensor in self._expert_parameters().items():
                yield name, tensor, Part(*known, None, name)

    def _mark(self) -> None:
        """Runs whenever a tool walks the model, as parameters may have been added or replaced."""
        self._kit.mark(self)

    def _running_model(self, *others: Any) -> list[Any]:
        """The modules whose methods have led to this call, `others`, and all that lie below."""
        found: dict[int, Any] = {}
        for module in (*parts.selves(), *others):
            if isinstance(module, self._kit.module_type) and id(module) not in found:
                found |= {id(each): each for each in self._kit.modules(module)}
        return [*found.values()]

    def _samples(self) -> verifying.Samples:
        raise NotImplementedError

    def _join(self, group: Any, sequence_parallel: bool) -> None:
        super().__init__()
        self.group = group_of(group)
        self.sequence_parallel = bool(sequence_parallel)

    def _vouch(self) -> None:
        """Notes that the divided parameters are now a dense layer's, whatever they look like."""
        self._unverified = True
        with parts.locally():
            self._vouched = self._samples().divided.tobytes() if self.group.size > 1 else b""

    def _verify(self) -> None:
        """Collective, if it is due. A layer that fails goes on failing."""
        if self._unverified:
            ties.require_none_lost(self)
        if self._unverified and self.group.size > 1:
            self._mark()
            with parts.locally():
                samples = self._samples()
            if not self._kit.has_values(samples.like):
                return
            if problem := verifying.find_problem(self._kit, self.group, samples, self._vouched):
                raise RuntimeError(self._message(problem))
        self._unverified = False

    def _message(self, problem: str) -> str:
        return f"{type(self).__name__}: {problem}"

    def _count(self, name: str, value: Any, least: int = 1) -> int:
        try:
            count = operator.index(value)
        except TypeError:
            raise TypeError(self._message(f"{name} must be an integer, not {value!r}")) from None
        if count < least:
            raise ValueError(self._message(f"{name} must be at least {least}, not {count}"))
        return count

    def _share(self, name: str, total: int) -> range:
        """This rank's part of `total` things."""
        if total < self.group.size:
            problem = f"{name}={total} is fewer than the {self.group.size} ranks that divide them"
            raise ValueError(self._message(problem))
        sizes, rank = shares.sizes(total, self.group.size), self.group.rank
        return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def _require_plain(self, name: str, module: Any, kind: str) -> None:
        """A subclass with its own forward is refused."""
        namespace = self._kit.namespace
        if getattr(type(module), "forward", None) is not getattr(namespace.nn, kind).forward:
            wanted = f"{namespace.__name__}.nn.{kind}"
            found = f"{type(module).__module__}.{type(module).__name__}"
            raise TypeError(self._message(f"{name} must be a {wanted}, not a {found}"))

    def _require_bare(self, name: str, module: Any, kind: str) -> None:
        """For a module of which only the parameters are taken."""
        self._require_plain(name, module, kind)
        self._require_no_hook(name, module, is_computed="weight" not in module._parameters)

    def _require_no_hook(self, name: str, module: Any, is_computed: bool = False) -> None:
        if is_computed or "forward" in vars(module) or self._kit.has_forward_hooks(module):
            problem = (
                f"{name} has a hook or a parametrization, as from spectral_norm, weight_norm or "
                "prune, which would be lost. Remove it first"
            )
            raise ValueError(self._message(problem))

    def _linear_sizes(self, name: str, linear: Any) -> tuple[int, int]:
        """The in and out features of a Linear."""
        self._require_bare(name, linear, "Linear")
        out_dim = self._kit.out_dim
        return linear.weight.shape[1 - out_dim], linear.weight.shape[out_dim]

    def _new_weight(self, inputs: int, outputs: int, device: Any, dtype: Any) -> Tensor:
        shape = [inputs, outputs] if self._kit.out_dim else [outputs, inputs]
        return self._kit.new_parameter(shape, device, dtype)

    def _require_features(self, x: Tensor, features: int) -> None:
        if not x.ndim or x.shape[-1] != features:
            raise ValueError(self._message(f"x must be [..., {features}], not {list(x.shape)}"))

    def _agree_on_seed(self, like: Tensor) -> int:
        """Rank 0's draw. All ranks draw, so that generators that were in step stay so."""
        if not self._kit.generators(like):
            return 0
        draw = self._kit.namespace.randint(0, 2**30, [1]).to(like.device)
        return int(uc.broadcast(draw, group=self.group).item())

    @contextlib.contextmanager
    def _seeded(self, like: Tensor, seed: int) -> Iterator[None]:
        """For the layer's own draws, which know what is divided."""
        with parts.locally(), contextlib.ExitStack() as restore:
            for generator in self._kit.generators(like):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            yield

    def _draw(self, module: Any, seed: int, fill: Callable[[Tensor], None]) -> None:
        """Fills the weight and bias of the layer or its router, from a seed that all ranks have."""
        cuts = self._cuts() if module is self else {}
        found = {name: getattr(module, name, None) for name in ("weight", "bias")}
        parameters = {name: tensor for name, tensor in found.items() if tensor is not None}
        for divided, own_seed in ((True, seed + 1 + self.group.rank), (False, seed)):
            with self._seeded(module.weight, own_seed):
                for name, parameter in parameters.items():
                    if (name in cuts) == divided:
                        fill(parameter)
        with self._seeded(module.weight, seed):
            for name, parameter in parameters.items():
                cut, shape = cuts.get(name), tuple(parameter.shape)
                shape = cut.whole_shape(shape) if cut else shape
                if (values := self._kit.draw_as_configured(shape, name == "bias")) is not None:
                    self._kit.assign(parameter, values[cut.where] if cut else values)

    def _describe(self, *names: str) -> str:
        names = (*names, "sequence_parallel", "group")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class Sliced(Layer):
    """A layer whose `weight` is a slice of the dense one's."""

    weight: Tensor
    #: The divided dim of the weight in torch's layout.
    _torch_axis: ClassVar[int]
    _cut: Cut

    def _cuts(self) -> dict[str, Cut]:
        return {"weight": self._cut}

    def _divide_weight(self, name: str, total: int, axis: int) -> None:
        mine = self._share(name, total)
        self._cut = Cut(axis, mine.start, mine.stop, total)

    @property
    def _is_transposed(self) -> bool:
        """Whether the weight is the transpose of torch's."""
        return self._cut.axis != self._torch_axis

    def _sizes(self) -> list[int]:
        return shares.sizes(self._cut.total, self.group.size)

    def _samples(self) -> verifying.Samples:
        bias = None if "bias" in self._cuts() else getattr(self, "bias", None)
        smallest = self._sizes()[-1] * self.weight.shape[1 - self._cut.axis]
        divided = verifying.sample(self._kit, self.weight, smallest)
        return verifying.Samples(self.weight, divided, verifying.sample(self._kit, bias))
