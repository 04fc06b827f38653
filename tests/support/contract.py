"""Makes tests of the cases that `unicomm conformance` runs."""

import pytest

from unicomm._conformance.cases import CASES


def as_tests(family):
    """By name, a test for each function of a module of cases."""
    by_body = {}
    for case in CASES:
        if case.body.__module__ == family.__name__:
            by_body.setdefault(case.body, []).append(case)
    return {f"test_{body.__name__}": _marked(body, cases) for body, cases in by_body.items()}


def _marked(body, cases):
    first = cases[0]
    body.pytestmark = [pytest.mark.frameworks(*first.frameworks).mark]
    if first.sizes:
        pytest.mark.sizes(*first.sizes)(body)
    if not first.arguments:
        return pytest.mark.cpu_only(body) if first.cpu_only else body
    variants = [
        pytest.param(
            *case.arguments.values(), id=case.label, marks=[pytest.mark.cpu_only] * case.cpu_only
        )
        for case in cases
    ]
    return pytest.mark.parametrize(",".join(first.arguments), variants)(body)
