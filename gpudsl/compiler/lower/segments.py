"""A scatter's updates as segments: sorted, so that those of one position are adjacent."""

from gpudsl.base.dtypes import I64, U64, UNSIGNED
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower import gpu_sorts
from gpudsl.compiler.lower.sort_ops import Order
from gpudsl.compiler.lower.sorts import argsort
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply

_ROWS_PER_UPDATE = 4  # With fewer, a pass over the whole matrix costs no more than the updates.


def is_sparse(rows: int, count: int) -> bool:
    """Whether `count` updates are too few to justify a pass over a matrix of so many `rows`."""
    return count == 1 or count * _ROWS_PER_UPDATE <= rows


def by_position(positions: Node, updates: Node, rows: int, limits: Limits) -> tuple[Node, Node]:
    """Both in a stable order of the positions. Those that are out of range become `rows`.

    On a GPU the positions come in the narrowest type that holds them.
    """
    inside, bits = apply("minimum", node.cast(positions, U64), rows), rows.bit_length()
    keys = node.reshape(inside, (1, *positions.shape))
    if limits.gpu:  # Its sort gives the keys too, which saves gathering them.
        dtype = next(x for x in UNSIGNED if bits <= 8 * x.itemsize)
        keys = node.cast(keys, dtype)
        results = gpu_sorts.sort(limits.gpu, Order(dtype), gpu_sorts.BOTH, keys, bits=bits)
        keys, order = (node.reshape(x, positions.shape) for x in results)
        return keys, node.gather(updates, order, 0)
    order = node.reshape(argsort(keys, bits), positions.shape)
    return node.cast(node.gather(inside, order, 0), I64), node.gather(updates, order, 0)


def is_boundary(positions: Node, direction: int) -> Node:
    """Whether each sorted position is the last of its segment, or with -1 the first."""
    neighbours = apply("add", node.iota(positions.shape[0]), direction)
    differs = apply("not_equal", positions, node.gather(positions, neighbours, 0))
    is_end = apply("equal", neighbours, positions.shape[0] if direction > 0 else -1)
    return apply("bitwise_or", differs, is_end)
