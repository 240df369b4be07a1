import re
import subprocess
import sys
from pathlib import Path

CASES = Path(__file__).with_name("kernel_cases.py")
ROOT = CASES.parents[2]
ANNOTATED = re.compile(r"^ *def \w+\((?:[^)]*: |[^)]*\) ->)", re.MULTILINE)


def typed_examples(page):
    """The blocks of a page that annotate a function, after the imports of those before them."""
    text = ""
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        imports = re.findall(r"^(?:import|from) .*\n", block, re.MULTILINE)
        text += block if ANNOTATED.search(block) else "".join(imports)
    return text if ANNOTATED.search(text) else ""


def test_mypy_accepts_the_manual_and_rejects_the_marked_lines_alone(tmp_path):
    paths = [CASES]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        if text := typed_examples(page):
            paths.append(tmp_path / f"{page.parent.name}_{page.stem}.py".replace("-", "_"))
            # An example need not annotate every function.
            paths[-1].write_text(f"# mypy: allow-untyped-defs, allow-incomplete-defs\n{text}")
    assert tmp_path / "docs_tensors.py" in paths
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *paths]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {(name, int(at)) for name, at in re.findall(r"(\w+)\.py:(\d+): error", report)}
    lines = enumerate(CASES.read_text().splitlines(), 1)
    marked = {(CASES.stem, at) for at, line in lines if line.endswith("# rejected")}
    assert rejected == marked, report
