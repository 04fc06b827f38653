"""The cases of `unicomm conformance` in the family model_shapes."""

from contract import as_tests
from unicomm._conformance import cases

globals().update(as_tests(cases.model_shapes))
