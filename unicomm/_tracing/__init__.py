"""Ops under a framework's compiler and tracers. An eager program loads only `redirects`."""
