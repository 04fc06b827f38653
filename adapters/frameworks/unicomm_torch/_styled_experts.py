"""The `forward` that the style `ExpertParallel` gives to a module of stacked experts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import unicomm as uc
from _unicomm_shared.layers import parts, stacks, wrappers
from _unicomm_shared.layers.routed import Routed
from unicomm.plugin import Tensor

from ._experts import ByMoeMlp, ByOwnForward, Mix, on_shared_batch
from ._modes import unwatched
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
        self._is_untried = not found and not stacks.is_declared(module)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The arguments have transformers' names, as some of its models pass them by keyword."""
        # Also without gradients: a reentrant checkpoint has those only once no wrapper is in sight.
        self._kit.verify(self)
        x, ids, weights = stacks.as_rows(self._message, hidden_states, top_k_index, top_k_weights)
        if self._is_untried and ids.shape[-1] > 1 and not torch.compiler.is_compiling():
            unwatched(lambda: self._try_own(x, ids, weights))
        if self.sequence_parallel:
            y = self._through_experts(lambda x, weights: self._mix(x, ids, weights), x, weights)
        else:
            y = on_shared_batch(self._mix, self.group, x, ids, weights)
        return self._kit.shape_result(y, hidden_states.shape)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """In the module's place: a wrapper walks through it, and may come after a first pass."""
        if self._infers_mean and not torch.compiler.is_compiling():
            # Not just any frame: the model may walk through itself in each pass inside a wrapper.
            relays = "torch.nn.modules", __name__, parts.__name__
            walker = next(frame for frame in parts.frames() if not parts.is_in(frame, *relays))
            if parts.is_in(walker, "torch.distributed", "torch.nn.parallel"):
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
        for name, value in vars(module).items():
            shape = [len(value)] if isinstance(value, list) else getattr(value, "shape", ())
            if [*shape[:1]] == [count]:
                problem = f"{name} has an entry for each expert, and would stay whole"
                raise TypeError(self._message(f"{problem}. Make it a buffer"))
        return count

    def _local(self, name: str) -> Tensor:
        tensor = getattr(self._module, name)
        placements: Any = getattr(tensor, "placements", ())
        if len(placements) != 1 or not placements[0].is_shard(0):
            problem = f"{name} must be a DTensor that is sharded by expert, as the style left it"
            raise ValueError(self._message(problem))
        return tensor.to_local()

    def _own_experts(self) -> dict[str, Tensor]:
        stored = self._module._parameters | self._module._buffers
        return {name: self._local(name) for name, tensor in stored.items() if tensor is not None}

    def _run_own(self, *rows: Tensor) -> Tensor:
        with self._holding(self._own_experts()):
            return self._forward(*rows)

    @contextlib.contextmanager
    def _holding(self, experts: dict[str, Tensor], **settings: Any) -> Iterator[None]:
        """Meanwhile the module seems to have only these experts."""
        module = self._module
        if vars(module).get("num_experts") == self._total:
            settings["num_experts"] = len(next(iter(experts.values())))
        tables = module._parameters, module._buffers, vars(module)
        values = experts | settings
        originals = [(t, name, t[name]) for t in tables for name in values if name in t]
        try:
            for table, name, _ in originals:
                table[name] = values[name]
            yield
        finally:
            for table, name, value in originals:
                table[name] = value

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _try_own(self, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        """It will get one slot at a time, so a token's result must be the sum of its slots'."""
        own = self._own_experts()
        if not all(map(self._kit.has_values, (x, *own.values()))):
            return
        pair = {name: torch.stack([tensor[0], tensor[-1]]) for name, tensor in own.items()}
        token = x.new_tensor(np.random.default_rng(0).standard_normal((1, x.shape[-1])))
        ids, weights = ids.new_tensor([[0, 1]]), weights.new_tensor([[0.75, 0.5]])
        with self._holding(pair, training=False):
            both, first, second = (
                self._forward(
                    token.clone(), ids[:, slots].clone(), weights[:, slots].clone()
                ).float()
                for slots in (slice(0, 2), slice(0, 1), slice(1, 2))
            )
        if (both - first - second).norm() > stacks.ROUNDING_IN_16_BITS * both.norm():
            problem = (
                f"a {type(self._module).__name__} does not give the sum of what each of a token's "
                "experts gives alone, as when it normalises the weights. Do that before the call"
            )
            raise TypeError(self._message(problem))
        self._is_untried = False

    def _verify(self) -> None:
        if self._must_look and self.group.size > 1 and self.sequence_parallel:
            self._look(self._running_model(*self._kit.wrapped_around(self._module)))
        self._must_look = self._unverified = False

    def _look(self, modules: Sequence[Any]) -> None:
        found = [wrapper for module in modules for wrapper in self._kit.wrappers(module)]
        weights = [*map(id, self._module.parameters())]
        own = [wrapper for wrapper in found if any(key in wrapper.reduced for key in weights)]
        self.mean, self._doubt = None, None
        if not all(wrapper.averages for wrapper in own):
            return  # the program scales the experts' gradients itself, as torchtitan does
        spanning = [*filter(self._spans, found)]
        if not spanning and any(map(self._is_tensor_parallel, modules)):
            self._doubt_own_tokens()
        for wrapper in spanning:
            self._share_batch(wrapper, [])
            if not own and wrappers.has_copies(self._kit.gather, self.group, wrapper.groups):
                problem = (
                    f"several ranks of {wrapper.name} hold the same experts, and nothing averages "
                    "their gradients. Apply fully_shard to the experts, with a mesh of those ranks"
                )
                self._doubt = problem, ()
                return

    def _is_tensor_parallel(self, module: Any) -> bool:
        """Whether it is a Linear, or the like, that is divided among the experts' ranks."""
        weight = module._parameters.get("weight")
        ranks = next(self._module.parameters()).device_mesh.mesh.tolist()
        return any(
            not placement.is_replicate()
            and dist.get_process_group_ranks(weight.device_mesh.get_group(dim)) == ranks
            for dim, placement in enumerate(getattr(weight, "placements", ()))
        )
