"""Moves arrays into and out of each framework bit for bit, without unicomm's adapters."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._contracts.spec import Tensor
from .dense import Array

FLOATS = ("float32", "bfloat16", "float16", "float64")
LAYOUTS = ("dense", "offset", "stepped", "transposed")
#: The error of a few roundings, relative to the largest value.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2.5e-3, "bfloat16": 2e-2}


def random_array(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    """Normal values for the types of arithmetic, and any bits for the rest."""
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return random_bits(rng, shape, dtype)


def random_bits(rng: np.random.Generator, shape: Sequence[int], dtype: str) -> Array:
    count = np.empty(shape, dtype).nbytes
    raw = rng.integers(0, 2 if dtype == "bool" else 256, count, np.uint8)
    return np.frombuffer(raw.tobytes(), dtype).reshape(shape)


def _lay_out(array: Array, layout: str) -> tuple[Array, list[int], int]:
    """A flat buffer, and the strides and offset in elements at which it holds the array."""
    offset = int(layout == "offset")
    buffer = np.zeros(array.size * (1 + (layout == "stepped")) + offset, array.dtype)
    if layout == "transposed":
        view = buffer.reshape(array.shape[::-1]).T
    else:
        view = buffer[offset :: 1 + (layout == "stepped")].reshape(array.shape)
    view[...] = array
    return buffer, [stride // array.itemsize for stride in view.strides], offset


def _read(pointer: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    size = np.dtype(dtype).itemsize
    interface = {
        "version": 3,
        "data": (pointer, True),
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).copy().view(dtype)


class Kit(ABC):
    def __init__(self, name: str, device: str) -> None:
        self.module, self.device = importlib.import_module(name), device

    def tensor(self, array: Any, layout: str = "dense", grad: bool = False) -> Tensor:
        """A new tensor with the array's values, in one of `LAYOUTS`."""
        array = np.asarray(array)
        if layout == "dense" or array.size == 0 or array.ndim == 0:
            tensor = self._dense(array.copy())
        else:
            buffer, strides, offset = _lay_out(array, layout)
            tensor = self._view(self._dense(buffer), array.shape, strides, offset)
        return self._leaf(tensor) if grad else tensor

    def device_count(self) -> int:
        """Of this kit's device type."""
        return int(self.device == "cpu")

    def use_device(self, ordinal: int) -> None:  # noqa: B027
        """Puts later tensors on that device."""

    def dtype(self, name: str) -> Any:
        return getattr(self.module, name)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    @abstractmethod
    def numpy(self, tensor: Tensor) -> Array:
        """A copy, of a tensor that must be of this framework and device type."""

    def needs_grad(self, tensor: Tensor) -> bool:
        return False

    @abstractmethod
    def _dense(self, array: Array) -> Tensor: ...

    @abstractmethod
    def _view(
        self, buffer: Tensor, shape: Sequence[int], strides: list[int], offset: int
    ) -> Tensor: ...

    def _leaf(self, tensor: Tensor) -> Tensor:
        raise TypeError(f"{self.module.__name__} has no gradients")


class NumPyKit(Kit):
    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def numpy(self, tensor: Tensor) -> Array:
        assert type(tensor) is np.ndarray, type(tensor)
        return tensor.copy()

    def _dense(self, array: Array) -> Tensor:
        return array

    def _view(
        self, buffer: Tensor, shape: Sequence[int], strides: list[int], offset: int
    ) -> Tensor:
        size = buffer.itemsize
        return np.ndarray(shape, buffer.dtype, buffer, offset * size, [s * size for s in strides])


class TorchKit(Kit):
    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        # A vendor's device type comes with a module such as torch_npu.
        if not hasattr(self.module, device) and importlib.util.find_spec(f"torch_{device}"):
            importlib.import_module(f"torch_{device}")

    def device_count(self) -> int:
        devices = getattr(self.module, self.device, None)
        return devices.device_count() if devices else 0

    def use_device(self, ordinal: int) -> None:
        getattr(self.module, self.device).set_device(ordinal)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(self.dtype(dtype))

    def numpy(self, tensor: Tensor) -> Array:
        assert isinstance(tensor, self.module.Tensor), type(tensor)
        assert tensor.device.type == self.device, tensor.device
        host = tensor.detach().cpu()
        return _read(host.data_ptr(), host.shape, host.stride(), str(host.dtype).split(".")[1])

    def needs_grad(self, tensor: Tensor) -> bool:
        return bool(tensor.requires_grad)

    def recompute(self, function: Any, *inputs: Tensor, reentrant: bool) -> Any:
        from torch.utils.checkpoint import checkpoint

        return checkpoint(function, *inputs, use_reentrant=reentrant)

    def _dense(self, array: Array) -> Tensor:
        tensor = self.module.empty(array.shape, dtype=self.dtype(array.dtype.name))
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor.to(self.device)

    def _view(
        self, buffer: Tensor, shape: Sequence[int], strides: list[int], offset: int
    ) -> Tensor:
        return buffer.as_strided(shape, strides, offset)

    def _leaf(self, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_()


class PaddleKit(Kit):
    def device_count(self) -> int:
        devices = self.module.device
        if self.device == "cuda":
            return int(devices.cuda.device_count())
        custom = [name.partition(":")[0] for name in devices.get_available_custom_device() or ()]
        return super().device_count() or custom.count(self.device)

    def use_device(self, ordinal: int) -> None:
        self.module.set_device("cpu" if self.device == "cpu" else f"{self._kind}:{ordinal}")

    @property
    def _kind(self) -> str:
        return "gpu" if self.device == "cuda" else self.device

    def numpy(self, tensor: Tensor) -> Array:
        assert isinstance(tensor, self.module.Tensor), type(tensor)
        assert str(tensor.place).startswith(f"Place({self._kind}"), tensor.place
        host = tensor if self.device == "cpu" else tensor.cpu()
        return _read(host.data_ptr(), host.shape, host.strides, host.dtype.name.lower())

    def needs_grad(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def recompute(self, function: Any, *inputs: Tensor, reentrant: bool) -> Any:
        from paddle.distributed.fleet.utils import recompute

        return recompute(function, *inputs, use_reentrant=reentrant, preserve_rng_state=False)

    def _dense(self, array: Array) -> Tensor:
        paddle = self.module
        dtype = self.dtype(array.dtype.name)
        tensor = paddle._C_ops.empty(list(array.shape), dtype, paddle.CPUPlace())
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        place = paddle.framework._current_expected_place()
        return tensor if self.device == "cpu" else tensor._copy_to(place, True)

    def _view(
        self, buffer: Tensor, shape: Sequence[int], strides: list[int], offset: int
    ) -> Tensor:
        return self.module.as_strided(buffer, shape, strides, offset * buffer.element_size())

    def _leaf(self, tensor: Tensor) -> Tensor:
        tensor.stop_gradient = False
        return tensor


@functools.cache
def kit_for(name: str, device: str) -> Kit:
    kits: dict[str, Callable[[str, str], Kit]] = {
        "numpy": NumPyKit,
        "torch": TorchKit,
        "paddle": PaddleKit,
    }
    return kits[name](name, device)
