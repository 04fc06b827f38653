"""Runs vLLM's collectives on unicomm. vLLM calls `register` in each of its processes."""

from __future__ import annotations

import logging

_log = logging.getLogger("vllm.unicomm")  # vLLM shows only the loggers below its own


def register() -> None:
    """Gives vLLM's platform our communicator.

    A platform plugin could name one too, but vLLM allows only one of those.
    """
    from vllm.platforms import current_platform

    is_cuda = current_platform.is_cuda()
    if current_platform.is_cpu():
        ours = f"{__name__}._cpu.Communicator"
    elif is_cuda:
        ours = f"{__name__}._cuda.Communicator"
    else:
        _log.warning("unicomm is not used: its plugin serves only the CPU and CUDA platforms")
        return
    platform, theirs = type(current_platform), current_platform.get_device_communicator_cls()

    def communicator() -> str:
        if reason := _reason_to_stand_aside(is_cuda):
            _log.warning("unicomm is not used: %s", reason)
            return str(theirs)
        return ours

    platform.get_device_communicator_cls = staticmethod(communicator)
    # vLLM stores its compiled graphs. One that held unicomm's operators would not run in the next
    # process, so the calls go behind vLLM's own operators, as they always do on CUDA.
    platform.use_custom_op_collectives = staticmethod(lambda: True)


def _reason_to_stand_aside(is_cuda: bool) -> str | None:
    from vllm.config import get_current_vllm_config_or_none
    from vllm.distributed import parallel_state

    if is_cuda and not parallel_state._ENABLE_CUSTOM_ALL_REDUCE:
        return "--disable-custom-all-reduce is set"
    if (config := get_current_vllm_config_or_none()) is None:
        return None
    if config.parallel_config.enable_elastic_ep:
        return "elastic EP accepts only vLLM's own communicator"
    if is_cuda and getattr(config.model_config, "enable_nccl_comm_suspend", False):
        return "it cannot free its memory in a sleep, as --enable-nccl-comm-suspend asks"
    return None
