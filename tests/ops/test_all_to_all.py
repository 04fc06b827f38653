"""The cases of `unicomm conformance` in the family all_to_all."""

from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.all_to_all))
