"""The derivatives of reductions, scans and scatters by a product, a minimum or a maximum.

None divides by a factor, so each holds at zeros, and to any order. Ties share equally.
"""

import math
from functools import partial

from gpudsl.base.dtypes import BOOL
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Combine, Monoid
from gpudsl.tensor.axes import flip_axis
from gpudsl.transforms.autodiff.slopes import total
from gpudsl.transforms.facts import last_equal
from gpudsl.transforms.ops.markers import zeros_like
from gpudsl.transforms.ops.products import times
from gpudsl.transforms.ops.recurrences import recurrence, shifted


def reduction_tangent(monoid: Monoid, axes: tuple[int, ...], x: Node, t: Node) -> Node:
    """The tangent of `x` reduced over `axes`."""
    sums = partial(node.reduce, "sum", axes=axes)
    if monoid == "sum" or 0 in x.shape:
        return sums(t)
    if monoid == "prod":
        return sums(times(t, _other_factors(x, axes)))
    # The extreme is taken of this very `x`, which a loop may have computed again in other bits.
    return _shared(partial(_tied, sums, _is_extreme(x, node.reduce(monoid, x, axes))), t)


def scan_tangent(monoid: Monoid, axis: int, x: Node, y: Node, t: Node) -> Node:
    """The tangent of `y`, the scan of `x` along `axis`."""
    if monoid == "sum":
        return node.scan("sum", t, axis)
    if monoid == "prod":
        return recurrence(x, times(t, shifted(y, axis, 1)), axis)
    y = node.scan(monoid, x, axis)
    goes_on = node.cast(_is_extreme(shifted(y, axis, 0), y), x.dtype)
    return _shared(partial(_tied, partial(recurrence, goes_on, axis=axis), _is_extreme(x, y)), t)


def scatter_tangent(
    combine: Combine, x: Node, positions: Node, updates: Node, dx: Node | None, du: Node | None
) -> Node | None:
    """The tangent of `x` with `updates` multiplied into it, or their minimum or maximum taken."""
    if 0 in (*x.shape, *updates.shape):
        return dx
    (count,) = positions.shape
    if count * count <= x.shape[0] > count:  # A few updates cost only their own rows.
        places, rows = last_equal(positions, x.shape[0]), node.gather(x, positions, 0)
        own = scatter_tangent(
            combine, rows, places, updates, dx and node.gather(dx, positions, 0), du
        )
        return own and node.scatter(
            "set", dx or zeros_like(x), positions, node.gather(own, places, 0)
        )
    if combine == "prod":
        factors = node.scatter("prod", node.full(1, x.shape, x.dtype), positions, updates)
        terms = du and times(du, _other_updates(positions, updates))
        sums = terms and node.scatter("sum", zeros_like(x), positions, terms)
        return total([dx and times(dx, factors), sums and times(sums, x)])
    y = node.scatter(combine, x, positions, updates)
    stays, wins = _is_extreme(x, y), _is_extreme(updates, node.gather(y, positions, 0))

    def sums_of(old: Node, new: Node) -> Node:
        kept = apply("where", stays, old, 0)
        return node.scatter("sum", kept, positions, apply("where", wins, new, 0))

    counts = sums_of(*(node.full(1, y.shape, y.dtype) for y in (x, updates)))
    return apply("divide", sums_of(dx or zeros_like(x), du or zeros_like(updates)), counts)


def _is_extreme(x: Node, extreme: Node) -> Node:
    """Whether an element gave that minimum or maximum. NaN does."""
    return apply("bitwise_or", apply("equal", x, extreme), apply("not_equal", x, x))


def _tied(sums: "partial[Node]", is_tied: Node, t: Node) -> Node:
    return sums(apply("where", is_tied, t, 0))


def _shared(sums: "partial[Node]", t: Node) -> Node:
    """The mean of the tangents that `sums` adds up."""
    return apply("divide", sums(t), sums(node.full(1, t.shape, t.dtype)))


def _other_factors(x: Node, axes: tuple[int, ...]) -> Node:
    """For each element, the product of all the others along `axes`."""
    order = (*(k for k in range(len(x.shape)) if k not in axes), *axes)
    moved, length = node.transpose(x, order), math.prod(x.shape[k] for k in axes)
    rows = node.reshape(moved, (math.prod(x.shape) // length, length))

    def earlier(rows: Node) -> Node:
        return shifted(node.scan("prod", rows, 1), 1, 1)

    others = times(earlier(rows), flip_axis(earlier(flip_axis(rows, 1)), 1))
    return node.transpose(
        node.reshape(others, moved.shape), tuple(map(order.index, range(len(order))))
    )


def _other_updates(positions: Node, updates: Node) -> Node:
    """For each row of `updates`, the product of the other rows that have its position."""
    order = node.argsort(positions, 0)
    keys, rows = node.gather(positions, order, 0), node.gather(updates, order, 0)

    def earlier(keys: Node, rows: Node) -> Node:
        follows = node.reshape(apply("equal", keys, shifted(keys, 0, -1)), (*keys.shape, 1))
        follows = apply("bitwise_and", follows, shifted(node.full(1, follows.shape, BOOL), 0, 0))
        starts = node.broadcast(node.cast(apply("bitwise_invert", follows), rows.dtype), rows.shape)
        return recurrence(apply("where", follows, shifted(rows, 0, 1), 0), starts, 0)

    later = flip_axis(earlier(flip_axis(keys, 0), flip_axis(rows, 0)), 0)
    return node.scatter("set", zeros_like(updates), order, times(earlier(keys, rows), later))
