"""`python -m benchmarks.simulation`: the heat tutorial's time loop, beside `jax.jit`."""

import argparse
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import ratios
from benchmarks.contenders import serve_requests
from benchmarks.harness import (
    CPU_ENVIRONMENT,
    matches,
    print_header,
    print_row,
    spawn,
    time_round_robin,
)
from tutorials.heat import STEPS, plate, simulate, step


def _gpudsl(size: str) -> Callable[[], Any]:
    u = plate(int(size))
    return lambda: simulate(u, STEPS).unwrap()


def _jax(size: str) -> Callable[[], Any]:
    import jax

    u = jax.device_put(plate(int(size)))
    f = jax.jit(lambda u: jax.lax.fori_loop(0, STEPS, lambda _, u: step(u), u))
    return lambda: f(u).block_until_ready()


def _serve(library: str, pipe: Connection) -> None:
    serve_requests(_gpudsl if library == "llvm" else _jax, pipe)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    ratios.add_option(parser)
    options = parser.parse_args()
    os.environ.update(CPU_ENVIRONMENT, GPUDSL_BACKEND="llvm")
    pipes = {library: spawn(_serve, library) for library in ("llvm", "jax.jit")}
    print_header("plate", "llvm ms", "jax.jit ms", "speed / jax.jit")
    for size in ("30", "200", "1000"):
        for pipe in pipes.values():
            pipe.send(size)
        if not matches(*(np.asarray(pipe.recv()) for pipe in pipes.values())):
            raise SystemExit(f"the two differ on a plate of {size}")
        ours, theirs = time_round_robin(pipes, 7, 0.1, 0.15).values()
        print_row(
            f"{size} x {size}", f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{theirs / ours:.2f}"
        )
        ratios.record(options.ratios, ratios.KERNELS, {f"heat_{size}x{size}": theirs / ours})
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
