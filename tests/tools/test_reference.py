"""The docstrings that the reference is made of: they are complete, and their examples are true."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import unicomm as uc
import unicomm.plugin

pytestmark = pytest.mark.cpu_only

PAGES = sorted((Path(__file__).parents[2] / "docs" / "reference").glob("*.md"))
FUNCTIONS = [name for name in uc.__all__ if inspect.isfunction(getattr(uc, name))]
METHODS = [
    f"Group.{name}"
    for name, member in vars(uc.Group).items()
    if inspect.isfunction(member) and not name.startswith("_")
]

RUN_EXAMPLES = """
    import doctest, operator

    class AnyOutput(doctest.OutputChecker):
        def check_output(self, want, got, flags):
            return True

    rank, failed = uc.init().rank, []
    # The examples show what rank 0 prints. Rank 1 only has to get through them.
    runner = doctest.DocTestRunner(AnyOutput() if rank else None)
    for name in {names}:
        text = operator.attrgetter(name)(uc).__doc__
        # Another run of this test may be using the same address.
        text = text.replace("local://", "local://" + os.environ["UNICOMM_JOB"])
        scope = dict(np=np, uc=uc, rank=rank)
        test = doctest.DocTestParser().get_doctest(text, scope, name, None, None)
        runner.run(test, out=failed.append)
    report(rank, [runner.tries, "".join(failed)])
"""


def function(name):
    return getattr(uc.Group if "." in name else uc, name.rpartition(".")[2])


def test_the_examples_run_on_two_ranks(jobs):
    names = FUNCTIONS + METHODS
    counts = [len(doctest.DocTestParser().get_examples(function(n).__doc__)) for n in names]
    assert all(counts), dict(zip(names, counts, strict=True))
    for tries, failures in jobs.ranks(2, RUN_EXAMPLES.format(names=names)):
        assert not failures, failures
        assert tries == sum(counts)


@pytest.mark.parametrize("name", FUNCTIONS + METHODS)
def test_each_argument_is_described(name):
    described = re.findall(r"^    \**(\w+): ", inspect.getdoc(function(name)), re.MULTILINE)
    assert set(inspect.signature(function(name)).parameters) - {"self"} <= set(described)


@pytest.mark.parametrize("module", [uc, unicomm.plugin], ids=lambda module: module.__name__)
def test_each_public_name_is_in_the_reference(module):
    text = "\n".join(page.read_text() for page in PAGES)
    assert set(module.__all__) <= set(re.findall(rf"^::: {module.__name__}\.(\w+)$", text, re.M))
