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
from benchmarks.harness import FAIR, matches, show, show_heads, start
from benchmarks.workloads import WORKLOADS

_ROUNDS, _CALLS = 5, 5000
_SMALL = {3: 3, 8: 2, 16: 16}  # Every other length becomes 64.
_FIRST_RESULT = {
    "llvm": "import gpudsl as gd\nf = lambda x: gd.jit(g, on='llvm')(x).unwrap()",
    "jax.jit": "import jax, jax.numpy as gd\nf = lambda x: np.asarray(jax.jit(g)(x))",
}
_SCRIPT = """import numpy as np
g = lambda x: gd.tanh(x * 2).sum()
{}
assert abs(f(np.ones(16, np.float32)) - 16 * np.tanh(2)) < 1e-4"""


def _jit(who: str, f: Callable[..., Any], **options: Any) -> Callable[..., np.ndarray]:
    """NumPy arrays in and out."""
    if who == "llvm":
        import gpudsl as gd
        from gpudsl.interpreters import LLVM

        ours = gd.jit(partial(f, namespaces.of_gpudsl()), on=LLVM(**options))
        return lambda *xs: ours(*xs).unwrap()
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.clear_caches()
    theirs = jax.jit(partial(f, namespaces.of_jax()))
    return lambda *xs: np.asarray(theirs(*xs))


def _first_call(who: str, name: str) -> float:
    workload = WORKLOADS[name]
    shapes = [tuple(_SMALL.get(n, 64) for n in shape) for shape in workload.shapes]
    inputs, f = workload._replace(shapes=shapes).inputs(), _jit(who, workload.function, cache=False)
    began = time.perf_counter()
    result = f(*inputs)
    seconds = time.perf_counter() - began
    assert matches(result, np.asarray(workload.function(np, *(x.astype(float) for x in inputs))))
    return seconds


def _cached_call(who: str) -> float:
    f, x = _jit(who, lambda xp, a, b: a * b), np.arange(16, dtype=np.float32)
    assert (f(x, x) == x * x).all()
    began = time.perf_counter()
    for _ in range(_CALLS):
        f(x, x)
    return (time.perf_counter() - began) / _CALLS


def _new_process(who: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _SCRIPT.format(_FIRST_RESULT[who])], check=True)
    return time.perf_counter() - began


def _serve(who: str, pipe: Connection) -> None:
    while request := pipe.recv():
        pipe.send(request[0](who, *request[1:]))


def _row(title: str, pipes: dict[str, Any], *request: Any) -> float:
    """One round to warm up, and then the medians of rounds taken in turn."""
    times: dict[str, list[float]] = {who: [] for who in pipes}
    for _ in range(1 + _ROUNDS):
        for who, pipe in pipes.items():
            pipe.send(request)
            times[who].append(pipe.recv())
    ours, theirs = (statistics.median(each[1:]) for each in times.values())
    show(title, f"{1e3 * ours:.4g}", f"{1e3 * theirs:.4g}", f"{ours / theirs:.2f}")
    return ours / theirs


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            FAIR,
            GPUDSL_CACHE_DIR=folder,
            PYTHONPYCACHEPREFIX=f"{folder}/bytecode",
            PYTHONDONTWRITEBYTECODE="",
        )
        pipes = {who: start(_serve, who) for who in _FIRST_RESULT}
        show_heads("what", *(f"{who} ms" for who in pipes), "time / jax.jit")
        ratios = [_row(f"first call: {name}", pipes, _first_call, name) for name in WORKLOADS]
        show("first call: mean", "", "", f"{statistics.geometric_mean(ratios):.2f}")
        _row("cached call", pipes, _cached_call)
        _row("new process", pipes, _new_process)
        for pipe in pipes.values():
            pipe.send(None)


if __name__ == "__main__":
    main()
