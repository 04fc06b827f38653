"""The `forward` that the style `ExpertParallel` gives to a module of stacked experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import unicomm as uc
from _unicomm_shared.layers import parts, stacks, wrappers
from _unicomm_shared.layers.routed import Routed
from unicomm.plugin import Tensor

from ._experts import ByMoeMlp, ByOwnForward, Mix, on_shared_batch
from ._toolkit import TorchToolkit


class ExpertParallelForward(Routed):
    """It is no module and has no parameters. As a layer, it finds the wrappers around the model."""

    _kit = TorchToolkit()

    def __init__(
        self, module: Any, group: uc.Group, own_tokens: bool, mean: bool | None, **options: Any
    ) -> None:
        """For a module that is still whole. `options` are those of `moe_mlp`."""
        self._join(group, own_tokens)
        self._take_mean(mean)
        self._must_look = self._infers_mean = mean is None
        self._module, self._forward = module, module.forward
        self._total = self._count_experts()
        self._mix: Mix = ByOwnForward(self._run_own, self._total, group)
        if found := stacks.try_to_recognise(self._kit, module):
            self._mix = ByMoeMlp(found, self._local, group, **options)
        elif given := [name for name, value in options.items() if value]:
            problem = f"{given[0]} is for experts that moe_mlp can express"
            raise ValueError(self._message(f"{problem}, and not a {type(module).__name__}"))

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The arguments have transformers' names, as some of its models pass them by keyword."""
        if torch.is_grad_enabled():
            self._kit.verify(self)
        x, ids, weights = stacks.as_rows(self._message, hidden_states, top_k_index, top_k_weights)
        if self.sequence_parallel:
            y = self._through_experts(lambda x, weights: self._mix(x, ids, weights), x, weights)
        else:
            y = on_shared_batch(self._mix, self.group, x, ids, weights)
        return y.view(hidden_states.shape)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """In the module's place: a wrapper walks through it, and may come after a first pass."""
        if self._infers_mean and not torch.compiler.is_compiling():
            packages = "torch.distributed", "torch.nn.parallel"
            if any(parts.is_in(frame, *packages) for frame in parts.frames()):
                self._must_look = self._unverified = True
        return type(self._module).named_modules(self._module, *args, **kwargs)

    def _message(self, problem: str) -> str:
        return f"unicomm's ExpertParallel: {problem}"

    def _count_experts(self) -> int:
        module = self._module
        if isinstance(module, Routed) and module.group.size > 1:
            raise TypeError(self._message(f"a {type(module).__name__} is divided already"))
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        counts = {t.shape[0] if t.ndim and "." not in name else 0 for name, t in tensors.items()}
        if len(counts) != 1 or 0 in counts or max(t.ndim for t in tensors.values()) < 3:
            shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            problem = "the module's tensors must be its own, and stacked by expert along dim 0"
            raise TypeError(self._message(f"{problem}, but a {type(module).__name__} has {shapes}"))
        count: int = counts.pop()
        if count % self.group.size:
            problem = f"{count} experts are not divisible by the {self.group.size} ranks"
            raise ValueError(self._message(problem))
        return count

    def _local(self, name: str) -> Tensor:
        tensor = getattr(self._module, name)
        placements: Any = getattr(tensor, "placements", ())
        if len(placements) != 1 or not placements[0].is_shard(0):
            problem = f"{name} must be a DTensor that is sharded by expert, as the style left it"
            raise ValueError(self._message(problem))
        return tensor.to_local()

    def _run_own(self, *rows: Tensor) -> Tensor:
        """The module's own `forward`, which meanwhile seems to have only this rank's experts."""
        module = self._module
        changes = [
            (table, name, self._local(name))
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        if vars(module).get("num_experts") == self._total:
            changes.append((vars(module), "num_experts", self._total // self.group.size))
        originals = [(table, name, table[name]) for table, name, _ in changes]
        try:
            for table, name, value in changes:
                table[name] = value
            return self._forward(*rows)
        finally:
            for table, name, value in originals:
                table[name] = value

    def _verify(self) -> None:
        if self._must_look and self.group.size > 1 and self.sequence_parallel:
            self._look(self._running_model())
        self._must_look = self._unverified = False

    def _look(self, modules: Sequence[Any]) -> None:
        found = [wrapper for module in modules for wrapper in self._kit.wrappers(module)]
        weights = [*map(id, self._module.parameters())]
        own = [wrapper for wrapper in found if any(key in wrapper.reduced for key in weights)]
        self.mean, self._doubt = None, None
        if not all(wrapper.averages for wrapper in own):
            return  # the program scales the experts' gradients itself, as torchtitan does
        for wrapper in filter(self._spans, found):
            if not own and wrappers.has_copies(self._kit.gather, self.group, wrapper.groups):
                problem = (
                    f"several ranks of {wrapper.name} hold the same experts, and nothing averages "
                    "their gradients. Apply fully_shard to the experts, with a mesh of those ranks"
                )
                raise ValueError(self._message(problem))
            self._share_batch(wrapper, [])
