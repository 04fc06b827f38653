"""The cases of `unicomm conformance` in the family attention."""

from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.attention))
