"""Mixture of experts: the ops, and the routes along which their rows move."""

from .ops import Dispatched

Dispatched.__module__ = __name__  # pickles name the class by this path
