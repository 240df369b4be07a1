"""A scatter's updates as segments: sorted, so that those of one position are adjacent."""

from gpudsl.base.dtypes import U64
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.sorts import argsort
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply

_ROWS_PER_UPDATE = 4  # With fewer, a pass over the whole matrix costs no more than the updates.


def is_sparse(rows: int, count: int) -> bool:
    """Whether `count` updates are too few to justify a pass over a matrix of so many `rows`."""
    return count == 1 or count * _ROWS_PER_UPDATE <= rows


def by_position(positions: Node, updates: Node, rows: int, limits: Limits) -> tuple[Node, Node]:
    """Both in a stable order of the positions. Those that are out of range become `rows`."""
    inside = apply("minimum", node.cast(positions, U64), rows)
    order = argsort(node.reshape(inside, (1, *positions.shape)), rows.bit_length(), limits)
    order = node.reshape(order, positions.shape)
    return node.cast(node.gather(inside, order, 0), positions.dtype), node.gather(updates, order, 0)


def is_boundary(positions: Node, direction: int) -> Node:
    """Whether each sorted position is the last of its segment, or with -1 the first."""
    neighbours = apply("add", node.iota(positions.shape[0]), direction)
    differs = apply("not_equal", positions, node.gather(positions, neighbours, 0))
    is_end = apply("equal", neighbours, positions.shape[0] if direction > 0 else -1)
    return apply("bitwise_or", differs, is_end)
