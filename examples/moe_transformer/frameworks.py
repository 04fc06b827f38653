"""The few operations that torch and Paddle spell differently."""

from __future__ import annotations

import importlib
from typing import Any

Tensor = Any


class Framework:
    def __init__(self, name: str) -> None:
        self.xp = importlib.import_module(name)
        self.nn = self.xp.nn.functional
        self._torch = name == "torch"

    def tensor(self, array: Any, trainable: bool = False) -> Tensor:
        if self._torch:
            return self.xp.tensor(array, requires_grad=trainable)
        return self.xp.to_tensor(array, stop_gradient=not trainable)

    def permute(self, x: Tensor, *dims: int) -> Tensor:
        return x.permute(dims) if self._torch else x.transpose(dims)

    def optimizer(self, parameters: list[Tensor], rate: float, momentum: float) -> Any:
        if self._torch:
            return self.xp.optim.SGD(parameters, rate, momentum)
        return self.xp.optimizer.Momentum(rate, momentum, parameters)

    def step(self, optimizer: Any) -> None:
        optimizer.step()
        if self._torch:
            optimizer.zero_grad()
        else:
            optimizer.clear_grad()
