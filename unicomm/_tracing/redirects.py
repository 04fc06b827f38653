"""Has torch.compile trace the functions of traced.py in place of those that touch memory.

Dynamo looks for the attribute that is set here, and really runs an import that it traces. So an
eager call pays nothing, and torch is not imported before a function is compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._call import watching
from .._call.run import run
from .._ops.formats.fp8 import fp8_dequantize, fp8_quantize
from .._ops.formats.mxfp8 import mxfp8_dequantize, mxfp8_quantize
from .._ops.send_recv import recv, send
from .._ops.start import start
from .._queue.work import Work

REDIRECTED: tuple[Callable[..., Any], ...] = (
    run,
    send,
    recv,
    mxfp8_quantize,
    mxfp8_dequantize,
    fp8_quantize,
    fp8_dequantize,
    start,
    Work.wait,
    Work.done,
)


def _stand_in(name: str) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        from . import traced

        return getattr(traced, name)(*args, **kwargs)

    return stand_in


def _trace(request: Any) -> Any:
    from .recording import trace

    return trace(request)


watching.trace = _trace

for _function in REDIRECTED:
    _function._torchdynamo_inline = _stand_in(_function.__name__)  # type: ignore[attr-defined]
