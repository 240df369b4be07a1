"""`python -m benchmarks.loops [name ...]`: programs with state, beside `jax.jit` and Numba."""

import argparse
import contextlib
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import gpudsl as gd
from benchmarks.harness import CPU_ENVIRONMENT, print_header, print_row, spawn, time_round_robin
from benchmarks.loops import applied, carries, classic, libraries
from benchmarks.loops.cases import agree

_TURN_SECONDS = 0.04
_PAUSE_SECONDS = 0.05  # For the last library's threads to stop spinning.
_OURS, *_PEERS = libraries.LIBRARIES
_PACKAGES = {"llvm": "llvmlite", "jax.jit": "jax", "numba": "numba", "numba-parallel": "numba"}
_FIRST_CALLS = ("llvm", "jax.jit")
_TABLES = {
    "classic, with a loop": [name for name, x in classic.KERNELS.items() if x.has_loop],
    "classic, with none": [name for name, x in classic.KERNELS.items() if not x.has_loop],
    "applied": list(applied.KERNELS),
}


@contextlib.contextmanager
def processes(serve: Callable[..., None], names: Iterable[str]) -> Iterator[dict[str, Any]]:
    """A pipe to a new process for each name."""
    pipes = {name: spawn(serve, name) for name in names}
    try:
        yield pipes
    finally:
        for pipe in pipes.values():
            with contextlib.suppress(OSError):
                pipe.send(None)


def first_calls(name: str, pipes: dict[str, Any]) -> dict[str, float]:
    """Compiles and checks a kernel. Gives the seconds that took in each library that has it."""
    answers = {}
    alone = [[library] for library in pipes if library in _FIRST_CALLS]
    for batch in (*alone, [library for library in pipes if library not in _FIRST_CALLS]):
        for library in batch:
            pipes[library].send(name)
        answers |= {library: answer for library in batch if (answer := pipes[library].recv())}
    for library, (result, _) in answers.items():
        if library != _OURS and not agree(answers[_OURS][0], result):
            raise SystemExit(f"{_OURS} and {library} differ on {name}")
    return {library: seconds for library, (_, seconds) in answers.items()}


def print_kernels(title: str, names: list[str], pipes: dict[str, Any], rounds: int) -> None:
    """A cell is empty where a library has no version of a kernel. One with no peer is not timed."""
    firsts = [library for library in pipes if library in _FIRST_CALLS]
    titles = *(f"{x} ms" for x in pipes), "speed / fastest", *(f"{x} first ms" for x in firsts)
    print_header(title, *titles)
    speeds = []
    for name in names:
        first = first_calls(name, pipes)
        if len(first) == 1:
            print_row(name, *[""] * len(pipes), "no peer", *[""] * len(firsts))
            continue
        times = time_round_robin(
            {x: pipes[x] for x in first}, rounds, _TURN_SECONDS, _PAUSE_SECONDS
        )
        speeds.append(min(times[x] for x in times if x != _OURS) / times[_OURS])
        cells = (f"{1e3 * times[x]:.2f}" if x in times else "" for x in pipes)
        print_row(name, *cells, f"{speeds[-1]:.2f}", *(f"{1e3 * first[x]:.0f}" for x in firsts))
    summaries = {"geometric mean": statistics.geometric_mean, "worst": min} if speeds else {}
    for label, summary in summaries.items():
        print_row(label, *[""] * len(pipes), f"{summary(speeds):.2f}", *[""] * len(firsts))
    print()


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


def parse() -> argparse.Namespace:
    known = [*libraries.KERNELS, *carries.PATTERNS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loops", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default=",".join(_PEERS), help="default: %(default)s")
    options = parser.parse_args()
    options.names, options.peers = options.names or known, options.peers.split(",")
    if options.rounds < 1 or not set(options.names) <= set(known):
        parser.error(f"give one round or more, and names from: {', '.join(known)}")
    for peer in options.peers:
        if peer not in _PEERS:
            parser.error(f"{peer!r} is not a peer: give some of {','.join(_PEERS)}")
        if not find_spec(_PACKAGES[peer]):
            parser.error(f"{peer} needs {_PACKAGES[peer]}: install it, or leave it out of --peers")
    return options


def main() -> None:
    options = parse()
    chosen = [_OURS, *(peer for peer in _PEERS if peer in options.peers)]
    (device,) = gd.run(gd.list_devices(), "llvm").unwrap()
    versions = (f"{x} {version(x)}" for x in dict.fromkeys(_PACKAGES[x] for x in chosen))
    print(f"{device.name}, {os.cpu_count()} cores; {', '.join(versions)}\n")

    os.environ.update(CPU_ENVIRONMENT, GPUDSL_CACHE_BYTES="0")  # A first call has to compile.
    with processes(libraries.serve, chosen) as pipes:
        for title, group in _TABLES.items():
            if names := [name for name in group if name in options.names]:
                print_kernels(title, names, pipes, options.rounds)
    if names := [name for name in carries.PATTERNS if name in options.names]:
        with processes(carries.serve, carries.RUNS) as pipes:
            print_carries(names, pipes, options.rounds)


if __name__ == "__main__":
    main()
