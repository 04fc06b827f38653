"""Watches the calls in a graph, whose replay runs no Python and can raise nothing.

A kernel goes before each captured call, and one after it. They tell the host whether the device is
in a call, and the second turns the call's results into NaN once the group has failed.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Sequence
from typing import Any, get_args

from cuda.bindings import driver as cu

from _unicomm_shared.gpu.driver import Gpu, checked

from ._progress import Kind

#: An address and a length in bytes.
Extent = tuple[int, int]

_KINDS: tuple[Kind, ...] = get_args(Kind)
# Words in host memory. The device sets _MOVED, and the host clears it. Each kind has an _INSIDE.
_FAILED, _MOVED, _INSIDE = range(3)
_THREADS = 128

# PTX, as this backend must also serve a GPU that is too new for the installed NVRTC.
_KERNELS = b"""
.version 7.0
.target sm_70
.address_size 64

.visible .entry unicomm_enter(.param .u64 inside) {
  .reg .u64 %at;
  ld.param.u64 %at, [inside];
  st.volatile.u64 [%at], 1;
  ret;
}

.visible .entry unicomm_leave(
    .param .u64 inside, .param .u64 words, .param .u64 result, .param .u64 nbytes) {
  .reg .u64 %at, %words, %failed, %end, %step;
  .reg .u32 %number;
  .reg .pred %is_first, %is_done;
  ld.param.u64 %at, [inside];
  ld.param.u64 %words, [words];
  ld.volatile.u64 %failed, [%words];
  mov.u32 %number, %tid.x;
  setp.eq.u32 %is_first, %number, 0;
  @%is_first st.volatile.u64 [%at], 0;
  @%is_first st.volatile.u64 [%words+8], 1;
  setp.eq.u64 %is_done, %failed, 0;
  @%is_done ret;

  ld.param.u64 %at, [result];
  ld.param.u64 %end, [nbytes];
  add.u64 %end, %end, %at;
  cvt.u64.u32 %step, %number;
  add.u64 %at, %at, %step;
  mov.u32 %number, %ntid.x;
  cvt.u64.u32 %step, %number;
SPOIL:
  setp.ge.u64 %is_done, %at, %end;
  @%is_done ret;
  st.u8 [%at], 255;
  add.u64 %at, %at, %step;
  bra SPOIL;
}
"""

#: A graph may be replayed after its group has closed.
_kept: list[object] = []


class Replays:
    def __init__(self, gpu: Gpu) -> None:
        """Not during a capture."""
        self._enter, self._leave = _kernels(gpu)
        self._words, self._address = gpu.pinned_words(_INSIDE + len(_KINDS))
        self._is_kept, self._since = False, time.monotonic()

    def enter(self, kind: Kind, stream: int) -> None:
        """This and `leave` need the device current."""
        if not self._is_kept:
            self._is_kept = True
            _kept.append(self._words)
        _launch(self._enter, 1, stream, self._inside(kind))

    def leave(self, kind: Kind, stream: int, results: Sequence[Extent]) -> None:
        for result in results or [(0, 0)]:
            _launch(self._leave, _THREADS, stream, self._inside(kind), self._address, *result)

    def stuck(self) -> tuple[Kind, float] | None:
        """The kind of call that the device is in, and since when none has ended. Ask it often."""
        inside = [kind for index, kind in enumerate(_KINDS) if self._words[_INSIDE + index]]
        if self._words[_MOVED] or not inside:
            self._words[_MOVED], self._since = 0, time.monotonic()
            return None
        return inside[0], self._since

    def spoil(self) -> None:
        self._words[_FAILED] = 1

    def _inside(self, kind: Kind) -> int:
        return self._address + 8 * (_INSIDE + _KINDS.index(kind))


@functools.cache
def _kernels(gpu: Gpu) -> list[Any]:
    with gpu:
        module = checked(cu.cuModuleLoadData(_KERNELS + b"\0"))
        names = b"unicomm_enter", b"unicomm_leave"
        return [checked(cu.cuModuleGetFunction(module, name)) for name in names]


def _launch(kernel: Any, threads: int, stream: int, *words: int) -> None:
    arguments = words, (ctypes.c_uint64,) * len(words)
    checked(cu.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, stream, arguments, 0))
