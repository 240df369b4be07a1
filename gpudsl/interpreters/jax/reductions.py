"""Reductions, matrix products, scans, sorts and scatters, in JAX."""

import functools
import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax, tree
from jax import numpy as jnp

from gpudsl.base.dtypes import I32, I64, DType, is_float
from gpudsl.interpreters.jax import products
from gpudsl.interpreters.jax.bits import barrier, from_ordered, signed_bits, sort_key, to_ordered
from gpudsl.interpreters.jax.derivatives import differentiated_as, faster_to_differentiate_as

_SERIAL_TERMS = 256  # The most products that XLA is trusted to add up one after another.
# Up to this many blocks are separate products. On a CPU, one batched product took twice as long.
_MOST_UNROLLED_BLOCKS = 16
_SCATTERS: dict[str, Any] = {"set": lax.scatter, "sum": lax.scatter_add, "prod": lax.scatter_mul}
_SCATTERS |= {"min": lax.scatter_min, "max": lax.scatter_max}


def index_type(length: int) -> DType:
    """For positions up to `length`. Outside its x64 mode, JAX cannot transform int64 indexing."""
    return I32 if length < np.iinfo(I32).max else I64


def take(x: Array, positions: Array, axis: int) -> Array:
    """`x` at `positions` of `axis`. One that is out of range stands for the nearer end."""
    inside = jnp.clip(positions, 0, x.shape[axis] - 1).astype(index_type(x.shape[axis]))
    return jnp.take(x, inside, axis, mode="clip")


def reduce(monoid: str, x: Array, axes: tuple[int, ...]) -> Array:
    """`x` reduced over `axes`, which are dropped. XLA adds long axes up as a tree."""
    if monoid == "prod" and is_float(x.dtype) and x.size:
        return products.reduce(x, axes)
    if monoid in ("sum", "prod"):
        return (lax.reduce_sum if monoid == "sum" else lax.reduce_prod)(x, axes)
    if monoid in ("argmin", "argmax"):
        # JAX's own `argmax` cannot lower 64-bit keys outside its x64 mode.
        keys, length = sort_key(x, monoid[3:]), x.shape[axes[0]]
        is_best = keys == getattr(keys, monoid[3:])(axes, keepdims=True)
        indices = lax.broadcasted_iota(index_type(length), x.shape, axes[0])
        return jnp.where(is_best, indices, length).min(axes).astype(I64)
    plain = partial(lax.reduce_min if monoid == "min" else lax.reduce_max, axes=axes)
    return from_ordered(plain(to_ordered(x, monoid)), x.dtype)


def matmul(a: Array, b: Array, block: int = _SERIAL_TERMS) -> Array:
    """`a @ b` in full precision.

    A long sum is cut into blocks of at least `block` terms, and of a size at which their results
    are no larger than an operand.
    """
    product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    size = max(block, min(rows, columns))
    count = inner // size

    @faster_to_differentiate_as(product)
    def in_blocks(a: Array, b: Array) -> Array:
        if count <= _MOST_UNROLLED_BLOCKS:
            blocks = (slice(start, start + size) for start in range(0, inner, size))
            return _total(product(a[..., block], b[..., block, :]) for block in blocks)
        end = count * size
        left = jnp.swapaxes(a[..., :end].reshape(*batch, rows, count, size), -2, -3)
        total = product(left, b[..., :end, :].reshape(*batch, count, size, columns)).sum(-3)
        return total if end == inner else total + product(a[..., end:], b[..., end:, :])

    return in_blocks(a, b) if count > 1 and is_float(a.dtype) else product(a, b)


def short_sum(x: Array) -> Array:
    """The sum over the last axis, which is kept, as additions that XLA can fuse with others."""

    @faster_to_differentiate_as(partial(jnp.sum, axis=-1, keepdims=True))
    def unrolled(x: Array) -> Array:
        start = barrier(jnp.zeros((), x.dtype))  # A sum starts from +0, which XLA would drop.
        return _total([start, *(x[..., k : k + 1] for k in range(x.shape[-1]))])

    return unrolled(x)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def scan(monoid: str, x: Array, axis: int) -> Array:
    """The inclusive scan of `x` along `axis`."""
    plain: Any = partial(getattr(lax, f"cum{monoid}"), axis=axis)
    if monoid in ("sum", "prod") and not is_float(x.dtype):
        return plain(x)  # type: ignore[no-any-return]

    if monoid == "prod":
        return products.scan(x, axis)
    if monoid != "sum":
        return from_ordered(plain(to_ordered(x, monoid)), x.dtype)

    @differentiated_as(plain)
    def exact(x: Array) -> Array:
        bits = signed_bits(x)  # XLA starts from +0, which a run of -0 would not survive.
        return jnp.where(lax.cummax(bits, axis) == np.iinfo(bits.dtype).min, x, plain(x))

    return exact(x)


def argsort(x: Array) -> Array:
    """The positions that sort the last axis."""
    indices = lax.broadcasted_iota(index_type(x.shape[-1]), x.shape, x.ndim - 1)
    return lax.sort((sort_key(x, "max"), indices), num_keys=1, is_stable=True)[1].astype(I64)


def scatter(combine: str, x: Array, positions: Array, updates: Array) -> Array:
    """The rows of `updates` combined into the matrix `x`, the same way on every run."""
    if not updates.size:
        return x
    inside = (positions >= 0) & (positions < len(x))
    rows = jnp.where(inside, positions, len(x)).astype(index_type(len(x)))
    if combine == "set":
        return _by_row("set", x, _last_only(rows, len(x)), updates, unique=True)
    plain = partial(_by_row, combine)
    if combine in ("min", "max"):
        ordered = plain(to_ordered(x, combine), rows, to_ordered(updates, combine))
        return from_ordered(ordered, x.dtype)
    if not is_float(x.dtype) or len(rows) == 1:
        return plain(x, rows, updates, unique=len(rows) == 1)
    if combine == "sum":
        return faster_to_differentiate_as(plain)(_tree_scatter)(x, rows, updates)
    return _scaled_scatter(x, rows, updates)


def _by_row(combine: str, x: Array, rows: Array, updates: Array, unique: bool = False) -> Array:
    update = _SCATTERS[combine]
    axes = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    result: Array = update(x, rows[:, None], updates, axes, unique_indices=unique, mode="drop")
    return result


def _last_only(rows: Array, length: int) -> Array:
    """`rows`, with all but the last of equal ones moved out of range."""
    if len(rows) == 1:
        return rows
    indices = lax.iota(index_type(len(rows)), len(rows))[:, None]
    last = _by_row("max", jnp.zeros((length, 1), indices.dtype), rows, indices)
    return jnp.where((take(last, rows, 0) == indices)[:, 0], rows, length)


def _tree_scatter(x: Array, rows: Array, updates: Array) -> Array:
    """XLA would add a row's updates serially, or in any order. This uses a segmented scan."""
    rows, totals = _segment_totals(lax.add, rows, updates, len(x))
    return _by_row("sum", x, rows, totals, unique=True)


def _scaled_scatter(x: Array, rows: Array, updates: Array) -> Array:
    """Like `_tree_scatter` for a product, of which no part can overflow or underflow."""
    rows, totals = _segment_totals(products.multiply, rows, products.split(updates), len(x))
    results = products.joined(products.multiply(products.split(take(x, rows, 0)), totals))
    return _by_row("set", x, rows, results, unique=True)


def _segment_totals(combine: Any, rows: Array, terms: Any, length: int) -> tuple[Array, Any]:
    """Sorted `rows` with their running totals. All but the last of equal rows become `length`."""
    indices = lax.iota(index_type(len(rows)), len(rows))
    rows, order = lax.sort((rows, indices), num_keys=1, is_stable=True)

    def look_back(terms: Any, distance: Array) -> tuple[Any, None]:
        before = indices - distance
        joins = (before >= 0) & (take(rows, before, 0) == rows)
        both = combine(terms, tree.map(lambda x: take(x, before, 0), terms))
        return tree.map(partial(jnp.where, joins[:, None]), both, terms), None

    distances = 1 << np.arange((len(rows) - 1).bit_length(), dtype=indices.dtype)
    totals, _ = lax.scan(look_back, tree.map(lambda x: take(x, order, 0), terms), distances)
    is_last = (take(rows, indices + 1, 0) != rows) | (indices == len(rows) - 1)
    return jnp.where(is_last, rows, length), totals
