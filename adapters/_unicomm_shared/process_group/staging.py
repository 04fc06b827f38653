"""A message's tensor as bytes in host memory, for the threads that move it."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from unicomm.plugin import Device, Spec, Tensor

from .toolkit import Toolkit

T = TypeVar("T")
Bytes = NDArray[np.uint8]

CPU = Device("cpu")


class Staged:
    """Made on the caller's thread. Copies on another one follow the caller's device work so far."""

    def __init__(self, toolkit: Toolkit, tensor: Tensor) -> None:
        self._toolkit, self._framework, self._tensor = toolkit, toolkit.framework, tensor
        self._spec = spec = self._framework.spec(tensor)
        self.nbytes = spec.nbytes
        self._streams = streams = None if spec.device == CPU else toolkit.streams(spec.device)
        if streams:
            self._ready = streams.mark(streams.current())
        elif spec.device != CPU:
            self._synchronize()

    def own_bytes(self) -> Bytes | None:
        """Its own memory, if that is dense and on the host."""
        is_plain = self._spec.device == CPU and self._framework.is_dense(self._tensor)
        return self._bytes(self._tensor) if is_plain else None

    def read(self) -> Bytes:
        with self._toolkit.unrecorded():
            tensor = self._tensor
            if self._spec.device != CPU:
                tensor = self._on_device(lambda: self._toolkit.to_host(self._tensor))
            return self._bytes(self._framework.dense(tensor))

    def write(self, data: Bytes) -> None:
        def upload() -> None:
            self._toolkit.from_host(self._tensor, source)
            self._synchronize()

        with self._toolkit.unrecorded():
            source = self._framework.empty(Spec(self._spec.shape, self._spec.dtype, CPU))
            self._bytes(source)[:] = data
            if self._spec.device == CPU:
                self._framework.copy(self._tensor, source)
            else:
                self._on_device(upload)

    def _on_device(self, copy: Callable[[], T]) -> T:
        if not (streams := self._streams):
            return copy()
        streams.hold(stream := streams.new(), self._ready)
        return streams.call_on(stream, streams.current(), copy)

    def _synchronize(self) -> None:
        self._framework.tensor_ops(self._spec.device).synchronize()

    def _bytes(self, dense: Tensor) -> Bytes:
        if not self.nbytes:
            return np.empty(0, np.uint8)
        address = self._framework.pointer(dense), False
        layout = {"version": 3, "data": address, "shape": (self.nbytes,), "typestr": "|u1"}
        owner: Any = SimpleNamespace(__array_interface__=layout, tensor=dense)
        return np.asarray(owner)
