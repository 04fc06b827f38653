"""A short name for a part of the conformance kit."""

from unicomm._conformance.dense import *  # noqa: F403
