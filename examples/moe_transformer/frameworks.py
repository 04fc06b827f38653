"""The few things that torch and Paddle spell differently."""

from __future__ import annotations

import importlib
from typing import Any

Tensor = Any


class Framework:
    def __init__(self, name: str, gpu: int | None = None) -> None:
        self.xp = xp = importlib.import_module(name)
        self.nn, self.layers = xp.nn, importlib.import_module(f"unicomm_{name}.nn")
        self._torch = name == "torch"
        self.Module = xp.nn.Module if self._torch else xp.nn.Layer
        self.ModuleList = xp.nn.ModuleList if self._torch else xp.nn.LayerList
        # With float32's rounding, a near tie in the router would part two equal runs.
        xp.set_default_dtype(xp.float64)
        if gpu is not None:
            ordinal = gpu % xp.cuda.device_count()
            xp.cuda.set_device(ordinal)
            xp.set_default_device(f"cuda:{ordinal}")

    def tensor(self, array: Any) -> Tensor:
        return self.xp.tensor(array) if self._torch else self.xp.to_tensor(array)

    def linear(self, inputs: int, outputs: int) -> Any:
        no_bias = {"bias" if self._torch else "bias_attr": False}
        return self.nn.Linear(inputs, outputs, **no_bias)

    def outputs_first(self, weight: Tensor) -> Tensor:
        """A view of a Linear's weight in torch's layout."""
        return weight if self._torch else weight.T

    def permute(self, x: Tensor, *dims: int) -> Tensor:
        return x.permute(dims) if self._torch else x.transpose(dims)

    def optimizer(self, parameters: list[Tensor], rate: float) -> Any:
        if self._torch:
            return self.xp.optim.SGD(parameters, rate)
        return self.xp.optimizer.SGD(rate, parameters)

    def step(self, optimizer: Any) -> None:
        optimizer.step()
        if self._torch:
            optimizer.zero_grad()
        else:
            optimizer.clear_grad()
