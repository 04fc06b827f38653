"""Mixture of experts: the ops, and the routes along which their rows move."""
