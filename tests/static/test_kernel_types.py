import re
import subprocess
import sys
from pathlib import Path

CASES = Path(__file__).with_name("kernel_cases.py")


def test_mypy_rejects_the_marked_lines_and_no_others():
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(CASES)]
    report = subprocess.run(command, cwd=CASES.parents[2], capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"cases\.py:(\d+): error", report)}
    lines = enumerate(CASES.read_text().splitlines(), 1)
    assert rejected == {at for at, line in lines if line.endswith("# rejected")}, report
