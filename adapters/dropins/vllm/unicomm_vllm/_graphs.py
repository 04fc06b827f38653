"""How the plugin learns that vLLM captures graphs."""

import unicomm as uc


class CaptureOnly:
    """Stands for vLLM's own all-reduce, whose `capture` it puts around the capture of graphs.

    Models ask the rest before they set up kernels on that one's memory.
    """

    disabled = True
    fully_connected = False
    mnnvl_lamport_ag_multicast_ptr = 0

    def __init__(self, group: uc.Group) -> None:
        self.capture = group.capturing
