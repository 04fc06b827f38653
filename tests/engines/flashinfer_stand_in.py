"""What vLLM's fused all-reduce needs of a GPU machine, so that its own code runs on CPU."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest import mock

import torch

PATTERNS = SimpleNamespace(
    kAllReduce=0,
    kARResidualRMSNorm=1,
    kARResidualRMSNormFP8Quant=2,
    kARResidualRMSNormFP4Quant=3,
    kARResidualRMSNormOutFP8Quant=4,
    kARResidualRMSNormOutFP4Quant=5,
)
#: FlashInfer's own two functions, and vLLM's kernel for NVFP4.
create, fuse, quantize_fp4 = mock.Mock(), mock.Mock(), mock.Mock(return_value=None)

_kernels = torch.library.Library("_C", "FRAGMENT")


def _quantize_fp8(result, input, scale, group_shape=None):
    result.copy_(input.float() / scale)


def install():
    for name in ("flashinfer", "flashinfer.comm", "flashinfer.comm.mnnvl"):
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    comm = sys.modules["flashinfer"].comm = sys.modules["flashinfer.comm"]
    comm.create_allreduce_fusion_workspace, comm.allreduce_fusion = create, fuse
    comm.AllReduceFusionPattern, comm.QuantizationSFLayout = PATTERNS, mock.Mock()
    sys.modules["flashinfer.comm.mnnvl"].TorchDistBackend = mock.Mock()
    for name in ("matcher_utils", "rms_quant_fusion"):  # they need all of vLLM's kernels
        sys.modules[f"vllm.compilation.passes.fusion.{name}"] = mock.Mock()
    _kernels.define(
        "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, "
        "int[]? group_shape=None) -> ()"
    )
    _kernels.define(
        "scaled_fp4_quant.out(Tensor input, Tensor input_scale, bool is_sf_swizzled_layout, *, "
        "Tensor(a!) output, Tensor(b!) output_scale) -> ()"
    )
    _kernels.define(
        "scaled_fp4_quant(Tensor input, Tensor scale, bool swizzled) -> (Tensor, Tensor)"
    )
    _kernels.impl("static_scaled_fp8_quant", _quantize_fp8, "CompositeExplicitAutograd")
    _kernels.impl("scaled_fp4_quant.out", quantize_fp4, "CompositeExplicitAutograd")
