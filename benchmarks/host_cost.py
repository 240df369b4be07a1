"""The host's time for a warm call on `cuda`, beside cupy's, both over a driver that does nothing.

It needs no GPU: only Linux, a C compiler and the nvrtc extra. Run `python -m benchmarks.host_cost`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import null_driver
from gpudsl.interpreters import CUDA

_SIDE = 64
_FEW, _MANY = 4, 64  # Launches that are too few for a CUDA graph, and enough for one.
# cupy's further launches are its cheapest, which allocate nothing.
_RAW_KERNEL = 'extern "C" __global__ void raw(float* a, float* b, float* c) { *c = *a + *b; }'


def _microseconds(call: Callable[[], object], seconds: float) -> float:
    """The best of many short batches, after the calls that compile and build graphs."""
    for _ in range(3):
        call()
    number = 50
    repeat = max(1, int(seconds / timeit.timeit(call, number=number)))
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number * 1e6


def _on_cupy(launches: int) -> Callable[[], object]:
    import cupy

    x = cupy.empty((_SIDE, _SIDE), np.float32)
    kernel, further = cupy.RawKernel(_RAW_KERNEL, "raw"), range(launches - 1)

    def chain() -> None:
        y = x + x
        for _ in further:
            kernel((1,), (_SIDE,), (x, x, y))

    return (lambda: x + x) if launches == 1 else chain


def _on_gpudsl(launches: int) -> Callable[[], object]:
    def chain(x: Any) -> Any:
        y = x
        for _ in range(launches):  # A product reads whole rows of the last, so none can fuse.
            y = y @ x if launches > 1 else y + x
        return y

    target = CUDA()
    x = gd.run(gd.upload(np.ones((_SIDE, _SIDE), np.float32)), target).unwrap()
    if (planned := len(gd.explain(chain, x, on=target).unwrap().kernels)) != launches:
        raise AssertionError(f"the chain has {planned} launches, and not {launches}")
    function = gd.jit(chain, on=target)
    gd.run(function.program(x), target).unwrap()
    return lambda: gd.run(function.program(x), target)


def _measure(seconds: float) -> None:
    rows = []
    for make in (_on_gpudsl, _on_cupy):
        one, few, many = (_microseconds(make(count), seconds) for count in (1, _FEW, _MANY))
        rows.append([one, (few - one) / (_FEW - 1), (many - one) / (_MANY - 1)])
    titles = ["a call of one launch", *(f"each further launch, of {x}" for x in (_FEW, _MANY))]
    print(f"{'microseconds':28}{'gpudsl':>8}{'cupy':>8}{'ratio':>8}")
    for title, ours, theirs in zip(titles, *rows, strict=True):
        print(f"{title:28}{ours:8.2f}{theirs:8.2f}{ours / theirs:8.2f}")


def main() -> None:
    """Builds the driver, and measures in a process that has it installed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each figure")
    parser.add_argument("--driver", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.driver:
        null_driver.install(options.driver)
        _measure(options.seconds)
        return
    with tempfile.TemporaryDirectory(prefix="gpudsl-") as folder:
        command = [sys.executable, "-m", "benchmarks.host_cost", f"--seconds={options.seconds}"]
        command.append(f"--driver={null_driver.build(Path(folder))}")
        subprocess.run(command, env=os.environ | {"CUPY_CACHE_DIR": folder}, check=True)


if __name__ == "__main__":
    main()
