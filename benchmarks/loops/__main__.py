"""`python -m benchmarks.loops [name ...]`: programs with state, beside `jax.jit` and Numba."""

from typing import Any

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, parse, processes
from benchmarks.harness import print_header, print_row, time_round_robin
from benchmarks.loops import applied, carries, classic, libraries
from benchmarks.loops.cases import agree

_TURN_SECONDS = 0.04
_PAUSE_SECONDS = 0.05  # For the last library's threads to stop spinning.
_PEERS = {"jax.jit": "jax", "numba": "numba", "numba-parallel": "numba"}
_TABLES = {
    "classic, with a loop": [name for name, x in classic.KERNELS.items() if x.has_loop],
    "classic, with none": [name for name, x in classic.KERNELS.items() if not x.has_loop],
    "applied": list(applied.KERNELS),
}


def print_carries(names: list[str], pipes: dict[str, Any], rounds: int) -> None:
    """What a larger carry adds to a loop's time, in passes over that carry."""
    larger = f"{carries.GROWTH}x carry ms"
    print_header("pattern", "llvm ms", larger, "one pass ms", "passes added")
    for name in names:
        for pipe in pipes.values():
            pipe.send(name)
        results = {run: pipe.recv() for run, pipe in pipes.items()}
        for run, growth in ("small", 1), ("large", carries.GROWTH):
            if not agree(results[run], carries.expected(name, growth)):
                raise SystemExit(f"{name} is wrong with the {run} carry")
        times = time_round_robin(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        added = (times["large"] - times["small"]) / times["one pass"]
        print_row(name, *(f"{1e3 * x:.2f}" for x in times.values()), f"{added:.1f}")


def main() -> None:
    options = parse("loops", __doc__, [*libraries.KERNELS, *carries.PATTERNS], _PEERS)
    with processes(libraries.serve, begin(options.peers)) as pipes:
        comparison = Comparison(pipes, agree, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        for title, group in _TABLES.items():
            if names := [name for name in group if name in options.names]:
                ratios.record(options.ratios, ratios.KERNELS, comparison.print_table(title, names))
    if names := [name for name in carries.PATTERNS if name in options.names]:
        with processes(carries.serve, carries.RUNS) as pipes:
            print_carries(names, pipes, options.rounds)


if __name__ == "__main__":
    main()
