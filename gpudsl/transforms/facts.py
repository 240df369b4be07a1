"""What is known of a node's elements while tracing, and the work on positions that it saves."""

import math
from functools import cache

from gpudsl.base.dtypes import I64
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import (
    Broadcast,
    CheckIndex,
    Constant,
    Gather,
    Iota,
    Map,
    Reduce,
    Reshape,
    Sort,
    View,
)
from gpudsl.transforms.control import Counter

_DEEPEST = 24  # Arithmetic on positions is followed no further back.
_ANY = (-(2**63), 2**63 - 1)


def uniform(x: Node) -> float | None:
    """The constant that every element is, if there is one."""
    while isinstance(x.op, View):
        (x,) = x.operands
    return x.op.value(x.dtype).item() if isinstance(x.op, Constant) else None


def is_within(positions: Node, length: int) -> bool:
    """Whether integers are sure to be at least 0, and below `length`."""

    @cache
    def bounds(x: Node, depth: int) -> tuple[int, int]:
        if x.dtype != I64 or depth > _DEEPEST:
            return _ANY
        op = x.op
        if isinstance(op, Constant):
            return (int(op.value(I64).item()),) * 2
        if isinstance(op, Counter | Iota | CheckIndex | Sort | Reduce):
            return (0, end - 1) if (end := _end(x)) else _ANY
        if isinstance(op, View | Gather):
            return bounds(x.operands[0], depth + 1)
        if not isinstance(op, Map):
            return _ANY
        low, high = _combined(op.name, [bounds(y, depth + 1) for y in x.operands])
        return (low, high) if _ANY[0] <= low and high <= _ANY[1] else _ANY

    low, high = bounds(positions, 0)
    return low >= 0 and high < length


def _end(x: Node) -> int | None:
    """The length of the axis on which a node holds positions."""
    match x.op:
        case Counter():
            return x.op.trips
        case CheckIndex(_, length):
            return length
        case Reduce(monoid, axes):
            return x.operands[0].shape[axes[0]] if monoid.startswith("arg") else None
    return x.shape[-1]


def _combined(name: str, operands: list[tuple[int, int]]) -> tuple[int, int]:
    """The range of a scalar operation's result, from those of its operands."""
    if len(operands) < 2:
        return _ANY
    (a, b), (c, d) = operands[-2:]
    if name in ("floor_divide", "remainder") and 0 < c == d:
        return (a // c, b // c) if name == "floor_divide" else (0, c - 1)
    if name == "bitwise_and" and c >= 0:
        return 0, d
    corners = a * c, a * d, b * c, b * d
    return {
        "add": (a + c, b + d),
        "subtract": (a - d, b - c),
        "multiply": (min(corners), max(corners)),
        "minimum": (min(a, c), min(b, d)),
        "maximum": (max(a, c), max(b, d)),
        "where": (min(a, c), max(b, d)),
    }.get(name, _ANY)


def clipped(positions: Node, length: int) -> Node:
    """int64 positions, moved to the nearer end of an axis if they lie outside it."""
    if is_within(positions, length):
        return positions
    return apply("minimum", apply("maximum", positions, 0), max(length - 1, 0))


def in_range(positions: Node, length: int) -> Node | None:
    """Whether each int64 position lies on an axis, or None if all are sure to."""
    if is_within(positions, length):
        return None
    return apply("bitwise_and", apply("less_equal", 0, positions), apply("less", positions, length))


def are_distinct(positions: Node) -> bool:
    """Whether no two integers are equal, because they are a scalar plus ranges that cannot meet."""
    if (digits := _digits(positions, 0)) is None:
        return False
    span = 0
    for stride, length in sorted(digits):
        if stride <= span:
            return False
        span += stride * (length - 1)
    return True


def _digits(x: Node, depth: int) -> list[tuple[int, int]] | None:
    """The stride and length of each range, if `x` is a scalar plus all sums of one from each."""
    if math.prod(x.shape) <= 1:
        return []
    if isinstance(x.op, Iota):
        return [(1, x.shape[0])]
    if depth > _DEEPEST or x.op not in (Reshape(), Map("add"), Map("multiply")):
        return None
    if x.op == Reshape():
        return _digits(x.operands[0], depth + 1)
    a, b = (y.operands[0] if y.op == Broadcast() else y for y in x.operands)
    if math.prod(a.shape) * math.prod(b.shape) != math.prod(x.shape):
        return None
    if node.common_shape("positions", [a.shape, b.shape]) != x.shape:
        return None
    left, right = _digits(a, depth + 1), _digits(b, depth + 1)
    if left is None or right is None:
        return None
    if x.op == Map("add"):
        return left + right
    factor = uniform(b)
    return None if factor is None or right else [(abs(int(factor)) * s, n) for s, n in left]


def last_equal(positions: Node, rows: int) -> Node:
    """For each of a vector of `positions` among so many `rows`, the last place with its value."""
    (count,) = positions.shape
    turns = node.iota(count)
    if count * count <= rows:
        same = apply("equal", node.reshape(positions, (count, 1)), positions)
        return node.reshape(node.reduce("max", apply("where", same, turns, 0), (1,)), (count,))
    column = node.reshape(turns, (count, 1))
    latest = node.scatter("max", node.full(0, (rows, 1), I64), positions, column)
    return node.reshape(node.gather(latest, positions, 0), (count,))
