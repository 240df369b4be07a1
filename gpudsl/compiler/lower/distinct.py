"""Proves that the positions of a scatter are distinct, though part of each depends on data.

In `1024 * arange(b) + p`, where `0 <= p < 1024`, the unknown `p` is like one more axis, of that
length. If no two settings of the axes give one position, equal positions have the same `b` and `p`.
"""

import operator
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.compiler.lower.intervals import Known
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Broadcast, Map, Reshape
from gpudsl.graph.rewrite import Rewriter

_DEEPEST = 12  # Of the arithmetic that is looked into. Each indexed axis takes about three steps.


class _Sum(NamedTuple):
    """A tensor with these `strides`, plus multiples of some unknown tensors.

    Attributes:
        unknowns: For each, its factor and how many values it can take.
        revealed: For each axis, 1 if the values of the unknowns tell the position on it.
        holds: The step that says where they keep to their values, if there are any.
    """

    strides: list[int]
    unknowns: list[tuple[int, int]]
    revealed: list[int]
    holds: int | None = None


def are_distinct(strides: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether each stride passes over all that the smaller ones reach."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


class Prover(NamedTuple):
    """Looks into the new steps of `rewriter`. Those in `distinct` have no two equal elements."""

    rewriter: Rewriter
    known: Callable[[int], Known]
    distinct: Set[int]

    def if_distinct(self, positions: int) -> int | None:
        """The int64 `positions` if they are distinct, and otherwise None.

        An index that has failed its check may leave its interval. Its position becomes -1.
        """
        strides, unknowns, revealed, holds = self._as_sum(positions, _DEEPEST)
        own = zip(strides, self.rewriter.steps[positions].shape, revealed, strict=True)
        axes = [(stride, n) for stride, n, is_told in own if stride or not is_told] + unknowns
        cannot_wrap = sum(abs(stride) * length for stride, length in axes) < 2**63
        if holds is None or not (cannot_wrap and are_distinct(*zip(*axes, strict=True))):
            return None
        return self.rewriter.expand(lambda c, x: [apply("where", c, x, -1)], holds, positions)[0]

    def _as_sum(self, root: int, depth: int) -> _Sum:
        rewriter, (low, high, strides) = self.rewriter, self.known(root)
        op, operands, shape, _ = rewriter.steps[root]
        sources, zeros = [rewriter.steps[x] for x in operands], [0] * len(shape)
        if strides is not None:
            return _Sum(list(strides), [], zeros)

        def part(number: int) -> _Sum:
            found = self._as_sum(operands[number], depth - 1)
            return found if sources[number].shape else _Sum(zeros, [], zeros)

        if depth and root not in self.distinct and all(x.dtype == I64 for x in sources):
            if op == Map("add"):
                return self._added(part(0), part(1), shape)
            if op == Map("multiply") and (factor := _only(self.known(operands[1]))):
                a = part(0)
                unknowns = [(factor * stride, length) for stride, length in a.unknowns]
                return a._replace(strides=[factor * x for x in a.strides], unknowns=unknowns)
            is_reshape = isinstance(op, Reshape) and squeezed(sources[0].shape) == squeezed(shape)
            if (is_reshape or isinstance(op, Broadcast)) and (a := part(0)).holds is not None:
                moved = partial(_reshaped if is_reshape else _broadcast, sources[0].shape, shape)
                holds = rewriter.add(op, [a.holds], shape, BOOL)
                return _Sum(moved(a.strides), a.unknowns, moved(a.revealed), holds)
        (holds,) = rewriter.expand(partial(_is_within, low, high), root)
        return _Sum(zeros, [(1, high - low + 1)], [int(root in self.distinct)] * len(shape), holds)

    def _added(self, a: _Sum, b: _Sum, shape: Shape) -> _Sum:
        holds = b.holds if a.holds is None else a.holds
        if a.holds is not None and b.holds is not None:
            holds = self.rewriter.add(Map("bitwise_and"), [a.holds, b.holds], shape, BOOL)
        strides = list(map(operator.add, a.strides, b.strides))
        return _Sum(strides, a.unknowns + b.unknowns, list(map(max, a.revealed, b.revealed)), holds)


def _only(known: Known) -> int | None:
    return known.low if known.low == known.high else None


def _is_within(low: int, high: int, x: Node) -> list[Node]:
    return [apply("bitwise_and", apply("less_equal", low, x), apply("less_equal", x, high))]


def _broadcast(source: Shape, _: Shape, by_axis: list[int]) -> list[int]:
    return [x if length > 1 else 0 for x, length in zip(by_axis, source, strict=True)]


def _reshaped(source: Shape, shape: Shape, by_axis: list[int]) -> list[int]:
    long = (x for x, length in zip(by_axis, source, strict=True) if length > 1)
    return [next(long) if length > 1 else 0 for length in shape]
