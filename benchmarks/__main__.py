"""`python -m benchmarks [workload ...]`: times `llvm` beside its peers, and checks every result."""

import argparse
import os
import statistics
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import namespaces
from benchmarks.chart import draw
from benchmarks.contenders import CONTENDERS, EVERY, serve
from benchmarks.harness import FAIR, matches, show, show_heads, start, take_turns
from benchmarks.other_workloads import OTHERS
from benchmarks.roofs import Roofs, measure_roofs
from benchmarks.workloads import WORKLOADS

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.15  # For the last contender's threads to stop spinning.


def measure(name: str, pipes: dict[str, Any], rounds: int) -> tuple[dict[str, float], int]:
    """Each contender's median seconds, and the bytes of the inputs and the result."""
    workload = EVERY[name]
    inputs = workload.inputs()
    wide = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs)
    exact = np.asarray(workload.function(namespaces.of_numpy(), *wide))
    sizes = []
    for who, pipe in pipes.items():
        pipe.send(name)
        if not matches(result := pipe.recv(), exact):
            raise SystemExit(f"{who} on {name} gave a wrong result")
        sizes.append(result.nbytes)
    nbytes = sizes[0] + sum(each.nbytes for each in inputs)
    return take_turns(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS), nbytes


def table(
    names: list[str], pipes: dict[str, Any], rounds: int, roofs: Roofs
) -> dict[str, dict[str, float]]:
    """Prints one, and gives its times."""
    ours, *peers = pipes
    heads = (f"{who} ms" for who in pipes)
    show_heads("workload", *heads, "speed / fastest", "of bandwidth", "of FMA peak")
    times = {}
    for name in names:
        times[name], nbytes = seconds, _ = measure(name, pipes, rounds)
        flops = EVERY[name].flops * np.dtype(EVERY[name].dtype).itemsize / 4
        show(
            name,
            *(f"{1e3 * each:.2f}" for each in seconds.values()),
            f"{min(seconds[who] for who in peers) / seconds[ours]:.2f}",
            "" if flops else f"{nbytes / seconds[ours] / roofs.bandwidth:.0%}",
            f"{flops / seconds[ours] / roofs.flops:.0%}" if flops else "",
        )
    means = [
        statistics.geometric_mean(min(x[peer] for peer in peers) / x[who] for x in times.values())
        for who in pipes
    ]
    show("mean speed / fastest", *(f"{each:.2f}" for each in (*means, means[0])), "", "")
    print()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(EVERY))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="a picture to write")
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.workloads) <= EVERY.keys():
        parser.error(f"give one round or more, and workloads from: {', '.join(EVERY)}")

    (device,), roofs = gd.run(gd.list_devices(), "llvm").unwrap(), measure_roofs()
    versions = ", ".join(f"{x} {version(x)}" for x in ("llvmlite", "numpy", "jax", "torch"))
    print(f"{device.name}, {os.cpu_count()} cores; {versions}")
    print(f"bandwidth {roofs.bandwidth / 1e9:.1f} GB/s, FMA peak {roofs.flops / 1e9:.0f} GFLOP/s\n")

    os.environ.update(FAIR)
    pipes = {who: start(serve, who, daemon=False) for who in CONTENDERS}  # torch forks compilers.
    times: dict[str, dict[str, float]] = {}
    try:
        for group in (WORKLOADS, OTHERS):
            if names := [each for each in group if each in (options.workloads or EVERY)]:
                times |= table(names, pipes, options.rounds, roofs)
    finally:
        for pipe in pipes.values():
            pipe.close()
    if options.chart:
        draw(times, options.chart)


if __name__ == "__main__":
    main()
