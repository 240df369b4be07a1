"""Reductions, matmul, scans and scatters in NumPy. Float sums are pairwise, in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import is_float
from gpudsl.interpreters.cpu.scalars import apply, wide

_SERIAL_TERMS = 128  # A longer sum of products is split in halves.
_OPERATIONS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """NumPy sums pairwise only along a contiguous axis, so each axis is made one in turn."""
    x = wide(x) + x.dtype.type(0)
    for axis in reversed(axes):
        rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
        x = np.expand_dims(rows.sum(axis=-1, dtype=x.dtype), axis)
    return x


def _min(x: Array, axes: tuple[int, ...]) -> Any:
    least = x.min(axes, keepdims=True)
    if not is_float(x.dtype):
        return least
    return np.where(least == 0, np.where(np.signbit(x).any(axes, keepdims=True), -0.0, 0.0), least)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with a long float sum split pairwise."""
    half = a.shape[-1] // 2
    if a.shape[-1] <= _SERIAL_TERMS or not is_float(a.dtype):
        return a @ b + 0  # type: ignore[no-any-return]
    return matmul(a[..., :half], b[..., :half, :]) + matmul(a[..., half:], b[..., half:, :])


REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "sum": _sum,
    "prod": lambda x, axes: wide(x).prod(axes, wide(x).dtype, keepdims=True),
    "min": _min,
    "max": lambda x, axes: -_min(-x, axes) if is_float(x.dtype) else x.max(axes, keepdims=True),
    "argmin": lambda x, axes: x.argmin(axes[0], keepdims=True),
    "argmax": lambda x, axes: x.argmax(axes[0], keepdims=True),
}


def scan(monoid: str, x: Array, axis: int) -> Array:
    """An inclusive Hillis-Steele scan: each round doubles the distance that has been combined."""
    x, distance = np.moveaxis(wide(x), axis, 0).copy(), 1
    while distance < len(x):
        x[distance:] = apply(_OPERATIONS[monoid], x[:-distance], x[distance:])
        distance *= 2
    return np.moveaxis(x, 0, axis)


def scatter(combine: str, x: Array, positions: Array, updates: Array) -> Array:
    """Sorts the updates by row, combines those of a row by a segmented scan, and applies them."""
    order = np.argsort(positions, kind="stable")
    order = order[(positions[order] >= 0) & (positions[order] < len(x))]
    rows, firsts, counts = np.unique(positions[order], return_index=True, return_counts=True)
    if combine == "set":
        result = x.copy()
        result[rows] = updates[order[firsts + counts - 1]]
        return result
    result, terms, distance = wide(x).copy(), wide(updates[order]), 1
    rank_in_row = np.arange(len(order)) - np.repeat(firsts, counts)
    while len(later := np.flatnonzero(rank_in_row >= distance)):
        terms[later] = apply(_OPERATIONS[combine], terms[later - distance], terms[later])
        distance *= 2
    result[rows] = apply(_OPERATIONS[combine], result[rows], terms[firsts + counts - 1])
    return result
