"""A short name for a part of the conformance kit."""

from unicomm._conformance.moe_layer import *  # noqa: F403
