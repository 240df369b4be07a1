"""The oracle, with each step's result perturbed at random by about its rounding error.

Each step's error bound is computed in float64 from its own operands. Running the rest of the
program then propagates the error, through branches, ties and loops, as no formula could. An exact
step is left alone, so integers and data that is only moved have no error at all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import (
    F32,
    F64,
    U64,
    DType,
    is_bfloat16,
    is_complex,
    is_half,
    is_inexact,
    real_dtype,
)
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Operation
from gpudsl.interpreters.cpu import CPU, reductions
from gpudsl.interpreters.cpu.backward_errors import perturbed_results
from gpudsl.interpreters.cpu.complex_scalars import from_parts
from gpudsl.interpreters.cpu.scalars import IN_FLOAT64, Settings, apply, wide
from gpudsl.runtime.interpreter import Deviation, Interpreter
from gpudsl.runtime.regions import RegionPath, current_path

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "sqrt"}
_COMPLEX_MOVES = {"cast", "where", "real", "imag", "negative"}
# In epsilons, relative to a function's value and to the sum of the magnitudes of a sum's terms.
_FUNCTION_ERROR, _SUM_ERROR = 2, 6
# An update adds a row's terms in order: any number of them in float64, or this many in float32. The
# error of a serial sum grows with its length, by about this many epsilons a term if they are alike.
_SERIAL_FLOAT32_TERMS, _SERIAL_ERROR = 64, 1 / 8
_FLUSHING = {Deviation.FLUSHES_SUBNORMALS: 4, Deviation.FLUSHES_FLOAT64_SUBNORMALS: 8}


class Perturbed(CPU):
    """Gives one of the results that the semantics and the deviations of `targets` allow.

    `gain` multiplies every perturbation. With `regrouped`, the rounding of a step to a half type is
    an error too, as it is between two groupings of one expression.
    """

    def __init__(
        self, seed: int, gain: float, targets: Sequence[Interpreter], *, regrouped: bool = False
    ) -> None:
        super().__init__()
        self._regrouped = regrouped
        self._seed, self._gain = seed, gain
        self._generators: dict[RegionPath, np.random.Generator] = {}
        deviations = {x for target in targets for x in target.deviations()}
        self._flushed = {size for x, size in _FLUSHING.items() if x in deviations and seed % 2}
        self._rounds_division = Deviation.ROUNDS_DIVISION in deviations
        self._fast_math = any(getattr(target, "fast_math", False) for target in targets)
        self._lacks_float64 = any(F64 not in target.dtypes() for target in targets)

    @property
    def _random(self) -> np.random.Generator:
        """Each region has its own, so that the timing of concurrent ones changes nothing."""
        if (region := current_path()) not in self._generators:
            seed = np.random.SeedSequence(self._seed, spawn_key=region)
            self._generators[region] = np.random.default_rng(seed)
        return self._generators[region]

    def _settings(self) -> Settings:
        return Settings(False, self._adjust, self._library)

    def _finfo(self, dtype: DType) -> Any:
        return np.finfo(F32 if is_half(dtype) or self._lacks_float64 else dtype)

    def _library(self, op: p.Call, xs: Sequence[Array]) -> list[Array]:
        finfo = self._finfo(xs[0].dtype)
        return perturbed_results(op, xs, finfo, self._perturb, self._random, self._seed)

    def _adjust(self, op: Operation, xs: Sequence[Array], x: Array, dtype: DType) -> Array:
        if not is_inexact(dtype) or not x.size or isinstance(op, p.View):
            return x
        finfo = self._finfo(dtype)
        match op:
            case p.Map(name) if any(is_complex(operand.dtype) for operand in xs):
                x = self._of_complex(name, xs, x, finfo)
            case p.Map(name) if self._regrouped and is_half(dtype):
                x = self._of_half(name, x, dtype)
            case p.Map(name):
                x = self._of_map(name, xs, x, dtype, finfo)
            case p.Reduce("sum", axes):
                error = min(_SUM_ERROR, xs[0].size // x.size - 1)
                x = self._of_sum(x, abs(wide(xs[0])).sum(axes, keepdims=True), error, xs, finfo)
            case p.Scan("sum", axis):
                error = min(_SUM_ERROR, x.shape[axis] - 1)
                x = self._of_sum(x, abs(wide(xs[0])).cumsum(axis), error, xs, finfo)
            case p.Call("matmul"):
                sizes = abs(wide(xs[0])) @ abs(wide(xs[1]))
                x = self._of_sum(x, sizes, min(_SUM_ERROR, xs[0].shape[-1]), xs, finfo)
            case p.Scatter("sum"):
                sizes = reductions.scatter("sum", abs(xs[0]), xs[1], abs(xs[2]))
                terms = _scattered(np.ones((len(xs[1]), 1)), xs[1], len(x))
                serial = terms if finfo.dtype == F64 else terms.clip(0, _SERIAL_FLOAT32_TERMS)
                error = np.maximum(terms.clip(0, _SUM_ERROR), _SERIAL_ERROR * serial)
                x = self._of_sum(x, sizes * (sizes != abs(wide(xs[0]))), error, xs[::2], finfo)
            case p.Reduce("prod", axes):
                x = self._of_product(x, _rounds(xs[0]).sum(axes, keepdims=True), finfo)
            case p.Scan("prod", axis):
                x = self._of_product(x, _rounds(xs[0]).cumsum(axis), finfo)
            case p.Scatter("prod"):
                x = self._of_product(x, _scattered(_rounds(xs[2]), xs[1], len(x)), finfo)
        if finfo.dtype.itemsize in self._flushed:
            x = _by_parts(lambda y: np.where(abs(y) < finfo.tiny, np.copysign(0, y), y), wide(x))
        return x

    def _perturb(self, x: Array, bound: Array) -> Array:
        """`x` moved by half of `bound` or more. Seeds up to 3 move all elements the same way."""
        if is_complex(x.dtype):
            return _by_parts(partial(self._perturb, bound=bound), wide(x))
        shares = self._random.uniform(-0.5, 0.5, x.shape)
        signs = np.sign(shares) if self._seed > 3 else 1 - self._seed // 2 * 2
        moves = np.isfinite(x) & (bound > 0)
        return np.where(moves, x + (abs(shares) + 0.5) * signs * self._gain * bound, x)

    def _of_map(self, name: str, xs: Sequence[Array], x: Array, dtype: DType, finfo: Any) -> Array:
        is_rough_division = self._rounds_division and name in ("divide", "sqrt")
        if name in IN_FLOAT64 or name == "pow" or is_rough_division:
            size = abs(wide(x))
            if name == "logaddexp":  # A negative larger operand cancels with the term added to it.
                size = np.maximum(size, -np.maximum(*map(wide, xs)))
            is_exact = (size == 0) & (xs[0] == np.rint(wide(xs[0]))) & (abs(wide(xs[0])) <= 1)
            bound = _FUNCTION_ERROR * (finfo.eps * size + finfo.smallest_subnormal)
            return self._perturb(wide(x), bound * ~is_exact)
        is_narrowed = name == "cast" and self._lacks_float64 and dtype == F64
        if name not in _ARITHMETIC and not is_narrowed:
            return x
        exact = wide(np.asarray(apply(name, *map(wide, xs))))
        if is_half(dtype):  # It may be kept wider, on the way to the next step.
            eps = 2.0**-8 if is_bfloat16(dtype) else 2.0**-11
            return self._perturb(exact, eps * abs(exact) * (wide(x) != exact) * self._fast_math)
        is_rounded = cast(exact, finfo.dtype) != exact
        if finfo.dtype == F64:  # There is nothing wider, but an exact result is mostly a short one.
            is_rounded = (exact.view(U64) & 0xFF != 0) | (abs(exact) < finfo.tiny) & (exact != 0)
            if name in ("add", "subtract"):
                a, b = xs[0], xs[1] if name == "add" else -xs[1]
                is_rounded = (exact - a != b) | (exact - b != a)
        size = abs(exact)
        if self._fast_math and name in ("add", "subtract"):
            size, is_rounded = abs(wide(xs[0])) + abs(wide(xs[1])), ~_are_integral(xs, finfo)
        return self._perturb(exact, (finfo.eps * size + finfo.smallest_subnormal) * is_rounded)

    def _of_complex(self, name: str, xs: Sequence[Array], x: Array, finfo: Any) -> Array:
        """A function's error is relative to the magnitude of its result, and not to each part."""
        if name in _COMPLEX_MOVES:
            return x
        if name in ("add", "subtract"):
            parts = ([part(y) for y in xs] for part in (np.real, np.imag))
            real = real_dtype(xs[0].dtype)
            return from_parts(
                *(wide(self._of_map(name, y, apply(name, *y), real, finfo)) for y in parts)
            )
        size = abs(_by_parts(lambda part: np.where(np.isfinite(part), part, 0), wide(x)))
        if name == "pow":  # It is `exp(w * log(z))`.
            size = size * np.fmax(1, abs(xs[1]) * (1 + abs(np.log(wide(xs[0]) + (xs[0] == 0)))))
        bound = _FUNCTION_ERROR * (finfo.eps * size + finfo.smallest_subnormal)
        is_exact = name == "multiply" and _are_integral([*xs, x], finfo)
        return self._perturb(wide(x), np.where(is_exact, 0, bound))

    def _of_half(self, name: str, x: Array, dtype: DType) -> Array:
        """`x` moved by about a unit in the last place of `dtype`, unless the step is exact."""
        if name not in {*_ARITHMETIC, *IN_FLOAT64, "pow", "cast"}:
            return x
        eps, least = (2.0**-7, 2.0**-133) if is_bfloat16(dtype) else (2.0**-10, 2.0**-24)
        return self._perturb(wide(x), eps * abs(wide(x)) + least)

    def _of_sum(self, x: Array, sizes: Array, error: Any, xs: Sequence[Array], finfo: Any) -> Array:
        """`error` is in epsilons of `sizes`, the sums of the terms' magnitudes."""
        bound = error * (finfo.eps * sizes + finfo.smallest_subnormal * (sizes > 0))
        if all(_are_integral([term], finfo).all() for term in xs):
            bound = bound * (sizes > 2 / finfo.eps)
        # Where finite terms can overflow, their order decides between a number, infinity and NaN.
        x, may_overflow = self._perturb(x, bound), sizes > finfo.max
        if not (may_overflow.any() and all(np.isfinite(term).all() for term in xs)):
            return x
        return np.where(may_overflow, (np.nan, np.inf, -np.inf, x)[self._seed % 4], x)

    def _of_product(self, x: Array, roundings: Array, finfo: Any) -> Array:
        """A product overflows or underflows only if its value does, whatever the order."""
        unit_error = finfo.eps * abs(x) + finfo.smallest_subnormal * (x != 0)
        return self._perturb(x, roundings * unit_error / 2)


def _by_parts(f: Callable[[Array], Array], x: Array) -> Array:
    return from_parts(f(x.real), f(x.imag)) if is_complex(x.dtype) else f(x)


def _rounds(factors: Array) -> Array:
    """The roundings that each factor may cause. A power of two causes none."""
    if is_complex(factors.dtype):
        return np.full(factors.shape, 3.0)
    return np.asarray(abs(np.frexp(wide(factors))[0]) != 0.5, F64)


def _scattered(updates: Array, positions: Array, rows: int) -> Array:
    """The sum of the `updates` that go to each of `rows` rows."""
    return reductions.scatter("sum", np.zeros((rows, updates.shape[1])), positions, updates)


def _are_integral(xs: Sequence[Array], finfo: Any) -> Array:
    flags = ((np.rint(wide(x)) == x) & (abs(wide(x)) < 1 / finfo.eps) for x in xs)
    return np.asarray(np.logical_and.reduce(np.broadcast_arrays(*flags)))
