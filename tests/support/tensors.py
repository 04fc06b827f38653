"""A short name for a part of the conformance kit."""

from unicomm._conformance.tensors import *  # noqa: F403
