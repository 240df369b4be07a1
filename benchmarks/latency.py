"""`python -m benchmarks.latency`: the time to compile, to call and to start, beside `jax.jit`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import namespaces
from benchmarks.harness import CPU_ENVIRONMENT, matches, print_header, print_row, spawn
from benchmarks.workloads import WORKLOADS

_ROUNDS, _CALLS = 5, 5000
_SMALL_LENGTHS = {3: 3, 8: 2, 16: 16}  # What a workload's lengths shrink to. Any other becomes 64.
_IMPORTS = {
    "llvm": "import gpudsl as gd\nf = lambda x: gd.jit(g, on='llvm')(x).unwrap()",
    "jax.jit": "import jax, jax.numpy as gd\nf = lambda x: np.asarray(jax.jit(g)(x))",
}
_SCRIPT = """import numpy as np
g = lambda x: gd.tanh(x * 2).sum()
{}
assert abs(f(np.ones(16, np.float32)) - 16 * np.tanh(2)) < 1e-4"""


def _jit(library: str, f: Callable[..., Any], **options: Any) -> Callable[..., np.ndarray]:
    """NumPy arrays in and out."""
    if library == "llvm":
        import gpudsl as gd
        from gpudsl.interpreters import LLVM

        ours = gd.jit(partial(f, namespaces.of_gpudsl()), on=LLVM(**options))
        return lambda *xs: ours(*xs).unwrap()
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.clear_caches()
    theirs = jax.jit(partial(f, namespaces.of_jax()))
    return lambda *xs: np.asarray(theirs(*xs))


def _first_call(library: str, name: str) -> float:
    workload = WORKLOADS[name]
    shapes = [tuple(_SMALL_LENGTHS.get(n, 64) for n in shape) for shape in workload.shapes]
    inputs, f = (
        workload._replace(shapes=shapes).inputs(),
        _jit(library, workload.function, cache=False),
    )
    start = time.perf_counter()
    result = f(*inputs)
    seconds = time.perf_counter() - start
    assert matches(result, np.asarray(workload.function(np, *(x.astype(float) for x in inputs))))
    return seconds


def _cached_call(library: str) -> float:
    f, x = _jit(library, lambda xp, a, b: a * b), np.arange(16, dtype=np.float32)
    assert (f(x, x) == x * x).all()
    start = time.perf_counter()
    for _ in range(_CALLS):
        f(x, x)
    return (time.perf_counter() - start) / _CALLS


def _new_process(library: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _SCRIPT.format(_IMPORTS[library])], check=True)
    return time.perf_counter() - start


def _serve(library: str, pipe: Connection) -> None:
    while request := pipe.recv():
        pipe.send(request[0](library, *request[1:]))


def _row(title: str, pipes: dict[str, Any], *request: Any) -> float:
    """Prints the median times after a warm-up round, and gives the ratio of gpudsl's to JAX's."""
    times: dict[str, list[float]] = {library: [] for library in pipes}
    for _ in range(1 + _ROUNDS):
        for library, pipe in pipes.items():
            pipe.send(request)
            times[library].append(pipe.recv())
    ours, theirs = (statistics.median(samples[1:]) for samples in times.values())
    print_row(title, f"{1e3 * ours:.4g}", f"{1e3 * theirs:.4g}", f"{ours / theirs:.2f}")
    return ours / theirs


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            CPU_ENVIRONMENT,
            GPUDSL_CACHE_DIR=folder,
            PYTHONPYCACHEPREFIX=f"{folder}/bytecode",
            PYTHONDONTWRITEBYTECODE="",
        )
        pipes = {library: spawn(_serve, library) for library in _IMPORTS}
        print_header("what", *(f"{library} ms" for library in pipes), "time / jax.jit")
        ratios = [_row(f"first call: {name}", pipes, _first_call, name) for name in WORKLOADS]
        print_row("first call: mean", "", "", f"{statistics.geometric_mean(ratios):.2f}")
        _row("cached call", pipes, _cached_call)
        _row("new process", pipes, _new_process)
        for pipe in pipes.values():
            pipe.send(None)


if __name__ == "__main__":
    main()
