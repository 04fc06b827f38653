"""Warns when torch's `clip_grad_norm_` takes one rank's slices for the whole model."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch.nn.utils import clip_grad

from _unicomm_shared.layers.base import Layer
from _unicomm_shared.layers.clipping import warn_of_slices


def follow_clipping(layers: Iterable[Layer]) -> None:
    # Only `clip_grad_norm_` looks it up by this name. The public one takes the program's own norm.
    scale = getattr(clip_grad, "_clip_grads_with_norm_", None)
    if scale is None:
        return

    @functools.wraps(scale)
    def checked(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        divided = {id(tensor) for layer in layers for tensor in layer._divided_parameters()}
        if divided and not divided.isdisjoint(map(id, parameters)):
            warn_of_slices("torch", max_norm, stacklevel=4)
        return scale(parameters, max_norm, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = checked
