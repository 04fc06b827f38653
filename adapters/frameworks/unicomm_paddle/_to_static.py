"""Keeps `paddle.jit.to_static` out of unicomm: its graph breaks at each call, which runs eagerly.

The translator can neither follow a call through raw addresses, nor keep the order of calls.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import paddle

from unicomm import UnsupportedError

from . import _private

NO_STATIC_GRAPHS = (
    "unicomm does not support Paddle's static graphs, which to_static makes with full_graph=True. "
    "Its default mode works."
)

#: The starts of the names of the modules whose functions run eagerly.
eager_modules = {"unicomm.", "unicomm_paddle.", "_unicomm_"}


def refuse_static_graph() -> None:
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(NO_STATIC_GRAPHS)


def keep_translator_out() -> None:
    """The translator is slow to import, so this waits until the program uses it."""

    def call_translated(*args: Any, **kwargs: Any) -> Any:
        _patch_translator()
        return _private.call_translated(*args, **kwargs)

    if "paddle.jit.sot" in sys.modules:
        _patch_translator()
    elif not _private.call_translated.problem():
        _private.call_translated.replace(call_translated)


@functools.cache
def _patch_translator() -> None:
    seams = _private.simulate_call, _private.translate_frame
    tools = _private.frame_verdict, _private.graph_break, _private.graph_break_reason
    if not any(name.problem() for name in (*seams, *tools)):  # else other code must still translate
        _private.simulate_call.replace(_simulate_call)
        _private.translate_frame.replace(_translate_frame)


def _is_eager(module: object) -> bool:
    return str(module).startswith(tuple(eager_modules))


def _simulate_call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = vars(callee).get("value")
    if inspect.isfunction(function) and _is_eager(function.__globals__.get("__name__")):
        reason = f"{function.__qualname__} runs on unicomm"
        raise _private.graph_break(_private.graph_break_reason(reason_str=reason))
    return _private.simulate_call(callee, *args, **kwargs)


def _translate_frame(frame: Any, **options: Any) -> Any:
    """After the break, the translator would start anew on the function and all that it calls."""
    if _is_eager(frame.f_globals.get("__name__")):
        return _private.frame_verdict(code=None, disable_eval_frame=True)
    return _private.translate_frame(frame, **options)
