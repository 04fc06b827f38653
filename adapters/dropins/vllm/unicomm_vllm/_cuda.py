from __future__ import annotations

import functools
import logging
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

import unicomm as uc

from ._base import Base
from ._flashinfer import Fusion
from ._graphs import CaptureOnly

_log = logging.getLogger("vllm.unicomm")


class Communicator(Base, CudaCommunicator):  # type: ignore[misc]
    """vLLM captures graphs only with a CudaCommunicator.

    An op must have run once before its capture, which vLLM's warm-up sees to.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        config = get_current_vllm_config_or_none()
        # A sleep gives that pool's tensors other pages, and peers would go on reading the old ones.
        if config is None or not config.use_cumem_cudagraph_pool:
            self.ca_comm = CaptureOnly(self.group)
        if self.is_tensor_parallel and flashinfer_all_reduce.fi_ar_available:
            self._serve_flashinfer()

    def custom_all_gather(self, input_: Any) -> None:
        """None sends the caller to `all_gather`."""

    def custom_reduce_scatter(self, input_: Any) -> None:
        """None sends the caller to `reduce_scatter`."""

    def checkpoint_prepare(self) -> None:
        raise uc.UnsupportedError(
            "a checkpoint of the process cannot hold the memory that unicomm's ranks share; "
            "start vLLM with --disable-custom-all-reduce"
        )

    def _serve_flashinfer(self) -> None:
        _fusion().groups[self.cpu_group] = self.group
        if envs.VLLM_ALLREDUCE_USE_FLASHINFER and not envs.VLLM_BATCH_INVARIANT:
            # Some models fuse only if the communicator has this.
            self.fi_ar_comm = flashinfer_all_reduce.FlashInferAllReduce(self.cpu_group, self.device)
        _log.info("So do its fused all-reduces, which vLLM's log calls FlashInfer's")

    def _log_all_reduce_backend_selection(self) -> None:
        """It would name NCCL, which gets none."""


@functools.cache
def _fusion() -> Fusion:
    return Fusion(flashinfer_all_reduce.flashinfer_comm)
