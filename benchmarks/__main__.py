"""`python -m benchmarks [workload ...]`: times `llvm` beside its peers, and checks every result."""

import argparse
import os
import statistics
from importlib.metadata import version
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks.contenders import CONTENDERS, serve
from benchmarks.harness import is_right, show, show_heads, start, take_turns
from benchmarks.workloads import WORKLOADS

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.15  # For the last contender's threads to stop spinning.
_ENVIRONMENT = {
    # A malloc that keeps its pages, so that no peer pays for faults on each call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "JAX_PLATFORMS": "cpu",
}


def measure(name: str, pipes: dict[str, Any], rounds: int) -> dict[str, float]:
    """Each contender's median seconds, over turns taken in rotation."""
    workload = WORKLOADS[name]
    exact = np.asarray(workload.function(np, *(x.astype(np.float64) for x in workload.inputs())))
    for who, pipe in pipes.items():
        pipe.send(name)
        if not is_right(pipe.recv(), exact):
            raise SystemExit(f"{who} on {name} gave a wrong result")
    return take_turns(pipes, rounds, _TURN_SECONDS, _PAUSE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.rounds < 1 or not set(options.workloads) <= WORKLOADS.keys():
        parser.error(f"give one round or more, and workloads from: {', '.join(WORKLOADS)}")

    os.environ.update(_ENVIRONMENT)
    pipes = {who: start(serve, who) for who in CONTENDERS}

    ours, *peers = CONTENDERS
    (device,) = gd.run(gd.list_devices(), "llvm").unwrap()
    versions = ", ".join(f"{each} {version(each)}" for each in ("llvmlite", "jax", "numpy"))
    print(f"{device.name}, {os.cpu_count()} cores; {versions}\n")
    heads = ["workload", *(f"{who} ms" for who in CONTENDERS), *(f"speed / {who}" for who in peers)]
    show_heads(*heads)
    ratios = []
    for name in options.workloads or WORKLOADS:
        seconds = measure(name, pipes, options.rounds)
        ratios.append([seconds[who] / seconds[ours] for who in peers])
        show(
            name,
            *(f"{1e3 * each:.2f}" for each in seconds.values()),
            *(f"{each:.2f}" for each in ratios[-1]),
        )
    means = (statistics.geometric_mean(each) for each in zip(*ratios, strict=True))
    show("geometric mean", *[""] * len(CONTENDERS), *(f"{each:.2f}" for each in means))
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
