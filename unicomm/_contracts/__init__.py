"""Errors, specs, and what a plugin implements: frameworks, backends, kernels, ops and hooks."""
