"""The running sum of a value's cotangents.

A read of a few elements has a cotangent that is zero nearly everywhere. To add each as a whole
tensor would make the gradient of `n` such reads cost `n` times the tensor. They are kept as they
come, and later written into one tensor in place.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import DType
from gpudsl.graph import node
from gpudsl.graph.coverage import disjoint_groups
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply
from gpudsl.transforms.facts import uniform

# Parts with more than this share of a tensor are padded and added, which fuses with what follows.
_LARGE_SHARE = 1 / 4

Update: TypeAlias = Callable[[Node], Node]  # Adds a term to the tensor that it is given.


class Part(NamedTuple):
    """A term that is `values` at these `ranges` of the axes, and zero elsewhere."""

    values: Node
    ranges: Sequence[range]


class Sum:
    """The terms of one cotangent: whole tensors, added at once, and those that are not yet."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.dense: Node | None = None
        self.parts: list[Part] = []
        self.updates: list[Update] = []

    def add(self, term: Node | None) -> None:
        """Adds a whole tensor."""
        if term is not None and uniform(term) != 0:
            self.dense = term if self.dense is None else apply("add", self.dense, term)

    def add_part(self, part: Part) -> None:
        """Adds a slice."""
        if list(part.ranges) == list(map(range, self.shape)):
            self.add(part.values)
        elif 0 not in part.values.shape:
            self.parts.append(part)

    def pop(self) -> Node | None:
        """The total, or None if there is no term. It then starts again."""
        total = self.dense
        if self.parts or self.updates:
            total = self._with_sparse(total or node.full(0, self.shape, self.dtype))
        self.dense, self.parts, self.updates = None, [], []
        return total

    def move_to(self, other: "Sum", there: Update, back: Update) -> None:
        """Passes the terms through a view that has an inverse, as they are."""
        other.add(self.dense and there(self.dense))
        if self.parts or self.updates:
            other.updates.append(lambda x: there(self._with_sparse(_through(back, x, self.shape))))

    def _with_sparse(self, total: Node) -> Node:
        for group in disjoint_groups([part.ranges for part in self.parts]):
            total = _with_parts(total, [self.parts[k] for k in group])
        for update in self.updates:
            total = update(total)
        return total


def _through(view: Update, x: Node, shape: Shape) -> Node:
    return node.full(0, shape, x.dtype) if uniform(x) == 0 else view(x)


def _with_parts(total: Node, parts: Sequence[Part]) -> Node:
    """`total` plus parts that do not overlap."""
    size, whole = sum(math.prod(x.values.shape) for x in parts), list(map(range, total.shape))
    share, is_zero = size / math.prod(total.shape), uniform(total) == 0
    if is_zero or share > _LARGE_SHARE:
        zeros = [] if share == 1 else [Part(node.full(0, total.shape, total.dtype), whole)]
        padded = node.assemble(total.shape, [*zeros, *parts])
        return padded if is_zero else apply("add", total, padded)
    sums = (Part(apply("add", node.take_ranges(total, at), values), at) for values, at in parts)
    return node.assemble(total.shape, [Part(total, whole), *sums])
