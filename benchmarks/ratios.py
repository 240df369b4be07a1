"""The JSON file in which the benchmarks collect their speeds, and from which the chart is drawn.

It maps each suite to its workloads, and each of those to the speed of `llvm` over that of the
fastest peer.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

ARRAYS, LAYERS, KERNELS, MODELS = "array workloads", "layers", "scientific kernels", "models"
GRADIENTS, NUMERICS = "gradients", "FFT and linalg"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ratios", type=Path, help="a JSON file to add the speeds to, for a chart")


def read(path: Path) -> dict[str, dict[str, float]]:
    return json.loads(path.read_text())


def record(path: Path | None, suite: str, speeds: Mapping[str, float]) -> None:
    """Adds speeds to the file, if one is given. A workload's new speed replaces its old one."""
    if path is None or not speeds:
        return
    suites = read(path) if path.exists() else {}
    suites.setdefault(suite, {}).update(speeds)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(suites, indent=1) + "\n")
