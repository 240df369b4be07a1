"""Reductions, matrix products, scans, sorts and scatters, in JAX."""

from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import I32, I64, DType, is_float
from gpudsl.interpreters.jax.bits import ranked, signed_bits, sort_key, unranked
from gpudsl.interpreters.jax.derivatives import differentiated_as

_SERIAL_TERMS = 256  # The most products that XLA is trusted to add up one after another.


def index_type(length: int) -> DType:
    """For positions up to `length`. Outside its x64 mode, JAX cannot transform int64 indexing."""
    return I32 if length < np.iinfo(I32).max else I64


def take(x: Array, positions: Array, axis: int) -> Array:
    """`x` at `positions` of `axis`. One that is out of range stands for the nearer end."""
    inside = jnp.clip(positions, 0, x.shape[axis] - 1).astype(index_type(x.shape[axis]))
    return jnp.take(x, inside, axis, mode="clip")


def reduce(monoid: str, x: Array, axes: tuple[int, ...]) -> Array:
    """`x` folded over `axes`, which are dropped. XLA adds long axes up as a tree."""
    if monoid in ("sum", "prod"):
        return (lax.reduce_sum if monoid == "sum" else lax.reduce_prod)(x, axes)
    if monoid in ("argmin", "argmax"):
        # JAX's own `argmax` cannot lower 64-bit keys outside its x64 mode.
        keys, length = sort_key(x, monoid[3:]), x.shape[axes[0]]
        is_best = keys == getattr(keys, monoid[3:])(axes, keepdims=True)
        places = lax.broadcasted_iota(index_type(length), x.shape, axes[0])
        return jnp.where(is_best, places, length).min(axes).astype(I64)
    plain = partial(lax.reduce_min if monoid == "min" else lax.reduce_max, axes=axes)
    return differentiated_as(plain)(lambda x: unranked(plain(ranked(x, monoid)), x.dtype))(x)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision.

    A long sum is cut into blocks, of a size at which their results are no larger than an operand.
    """
    product = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    size = max(_SERIAL_TERMS, min(rows, columns))
    count = inner // size
    if count < 2 or not is_float(a.dtype):
        return product(a, b)
    end = count * size
    left = jnp.swapaxes(a[..., :end].reshape(*batch, rows, count, size), -2, -3)
    total = product(left, b[..., :end, :].reshape(*batch, count, size, columns)).sum(-3)
    return total if end == inner else total + product(a[..., end:], b[..., end:, :])


def scan(monoid: str, x: Array, axis: int) -> Array:
    """The running `monoid` along `axis`."""
    plain: Any = partial(getattr(lax, f"cum{monoid}"), axis=axis)
    if monoid == "prod" or (monoid == "sum" and not is_float(x.dtype)):
        return plain(x)  # type: ignore[no-any-return]

    @differentiated_as(plain)
    def exact(x: Array) -> Array:
        if monoid != "sum":
            return unranked(plain(ranked(x, monoid)), x.dtype)
        bits = signed_bits(x)  # XLA starts from +0, which a run of -0 would not survive.
        return jnp.where(lax.cummax(bits, axis) == np.iinfo(bits.dtype).min, x, plain(x))

    return exact(x)


def argsort(x: Array) -> Array:
    """The positions that sort the last axis."""
    places = lax.broadcasted_iota(index_type(x.shape[-1]), x.shape, x.ndim - 1)
    return lax.sort((sort_key(x, "max"), places), num_keys=1, is_stable=True)[1].astype(I64)


def scatter(combine: str, x: Array, positions: Array, updates: Array) -> Array:
    """The rows of `updates` combined into the matrix `x`, the same way on every run."""
    if not updates.size:
        return x
    inside = (positions >= 0) & (positions < len(x))
    rows = jnp.where(inside, positions, len(x)).astype(index_type(len(x)))
    if combine == "set":
        return _combined("set", x, _last_only(rows, len(x)), updates, unique=True)
    plain = partial(_combined, combine)

    def on_ranks(x: Array, rows: Array, updates: Array) -> Array:
        return unranked(plain(ranked(x, combine), rows, ranked(updates, combine)), x.dtype)

    if combine in ("min", "max"):
        return differentiated_as(plain)(on_ranks)(x, rows, updates)
    if not is_float(x.dtype) or len(rows) == 1:
        return plain(x, rows, updates, unique=len(rows) == 1)
    folded = partial(_fold_rows, combine)
    return (differentiated_as(plain)(folded) if combine == "sum" else folded)(x, rows, updates)


def _combined(combine: str, x: Array, rows: Array, updates: Array, unique: bool = False) -> Array:
    update: Any = {"set": lax.scatter, "sum": lax.scatter_add, "prod": lax.scatter_mul}.get(
        combine, lax.scatter_min if combine == "min" else lax.scatter_max
    )
    by_row = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    result: Array = update(x, rows[:, None], updates, by_row, unique_indices=unique, mode="drop")
    return result


def _last_only(rows: Array, length: int) -> Array:
    """`rows`, with each one that comes again later moved out of range."""
    if len(rows) == 1:
        return rows
    turns = lax.iota(index_type(len(rows)), len(rows))[:, None]
    last = _combined("max", jnp.zeros((length, 1), turns.dtype), rows, turns)
    return jnp.where((take(last, rows, 0) == turns)[:, 0], rows, length)


def _fold_rows(combine: str, x: Array, rows: Array, updates: Array) -> Array:
    """XLA would fold the updates of a row serially, or in any order. Here they form a tree."""
    turns = lax.iota(index_type(len(rows)), len(rows))
    rows, order = lax.sort((rows, turns), num_keys=1, is_stable=True)

    def look_back(terms: Array, reach: Array) -> tuple[Array, None]:
        before = turns - reach
        joins = (before >= 0) & (take(rows, before, 0) == rows)
        other = jnp.where(joins[:, None], take(terms, before, 0), -0.0 if combine == "sum" else 1)
        return terms + other if combine == "sum" else terms * other, None

    reaches = 1 << np.arange((len(rows) - 1).bit_length(), dtype=turns.dtype)
    terms, _ = lax.scan(look_back, take(updates, order, 0), reaches)
    is_last = (take(rows, turns + 1, 0) != rows) | (turns == len(rows) - 1)
    return _combined(combine, x, jnp.where(is_last, rows, len(x)), terms, unique=True)
