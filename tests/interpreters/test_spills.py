"""No kernel of a benchmark spills registers, under the oldest NVRTC or the newest."""

import re
import tomllib
from functools import cache
from pathlib import Path

import pytest

from benchmarks.gpu_workloads import all_cases
from gpudsl.interpreters import CUDA
from tests import nvidia
from tests.gpus import WithoutBlas, planned_kernels

pytestmark = pytest.mark.sweep
ROOT = Path(__file__).parents[2]
ARCHITECTURES = ["sm_90", "sm_80", "sm_75"]
# It has 128 live values, and 1,024 threads leave each of them 64 registers.
HOARDER = """extern "C" __global__ void __launch_bounds__(1024) hoard(volatile float* x) {
  float held[128];
  _Pragma("unroll") for (int i = 0; i < 128; i++) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 128; i++) x[i] = held[127 - i];
}"""


@cache
def kernels(arch):
    """The first workload of each source, at full scale, with cuBLAS and without it.

    Only float16 work has other kernels on the older architectures.
    """
    users = {}
    for name, case in all_cases().items():
        if arch != "sm_90" and case.workload.dtype != "float16":
            continue
        for target in (CUDA(), WithoutBlas()):
            planned = planned_kernels(case.workload, target, arch)
            for kernel in (each for each in planned if each.emitter != "blas"):
                users.setdefault(kernel.source, f"{name} ({kernel.emitter})")
            if all(each.emitter != "blas" for each in planned):
                break
    return users


def newest(source, arch):
    return nvidia.cubin(source, arch)[1]


def oldest(source, arch):
    version, (log,) = nvidia.oldest_reports([(source, arch)])
    assert version == tuple(map(int, pinned("nvidia-cuda-nvrtc-cu12").split(".")[:2]))
    return log


def pinned(package):
    return re.search(rf"^{package}==(.*)$", (ROOT / "constraints.txt").read_text(), re.M)[1]


@pytest.mark.parametrize("report", [oldest, newest])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_benchmark_kernel_spills(arch, report):
    users = {HOARDER: "planted"} | kernels(arch)
    # They share one build, since NVRTC takes as long to start as to compile a small kernel.
    log = report("\n".join(f"namespace n{k} {{\n{x}\n}}" for k, x in enumerate(users)), arch)
    names = {re.search(r"__launch_bounds__\(.*?\) (\w+)", x)[1]: user for x, user in users.items()}
    parts = re.findall(r"Function properties for (\w+)\n(.*)", log)
    assert {name for name, _ in parts} >= names.keys() > {"hoard"}
    spilled = {names.get(name, name): nbytes for name, x in parts if (nbytes := nvidia.spills(x))}
    assert spilled.pop("planted")
    assert spilled == {}


def test_the_oldest_is_the_oldest_that_the_extra_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [line.partition(";")[0] for line in project["optional-dependencies"]["cuda12"]]
    assert f"nvidia-cuda-nvrtc-cu12>={pinned('nvidia-cuda-nvrtc-cu12')}" in allowed
