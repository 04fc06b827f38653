"""The programs of the README and the manual, and their links."""

import json
import re
from pathlib import Path

import pytest

from jobs import UNICOMM

pytestmark = pytest.mark.cpu_only


ROOT = Path(__file__).parents[2]
(PROGRAM,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
#: These pages begin with a whole program, and with what its rank 0 prints.
PAGES = "groups ops moe tensor-parallel layers torch-distributed deep-ep speed formats observing"

RUN_PROGRAMS = """
    import contextlib, io
    import torch.distributed as dist

    # Starting ranks takes longer than all the programs, so they share these and a process group.
    dist.init_process_group = functools.cache(dist.init_process_group)
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda: None
    printed = {}
    for page, program in json.loads((HERE / "programs.json").read_text()).items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(program, page, "exec"), {"__name__": "__main__"})
        printed[page] = output.getvalue()
    report(dist.get_rank(), printed)
    destroy()
"""


def test_the_first_program(jobs):
    (jobs.folder / "job.py").write_text(PROGRAM)
    output = jobs.run(*UNICOMM, "run", "-n", 2, "job.py").out
    assert "rank 0: 3.0, 128.0, 2.0" in output
    assert "rank 1: 3.0, 256.0, 4.0" in output


@pytest.mark.frameworks("torch")
def test_each_pages_program_prints_what_is_shown(jobs):
    programs, shown = {}, {}
    for page in PAGES.split():
        text = (ROOT / "docs" / f"{page}.md").read_text()
        first = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
        programs[page], shown[page] = first.groups()
    (jobs.folder / "programs.json").write_text(json.dumps(programs))
    jobs.run(*UNICOMM, "run", "-n", 2, jobs.script(RUN_PROGRAMS))
    assert jobs.read(0) == shown


def test_the_manuals_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
