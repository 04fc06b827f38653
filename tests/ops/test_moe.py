"""The cases of `unicomm conformance` in the family moe."""

from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.moe))
