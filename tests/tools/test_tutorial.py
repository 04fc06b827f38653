"""docs/tutorial.md, run as its reader would put it together."""

import re
from pathlib import Path

import pytest

from jobs import UNICOMM

pytestmark = pytest.mark.cpu_only

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
COLUMNS = ("torch", "paddle")


def program(framework):
    def own_column(table):
        return re.findall(r"<td>(.*?)</td>", table[0], re.DOTALL)[COLUMNS.index(framework)]

    page = re.sub(r"<table>.*?</table>", own_column, PAGE, flags=re.DOTALL)
    return "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))


@pytest.mark.frameworks(*COLUMNS)
def test_every_check_holds(jobs, framework):
    (jobs.folder / "tutorial.py").write_text(program(framework))
    output = jobs.run(*UNICOMM, "run", "-n", 2, "tutorial.py").out
    checks = re.findall(r'^check\("(.*?)"', PAGE, re.MULTILINE)
    assert len(checks) == 6
    for name in checks:
        assert f"rank 0: {name}: True" in output
        assert f"rank 1: {name}: True" in output
    shown = re.search(r"ranks disagree on call \.\.\.(.*?)\.\.\.\n```", PAGE, re.DOTALL)[1]
    assert output.count(shown) == 2


def test_the_layouts_are_as_drawn(jobs):
    """Here and in docs/moe.md."""
    job = """
        rank = uc.init().rank
        x = np.array([[1.0], [2.0]]) + 2 * rank  # token t holds t + 1, and an unused row 0
        ids = np.array([[[0, 1], [1, 2]], [[0, 3], [1, 2]]][rank])
        options = {}, {"layout": "padded", "max_tokens": 2}, {"layout": "rank"}
        results = [uc.moe_dispatch(x, ids, np.ones((2, 2)), 4, **each) for each in options]
        report(rank, [(d.x[..., 0] - 1).tolist() for d in results] + [results[2].topk_ids.tolist()])
    """
    first, second = jobs.ranks(2, job)
    assert first == [
        [0, 2, 0, 1, 3],
        [[0, 2, -1, -1], [0, 1, 3, -1]],
        [0, 1, 2, 3],
        [[0, 1], [1, -1], [0, -1], [1, -1]],
    ]
    assert second[0] == [1, 3, 2]
