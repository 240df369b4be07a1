"""No kernel of a benchmark spills registers, under the oldest NVRTC or the newest."""

import re
import tomllib
from collections import defaultdict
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
HOARDER = """extern "C" __global__ __launch_bounds__(1024) void k(volatile float* x) {
  float held[128];
  _Pragma("unroll") for (int i = 0; i < 128; i++) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 128; i++) x[i] = held[127 - i];
}"""


@cache
def kernels(arch):
    """The workloads of each source, at full scale, with cuBLAS and without it.

    Only float16 work has other kernels on the older architectures.
    """
    users = defaultdict(list)
    for name, case in all_cases().items():
        if arch != "sm_90" and case.workload.dtype != "float16":
            continue
        for target in (CUDA(), WithoutBlas()):
            planned = planned_kernels(case.workload, target, arch)
            for kernel in (each for each in planned if each.emitter != "blas"):
                users[kernel.source].append(f"{name} ({kernel.emitter})")
            if all(each.emitter != "blas" for each in planned):
                break
    return users


def newest_reports(builds):
    return [nvidia.cubin(source, arch)[1] for source, arch in builds]


def oldest_reports(builds):
    version, logs = nvidia.oldest_reports(builds)
    assert version == tuple(map(int, pinned("nvidia-cuda-nvrtc-cu12").split(".")[:2]))
    return logs


def pinned(package):
    return re.search(rf"^{package}==(.*)$", (ROOT / "constraints.txt").read_text(), re.M)[1]


@pytest.mark.parametrize("reports", [oldest_reports, newest_reports])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_benchmark_kernel_spills(arch, reports):
    users = kernels(arch)
    planted, *logs = reports([(source, arch) for source in [HOARDER, *users]])
    assert nvidia.spills(planted) > 0
    assert logs
    spilled = zip(users.values(), map(nvidia.spills, logs), strict=True)
    assert [(names[0], nbytes) for names, nbytes in spilled if nbytes] == []


def test_the_oldest_is_the_oldest_that_the_extra_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = [line.partition(";")[0] for line in project["optional-dependencies"]["cuda12"]]
    assert f"nvidia-cuda-nvrtc-cu12>={pinned('nvidia-cuda-nvrtc-cu12')}" in allowed
