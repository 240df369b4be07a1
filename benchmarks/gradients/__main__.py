"""`python -m benchmarks.gradients [name ...]`: gradients of models, beside `jax.jit` and torch."""

from typing import Any

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, parse, processes
from benchmarks.gradients import cases, libraries

_TURN_SECONDS, _PAUSE_SECONDS = 0.3, 0.15
_PEERS = {"torch": "torch", "jax.jit": "jax"}
# Of the largest element. A `relu` or a pool that rounds the other way changes a whole term.
_TOLERANCE = 2e-3


def agree(ours: Any, theirs: Any) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(
        a.shape == b.shape and abs(a - b).max() <= _TOLERANCE * abs(b).max() for a, b in pairs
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
