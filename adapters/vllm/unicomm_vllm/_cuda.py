from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ._base import Base


class Communicator(Base, CudaCommunicator):  # type: ignore[misc]
    """vLLM captures graphs only with a CudaCommunicator.

    It has no `ca_comm`, as unicomm registers no buffers. An op only needs to have run once before
    its capture, which vLLM's warm-up sees to.
    """
