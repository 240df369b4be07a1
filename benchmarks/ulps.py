"""`python -m benchmarks.ulps [function ...]`: a table of the math functions' largest errors."""

import argparse
from typing import Any

import numpy as np

import gpudsl as gd
from gpudsl.runtime.interpreter import Deviation
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.ulp_samples import arguments
from gpudsl.testing.conformance.ulp_truth import TRUE, Truth, truth

_FLUSHES = {
    gd.float32: Deviation.FLUSHES_SUBNORMALS,
    gd.float64: Deviation.FLUSHES_FLOAT64_SUBNORMALS,
}


def worst(name: str, xs: list[np.ndarray], exact: Truth, on: str) -> float:
    """The largest error in ulp. If subnormals may be flushed, samples with one are left out."""
    dtype = xs[0].dtype.type
    errors = exact.errors(gd.jit(getattr(gd, name), on=on)(*xs).unwrap())
    if _FLUSHES[dtype] in lookup(on).deviations():
        has_subnormal_input = np.any(
            [(x != 0) & (abs(x) < np.finfo(dtype).tiny) for x in xs], axis=0
        )
        errors = errors[~has_subnormal_input & ~exact.is_subnormal(dtype)]
    return float(errors.max())


def main() -> None:
    """Prints the table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help=f"of {', '.join(TRUE)}")
    parser.add_argument("--on", default="llvm,metal-sim", help="comma-separated interpreters")
    parser.add_argument("--count", type=int, default=4000, help="samples of each kind")
    options = parser.parse_args()
    if unknown := [name for name in options.functions if name not in TRUE]:
        parser.error(f"no such function: {', '.join(unknown)}")
    if options.count < 1:
        parser.error(f"--count must be positive, not {options.count}")
    targets: dict[Any, list[str]] = {
        dtype: [on for on in options.on.split(",") if np.dtype(dtype) in lookup(on).dtypes()]
        for dtype in _FLUSHES
    }
    titles = [f"{np.dtype(dtype)} on `{on}`" for dtype, names in targets.items() for on in names]
    print(f"| function | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    for name in options.functions or TRUE:
        cells = []
        for dtype, names in targets.items():
            xs = arguments(name, dtype, options.count)
            exact = truth(name, xs)
            cells += [f"{worst(name, xs, exact, on):.2f}" for on in names]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
