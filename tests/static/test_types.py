import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import gpudsl as gd

CASES = Path(__file__).with_name("cases.py")


def test_mypy_rejects_the_marked_lines_and_no_others(tmp_path):
    """The second time, it has the library's types from its cache."""
    lines = CASES.read_text().splitlines()
    marked = {at for at, line in enumerate(lines, 1) if line.endswith("# rejected")}
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    for path in (CASES, shutil.copy(CASES, tmp_path / "more_cases.py")):
        done = subprocess.run(
            [*command, path], cwd=CASES.parents[2], capture_output=True, text=True
        )
        rejected = {int(line) for line in re.findall(r"cases\.py:(\d+): error", done.stdout)}
        assert rejected == marked, done.stdout


def test_the_types_can_be_written_at_run_time():
    assert get_args(gd.Tensor2[gd.float32])[0] is get_args(gd.Tensor0[gd.float32])[0] is gd.float32
    assert get_args(gd.GPUResult[int]) == (gd.GPUSuccess[int], gd.GPUFailed[gd.GPUError])
    assert get_args(gd.Do[int])[-1] is int
    assert gd.Session in get_args(gd.Target | None)
