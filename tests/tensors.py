"""Moves arrays into and out of each framework bit for bit, without unicomm's adapters."""

import ctypes
import functools
import importlib
from types import SimpleNamespace

import ml_dtypes  # noqa: F401  (teaches NumPy the names bfloat16 and float8_*)
import numpy as np

FLOATS = ("float32", "bfloat16", "float16", "float64")
LAYOUTS = ("dense", "offset", "stepped", "transposed")
#: The error of a few roundings, relative to the largest value.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2.5e-3, "bfloat16": 2e-2}


def random_array(rng, shape, dtype):
    """Normal values for the types of arithmetic, and any bits for the rest."""
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return random_bits(rng, shape, dtype)


def random_bits(rng, shape, dtype):
    count = np.empty(shape, dtype).nbytes
    raw = rng.integers(0, 2 if dtype == "bool" else 256, count, np.uint8)
    return np.frombuffer(raw.tobytes(), dtype).reshape(shape)


def _lay_out(array, layout):
    """A flat buffer, and the strides and offset in elements at which it holds the array."""
    offset = int(layout == "offset")
    buffer = np.zeros(array.size * (1 + (layout == "stepped")) + offset, array.dtype)
    if layout == "transposed":
        view = buffer.reshape(array.shape[::-1]).T
    else:
        view = buffer[offset :: 1 + (layout == "stepped")].reshape(array.shape)
    view[...] = array
    return buffer, [stride // array.itemsize for stride in view.strides], offset


def _read(pointer, shape, strides, dtype):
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


class Kit:
    def __init__(self, name, device):
        self.module, self.device = importlib.import_module(name), device

    def tensor(self, array, layout="dense", grad=False):
        """A new tensor with the array's values, in one of `LAYOUTS`."""
        array = np.asarray(array)
        if layout == "dense" or array.size == 0 or array.ndim == 0:
            tensor = self._dense(array.copy())
        else:
            buffer, strides, offset = _lay_out(array, layout)
            tensor = self._view(self._dense(buffer), array.shape, strides, offset)
        return self._leaf(tensor) if grad else tensor


class NumPyKit(Kit):
    def dtype(self, name):
        return np.dtype(name)

    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def numpy(self, tensor):
        assert type(tensor) is np.ndarray, type(tensor)
        return tensor.copy()

    def _dense(self, array):
        return array

    def _view(self, buffer, shape, strides, offset):
        size = buffer.itemsize
        return np.ndarray(shape, buffer.dtype, buffer, offset * size, [s * size for s in strides])


class TorchKit(Kit):
    def dtype(self, name):
        return getattr(self.module, name)

    def cast(self, tensor, dtype):
        return tensor.to(self.dtype(dtype))

    def numpy(self, tensor):
        assert isinstance(tensor, self.module.Tensor), type(tensor)
        assert tensor.device.type == self.device, tensor.device
        host = tensor.detach().cpu()
        return _read(host.data_ptr(), host.shape, host.stride(), str(host.dtype).split(".")[1])

    def needs_grad(self, tensor):
        return tensor.requires_grad

    def recompute(self, function, *inputs, reentrant):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(function, *inputs, use_reentrant=reentrant)

    def _dense(self, array):
        tensor = self.module.empty(array.shape, dtype=self.dtype(array.dtype.name))
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor.to(self.device)

    def _view(self, buffer, shape, strides, offset):
        return buffer.as_strided(shape, strides, offset)

    def _leaf(self, tensor):
        return tensor.detach().requires_grad_()


class PaddleKit(Kit):
    def dtype(self, name):
        return getattr(self.module, name)

    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def numpy(self, tensor):
        assert isinstance(tensor, self.module.Tensor), type(tensor)
        assert tensor.place.is_gpu_place() == (self.device == "cuda"), tensor.place
        host = tensor.cpu() if self.device == "cuda" else tensor
        return _read(host.data_ptr(), host.shape, host.strides, host.dtype.name.lower())

    def needs_grad(self, tensor):
        return not tensor.stop_gradient

    def recompute(self, function, *inputs, reentrant):
        from paddle.distributed.fleet.utils import recompute

        return recompute(function, *inputs, use_reentrant=reentrant, preserve_rng_state=False)

    def _dense(self, array):
        paddle = self.module
        dtype = self.dtype(array.dtype.name)
        tensor = paddle._C_ops.empty(list(array.shape), dtype, paddle.CPUPlace())
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor.cuda() if self.device == "cuda" else tensor

    def _view(self, buffer, shape, strides, offset):
        return self.module.as_strided(buffer, shape, strides, offset * buffer.element_size())

    def _leaf(self, tensor):
        tensor.stop_gradient = False
        return tensor


@functools.cache
def kit_for(name, device):
    return {"numpy": NumPyKit, "torch": TorchKit, "paddle": PaddleKit}[name](name, device)
