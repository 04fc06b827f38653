"""What a drop-in process group needs in any framework. An adapter only translates its calls."""

from .collectives import Collectives
from .communicator import Communicator
from .handles import Batch, Handle
from .toolkit import Toolkit

__all__ = ["Batch", "Collectives", "Communicator", "Handle", "Toolkit"]
