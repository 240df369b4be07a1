"""NVIDIA's own compiler and disassembler, which need no GPU."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from tests.tools import require

_ROOT = Path(__file__).parents[1]
_OLDEST = _ROOT / ".venv/oldest-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
# A process has one NVRTC. The bindings take the one that is already loaded.
_LOAD = """
import ctypes, json, sys
ctypes.CDLL(sys.argv[1])
from cuda.bindings import nvrtc
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
"""
_REPORT = """
options = {"debug": False, "extra": ["--ptxas-options=-v"]}
logs = [compile_cubin(nvrtc, source, arch, **options)[1] for source, arch in json.load(sys.stdin)]
print(json.dumps([nvrtc.nvrtcVersion()[1:], logs]))
"""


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


def with_oldest(script, given="", **environment):
    """What a script prints in a process whose `nvrtc` is the oldest that is supported."""
    require(_OLDEST.exists(), "the oldest NVRTC is missing: make .venv/oldest-nvrtc/ready")
    nvrtc()
    command = [sys.executable, "-c", _LOAD + textwrap.dedent(script), _OLDEST]
    options = {"cwd": _ROOT, "env": os.environ | environment, "timeout": 550}
    done = subprocess.run(command, input=given, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def oldest_reports(builds):
    """The oldest supported NVRTC's version, and its report on each source and architecture."""
    version, logs = json.loads(with_oldest(_REPORT, json.dumps(builds)))
    return tuple(version), logs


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
