"""The cuda back ends, `build` and the conformance suite need neither an install nor llvmlite."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

import gpudsl as gd
from tests import nvidia

PROGRAM = """
import numpy as np, gpudsl as gd
x = np.float32([1, 2])
bundle = gd.build(lambda x: x @ x, x, target="cuda", arch="sm_90", toolchain="nvrtc").unwrap()
print(bundle.files["binaries/kernels.cubin"][1:4].decode())
print(gd.load(bundle, "cuda-sim").unwrap()(x).unwrap())
print(gd.jit(lambda x: x.sum(), on="cuda-sim")(x).unwrap())
print(type(gd.build(gd.exp, x, target="llvm").failure()).__name__)
from gpudsl.testing.conformance import suite
suite("cuda-sim")
"""


@pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
@pytest.mark.sweep
def test_cuda_in_a_plain_checkout_with_no_llvmlite(interpreter, tmp_path):
    nvidia.nvrtc()  # It skips the test where there is no NVRTC.
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "gpudsl").symlink_to(Path(gd.__file__).parent)
    (packages := tmp_path / "packages").mkdir()
    for entry in (x for path in site.getsitepackages() for x in Path(path).glob("*")):
        is_wanted = "gpudsl" not in entry.name and "llvmlite" not in entry.name
        if is_wanted and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    done = subprocess.run(
        [sys.executable, "-S", "-c", PROGRAM],
        cwd=checkout,  # Which is all that puts it on the path.
        env=os.environ | {"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["ELF", "5.0", "3.0", "DeviceUnavailable"]
