"""torch's tensors, as the shared process group handles them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from _unicomm_shared.process_group import Toolkit
from unicomm.plugin import Tensor


class TorchToolkit(Toolkit):
    count = staticmethod(torch.Tensor.numel)
    flat = staticmethod(torch.Tensor.flatten)

    def unrecorded(self) -> AbstractContextManager[Any]:
        return torch._C._InferenceMode(True)  # type: ignore[no-any-return]

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def from_host(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)
