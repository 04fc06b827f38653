"""Guards against tensors on an NPU whose memory is not what their strides say."""

from __future__ import annotations

import sys

from unicomm.plugin import Call, Tensor

#: The aclFormats that are row-major: NCHW, NHWC, ND and NCDHW. The others are tiled.
_PLAIN_FORMATS = (0, 1, 2, 30)
_PADDLE_TILES = "FLAGS_npu_storage_format"


def tiled_format(call: Call, tensor: Tensor) -> int | None:
    if call.framework.name != "torch":
        return None
    found: int = sys.modules["torch_npu"].get_npu_format(tensor)
    return None if found in _PLAIN_FORMATS else found


def address(call: Call, tensor: Tensor) -> int:
    if found := tiled_format(call, tensor):
        raise TypeError(
            f"{call.op}: a tensor has torch_npu's private format {found}; "
            "convert it with torch_npu.npu_format_cast(x, 2)"
        )
    return call.framework.pointer(tensor)


def paddle_problem() -> str | None:
    paddle = sys.modules.get("paddle")
    if paddle is None or "npu" not in (paddle.device.get_all_custom_device_type() or ()):
        return None
    if paddle.get_flags(_PADDLE_TILES)[_PADDLE_TILES]:
        return f"with Paddle it needs {_PADDLE_TILES}=0"
    return None
