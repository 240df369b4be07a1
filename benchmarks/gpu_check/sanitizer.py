"""The sanitizer stage: runs a sample of the smoke test under each tool of `compute-sanitizer`."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

from benchmarks.gpu_check import smoke
from benchmarks.gpu_check.report import SKIPPED
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import Failed, Skipped

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Between them they have vector accesses, shuffles, votes, atomics, shared memory, asynchronous
# copies, tensor cores, indexing, updates in place and loops.
SAMPLE = (
    "gelu",
    "total",
    "softmax",
    "symmetrize",
    "running_sum",
    "sort",
    "segment_sum",
    "matmul_float16",
    "convolution",
    "attention",
    "running_sum_rows",
    "sort_rows",
    "top_k",
    "histogram_integers",
    "cache_update",
    "softmax_long",
    "blur",
    "matmul_quantised",
    "convolution_float16",
    "attention_causal",
    "attention_one_query",
    "many_launches",
    "loop",
)
_SCALE = 1e-4  # Instrumented kernels can be a hundred times slower.
# These need more data to get the algorithms that they have at full scale.
_LARGER_SCALES = dict.fromkeys(["sort", "histogram_integers", "softmax_long", "blur"], 1e-3)
_LARGER_SCALES |= dict.fromkeys(["segment_sum", "attention_one_query"], 1e-2)
_MOST_JOBS = 8  # Each instance of the tool takes one of a small range of ports.
_CLEAN = re.compile(r"(ERROR|RACECHECK) SUMMARY: 0 \w+.*")


def locate() -> str | None:
    """The tool, on the path or in a CUDA toolkit."""
    homes = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def scale_of(name: str) -> float:
    """The largest scale at which a workload runs under the tool."""
    return _LARGER_SCALES.get(name, _SCALE)


def instrumented(on: str, scale: float, name: str) -> None:
    """What runs under the tool."""
    if on == "cuda":
        import cupy

        cupy.cuda.set_allocator(None)  # An overrun within the memory pool would go unseen.
    smoke.check_workload(on, scale, name)


def check(program: str, tool: str, on: str, scale: float, name: str) -> str:
    """Passes if the result is right and the tool says that it found nothing."""
    script = f"import {__name__} as stage; stage.instrumented({on!r}, {scale!r}, {name!r})"
    # Libraries probe the driver with calls that may fail, which is no fault of a kernel.
    command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    done = subprocess.run(
        [*command, sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if "Device not supported" in done.stdout:
        raise Skipped("compute-sanitizer does not support this device")
    if done.returncode == 0 and (summary := _CLEAN.search(done.stdout)):
        return summary[0]
    summaries = re.findall(r"\w+ SUMMARY: .*", done.stdout) or ["no summary"]
    raise Failed(f"exit status {done.returncode}, {summaries[-1]}\n{done.stdout}")


def run(stage: Stage) -> None:
    on, scale = stage.options.on, stage.options.scale
    program = stage.options.sanitizer or (locate() if on == "cuda" else None)
    if program is None:
        why = "it is not installed" if on == "cuda" else f"it does not apply to {on}"
        stage.record("compute-sanitizer", SKIPPED, why)
        return
    rows = {
        f"{tool} {name}": partial(check, program, tool, on, min(scale, scale_of(name)), name)
        for tool in TOOLS
        for name in SAMPLE
    }
    stage.run_rows(rows, min(stage.options.jobs, _MOST_JOBS))
