"""Runs vLLM's collectives on unicomm. vLLM calls `register` in each of its processes."""

from __future__ import annotations

import logging

_log = logging.getLogger("vllm.unicomm")  # vLLM shows only the loggers below its own


def register() -> None:
    """Gives vLLM's platform our communicator.

    A platform plugin could name one too, but vLLM allows only one of those.
    """
    from vllm.config import get_current_vllm_config_or_none
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        ours = f"{__name__}._cpu.Communicator"
    elif current_platform.is_cuda():
        ours = f"{__name__}._cuda.Communicator"
    else:
        _log.warning("unicomm is not used: its plugin serves only the CPU and CUDA platforms")
        return
    platform, theirs = type(current_platform), current_platform.get_device_communicator_cls()

    def communicator() -> str:
        config = get_current_vllm_config_or_none()
        if config is not None and config.parallel_config.enable_elastic_ep:
            _log.warning("unicomm is not used: elastic EP accepts only vLLM's own communicator")
            return str(theirs)
        return ours

    platform.get_device_communicator_cls = staticmethod(communicator)
    # vLLM stores its compiled graphs. One that held unicomm's operators would not run in the next
    # process, so the calls go behind vLLM's own operators, as they always do on CUDA.
    platform.use_custom_op_collectives = staticmethod(lambda: True)
