"""`unicomm conformance`: the op cases on one backend, in ranks that may crash or hang."""
