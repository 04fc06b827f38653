"""The cases of `unicomm conformance` in the family experts."""

from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.experts))
