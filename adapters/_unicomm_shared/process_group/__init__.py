"""What a drop-in process group needs in any framework. An adapter only translates its calls."""

from .collectives import Collectives, counts_by_rows
from .communicator import Communicator
from .toolkit import Toolkit

__all__ = ["Collectives", "Communicator", "Toolkit", "counts_by_rows"]
