"""`python -m benchmarks.kernels`: times Python functions as kernels on `llvm`, beside Numba."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import ratios
from benchmarks.contenders import serve_requests
from benchmarks.harness import print_header, print_row, spawn, time_round_robin

_TURN_SECONDS, _PAUSE_SECONDS = 0.2, 0.15


def escape_time(cr: float, ci: float) -> int:
    zr = zi = cr - cr  # A zero of the arguments' type. Numba would make 0.0 a float64.
    for n in range(200):
        if zr * zr + zi * zi > 4.0:
            return n
        zr, zi = zr * zr - zi * zi + cr, (zr + zr) * zi + ci
    return 200


def collatz_steps(n: int) -> int:
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def newton_root(a: float) -> float:
    """Solves x^3 + x = a."""
    x = a
    for _ in range(100):
        step = (x * x * x + x - a) / (3.0 * x * x + 1.0)
        x -= step
        if abs(step) <= 1e-12 * abs(x):
            break
    return x


def _complex_plane(dtype: type) -> list[Any]:
    re, im = np.linspace(-2, 0.6, 1024, dtype=dtype), np.linspace(-1.3, 1.3, 1024, dtype=dtype)
    return [axis.ravel() for axis in np.meshgrid(re, im)]


WORKLOADS: dict[str, tuple[Callable[..., Any], Callable[[], list[Any]]]] = {
    "mandelbrot f32": (escape_time, lambda: _complex_plane(np.float32)),
    "mandelbrot f64": (escape_time, lambda: _complex_plane(np.float64)),
    "collatz": (collatz_steps, lambda: [np.arange(1, 1_000_001)]),
    "newton": (newton_root, lambda: [np.random.default_rng(0).uniform(0.1, 100, 1_000_000)]),
}


def _gpudsl(f: Callable[..., Any], inputs: list[Any]) -> Callable[[], Any]:
    mapped = gd.jit(lambda *xs: gd.map(f, *xs), on="llvm")
    return lambda: mapped(*inputs).unwrap()


def _numba(f: Callable[..., Any], inputs: list[Any]) -> Callable[[], Any]:
    """At its fastest: a preallocated result, no check for division by zero, and dynamic chunks."""
    import numba

    scalar = numba.njit(f, error_model="numpy")

    def unary(out: Any, x: Any) -> None:
        for i in numba.prange(len(out)):
            out[i] = scalar(x[i])

    def binary(out: Any, x: Any, y: Any) -> None:
        for i in numba.prange(len(out)):
            out[i] = scalar(x[i], y[i])

    parallel = numba.njit(unary if len(inputs) == 1 else binary, parallel=True, error_model="numpy")
    out = np.empty(len(inputs[0]), f.__annotations__["return"])
    numba.set_parallel_chunksize(len(out) // 64)
    return lambda: parallel(out, *inputs) or out


CONTENDERS = {"llvm": _gpudsl, "numba": _numba}


def serve(library: str, pipe: Connection) -> None:
    serve_requests(lambda name: CONTENDERS[library](WORKLOADS[name][0], WORKLOADS[name][1]()), pipe)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    ratios.add_option(parser)
    options = parser.parse_args()
    rounds = max(1, options.rounds)
    pipes = {library: spawn(serve, library) for library in CONTENDERS}
    print(f"\n{os.cpu_count()} cores; numba {version('numba')}\n")
    print_header("kernel", *(f"{library} ms" for library in CONTENDERS), "speed / numba")
    for name in WORKLOADS:
        for pipe in pipes.values():
            pipe.send(name)
        if not np.array_equal(*(pipe.recv() for pipe in pipes.values())):
            raise SystemExit(f"llvm and numba differ on {name}")
        ours, theirs = time_round_robin(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS).values()
        print_row(name, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{theirs / ours:.2f}")
        ratios.record(options.ratios, ratios.KERNELS, {name.replace(" ", "_"): theirs / ours})
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
