"""Ops under a framework's compiler. An eager program loads only `redirects`."""
