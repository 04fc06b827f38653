from __future__ import annotations

from typing import Any

from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

import unicomm as uc

from ._base import Base


class Communicator(Base, CudaCommunicator):  # type: ignore[misc]
    """vLLM captures graphs only with a CudaCommunicator.

    An op must have run once before its capture, which vLLM's warm-up sees to.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.ca_comm = _CaptureOnly(self.group)

    def custom_all_gather(self, input_: Any) -> None:
        """None sends the caller to `all_gather`."""

    def custom_reduce_scatter(self, input_: Any) -> None:
        """None sends the caller to `reduce_scatter`."""


class _CaptureOnly:
    """Stands for vLLM's own all-reduce, whose `capture` it puts around the capture of graphs."""

    disabled = True

    def __init__(self, group: uc.Group) -> None:
        self.capture = group.capturing
