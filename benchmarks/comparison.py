"""Tables of `llvm` beside its peers, for suites in which not every library has every workload."""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import gpudsl as gd
from benchmarks import ratios
from benchmarks.harness import CPU_ENVIRONMENT, print_header, print_row, spawn, time_round_robin

OURS = "llvm"
_FIRST_CALLS = (OURS, "jax.jit")


def parse(module: str, about: str, names: Sequence[str], peers: Mapping[str, str]) -> Any:
    """The command line of a suite. `peers` has the package that each peer needs."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=about)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default=",".join(peers), help="default: %(default)s")
    ratios.add_option(parser)
    options = parser.parse_args()
    options.names, options.peers = options.names or names, options.peers.split(",")
    if options.rounds < 1 or not set(options.names) <= set(names):
        parser.error(f"give one round or more, and names from: {', '.join(names)}")
    for peer in options.peers:
        if peer not in peers:
            parser.error(f"{peer!r} is not a peer: give some of {','.join(peers)}")
        if not find_spec(peers[peer]):
            parser.error(f"{peer} needs {peers[peer]}: install it, or leave it out of --peers")
    options.peers = {peer: package for peer, package in peers.items() if peer in options.peers}
    return options


def begin(peers: Mapping[str, str]) -> list[str]:
    """Prints the machine and the versions, sets the environment, and gives the libraries' names."""
    (device,) = gd.run(gd.list_devices(), OURS).unwrap()
    versions = (f"{x} {version(x)}" for x in dict.fromkeys(["llvmlite", *peers.values()]))
    print(f"{device.name}, {os.cpu_count()} cores; {', '.join(versions)}\n")
    os.environ.update(CPU_ENVIRONMENT, GPUDSL_CACHE_BYTES="0")  # A first call has to compile.
    return [OURS, *peers]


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


def first_call(call: Callable[[], Any] | None, as_numpy: Callable[[Any], Any] = np.asarray) -> Any:
    """A process's answer to a name: the result and the seconds it took, or None if it has none."""
    if call is None:
        return None
    start = time.perf_counter()
    result = call()
    return as_numpy(result), time.perf_counter() - start


class Comparison(NamedTuple):
    """Checks and times workloads in processes that answer with `first_call`.

    Attributes:
        agree: Whether our result and a peer's are the same, but for rounding.
        turn: The seconds for which each library runs in each round.
        pause: The seconds before each turn, for the last library's threads to stop spinning.
    """

    pipes: dict[str, Any]
    agree: Callable[[Any, Any], bool]
    rounds: int
    turn: float
    pause: float

    def first_calls(self, name: str) -> dict[str, float]:
        """Compiles and checks a workload. Gives the seconds for each library that has it."""
        pipes, answers = self.pipes, {}
        alone = [[library] for library in pipes if library in _FIRST_CALLS]
        for batch in (*alone, [library for library in pipes if library not in _FIRST_CALLS]):
            for library in batch:
                pipes[library].send(name)
            answers |= {library: answer for library in batch if (answer := pipes[library].recv())}
        for library, (result, _) in answers.items():
            if library != OURS and not self.agree(answers[OURS][0], result):
                raise SystemExit(f"{OURS} and {library} differ on {name}")
        return {library: seconds for library, (_, seconds) in answers.items()}

    def print_table(self, title: str, names: Sequence[str]) -> dict[str, float]:
        """Gives each speed over the fastest peer's. A workload with no peer is not timed."""
        pipes, speeds = self.pipes, {}
        firsts = [library for library in pipes if library in _FIRST_CALLS]
        titles = *(f"{x} ms" for x in pipes), "speed / fastest", *(f"{x} first ms" for x in firsts)
        print_header(title, *titles)
        for name in names:
            first = self.first_calls(name)
            if len(first) == 1:
                print_row(name, *[""] * len(pipes), "no peer", *[""] * len(firsts))
                continue
            having = {library: pipes[library] for library in first}
            times = time_round_robin(having, self.rounds, self.turn, self.pause)
            speeds[name] = min(times[x] for x in times if x != OURS) / times[OURS]
            print_row(
                name,
                *(f"{1e3 * times[x]:.2f}" if x in times else "" for x in pipes),
                f"{speeds[name]:.2f}",
                *(f"{1e3 * first[x]:.0f}" if x in first else "" for x in firsts),
            )
        summaries = {"geometric mean": statistics.geometric_mean, "worst": min} if speeds else {}
        for label, summary in summaries.items():
            found = summary(speeds.values())
            print_row(label, *[""] * len(pipes), f"{found:.2f}", *[""] * len(firsts))
        print()
        return speeds
