"""One API for collectives and the fused ops of large models, from PyTorch, Paddle and NumPy."""

import sys as _sys
from pkgutil import extend_path as _extend_path

# Run from a checkout, this folder hides the installed one, which alone has the compiled module.
__path__ = _extend_path(__path__, __name__)

from . import plugin as _plugin
from ._contracts.errors import (
    CommError,
    CommTimeoutError,
    MismatchError,
    PeerLostError,
    UnsupportedError,
)
from ._explain import Explanation, explain
from ._groups.connecting import connect
from ._groups.group import Group
from ._groups.resolving import adopt
from ._groups.world import init
from ._health.stats import Stats
from ._ops.all_to_all import all_to_all
from ._ops.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from ._ops.decode import helix_all_to_all, helix_merge, swap_batch_vocab
from ._ops.formats.fp8 import FP8, fp8_dequantize, fp8_quantize
from ._ops.formats.mxfp8 import MXFP8, mxfp8_dequantize, mxfp8_quantize
from ._ops.matmul.ops import all_gather_matmul, matmul_reduce_scatter
from ._ops.moe.ops import Dispatched, moe_borrow, moe_combine, moe_dispatch, moe_mlp, moe_redispatch
from ._ops.rmsnorm import all_reduce_rmsnorm
from ._ops.send_recv import recv, send
from ._ops.shared_like import shared_like
from ._ops.start import start
from ._pickling import publish as _publish
from ._tracing import redirects as _redirects  # noqa: F401
from ._tracing.to_static import mark as _mark_for_to_static

__version__ = "0.3.0"

__all__ = [
    "FP8",
    "MXFP8",
    "CommError",
    "CommTimeoutError",
    "Dispatched",
    "Explanation",
    "Group",
    "MismatchError",
    "PeerLostError",
    "Stats",
    "UnsupportedError",
    "adopt",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rmsnorm",
    "all_to_all",
    "broadcast",
    "connect",
    "explain",
    "fp8_dequantize",
    "fp8_quantize",
    "helix_all_to_all",
    "helix_merge",
    "init",
    "matmul_reduce_scatter",
    "moe_borrow",
    "moe_combine",
    "moe_dispatch",
    "moe_mlp",
    "moe_redispatch",
    "mxfp8_dequantize",
    "mxfp8_quantize",
    "recv",
    "reduce_scatter",
    "send",
    "shared_like",
    "start",
    "swap_batch_vocab",
]

_mark_for_to_static(globals()[name] for name in __all__)
_publish(_sys.modules[__name__], _plugin)
