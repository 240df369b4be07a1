"""`python -m benchmarks.scaling`: what ten times the data, or ten times the graph, costs `llvm`."""

import gc
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import namespaces
from benchmarks.contenders import ALL_WORKLOADS
from benchmarks.harness import print_header, print_row
from gpudsl.interpreters import LLVM

# Workloads whose first axis can grow. Even the smaller size does not fit in the caches.
_DATA = (
    "gelu",
    "total",
    "column_norms",
    "running_sum",
    "softmax",
    "blur",
    "nearest_centre",
    "sort",
)
_OPERATIONS = 300


def _chain(count: int, x: Any) -> Any:
    for i in range(count // 2):
        x = x * (1 + i) - x[::-1]
    return x


def _layers(count: int, x: Any) -> Any:
    for _ in range(count // 10):
        x = gd.nn.softmax(x @ x) + x
    return x


def _parts(count: int, x: Any) -> Any:
    return gd.stack([x * i for i in range(count)])


def _best_seconds(call: Callable[[], Any], tries: int) -> float:
    times = []
    for _ in range(tries):
        gc.collect()
        start = time.perf_counter()
        call().unwrap()
        times.append(time.perf_counter() - start)
    return min(times)


def _data_cost(name: str, factor: int) -> tuple[float, int]:
    """The time of a call and the plan's peak bytes, on `factor` times the data."""
    (first, *rest), *others = ALL_WORKLOADS[name].shapes
    inputs = (
        ALL_WORKLOADS[name]._replace(shapes=[(3 * first // 2 * factor, *rest), *others]).inputs()
    )
    f = gd.jit(partial(ALL_WORKLOADS[name].function, namespaces.of_gpudsl()), on="llvm")
    return _best_seconds(partial(f, *inputs), 7), gd.explain(f, *inputs).unwrap().peak_bytes


def _graph_cost(f: Callable[[int, Any], Any], factor: int) -> tuple[float, int]:
    """The time and Python's peak bytes for a first call, with `factor` times the operations."""

    def first_call() -> Any:
        compiled = gd.jit(partial(f, factor * _OPERATIONS), on=LLVM(cache=False))
        return compiled(np.zeros((32, 32), np.float32))

    seconds = _best_seconds(first_call, 3)
    tracemalloc.start()
    first_call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    cases = {f"data: {name}": partial(_data_cost, name) for name in _DATA}
    cases |= {
        f"graph: {f.__name__[1:]}": partial(_graph_cost, f) for f in (_chain, _layers, _parts)
    }
    print_header("ten times the", "ms", "then ms", "time", "memory")
    for title, case in cases.items():
        (small, small_bytes), (large, large_bytes) = case(1), case(10)
        ratios = f"{large / small:.1f}x", f"{large_bytes / small_bytes:.1f}x"
        print_row(title, f"{1e3 * small:.1f}", f"{1e3 * large:.1f}", *ratios)


if __name__ == "__main__":
    main()
