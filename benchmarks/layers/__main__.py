"""`python -m benchmarks.layers [name ...]`: single operations, each beside the best libraries."""

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, parse, processes
from benchmarks.harness import matches
from benchmarks.layers import cases, libraries

_TURN_SECONDS, _PAUSE_SECONDS = 0.1, 0.15
_PEERS = {"numpy": "numpy", "torch": "torch", "jax.jit": "jax"}


def main() -> None:
    options = parse("layers", __doc__, list(cases.CASES), _PEERS)
    with processes(libraries.serve, begin(options.peers)) as pipes:
        comparison = Comparison(pipes, matches, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        for title, group in ("layer", cases.MAIN), ("variant", cases.VARIANTS):
            if names := [name for name in group if name in options.names]:
                ratios.record(options.ratios, ratios.LAYERS, comparison.print_table(title, names))


if __name__ == "__main__":
    main()
