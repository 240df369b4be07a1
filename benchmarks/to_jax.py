"""`python -m benchmarks.to_jax [name ...]`: gradients through `to_jax`, beside plain JAX."""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks.comparison import first_call, processes
from benchmarks.contenders import serve_requests
from benchmarks.gradients.__main__ import agree
from benchmarks.gradients.cases import CASES, Case
from benchmarks.gradients.libraries import GPUDSL, LIBRARIES
from benchmarks.harness import CPU_ENVIRONMENT, print_header, print_row, time_round_robin

_TURN_SECONDS, _PAUSE_SECONDS = 0.3, 0.15
_OURS, _PLAIN = "to_jax", "plain JAX"


def _through_to_jax(case: Case) -> Callable[[], Any]:
    """Inputs and results stay JAX arrays, as they do for plain JAX."""
    import jax

    parameters, data = jax.device_put((case.make_parameters(), case.make_data()))
    gradient = jax.grad(gd.to_jax(partial(case.loss, GPUDSL)), tuple(range(len(parameters))))
    if case.per_example:
        gradient = jax.vmap(gradient, (None,) * len(parameters) + (0,) * len(data))
    jitted = jax.jit(gradient)
    return lambda: jax.block_until_ready(jitted(*parameters, *data))  # type: ignore[no-untyped-call]


_CONTENDERS = {_OURS: _through_to_jax, _PLAIN: LIBRARIES["jax.jit"]}


def serve(contender: str, pipe: Connection) -> None:
    answer = partial(first_call, as_numpy=lambda gradients: list(map(np.asarray, gradients)))
    serve_requests(lambda name: _CONTENDERS[contender](CASES[name]), pipe, answer)


def _measure(pipes: dict[str, Any], name: str, rounds: int) -> float:
    """Checks and times one case, and prints its row. Gives our time over plain JAX's."""
    results, firsts = {}, {}
    for contender, pipe in pipes.items():
        pipe.send(name)
        results[contender], firsts[contender] = pipe.recv()
    if not agree(results[_OURS], results[_PLAIN]):
        raise SystemExit(f"{_OURS} and {_PLAIN} differ on {name}")
    times = time_round_robin(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS)
    ratio = times[_OURS] / times[_PLAIN]
    print_row(
        name,
        *(f"{1e3 * times[x]:.2f}" for x in pipes),
        f"{ratio:.2f}",
        *(f"{1e3 * firsts[x]:.0f}" for x in pipes),
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.to_jax", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.names) <= set(CASES):
        parser.error(f"give one round or more, and names from: {', '.join(CASES)}")
    print(f"{os.cpu_count()} cores; jax {version('jax')}\n")
    os.environ.update(CPU_ENVIRONMENT)
    with processes(serve, _CONTENDERS) as pipes:
        titles = *(f"{x} ms" for x in pipes), "time / plain", *(f"{x} first ms" for x in pipes)
        print_header("gradient", *titles)
        ratios = [_measure(pipes, name, options.rounds) for name in options.names or CASES]
    for label, ratio in [
        ("geometric mean", statistics.geometric_mean(ratios)),
        ("worst", max(ratios)),
    ]:
        print_row(label, "", "", f"{ratio:.2f}", "", "")


if __name__ == "__main__":
    main()
