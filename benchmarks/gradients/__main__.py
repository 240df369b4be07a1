"""`python -m benchmarks.gradients [name ...]`: gradients of models, beside `jax.jit` and torch."""

from typing import Any

import numpy as np

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, parse, processes
from benchmarks.gradients import cases, libraries

_TURN_SECONDS, _PAUSE_SECONDS = 0.3, 0.15
_PEERS = {"torch": "torch", "jax.jit": "jax"}
# Of the whole gradient's norm. A `relu` or a pool that rounds the other way changes a whole term.
_TOLERANCE = 1e-2


def agree(ours: Any, theirs: Any) -> bool:
    return all(
        a.shape == b.shape and np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b)
        for a, b in zip(ours, theirs, strict=True)
    )


def main() -> None:
    options = parse("gradients", __doc__, list(cases.CASES), _PEERS)
    with processes(libraries.serve, begin(options.peers)) as pipes:
        comparison = Comparison(pipes, agree, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        ratios.record(
            options.ratios, ratios.GRADIENTS, comparison.print_table("gradient", options.names)
        )


if __name__ == "__main__":
    main()
