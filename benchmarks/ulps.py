"""`python -m benchmarks.ulps [function ...]`: a table of the math functions' largest errors."""

import argparse
from typing import Any

import numpy as np

import gpudsl as gd
from gpudsl.base.dtypes import complex_dtype
from gpudsl.runtime.interpreter import Deviation
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance import complex_truth
from gpudsl.testing.conformance.transform_errors import factorised, fft_error, normal, residuals
from gpudsl.testing.conformance.ulp_samples import arguments
from gpudsl.testing.conformance.ulp_truth import TRUE, Truth, truth

_COMPLEX_SAMPLES, _LENGTHS, _MATRICES = 100, (1000, 1009, 1 << 20, 1_000_003), ((1000, 4), (2, 100))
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


def numerics(dtype: Any, on: str) -> dict[str, float]:
    """The largest errors of complex functions, transforms and factorisations, in epsilons."""
    found, kind = {}, complex_dtype(np.dtype(dtype)).type
    for name in complex_truth.UNARY | complex_truth.BINARY:
        operands, exact = complex_truth.truth(name, kind, _COMPLEX_SAMPLES)
        got = gd.jit(getattr(gd, name), on=on)(*operands).unwrap()
        found[name] = float(complex_truth.errors(got, exact).max())
    found = {"complex functions": max(found.values())}
    for length in _LENGTHS:
        x = normal(kind, length)
        found[f"`fft` of {length:,}"] = fft_error(x, gd.jit(gd.fft.fft, on=on)(x).unwrap())
    for batch, side in _MATRICES:
        a, square = (normal(dtype, batch, side, side, seed=seed) for seed in (0, 1))
        errors = residuals(a, square, gd.jit(factorised, on=on)(a, square).unwrap())
        found |= {f"`{name}`, {side} x {side}": error for name, error in errors.items()}
    return found


def main() -> None:
    """Prints the table in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", help=f"of {', '.join(TRUE)}")
    parser.add_argument("--on", default="llvm,metal-sim", help="comma-separated interpreters")
    parser.add_argument("--count", type=int, default=4000, help="samples of each kind")
    parser.add_argument("--numerics", action="store_true", help="complex numbers, fft and linalg")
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
    if options.numerics:
        columns = [numerics(dtype, on) for dtype, names in targets.items() for on in names]
        for name in columns[0]:
            print(f"| {name} | {' | '.join(f'{column[name]:.1f}' for column in columns)} |")
        return
    for name in options.functions or TRUE:
        cells = []
        for dtype, names in targets.items():
            xs = arguments(name, dtype, options.count)
            exact = truth(name, xs)
            cells += [f"{worst(name, xs, exact, on):.2f}" for on in names]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
