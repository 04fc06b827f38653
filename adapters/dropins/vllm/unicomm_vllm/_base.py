"""How a communicator begins and ends, on either device."""

from __future__ import annotations

import logging
from typing import Any

from vllm import envs

import unicomm as uc

from ._collectives import Collectives

_log = logging.getLogger("vllm.unicomm")


class Base(Collectives):
    def __init__(
        self,
        cpu_group: Any,
        device: Any = None,
        device_group: Any = None,
        unique_name: str = "",
        **options: Any,
    ) -> None:
        self.is_tensor_parallel = unique_name.partition(":")[0] == "tp"
        # For a group named "tp", vLLM sets up all-reduces of its own, which would never run.
        name = f"unicomm-{unique_name}" if unique_name.startswith("tp") else unique_name
        super().__init__(cpu_group, device, device_group, name, **options)  # type: ignore[call-arg]
        self.unique_name = unique_name
        self.group = uc.adopt(cpu_group, deterministic=envs.VLLM_BATCH_INVARIANT)
        _log.info("The collectives of group %s run on unicomm", unique_name)

    def destroy(self) -> None:
        super().destroy()  # type: ignore[misc]
        self.group.close()
