"""`python -m benchmarks.language [size ...]`: SmolLM2-135M on `llvm`, beside transformers."""

import itertools
import math
import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks import ratios
from benchmarks.comparison import OURS, Comparison, begin, parse, processes
from benchmarks.harness import print_header, print_row
from benchmarks.language import libraries, text
from benchmarks.roofline import measure_reading
from tutorials.llama import Sampling

_SIZES = ["1x32", "4x32", "1x896"]  # Prompts by tokens.
_TURN_SECONDS, _PAUSE_SECONDS = 1.0, 0.15
_FIRST_LENGTHS = [8, 32, 128]


def _seconds_for_a_token(bits: int) -> float:
    stream = libraries.generator(bits).tokens(text.prompts(1, 32), Sampling())
    ends = [(x.unwrap(), time.perf_counter())[1] for x in gd.iterate(stream.take(200), OURS)]
    return statistics.median(b - a for a, b in itertools.pairwise(ends))


def _perplexity(model: Any) -> float:
    def loss(tokens: Any) -> Any:
        states, _ = model.states(tokens[None, :-1], model.caches(1), 0)
        return gd.nn.cross_entropy(model.logits(states[0]), tokens[1:]).mean()

    return math.exp(gd.jit(loss, on=OURS)(text.tokens()).unwrap())


def _print_quantised() -> None:
    bandwidth = measure_reading()
    print(f"The cores read {bandwidth / 1e9:.1f} GB/s. The text has {len(text.tokens())} tokens.\n")
    print_header("bits", "weights MB", "ms for a token", "of bandwidth", "perplexity")
    for bits in (32, 8, 4):
        model, seconds = libraries.model(bits), _seconds_for_a_token(bits)
        nbytes = sum(x.nbytes for x in model.weights.values())
        speed = f"{1e3 * seconds:.1f}", f"{nbytes / seconds / bandwidth:.0%}"
        print_row(str(bits), f"{nbytes / 1e6:.0f}", *speed, f"{_perplexity(model):.2f}")
    print()


def _print_new_lengths() -> None:
    """Each row is the median of seven lengths, after one that has compiled their kernels."""

    def seconds(length: int) -> float:
        start = time.perf_counter()
        gd.run(prefill.program(text.prompts(1, length)), OURS).unwrap()
        return time.perf_counter() - start

    prefill = gd.jit(libraries.model(32).prefill)
    print_header("prompt's length", "first ms", "warm ms", "first / warm")
    for first in _FIRST_LENGTHS:
        times = np.array([[seconds(first + more) for _ in range(4)] for more in range(8)])[1:]
        new, warm = np.median(times[:, 0]), np.median(times[:, 2:])
        cells = f"{1e3 * new:.0f}", f"{1e3 * warm:.0f}", f"{new / warm:.1f}"
        print_row(f"{first + 1} to {first + 7}", *cells)


def main() -> None:
    options = parse("language", __doc__, _SIZES, {"transformers": "transformers"})
    with processes(libraries.serve, begin(options.peers)) as pipes:
        comparison = Comparison(
            pipes, np.array_equal, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS
        )
        title = f"prompts x tokens, and {libraries.NEW_TOKENS} more"
        speeds = comparison.print_table(title, options.names)
    ratios.record(options.ratios, ratios.MODELS, {f"smollm2_{x}": y for x, y in speeds.items()})
    with tempfile.TemporaryDirectory() as folder:  # A new length pays to be kept, as a user's does.
        os.environ.update(GPUDSL_CACHE_BYTES="", GPUDSL_CACHE_DIR=folder)
        _print_quantised()
        _print_new_lengths()


if __name__ == "__main__":
    main()
