"""Watches the calls in a graph, whose replay runs no Python and can raise nothing.

Copies to the host before and after each captured call tell whether the device is in one. A copy
from the host then brings a byte that is ORed into the call's results. It is 0 until the group
fails, and then 255, which makes floats NaN and integers -1.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Sequence

from unicomm.plugin import Call, DType, Spec, Tensor

from . import _cann
from ._cann import DEVICE_TO_HOST, HOST_TO_DEVICE
from ._memory import address

_BYTE = DType("uint8", 1)
# Words in host memory. The device sets _MOVED, and the host clears it.
_INSIDE, _MOVED, _FAILED = _WORDS = range(3)
_WORD_BYTES = 8
_SMALL_PAGES = 2  # aclrtMemMallocPolicy


class Replays:
    """Its methods need the communicator's context, except `stuck_since` and `spoil`."""

    def __init__(self, ordinal: int) -> None:
        """Not during a capture."""
        self._zero_one = _zero_one(ordinal)
        self._address = _cann.handle("aclrtMallocHost", _WORD_BYTES * len(_WORDS))
        self._words = (ctypes.c_int64 * len(_WORDS)).from_address(self._address)
        self._words[:] = [0] * len(_WORDS)
        self._is_in_graph, self._since = False, time.monotonic()

    def enter(self, stream: int) -> None:
        self._is_in_graph = True
        one = self._zero_one + _WORD_BYTES
        _cann.copy(self._word(_INSIDE), one, _WORD_BYTES, stream, DEVICE_TO_HOST)

    def leave(self, call: Call, stream: int, results: Sequence[Tensor]) -> None:
        framework, ops = call.framework, call.framework.tensor_ops(call.device)
        _cann.copy(self._word(_INSIDE), self._zero_one, 2 * _WORD_BYTES, stream, DEVICE_TO_HOST)
        if not results:
            return
        failed = framework.empty(Spec((1,), _BYTE, call.device))
        _cann.copy(address(call, failed), self._word(_FAILED), 1, stream, HOST_TO_DEVICE)
        for result in results:
            if length := framework.spec(result).numel:
                ops.view(framework.reshape(result.detach(), [length]), _BYTE).bitwise_or_(failed)

    def stuck_since(self) -> float | None:
        """Since when the device has been in a call, and has ended none. Ask it often."""
        if self._words[_MOVED] or not self._words[_INSIDE]:
            self._words[_MOVED], self._since = 0, time.monotonic()
            return None
        return self._since

    def spoil(self) -> None:
        self._words[_FAILED] = -1

    def close(self) -> None:
        self.spoil()
        if not self._is_in_graph:  # which may outlive the group
            self._words = type(self._words)()
            _cann.call("aclrtFreeHost", self._address)

    def _word(self, index: int) -> int:
        return self._address + _WORD_BYTES * index


@functools.cache
def _zero_one(ordinal: int) -> int:
    """Those two words on the current device, which is that one."""
    words = (ctypes.c_int64 * 2)(0, 1)
    target = _cann.handle("aclrtMalloc", nbytes := ctypes.sizeof(words), _SMALL_PAGES)
    _cann.call("aclrtMemcpy", target, nbytes, words, nbytes, HOST_TO_DEVICE)
    return target
