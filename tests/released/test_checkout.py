"""A checkout works as the package: with no install, and beside an installed copy."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILT_IN = ["cpu", "cuda", "cuda-sim", "jax", "llvm", "metal", "metal-sim", "opencl"]
PROGRAM = f"""
import sys, numpy as np, gpudsl as gd
from gpudsl.runtime.registry import lookup
assert gd.__file__.startswith(sys.argv[1]), gd.__file__
assert [lookup(name).name for name in {BUILT_IN}] == {BUILT_IN}
x = np.float32([1, 2])
bundle = gd.build(lambda x: x @ x, x, target="llvm").unwrap()
print(*(gd.load(bundle, on).unwrap()(x).unwrap() for on in ("cpu", "llvm")))
"""


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    """A folder with every package of this environment but gpudsl."""
    folder = tmp_path_factory.mktemp("dependencies")
    for entry in (x for path in site.getsitepackages() for x in Path(path).glob("*")):
        if "gpudsl" not in entry.name and not (folder / entry.name).exists():
            (folder / entry.name).symlink_to(entry)
    return folder


def run(*arguments, path, cwd):
    """Python with no site-packages but the folders of `path`."""
    done = subprocess.run(
        [sys.executable, "-S", *arguments],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_checkout_on_the_path_needs_no_install(dependencies, tmp_path):
    checkout = tmp_path / "checkout"  # The real one may hold the metadata of an editable install.
    checkout.mkdir()
    (checkout / "gpudsl").symlink_to(ROOT / "gpudsl")
    where = {"path": [checkout, dependencies], "cwd": tmp_path}
    assert run("-c", PROGRAM, checkout, **where) == "5.0 5.0\n"
    assert "doctor" in run("-m", "gpudsl", "--help", **where)


@pytest.mark.sweep
def test_python_started_in_the_clone_works_after_pip_install(dependencies, tmp_path):
    clone, installed = tmp_path / "clone", tmp_path / "installed"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "site"))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]
    subprocess.run([*install, installed, "."], cwd=clone, check=True)
    for cwd, package in [(clone, clone), (tmp_path, installed)]:
        assert run("-c", PROGRAM, package, path=[installed, dependencies], cwd=cwd) == "5.0 5.0\n"
