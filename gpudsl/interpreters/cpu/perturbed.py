"""The oracle, with each step moved at random by about as much as its rounding may move it.

Each step's bound is worked out in float64 from its own operands. Running the rest of the program
then carries the error forward, through branches, ties and loops, as no formula could. A step that
is exact is left alone, so whole numbers and data that only moves have no error at all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F32, F64, U64, DType, is_bfloat16, is_float, is_half
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Operation
from gpudsl.interpreters.cpu import CPU, folds
from gpudsl.interpreters.cpu.scalars import IN_FLOAT64, Manner, apply, wide
from gpudsl.runtime.interpreter import Deviation, Interpreter

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "sqrt"}
# In units of the type's epsilon: for a function's value, and for a sum's terms' sizes added up.
_FUNCTION_ERROR, _SUM_ERROR = 2, 6
_FLUSHING = {Deviation.FLUSHES_SUBNORMALS: 4, Deviation.FLUSHES_FLOAT64_SUBNORMALS: 8}


class Perturbed(CPU):
    """One of the answers that the semantics, and what `targets` declare, allow."""

    def __init__(self, seed: int, targets: Sequence[Interpreter]) -> None:
        super().__init__()
        self._random, self._seed = np.random.default_rng(seed), seed
        deviations = {x for each in targets for x in each.deviations()}
        self._flushed = {size for x, size in _FLUSHING.items() if x in deviations and seed % 2}
        self._rounds_division = Deviation.ROUNDS_DIVISION in deviations
        self._is_loose = any(getattr(each, "fast_math", False) for each in targets)
        self._is_narrow = any(F64 not in each.dtypes() for each in targets)

    def _manner(self) -> Manner:
        return Manner(False, self._adjust)

    def _adjust(self, op: Operation, xs: Sequence[Array], x: Array, dtype: DType) -> Array:
        if not is_float(dtype) or not x.size or isinstance(op, p.View):
            return x
        form = np.finfo(F32 if is_half(dtype) or self._is_narrow else dtype)
        match op:
            case p.Map(name):
                x = self._of_map(name, xs, x, dtype, form)
            case p.Reduce("sum", axes):
                count = xs[0].size // x.size
                x = self._of_sum(x, abs(wide(xs[0])).sum(axes, keepdims=True), count, xs, form)
            case p.Scan("sum", axis):
                x = self._of_sum(x, abs(wide(xs[0])).cumsum(axis), x.shape[axis], xs, form)
            case p.Call("matmul"):
                x = self._of_sum(
                    x, abs(wide(xs[0])) @ abs(wide(xs[1])), xs[0].shape[-1] + 1, xs, form
                )
            case p.Scatter("sum"):
                sizes = folds.scatter("sum", abs(xs[0]), xs[1], abs(xs[2]))
                x = self._of_sum(
                    x, sizes * (sizes != abs(wide(xs[0]))), len(xs[1]) + 1, xs[::2], form
                )
            case p.Reduce("prod", axes):
                x = self._of_product(x, xs[0], lambda each: each.sum(axes, keepdims=True), form)
            case p.Scan("prod", axis):
                x = self._of_product(x, xs[0], lambda each: each.cumsum(axis), form)
            case p.Scatter("prod"):
                blank = np.zeros(x.shape)
                x = self._of_product(
                    x, xs[2], lambda a: folds.scatter("sum", blank, xs[1], a), form
                )
        if form.dtype.itemsize in self._flushed:
            x = np.where(abs(wide(x)) < form.tiny, np.copysign(0, wide(x)), wide(x))
        return x

    def _moved(self, x: Array, bound: Array) -> Array:
        """By half of `bound` or more. The first runs move all elements the same way."""
        shares = self._random.uniform(-0.5, 0.5, x.shape)
        signs = np.sign(shares) if self._seed > 3 else 1 - self._seed // 2 * 2
        moves = np.isfinite(x) & (bound > 0)
        return np.where(moves, x + (abs(shares) + 0.5) * signs * bound, x)

    def _of_map(self, name: str, xs: Sequence[Array], x: Array, dtype: DType, form: Any) -> Array:
        if (
            name in IN_FLOAT64
            or name == "pow"
            or (self._rounds_division and name in ("divide", "sqrt"))
        ):
            is_whole = (x == 0) & (xs[0] == np.rint(wide(xs[0]))) & (abs(wide(xs[0])) <= 1)
            bound = _FUNCTION_ERROR * (form.eps * abs(wide(x)) + form.smallest_subnormal)
            return self._moved(wide(x), bound * ~is_whole)
        if name not in _ARITHMETIC and not (name == "cast" and self._is_narrow and dtype == F64):
            return x
        exact = wide(np.asarray(apply(name, *map(wide, xs))))
        if is_half(dtype):  # It may be kept wider, on the way to the next step.
            eps = 2.0**-8 if is_bfloat16(dtype) else 2.0**-11
            return self._moved(exact, eps * abs(exact) * (wide(x) != exact) * self._is_loose)
        is_rounded = cast(exact, form.dtype) != exact
        if form.dtype == F64:  # There is nothing wider, but an exact result is mostly a short one.
            is_rounded = (exact.view(U64) & 0xFF != 0) | (abs(exact) < form.tiny) & (exact != 0)
            if name in ("add", "subtract"):
                a, b = xs[0], xs[1] if name == "add" else -xs[1]
                is_rounded = (exact - a != b) | (exact - b != a)
        size = abs(exact)
        if self._is_loose and name in ("add", "subtract"):
            size, is_rounded = abs(wide(xs[0])) + abs(wide(xs[1])), ~_are_whole(xs, form)
        return self._moved(exact, (form.eps * size + form.smallest_subnormal) * is_rounded)

    def _of_sum(self, x: Array, sizes: Array, count: int, xs: Sequence[Array], form: Any) -> Array:
        bound = min(_SUM_ERROR, count - 1) * (
            form.eps * sizes + form.smallest_subnormal * (sizes > 0)
        )
        if all(_are_whole([each], form).all() for each in xs):
            bound = bound * (sizes > 2 / form.eps)
        # Where finite terms can overflow, their order decides between a number, infinity and NaN.
        is_wild = (sizes > form.max) & all(np.isfinite(each).all() for each in xs)
        return self._wild(self._moved(x, bound), is_wild)

    def _of_product(self, x: Array, terms: Array, total: Any, form: Any) -> Array:
        terms = wide(terms)
        logs = np.nan_to_num(np.log(abs(terms)), posinf=0, neginf=0)
        rounded = total((abs(np.frexp(terms)[0]) != 0.5) * 1.0)  # Powers of two multiply exactly.
        is_wild = np.maximum(total(logs.clip(0)), -total(logs.clip(None, 0))) > -np.log(form.tiny)
        return self._wild(self._moved(x, form.eps * rounded * abs(x) / 2), is_wild)

    def _wild(self, x: Array, where: Array) -> Array:
        return np.where(where, (np.nan, np.inf, -np.inf, x)[self._seed % 4], x)


def _are_whole(xs: Sequence[Array], form: Any) -> Array:
    each = ((np.rint(wide(x)) == x) & (abs(wide(x)) < 1 / form.eps) for x in xs)
    return np.asarray(np.logical_and.reduce(np.broadcast_arrays(*each)))
