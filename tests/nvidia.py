"""NVIDIA's own compiler and disassembler, which need no GPU."""

import importlib
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from tests.tools import require


@cache
def _nvrtc():
    try:
        module = importlib.import_module("cuda.bindings.nvrtc")
        module.nvrtcVersion()
    except Exception:
        return None
    return module


def nvrtc():
    """The real `cuda.bindings.nvrtc`."""
    return require(_nvrtc(), "NVRTC is missing: pip install cuda-bindings nvidia-cuda-nvrtc")


def cubin(source, arch):
    """The machine code that a user would get, and the assembler's report on it."""
    return compile_cubin(nvrtc(), source, arch, debug=False, extra=["--ptxas-options=-v"])


def spills(log):
    """The bytes that all the kernels in a report store and load for want of registers."""
    found = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert found, f"no report on spills in:\n{log}"
    return sum(map(int, found))


def _nvdisasm():
    try:
        roots = importlib.import_module("nvidia").__path__
    except ImportError:
        roots = []
    wheels = (str(path) for root in roots for path in Path(root).glob("*/bin/nvdisasm"))
    return next(wheels, None) or shutil.which("nvdisasm")


def sass(cubin):
    """The instructions in a cubin."""
    tool = require(_nvdisasm(), "nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(cubin)
        command = [tool, "--print-code", str(path)]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=120
        ).stdout
