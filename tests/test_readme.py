import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only


def test_the_readme_program_runs(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (tmp_path / "job.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    command = [sys.executable, "-m", "unicomm", "run", "-n", "2", "job.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    assert "rank 0: 3.0, 128.0, 2.0" in output
    assert "rank 1: 3.0, 256.0, 4.0" in output
