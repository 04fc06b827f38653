from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from ._base import Base


class Communicator(Base, CpuCommunicator):  # type: ignore[misc]
    pass
