"""Reductions, matmul, scans and scatters in NumPy. Float sums are pairwise, in float64.

Float products keep their exponents apart, as integers, so no partial product leaves the range.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import I64, is_float, is_inexact
from gpudsl.interpreters.cpu.scalars import apply, wide

# A longer sum of products is split in halves. Narrower floats leave float64 many bits to spare.
_SERIAL_TERMS, _SERIAL_NARROW_TERMS = 128, 4096
_OPERATIONS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_SCALED = np.dtype([("mantissa", np.float64), ("exponent", I64)])


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """NumPy sums pairwise only along a contiguous axis, so each axis is made one in turn."""
    x = wide(x) + x.dtype.type(0)
    for axis in reversed(axes):
        rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
        x = np.expand_dims(rows.sum(axis=-1, dtype=x.dtype), axis)
    return x


def _split(monoid: str, x: Array) -> Array:
    """A copy of `x` as terms for `_combine`: mantissas and exponents for a float product."""
    if monoid != "prod" or not is_float(x.dtype):
        return wide(x).copy()
    terms = np.empty(x.shape, _SCALED)
    terms["mantissa"], terms["exponent"] = np.frexp(wide(x))
    return terms


def _combine(monoid: str, a: Array, b: Array) -> Any:
    if a.dtype != _SCALED:
        return apply(_OPERATIONS[monoid], a, b)
    terms = _split(monoid, a["mantissa"] * b["mantissa"])
    terms["exponent"] += a["exponent"] + b["exponent"]
    return terms


def _joined(terms: Array) -> Array:
    """Undoes `_split`."""
    if terms.dtype != _SCALED:
        return terms
    exponents = terms["exponent"].clip(-(2**30), 2**30).astype(np.intc)
    return np.asarray(np.ldexp(terms["mantissa"], exponents))


def _prod(x: Array, axes: tuple[int, ...]) -> Any:
    if not (is_float(x.dtype) and x.size):
        return wide(x).prod(axes, wide(x).dtype, keepdims=True)
    terms = _split("prod", x)
    for axis in axes:
        terms = np.moveaxis(terms, axis, 0)
        while half := len(terms) // 2:
            terms[:half] = _combine("prod", terms[:half], terms[-half:])
            terms = terms[:-half]
        terms = np.moveaxis(terms, 0, axis)
    return _joined(terms)


def _min(x: Array, axes: tuple[int, ...]) -> Any:
    least = x.min(axes, keepdims=True)
    if not is_float(x.dtype):
        return least
    return np.where(least == 0, np.where(np.signbit(x).any(axes, keepdims=True), -0.0, 0.0), least)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with floats as float64, and a long sum of those split pairwise."""
    half, most = a.shape[-1] // 2, _SERIAL_TERMS if a.real.itemsize == 8 else _SERIAL_NARROW_TERMS
    if a.shape[-1] <= most or not is_inexact(a.dtype):
        return wide(a) @ wide(b) + 0  # type: ignore[no-any-return]
    return matmul(a[..., :half], b[..., :half, :]) + matmul(a[..., half:], b[..., half:, :])


REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "sum": _sum,
    "prod": _prod,
    "min": _min,
    "max": lambda x, axes: -_min(-x, axes) if is_float(x.dtype) else x.max(axes, keepdims=True),
    "argmin": lambda x, axes: x.argmin(axes[0], keepdims=True),
    "argmax": lambda x, axes: x.argmax(axes[0], keepdims=True),
}


def scan(monoid: str, x: Array, axis: int) -> Array:
    """An inclusive Hillis-Steele scan: each round doubles the distance that has been combined."""
    x, distance = _split(monoid, np.moveaxis(x, axis, 0)), 1
    while distance < len(x):
        x[distance:] = _combine(monoid, x[:-distance], x[distance:])
        distance *= 2
    return np.moveaxis(_joined(x), 0, axis)


def scatter(combine: str, x: Array, positions: Array, updates: Array) -> Array:
    """Sorts the updates by row, combines those of a row by a segmented scan, and applies them."""
    order = np.argsort(positions, kind="stable")
    order = order[(positions[order] >= 0) & (positions[order] < len(x))]
    rows, firsts, counts = np.unique(positions[order], return_index=True, return_counts=True)
    if combine == "set":
        result = x.copy()
        result[rows] = updates[order[firsts + counts - 1]]
        return result
    result, terms, distance = wide(x).copy(), _split(combine, updates[order]), 1
    rank_in_row = np.arange(len(order)) - np.repeat(firsts, counts)
    while len(later := np.flatnonzero(rank_in_row >= distance)):
        terms[later] = _combine(combine, terms[later - distance], terms[later])
        distance *= 2
    totals = _combine(combine, _split(combine, result[rows]), terms[firsts + counts - 1])
    result[rows] = _joined(totals)
    return result
