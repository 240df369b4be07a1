import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import gpudsl as gd

CASES = [Path(__file__).with_name(name) for name in ("cases.py", "kernel_cases.py")]
ROOT = Path(__file__).parents[2]
ANNOTATED = re.compile(r"^ *def \w+\((?:[^)]*: |[^)]*\) ->)", re.MULTILINE)


def typed_examples(page):
    """The blocks of a page that annotate a function, after the imports of those before them."""
    text = ""
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        imports = re.findall(r"^(?:import|from) .*\n", block, re.MULTILINE)
        text += block if ANNOTATED.search(block) else "".join(imports)
    return text if ANNOTATED.search(text) else ""


@pytest.mark.parametrize("cache", ["shared", pytest.param("empty", marks=pytest.mark.sweep)])
def test_mypy_accepts_the_manual_and_rejects_the_marked_lines_alone(cache, tmp_path):
    """With the options of `make lint`, mypy has the library's types from that command's cache."""
    paths = [shutil.copy(each, tmp_path) for each in CASES]  # So that they are checked afresh.
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        if text := typed_examples(page):
            paths.append(tmp_path / f"{page.parent.name}_{page.stem}.py".replace("-", "_"))
            # An example need not annotate every function.
            paths[-1].write_text(f"# mypy: allow-untyped-defs, allow-incomplete-defs\n{text}")
    assert tmp_path / "docs_tensors.py" in paths
    options = [f"--cache-dir={tmp_path / 'cache'}"] if cache == "empty" else []
    command = [sys.executable, "-m", "mypy", "--strict", *options, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    rejected = {(name, int(at)) for name, at in re.findall(r"(\w+)\.py:(\d+): error", done.stdout)}
    marked = {
        (path.stem, at)
        for path in CASES
        for at, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith("# rejected")
    }
    assert rejected == marked, done.stdout + done.stderr


def test_the_types_can_be_written_at_run_time():
    assert get_args(gd.Tensor2[gd.float32])[0] is get_args(gd.Tensor0[gd.float32])[0] is gd.float32
    assert get_args(gd.GPUResult[int]) == (gd.GPUSuccess[int], gd.GPUFailed[gd.GPUError])
    assert get_args(gd.Do[int])[-1] is int
    assert gd.Session in get_args(gd.Target | None)
