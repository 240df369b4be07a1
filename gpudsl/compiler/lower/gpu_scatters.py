"""Lowers a `Scatter` for a GPU, so that no result depends on the order of its threads.

    integers, and minima and maxima   ->  atomics, which commute exactly
    `set`                             ->  the atomic maximum of the updates' numbers, and a gather
    a few updates                     ->  a comparison of all pairs of positions, and a reduction
    any other                         ->  a sort by position, and a segmented scan

The last two leave one update for each position, and store those. A `Scatter` that remains is done
with atomics. Throughout, `x` may have a narrower dtype than the updates.
"""

import numpy as np

from gpudsl.base.dtypes import I32, I64, U32, U64, DType, is_float, is_integer
from gpudsl.compiler.hardware import TINY, Limits
from gpudsl.compiler.lower.ops import UniqueScatter
from gpudsl.compiler.lower.scans import block_scan, identity, totals
from gpudsl.compiler.lower.segments import by_position, is_boundary, is_sparse
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Combine, Scatter


def scatter(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    """The matrix `x` after `op`. No step passes over all of it for the sake of a few updates."""
    (rows, width), (count,), combine = x.shape, positions.shape, op.combine
    has_atomics, is_dense = limits.gpu and limits.gpu.atomics, not is_sparse(rows, count)
    pairs = (rows if is_dense else count) * count * (1 if combine == "set" else width)
    # A few are compared in about the time of a launch.
    is_few = pairs <= limits.rows * limits.serial_work or count <= TINY
    if count == 1:
        return [_stored(combine, x, positions, updates)]
    if has_atomics and x.dtype == updates.dtype and _is_atomic(combine, x.dtype):
        return [node.scatter(combine, x, positions, updates)]
    if not (op.ascending and combine == "set"):  # That needs only to compare neighbours.
        if is_few and is_dense:
            last, merged = _by_comparing(combine, node.iota(rows), positions, updates)
            return [_replaced(combine, x, last, merged)]
        if is_few:
            last, merged = _by_comparing(combine, positions, positions, updates)
            is_last = apply("equal", last, node.iota(count))
            merged = updates if combine == "set" else merged
            return [_stored(combine, x, apply("where", is_last, positions, -1), merged)]
        if has_atomics and is_dense and (found := _by_atomics(combine, x, positions, updates)):
            return [found]
    if not op.ascending:
        positions, updates = by_position(positions, updates, rows, limits)
    if combine != "set":
        updates = block_scan(combine, 0, limits, updates, heads(positions, width))
    return [store_last(combine, x, positions, updates)]


def store_last(combine: Combine, x: Node, positions: Node, updates: Node) -> Node:
    """`x` with only the last update of each of these sorted positions."""
    kept = apply("where", is_boundary(positions, 1), node.cast(positions, I64), -1)
    return _stored(combine, x, kept, updates)


def compact(x: Node, positions: Node, updates: Node, flags: Node) -> list[Node]:
    """A `set` at the exclusive prefix sum of `flags`, which show where each position ends."""
    is_end = apply("equal", node.iota(positions.shape[0]), positions.shape[0] - 1)
    is_last = apply("bitwise_or", apply("not_equal", flags, 0), is_end)
    return [_stored("set", x, apply("where", is_last, positions, -1), updates)]


def heads(positions: Node, width: int) -> Node:
    """For each element of the updates at these sorted positions, whether it starts a segment."""
    return node.broadcast(_column(is_boundary(positions, -1)), (*positions.shape, width))


def _column(x: Node) -> Node:
    return node.reshape(x, (*x.shape, 1))


def _is_atomic(combine: Combine, dtype: DType) -> bool:
    sizes = {"sum": (4, 8), "min": (4,), "max": (4,)}.get(combine, ())
    return is_integer(dtype) and dtype.itemsize in sizes


def _stored(combine: Combine, x: Node, positions: Node, updates: Node) -> Node:
    return Node(UniqueScatter(combine), (x, positions, updates), x.shape, x.dtype)


def _replaced(combine: Combine, x: Node, last: Node, merged: Node) -> Node:
    """`x`, combined with `merged` in the rows whose `last` update is not -1."""
    if combine != "set":
        merged = apply(OPERATION_OF[combine], node.cast(x, merged.dtype), merged)
    return apply("where", _column(apply("less_equal", 0, last)), node.cast(merged, x.dtype), x)


def _by_comparing(
    combine: Combine, wanted: Node, positions: Node, updates: Node
) -> tuple[Node, Node]:
    """For each `wanted` position, the number of its last update or -1, and all of them merged."""
    matches = apply("equal", _column(wanted), positions)
    numbers = apply("where", matches, node.iota(positions.shape[0]), -1)
    last = node.reshape(node.reduce("max", numbers, (1,)), wanted.shape)
    if combine == "set":
        return last, node.gather(updates, last, 0)
    terms = apply("where", _column(matches), updates, identity(combine, updates.dtype))
    return last, node.reshape(totals(combine, terms, 1), (*wanted.shape, updates.shape[1]))


def _by_atomics(combine: Combine, x: Node, positions: Node, updates: Node) -> Node | None:
    """By way of a matrix of a dtype that has atomics, if the result does not depend on rounding."""
    (count,), dtype = positions.shape, updates.dtype
    if combine == "set":
        if count > np.iinfo(I32).max:
            return None
        numbers = _column(node.cast(node.iota(count), I32))
        none = node.broadcast(node.constant(np.int32(-1)), (x.shape[0], 1))
        last = node.cast(
            node.reshape(node.scatter("max", none, positions, numbers), x.shape[:1]), I64
        )
        return _replaced(combine, x, last, node.gather(updates, last, 0))
    if combine == "prod" or (combine == "sum" and is_float(dtype)):
        return None
    wide = I32 if dtype.itemsize < I32.itemsize else dtype
    base, updates = node.cast(x, wide), node.cast(updates, wide)
    if _is_atomic(combine, wide):
        return node.cast(node.scatter(combine, base, positions, updates), x.dtype)
    keys = _extreme_keys(combine, _keys(combine, base), positions, _keys(combine, updates))
    result = node.cast(_from_keys(keys, wide), x.dtype)
    return apply("where", apply("not_equal", x, x), x, result) if is_float(dtype) else result


def _keys(combine: Combine, x: Node) -> Node:
    """Unsigned integers in the order of `x`, in which -0 is below +0 and a NaN wins."""
    unsigned, sign = U64 if x.dtype.itemsize == 8 else U32, 1 << 8 * x.dtype.itemsize - 1
    if not is_float(x.dtype):
        return apply("bitwise_xor", node.cast(x, unsigned), sign * (x.dtype.kind == "i"))
    bits = node.bitcast(x, unsigned)
    is_negative = apply("less_equal", sign, bits)
    keys = apply("where", is_negative, apply("bitwise_invert", bits), apply("add", bits, sign))
    return apply("where", apply("not_equal", x, x), (2 * sign - 1) * (combine == "max"), keys)


def _from_keys(keys: Node, dtype: DType) -> Node:
    sign = 1 << 8 * dtype.itemsize - 1
    if not is_float(dtype):
        return node.cast(apply("bitwise_xor", keys, sign * (dtype.kind == "i")), dtype)
    negative, positive = apply("bitwise_invert", keys), apply("subtract", keys, sign)
    return node.bitcast(apply("where", apply("less", keys, sign), negative, positive), dtype)


def _extreme_keys(combine: Combine, x: Node, positions: Node, updates: Node) -> Node:
    """Atomics compare 32 bits. So the high words go first, and then the low ones that tie there."""
    if x.dtype == U32:
        return node.scatter(combine, x, positions, updates)

    def high(keys: Node) -> Node:
        return node.cast(apply("bitwise_right_shift", keys, 32), U32)

    def low(keys: Node, best: Node) -> Node:
        ties = apply("equal", high(keys), best)
        return apply("where", ties, node.cast(keys, U32), identity(combine, U32))

    best = node.scatter(combine, high(x), positions, high(updates))
    rest = low(updates, node.gather(best, positions, 0))
    rest = node.scatter(combine, low(x, best), positions, rest)
    upper = apply("bitwise_left_shift", node.cast(best, U64), 32)
    return apply("bitwise_or", upper, node.cast(rest, U64))
