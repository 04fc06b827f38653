"""The routes of a dispatch whose rows a plugin has moved in its own way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..._contracts.backend import Call
from ..._contracts.op import Tensors
from ..._contracts.spec import Spec, Tensor
from .handle import Handle
from .ids import narrowed_ids, stray_cell
from .routes import Routes, Sum
from .routes_exchange import ExchangeRoutes


class DeferredRoutes(Routes):
    """Keeps only the ids, and finds the portable routes when a later call needs them.

    That serves gradients, redispatches, and the combines that the plugin declines.
    """

    def __init__(self, call: Call, ids: Tensor, handle: Handle) -> None:
        """It checks the ids as any dispatch does. `sent_ids()` then gives them."""
        self.call, handle._routing = call, self
        self._ids = handle._ids
        if self._ids is None:
            self._ids = narrowed_ids(call, ids, stray_cell(call, watched=True))
        self._is_captured = self._is_capturing()
        self._found: Routes | None = None

    def complete(self, rows: int, arrived_slots: Callable[[], Tensor]) -> None:
        """The function gives int32 `[W, N, K]`, negative unless that slot came here."""
        self.dims, self._arrived_slots = (rows,), arrived_slots

    def sent_ids(self) -> Tensor:
        return self._ids

    def arrived_slots(self) -> Tensor:
        return self._arrived_slots()

    def spread(self, specs: tuple[Spec, ...], payloads: Tensors, zero_fill: bool) -> list[Tensor]:
        return self._portable().spread(specs, payloads, zero_fill)

    def combine(self, kind: Sum, terms: Tensors, out: Tensor | None) -> Tensor:
        return self._portable().combine(kind, terms, out)

    def return_weights(self, weights: Tensor) -> Tensor:
        return self._portable().return_weights(weights)

    def _portable(self) -> Routes:
        """Collective. It dispatches tokens of width 0."""
        if self._found:
            return self._found
        framework, (x, ids, weights, *_) = self.call.framework, self.call.inputs
        bare, handle = replace(self.call, inputs=[x.resized(1, 0), ids, weights]), Handle()
        handle._ids = self._ids
        inputs = [framework.empty(bare.inputs[0]), self._ids, framework.zeros(weights), handle]
        ExchangeRoutes.plan(bare)(inputs, [])
        if not (self._is_captured or self._is_capturing()):  # else they change with a replay
            self._found = handle._routing
        return handle._routing

    def _is_capturing(self) -> bool:
        streams = self.call.framework.streams(self.call.device)
        return streams is not None and streams.is_capturing()
