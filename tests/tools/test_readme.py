import re
from pathlib import Path

import pytest

from jobs import UNICOMM

pytestmark = pytest.mark.cpu_only


ROOT = Path(__file__).parents[2]
PROGRAMS = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def run(jobs, program):
    (jobs.folder / "job.py").write_text(program)
    return jobs.run(*UNICOMM, "run", "-n", 2, "job.py").out


def test_the_first_program(jobs):
    output = run(jobs, PROGRAMS[0])
    assert "rank 0: 3.0, 128.0, 2.0" in output
    assert "rank 1: 3.0, 256.0, 4.0" in output


@pytest.mark.frameworks("torch")
def test_the_torch_distributed_program(jobs):
    (program,) = PROGRAMS[1:]
    assert "rank 1: [2.0, 2.0, 2.0, 2.0]" in run(jobs, program)


def test_the_manuals_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
