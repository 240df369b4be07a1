"""The package as others get it: from a wheel and from git, with only its core dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
ELSEWHERE = """
import numpy as np, gpudsl as gd
print(gd.load("../app.gpudsl").unwrap()(np.arange(1, 31)).unwrap())
"""
LACKING = """
import gpudsl as gd
for name in ("cuda", "metal", "opencl", "jax"):
    print(f"{name} extra" in gd.run(gd.pure(1), name).failure().message)
options = {"target": "cuda", "arch": "sm_90", "toolchain": "nvrtc"}
print("nvrtc extra" in gd.build(gd.exp, 1.0, **options).failure().message)
print("service extra" in gd.build(gd.exp, 1.0, target="metal", service="here").failure().message)
"""
SUITE = """
import sys, gpudsl
from gpudsl.testing.conformance import suite
assert gpudsl.__file__.startswith(sys.prefix)
TestCPU = suite("cpu")
"""


@pytest.mark.sweep
def test_a_consumer_project(tmp_path):
    def run(*command, folder=tmp_path / "project", status=0):
        variables = {k: x for k, x in os.environ.items() if k not in ("PYTHONPATH", "MYPYPATH")}
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=variables)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * status

    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "site")
    shutil.copytree(ROOT, source, ignore=ignored)
    shutil.copytree(ROOT / "tests/aot/consumer", tmp_path / "project")
    (tmp_path / "project/kernel_library").rename(tmp_path / "library")
    (tmp_path / "project/elsewhere").mkdir()
    save_file({"x": np.arange(1, 31)}, tmp_path / "project/x.safetensors")
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All of it"]):
        run("git", *command, folder=source)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    install = python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt"
    (wheel,) = tmp_path.glob("*.whl")

    for what in (
        [wheel, tmp_path / "library"],
        ["--force-reinstall", "--no-deps", f"git+file://{source}"],
    ):
        run(*install, *what)
        assert run(python, "app.py").split() == ["111", "111"]
        assert run(python, "-c", ELSEWHERE, folder=tmp_path / "project/elsewhere") == "111\n"
    assert "longest(int64[30])" in run(python.with_name("gpudsl"), "inspect", "app.gpudsl")
    assert "service extra" in run(python.with_name("gpudsl"), "serve", status=1)
    assert run(python, "-c", LACKING).split() == ["True"] * 6
    assert "dask extra" in run(python, "-c", "import gpudsl.distributed", status=1)
    assert "111" in run(python.with_name("gpudsl"), "run", "app.gpudsl", "x.safetensors:x")
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", python
    run(*mypy, "app.py")
    wrong = "import gpudsl as gd, app\nx = gd.zeros(2, dtype=gd.float32)\napp.longest(x)"
    assert "incompatible type" in run(*mypy, "-c", wrong, status=1)

    # Only pytest and its like are borrowed from this environment, which comes last on the path.
    packages = run(python, "-c", "import site; print(site.getsitepackages()[0])").strip()
    Path(packages, "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    (tmp_path / "project/test_suite.py").write_text(SUITE)
    # It collects the whole suite, and runs the tests that depend on where their module lies.
    selection = "-k", "test_kernels or test_control", "-m", "not sweep"
    report = run(python, "-m", "pytest", "-q", "--strict-markers", "-W", "error", *selection)
    assert " passed" in report
