"""Serves FlashInfer's fused all-reduce, to which vLLM gives most all-reduces before a norm.

Its compiler pass and its hand-fused models all end in the same two functions of FlashInfer. Behind
those, vLLM's stored graphs run the same with and without the plugin.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

import unicomm as uc
from unicomm.plugin import Tensor

#: FlashInfer's patterns with a norm, and what each quantises to with a given scale.
NORM_PATTERNS = {
    "kARResidualRMSNorm": None,
    "kARResidualRMSNormFP8Quant": "fp8",
    "kARResidualRMSNormOutFP8Quant": "fp8",
    "kARResidualRMSNormFP4Quant": "nvfp4",
    "kARResidualRMSNormOutFP4Quant": "nvfp4",
}


@dataclass
class Workspace:
    """It holds no memory, and tells vLLM that all is well."""

    group: uc.Group
    backend: str
    #: vLLM takes 0 for a machine without multicast, and warns.
    mc_ptr: int = 1

    def is_buffer_size_sufficient(self, **sizes: Any) -> bool:
        return True

    def destroy(self) -> None:
        """The communicator closes the group."""

    def checkpoint_prepare(self) -> None:
        raise NotImplementedError("unicomm's memory stays on the device")

    def checkpoint_restore(self, *unused: Any) -> None:
        self.checkpoint_prepare()


class Fusion:
    """Takes over the functions of the module `flashinfer.comm`, for the groups that it serves."""

    def __init__(self, module: Any) -> None:
        #: By vLLM's CPU group.
        self.groups: WeakKeyDictionary[Any, uc.Group] = WeakKeyDictionary()
        self._create, self._fuse = module.create_allreduce_fusion_workspace, module.allreduce_fusion
        patterns = module.AllReduceFusionPattern
        self._plain = patterns.kAllReduce
        self._quants = {getattr(patterns, name): to for name, to in NORM_PATTERNS.items()}
        module.create_allreduce_fusion_workspace, module.allreduce_fusion = self.create, self.fuse

    def create(self, *args: Any, **options: Any) -> Any:
        if (group := options.get("group")) is not None and group in self.groups:
            return Workspace(self.groups[group], options["backend"])
        return self._create(*args, **options)

    def fuse(self, input: Tensor, workspace: Any, pattern: int, *args: Any, **options: Any) -> Any:
        if not isinstance(workspace, Workspace):
            return self._fuse(input, workspace, pattern, *args, **options)
        if pattern == self._plain:
            return uc.all_reduce(input, out=options.get("output"), group=workspace.group)
        if pattern not in self._quants:
            raise uc.UnsupportedError(
                f"unicomm does not serve FlashInfer's all-reduce pattern {pattern}; "
                "--disable-custom-all-reduce leaves all of them to vLLM"
            )
        return _reduce_and_norm(input, workspace.group, self._quants[pattern], *args, **options)


def _reduce_and_norm(
    x: Tensor,
    group: uc.Group,
    quant: str | None,
    *,
    residual_in: Tensor,
    residual_out: Tensor,
    norm_out: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    weight_bias: float = 0.0,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    scale_factor: Tensor | None = None,
    # vLLM asks only for swizzled scales, and the others change no value.
    layout_code: int | None = None,
    output: None = None,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    use_oneshot: bool | None = None,
    fp32_acc: bool = True,
) -> Tensor:
    options = {"eps": rms_eps, "weight_offset": weight_bias, "out": (norm_out, residual_out)}
    uc.all_reduce_rmsnorm(x, residual_in, rms_gamma, **options, group=group)  # type: ignore[arg-type]
    if quant is None:
        return norm_out
    # A scale that the model has stored is vLLM's own format, and so is the kernel.
    if quant == "fp8":
        torch.ops._C.static_scaled_fp8_quant(quant_out, norm_out, scale_factor, None)
    else:
        scales = scale_out.view(torch.int32)  # type: ignore[union-attr]
        quantize = torch.ops._C.scaled_fp4_quant.out
        quantize(norm_out, scale_factor, True, output=quant_out, output_scale=scales)
    return quant_out
