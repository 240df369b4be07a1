"""The chain rule's sums of products, as an einsum of two tensors whose axes have integer labels.

The form is closed under both transformations: a transpose swaps the labels of the result with those
of an operand, and `vmap` adds a label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple, TypeAlias

from gpudsl.graph import composites, node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Shape, TensorType
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Broadcast, Reshape, TraceOp, Transpose
from gpudsl.tensor.axes import group_axes
from gpudsl.transforms.ops.products import times
from gpudsl.transforms.ops.rescue import Factor, rescued

Labels: TypeAlias = tuple[int, ...]

_FEWEST_TERMS = 5  # A shorter sum is unrolled, and so fuses with its neighbours.


@dataclass(frozen=True)
class Contraction(TraceOp):
    """A matrix product in which an exact zero wins. Only `contract` makes one.

    Each label is in two of the three tuples or in all, and stands for an axis longer than 1.
    """

    left: Labels
    right: Labels
    result: Labels

    keeps_order: ClassVar[bool] = True

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return _decomposition(self, operands)


class Labelled(NamedTuple):
    """A tensor with a label for each axis."""

    x: Node
    labels: Labels

    @property
    def sizes(self) -> dict[int, int]:
        """The length of each label's axis."""
        return dict(zip(self.labels, self.x.shape, strict=True))

    def grouped(self, *groups: Sequence[int]) -> Node:
        """`x` with an axis for each group of labels. One that it lacks has length 1."""
        return group_axes(self.x, self.labels, groups)

    def arranged(self, labels: Sequence[int]) -> Node:
        """`x` with its axes in the order of `labels`."""
        return self.grouped(*([label] for label in labels))

    def summed(self, kept: Sequence[int]) -> "Labelled":
        """The sum over the labels that are not `kept`."""
        axes = tuple(k for k, label in enumerate(self.labels) if label not in kept)
        return _squeezed(node.reduce("sum", self.x, axes), self.labels) if axes else self


def contract(a: Labelled, b: Labelled, labels: Labels, shape: Shape) -> Node:
    """`a * b`, summed over the labels that are not in `labels`, and broadcast to `shape`."""
    if 0 in (*a.x.shape, *b.x.shape, *shape):
        return node.full(0, shape, a.x.dtype)
    a = without_views(a, [*labels, *without_views(b, b.labels).labels])
    b = without_views(b, [*labels, *a.labels])
    a, b = a.summed([*labels, *b.labels]), b.summed([*labels, *a.labels])
    sizes, shared = a.sizes | b.sizes, [label for label in a.labels if label in b.labels]
    kept = [label for label in labels if label in sizes]
    own = [label for label in kept if label not in shared]
    if not own or math.prod(sizes[x] for x in shared if x not in kept) < _FEWEST_TERMS:
        larger = max(a, b, key=lambda term: math.prod(term.x.shape))
        order = tuple(dict.fromkeys([*(kept if own else larger.labels), *shared]))
        result = Labelled(times(a.arranged(order), b.arranged(order)), order).summed(kept)
    else:
        a, b = (b, a) if _belongs_right(a, own, kept) else (a, b)
        groups = (shared, a.labels, b.labels)
        order = tuple(dict.fromkeys(x for group in groups for x in kept if x in group))
        op, lengths = Contraction(a.labels, b.labels, order), tuple(map(sizes.__getitem__, order))
        result = Labelled(Node(op, (a.x, b.x), lengths, a.x.dtype), order)
    return node.broadcast(result.arranged(labels), shape)


def _belongs_right(a: Labelled, own: Sequence[int], kept: Sequence[int]) -> bool:
    """Whether an operand should give the columns, which are contiguous in the result."""
    count = sum(label in a.labels for label in own)
    if count in (0, len(own)):  # A matrix and a vector: the matrix is read as it lies.
        return a.labels[-1] in kept if count else False
    return own[-1] in a.labels


def _squeezed(x: Node, labels: Labels) -> Labelled:
    long = [k for k, size in enumerate(x.shape) if size != 1]
    return Labelled(
        node.reshape(x, tuple(x.shape[k] for k in long)), tuple(labels[k] for k in long)
    )


def without_views(term: Labelled, elsewhere: Sequence[int]) -> Labelled:
    """The tensor behind any transposes, and behind broadcasts along labels that are `elsewhere`."""
    x, labels = term
    spare = -1  # Labels the axes of length 1.
    while isinstance(x.op, Transpose | Broadcast | Reshape):
        (source,) = x.operands
        if isinstance(x.op, Transpose):
            labels = tuple(labels[x.op.axes.index(k)] for k in range(len(labels)))
        elif isinstance(x.op, Broadcast):
            sizes = zip(labels, source.shape, x.shape, strict=True)
            if any(old != new and label not in elsewhere for label, old, new in sizes):
                break
        elif [n for n in source.shape if n != 1] == [n for n in x.shape if n != 1]:
            long = iter([label for label, n in zip(labels, x.shape, strict=True) if n != 1])
            labels = tuple(spare if n == 1 else next(long) for n in source.shape)
        else:
            break
        x = source
    return _squeezed(x, labels)


@lru_cache(maxsize=512)
def _decomposition(op: Contraction, types: tuple[TensorType, ...]) -> Graph:
    def product(x: Node, y: Node) -> list[Node]:
        a, b = Labelled(x, op.left), Labelled(y, op.right)
        batch = [[label] for label in op.result if label in op.left and label in op.right]
        rows = [label for label in op.result if label not in op.right]
        columns = [label for label in op.result if label not in op.left]
        inner = [label for label in op.left if label not in op.result]
        matrices = a.grouped(*batch, rows, inner), b.grouped(*batch, inner, columns)
        sizes = a.sizes | b.sizes
        (plain,) = composites.call("matmul", *matrices)
        plain = node.reshape(plain, tuple(sizes[label] for label in op.result))
        return [rescued(plain, op.result, [Factor(*a), Factor(*b)], sizes)]

    return define(product, *(Placeholder(*x) for x in types))
