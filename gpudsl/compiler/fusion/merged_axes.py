"""Moves a reshape that merges axes to before the work that expands a value from its data.

    (q * scales).reshape(n, g * 64)  ->  q.reshape(n, g * 64) * scales[:, arange(g * 64) // 64]

No affine index finds an element of such a reshape, so fusion would store its operand. Here each
stored value behind it becomes a `DigitView` of the new shape, and a concatenation of equal parts
becomes a choice by a digit. The elementwise work between them stays as it is.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import BOOL, I32, I64, DType
from gpudsl.compiler.digits import Digit, Progression, dense_run, stride_of
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.indices import ZERO, Index, offset_of, through_view
from gpudsl.compiler.lower.facts import (
    Facts,
    behind_reshapes,
    extend_facts,
    last_long_axis,
    squeezed,
)
from gpudsl.compiler.lower.ops import (
    Contraction,
    DigitIota,
    DigitView,
    Layout,
    ScalarArgument,
    WindowedContraction,
)
from gpudsl.graph.graph import Graph, Operation, Shape, Step, bodies_of
from gpudsl.graph.primitives import (
    Assemble,
    Broadcast,
    Constant,
    Gather,
    Input,
    Iota,
    Map,
    Reshape,
    Slice,
    Transpose,
    Window,
)
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_LEAST_BYTES = 64 << 10  # A smaller value is cheap to store, and its kernels serve any shape.
_LEAST_BROADCAST_BYTES = 1 << 20  # The same, for a value whose elements are each used many times.
_LEAST_EXPANSION = 1.5  # The bytes of the value, for each byte of the data behind it.
_MOST_REPEATED_WORK = 8  # In additions. A costlier value is stored before it is expanded.
_MOST_PARTS, _MOST_STEPS = 8, 96  # Of a concatenation, and of all that one reshape moves past.
_LANES, _SHORTEST_RUN = 16, 8  # A typical vector, and how much of it one load must serve.
_DIGIT_LIMIT = 1 << 31  # Kernels compute digits in 32 bits.


def hoist_merges(graph: Graph) -> Graph:
    """`graph` with each such reshape moved, if its users can then do without a buffer."""
    if not any(_is_large_merge(body.steps, x) for body in _graphs(graph) for x in body.steps):
        return graph
    analyses: dict[Rewriter, tuple[list[Facts], list[float]]] = {}

    def hoist(rewriter: Rewriter, _: Step) -> Replacement:
        source, position = rewriter.source, rewriter.position
        if not _is_large_merge(source.steps, step := source.steps[position]):
            return None
        if rewriter not in analyses:
            analyses[rewriter] = extend_facts([], source.steps), _least_bytes(source)
        facts, least_bytes = analyses[rewriter]
        if step.nbytes < least_bytes[position]:
            return None
        merge = _Merge(source.steps, facts, step.shape)
        try:
            tree = merge.follow(position, merge.index)
        except _UnsuitableError:
            return None
        if facts[position].reads_flat and not merge.has_parts:
            return None  # Fusion needs no index but the row-major position.
        if step.nbytes < _LEAST_EXPANSION * sum(merge.data_bytes.values()):
            return None
        return _add(rewriter, tree, step.shape)

    return rewrite(graph, [Rule(Reshape, hoist)], cse=True)


def _graphs(graph: Graph) -> list[Graph]:
    bodies = (body for step in graph.steps for body in bodies_of(step.op))
    return [graph, *(nested for body in bodies for nested in _graphs(body))]


def _is_large_merge(steps: Sequence[Step], step: Step) -> bool:
    if not isinstance(step.op, Reshape) or step.nbytes < _LEAST_BYTES:
        return False
    shapes = steps[behind_reshapes(steps, step.operands[0])].shape, step.shape
    old, new = ({*itertools.accumulate(squeezed(x), operator.mul)} for x in shapes)
    return not old <= new


def _least_bytes(graph: Graph) -> list[float]:
    """For each step, the size from which its users gain by computing it in their own loops.

    They never do if they need it in a buffer, or read it from positions that are not aligned.
    """
    steps = graph.steps
    least, after_map = ([0.0] * len(steps) for _ in range(2))  # The second may end in a buffer.
    for output in graph.outputs:
        least[output] = math.inf
    for step_id in filter(graph.use_counts.__getitem__, reversed(range(len(steps)))):
        op, operands, _, _ = step = steps[step_id]
        if isinstance(op, Map):
            bounds = after_map[step_id], after_map[step_id]
        elif isinstance(op, Reshape | Transpose | Broadcast):
            is_repeated = step.nbytes > steps[operands[0]].nbytes
            floor = _LEAST_BROADCAST_BYTES if is_repeated else 0
            bounds = max(least[step_id], floor), max(after_map[step_id], floor)
        elif isinstance(op, Slice | Window | Assemble | WindowedContraction):
            bounds = math.inf, math.inf
        else:
            bounds = 0 if isinstance(op, Contraction) and not op.isolated else math.inf, 0
        for x in operands:
            least[x], after_map[x] = max(least[x], bounds[0]), max(after_map[x], bounds[1])
    return least


class _UnsuitableError(Exception):
    """The reshape would be slow to compute by digits."""


class _Tree(NamedTuple):
    """A new step, which stands for the old step `origin`. Operands are trees or old steps."""

    op: Operation
    operands: tuple[_Tree | int, ...]
    dtype: DType
    origin: int


def _add(rewriter: Rewriter, tree: _Tree | int, shape: Shape) -> int:
    if isinstance(tree, int):
        return rewriter.replacement(tree)
    operands, own = [_add(rewriter, x, shape) for x in tree.operands], rewriter.origins
    if isinstance(tree.op, Broadcast):
        operands = [rewriter.reshape(operands[0], (1,) * len(shape))]
    if isinstance(tree.op, Map) and rewriter.source.origins:
        rewriter.origins = {*own, *rewriter.source.origins[tree.origin]}
    is_scalar = isinstance(tree.op, ScalarArgument)
    result = rewriter.add(tree.op, operands, () if is_scalar else shape, tree.dtype)
    rewriter.origins = own
    return result


class _Variable(NamedTuple):
    """The digit `i // divisor % extent` of the position `i` along an axis of the new shape."""

    axis: int
    divisor: int
    extent: int


class _Merge:
    """Follows an element of `shape` back to stored data, with indices that are affine in digits.

    Attributes:
        variables: The digits so far. An `Affine` refers to them by number.
        index: That of the element.
        data_bytes: What each read of stored data costs.
        has_parts: Whether it has gone through a concatenation.
    """

    def __init__(self, steps: Sequence[Step], facts: Sequence[Facts], shape: Shape) -> None:
        self.steps, self.facts, self.shape = steps, facts, shape
        self.variables: list[_Variable] = []
        self.index = tuple(self.variable(axis, 1, size) for axis, size in enumerate(shape))
        self.data_bytes: dict[tuple[int, Layout | None], int] = {}
        self.visited, self.has_parts = 0, False

    def variable(self, axis: int, divisor: int, extent: int) -> Affine:
        self.variables.append(_Variable(axis, divisor, extent))
        return Affine.of(len(self.variables) - 1) if extent > 1 else ZERO

    def follow(self, step_id: int, index: Index) -> _Tree:
        """The new steps for element `index` of an old one."""
        op, operands, shape, dtype = step = self.steps[step_id]
        self.visited += not isinstance(op, Reshape)
        if self.visited > _MOST_STEPS:
            raise _UnsuitableError
        is_once = math.prod(shape) >= math.prod(self.shape)
        is_affordable = is_once or self.facts[step_id].work <= _MOST_REPEATED_WORK
        match op:
            case Reshape():
                source, offset = behind_reshapes(self.steps, step_id), offset_of(index, shape)
                inner = self.unflatten(offset, self.steps[source].shape)
                return self.read(source, offset) if inner is None else self.follow(source, inner)
            case Broadcast() | Transpose() | Slice():
                inner = through_view(step, self.steps[operands[0]].shape, index, ())
                return self.follow(operands[0], inner)
            case Map() if shape and is_affordable:
                parts = (self.follow(x, index) if self.steps[x].shape else x for x in operands)
                return _Tree(op, tuple(parts), dtype, step_id)
            case Gather() if is_affordable and len(self.steps[operands[0]].shape) == 1 and shape:
                self.data_bytes[operands[0], None] = self.steps[operands[0]].nbytes
                return _Tree(op, (operands[0], self.follow(operands[1], index)), dtype, step_id)
            case Iota():
                return _Tree(Map("cast"), (self.number(step_id, index[0]),), I64, step_id)
            case Assemble() if chosen := self.choose(step_id, op, index):
                return chosen
        return self.read(step_id, offset_of(index, shape))

    def choose(self, step_id: int, op: Assemble, index: Index) -> _Tree | None:
        """For equal parts that lie in order along one axis: the one that a digit selects."""
        _, parts, shape, dtype = self.steps[step_id]
        part_shape, *others = {self.steps[x].shape for x in parts}
        axes = [axis for axis, size in enumerate(shape) if part_shape[axis] != size]
        if others or len(axes) != 1 or len(parts) > _MOST_PARTS:
            return None
        (axis,), size, rank = axes, part_shape[axes[0]], len(shape)
        in_order = tuple(
            Slice(tuple(start * (n == axis) for n in range(rank)), (1,) * rank)
            for start in range(0, shape[axis], size)
        )
        if op.places != in_order or not (divided := self.divide(index[axis], size)):
            return None
        which, inner = divided[0], (*index[:axis], divided[1], *index[axis + 1 :])
        self.has_parts = True
        if not which.terms:
            return self.follow(parts[which.constant], inner)
        chosen, number = self.follow(parts[0], inner), self.number(step_id, which)
        for n, part in enumerate(parts[1:], 1):
            is_part = _Tree(Map("equal"), (number, _constant(n, step_id)), BOOL, step_id)
            chosen = _Tree(
                Map("where"), (is_part, self.follow(part, inner), chosen), dtype, step_id
            )
        return chosen

    def number(self, origin: int, position: Affine) -> _Tree:
        """A position, as an int32."""
        if max(map(abs, self.bounds(position))) >= _DIGIT_LIMIT:
            raise _UnsuitableError
        tree = _Tree(DigitIota(self.layout(position)), (), I32, origin)
        if not position.constant:
            return tree
        return _Tree(Map("add"), (tree, _constant(position.constant, origin)), I32, origin)

    def read(self, step_id: int, offset: Affine) -> _Tree:
        """The element at the row-major position `offset` of a step that is to be stored."""
        op, _, shape, dtype = step = self.steps[step_id]
        layout = self.layout(offset)
        if isinstance(op, Input):
            self.data_bytes[step_id, layout] = layout.elements * dtype.itemsize
        else:
            self.data_bytes[step_id, None] = step.nbytes
        if math.prod(shape) == 1:
            return _Tree(Broadcast(), (step_id,), dtype, step_id)
        return _Tree(DigitView(layout, offset.constant), (step_id,), dtype, step_id)

    def layout(self, offset: Affine) -> Layout:
        """The terms of `offset`, with as few digits as will do."""
        by_axis: list[list[Digit]] = [[] for _ in self.shape]
        for (axis, divisor, extent), weight in sorted(
            (self.variables[number], weight) for number, weight in offset.terms
        ):
            digits = by_axis[axis]
            low = digits[-1] if digits else Digit(0, 0, 0)
            radix = low.modulus or 0
            if (low.divisor * radix, low.weight * radix) == (divisor, weight):
                divisor, extent, weight = low.divisor, radix * extent, digits.pop().weight
            is_leading = divisor * extent == self.shape[axis]
            digits.append(Digit(divisor, None if is_leading else extent, weight))
        layout = Layout(self.shape, tuple(map(tuple, by_axis)))
        if not _is_quick(layout):
            raise _UnsuitableError
        return layout

    def unflatten(self, offset: Affine, shape: Shape) -> Index | None:
        """The index at a row-major position."""
        positions = []
        for size in reversed(shape):
            if not (divided := self.divide(offset, size)):
                return None
            offset, position = divided
            positions.append(position)
        return tuple(reversed(positions))

    def divide(self, offset: Affine, size: int) -> tuple[Affine, Affine] | None:
        """The quotient and the remainder, if they are affine once some digits are split in two."""
        high, low = list[tuple[Affine, int]](), list[tuple[Affine, int]]()
        for number, weight in offset.terms:
            (axis, divisor, extent), radix = self.variables[number], size // weight
            if weight % size == 0:
                high.append((Affine.of(number), weight // size))
            elif weight > 0 and size % weight == 0 and extent % radix == 0:
                high.append((self.variable(axis, divisor * radix, extent // radix), 1))
                low.append((self.variable(axis, divisor, radix), weight))
            else:
                low.append((Affine.of(number), weight))
        carry, last = (x // size for x in self.bounds(Affine.weighted(low, offset.constant)))
        if carry != last:
            return None
        return Affine.weighted(high, carry), Affine.weighted(low, offset.constant - carry * size)

    def bounds(self, position: Affine) -> tuple[int, int]:
        return position.bounds([Axis(x.extent, None) for x in self.variables])


def _constant(value: int, origin: int) -> _Tree:
    return _Tree(Constant(np.array(value, I32).tobytes()), (), I32, origin)


def _is_quick(layout: Layout) -> bool:
    """Whether the digits fit 32 bits, and a vector along the last axis takes only a few loads."""
    shape, last = layout.shape, last_long_axis(layout.shape)
    merged = [axis for axis, digits in enumerate(layout.digits) if stride_of(digits) is None]
    if last is None or not merged:
        return True
    if max(layout.reach, *(shape[axis] for axis in merged)) >= _DIGIT_LIMIT:
        return False
    if shape[last] < _LANES or any(x.weight < 0 for axis in merged for x in layout.digits[axis]):
        return False
    along = Progression(layout.digits[last], 1, math.gcd(shape[last], _LANES))
    return last not in merged or dense_run([along], _LANES) >= _SHORTEST_RUN
