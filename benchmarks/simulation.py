"""`python -m benchmarks.simulation`: the tutorial's thousand steps of heat, beside `jax.jit`."""

import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.contenders import answer
from benchmarks.harness import FAIR, matches, show, show_heads, start, take_turns
from tutorials.heat import STEPS, plate, simulate, step


def _ours(size: str) -> Callable[[], Any]:
    u = plate(int(size))
    return lambda: simulate(u, STEPS).unwrap()


def _theirs(size: str) -> Callable[[], Any]:
    import jax

    u = jax.device_put(plate(int(size)))
    f = jax.jit(lambda u: jax.lax.fori_loop(0, STEPS, lambda _, u: step(u), u))
    return lambda: f(u).block_until_ready()


def _serve(who: str, pipe: Connection) -> None:
    answer(_ours if who == "llvm" else _theirs, pipe)


def main() -> None:
    os.environ.update(FAIR, GPUDSL_BACKEND="llvm")
    pipes = {who: start(_serve, who) for who in ("llvm", "jax.jit")}
    show_heads("plate", "llvm ms", "jax.jit ms", "speed / jax.jit")
    for size in ("30", "200", "1000"):
        for pipe in pipes.values():
            pipe.send(size)
        if not matches(*(np.asarray(pipe.recv()) for pipe in pipes.values())):
            raise SystemExit(f"the two differ on a plate of {size}")
        ours, theirs = take_turns(pipes, 7, 0.1, 0.15).values()
        show(f"{size} x {size}", f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{theirs / ours:.2f}")
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
