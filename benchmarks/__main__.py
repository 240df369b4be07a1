"""`python -m benchmarks [workload ...]`: times `llvm` beside its peers, and checks every result."""

import argparse
import os
import statistics
from importlib.metadata import version
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import namespaces, ratios
from benchmarks.contenders import ALL_WORKLOADS, CONTENDERS, serve
from benchmarks.harness import (
    CPU_ENVIRONMENT,
    matches,
    print_header,
    print_row,
    spawn,
    time_round_robin,
)
from benchmarks.other_workloads import OTHER_WORKLOADS
from benchmarks.roofline import Roofline, measure_roofline
from benchmarks.workloads import WORKLOADS, widened

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.15  # For the last library's threads to stop spinning.


def measure(name: str, pipes: dict[str, Any], rounds: int) -> tuple[dict[str, float], int]:
    """Each library's median seconds, and the bytes of the inputs and the result."""
    workload = ALL_WORKLOADS[name]
    inputs = workload.inputs()
    exact = np.asarray(workload.function(namespaces.of_numpy(), *map(widened, inputs)))
    sizes = []
    for library, pipe in pipes.items():
        pipe.send(name)
        if not matches(result := pipe.recv(), exact):
            raise SystemExit(f"{library} on {name} gave a wrong result")
        sizes.append(result.nbytes)
    nbytes = sizes[0] + sum(x.nbytes for x in inputs)
    return time_round_robin(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS), nbytes


def print_table(
    names: list[str], pipes: dict[str, Any], rounds: int, roofline: Roofline
) -> dict[str, float]:
    """Times these workloads, prints their table, and gives each speed over the fastest peer's."""
    ours, *peers = pipes
    titles = (f"{library} ms" for library in pipes)
    print_header("workload", *titles, "speed / fastest", "of bandwidth", "of FMA peak")
    times, speeds = {}, {}
    for name in names:
        times[name], nbytes = seconds, _ = measure(name, pipes, rounds)
        speeds[name] = min(seconds[library] for library in peers) / seconds[ours]
        flops = ALL_WORKLOADS[name].flops * np.dtype(ALL_WORKLOADS[name].dtype).itemsize / 4
        print_row(
            name,
            *(f"{1e3 * time:.2f}" for time in seconds.values()),
            f"{speeds[name]:.2f}",
            "" if flops else f"{nbytes / seconds[ours] / roofline.bandwidth:.0%}",
            f"{flops / seconds[ours] / roofline.flops:.0%}" if flops else "",
        )
    means = [
        statistics.geometric_mean(
            min(row[peer] for peer in peers) / row[library] for row in times.values()
        )
        for library in pipes
    ]
    print_row("mean speed / fastest", *(f"{mean:.2f}" for mean in (*means, means[0])), "", "")
    print()
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(ALL_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    ratios.add_option(parser)
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.workloads) <= ALL_WORKLOADS.keys():
        parser.error(f"give one round or more, and workloads from: {', '.join(ALL_WORKLOADS)}")

    (device,), roofline = gd.run(gd.list_devices(), "llvm").unwrap(), measure_roofline()
    versions = ", ".join(f"{x} {version(x)}" for x in ("llvmlite", "numpy", "jax", "torch"))
    print(f"{device.name}, {os.cpu_count()} cores; {versions}")
    print(
        f"bandwidth {roofline.bandwidth / 1e9:.1f} GB/s,"
        f" FMA peak {roofline.flops / 1e9:.0f} GFLOP/s\n"
    )

    os.environ.update(CPU_ENVIRONMENT)
    # No daemons, since torch.compile starts processes of its own.
    pipes = {library: spawn(serve, library, daemon=False) for library in CONTENDERS}
    try:
        for group in (WORKLOADS, OTHER_WORKLOADS):
            if names := [name for name in group if name in (options.workloads or ALL_WORKLOADS)]:
                speeds = print_table(names, pipes, options.rounds, roofline)
                ratios.record(options.ratios, ratios.ARRAYS, speeds)
    finally:
        for pipe in pipes.values():
            pipe.close()


if __name__ == "__main__":
    main()
