"""Lowers each `Reduce` to loops in a good order, in two stages where the schedule asks for that.

                              %1: [256, 1] = Reduction(sum, chunk=4096) %0
%1: [1] = Reduce(sum) %0  ->  %2: [1, 1] = Reduction(sum) %1
                              %3: [1] = Reshape %2

A reduction of an oversized value that has been flattened runs over the value's own axes, since to
flatten it would store it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.counters import MOST_COUNTED, counter, summand
from gpudsl.compiler.lower.facts import Facts, extend_facts, last_long_axis
from gpudsl.compiler.lower.ops import Reduction
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import Broadcast, Iota, Map, Monoid, Reduce, Reshape
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite

_EXTREME: dict[Monoid, Monoid] = {"argmin": "min", "argmax": "max"}


class Terms(NamedTuple):
    """What a reduction reduces: `axes` of `step`, in loop order."""

    step: Step
    axes: tuple[int, ...]
    facts: Facts

    @property
    def length(self) -> int:
        """How many terms each result has."""
        return math.prod(self.step.shape[axis] for axis in self.axes)

    @property
    def rows(self) -> int:
        """How many results there are."""
        return math.prod(self.step.shape) // self.length

    @property
    def inner(self) -> int:
        """How many terms lie at each position of the first reduced axis."""
        return self.length // self.step.shape[self.axes[0]]

    @property
    def runs_along_rows(self) -> bool:
        """Whether the last axis is one of those reduced."""
        return last_long_axis(self.step.shape) in self.axes


# How many positions of the first reduced axis go in each chunk of a split reduction.
# None is no split. With 0, the other axes are reduced first.
ChooseChunk: TypeAlias = Callable[[Terms], int | None]


def lower_reductions(graph: Graph, limits: Limits, choose_chunk: ChooseChunk) -> Graph:
    """`graph` with a `Reduction` or a few for each `Reduce`. No step of it may be empty."""
    facts: dict[Rewriter, list[Facts]] = defaultdict(list)  # For the new steps of each body.

    def lower(rewriter: Rewriter, step: Step) -> int:
        assert isinstance(step.op, Reduce)
        lowering = _Lowering(rewriter, facts[rewriter], limits, choose_chunk)
        x, axes = lowering.unflattened(step.operands[0], step.op.axes)
        return rewriter.reshape(lowering.reduce(step.op.monoid, x, axes), step.shape)

    return rewrite(graph, [Rule(Reduce, lower)], cse=True)


class _Lowering(NamedTuple):
    rewriter: Rewriter
    facts: list[Facts]
    limits: Limits
    choose_chunk: ChooseChunk

    def unflattened(self, x: int, axes: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        """If `x` merges axes of an oversized value: that value, and its axes within `axes`."""
        steps, source = self.rewriter.steps, x
        while isinstance(steps[source].op, Reshape):
            (source,) = steps[source].operands
        if not extend_facts(self.facts, steps)[source].is_oversized:
            return x, axes
        old, new = (_spans(steps[y].shape) for y in (source, x))
        if len(new) >= len(old) or not {*new.values()} <= {*old.values()}:
            return x, axes
        merged_into = {k: next(n for n in new if end <= new[n]) for k, end in old.items()}
        return source, tuple(k for k in old if merged_into[k] in axes)

    def reduce(self, monoid: Monoid, x: int, axes: tuple[int, ...]) -> int:
        rewriter, source = self.rewriter, self.rewriter.steps[x].shape
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source))
        facts = extend_facts(self.facts, rewriter.steps)[x]
        long_axes = (axis for axis in axes if source[axis] > 1)
        axes = tuple(sorted(long_axes, key=lambda axis: axis == facts.contiguous_axis))
        if monoid in _EXTREME and len(axes) > 1:
            return rewriter.reshape(self.flat_position(monoid, x, sorted(axes)), shape)
        narrow = summand(rewriter.steps, x) if monoid == "sum" else None
        terms = Terms(rewriter.steps[x if narrow is None else narrow], axes, facts)
        chunk = self.choose_chunk(terms) if axes else None
        if chunk is not None and axes[1:] and (not chunk or source[axes[0]] < self.limits.rows):
            return self.reduce(monoid, self.reduce(monoid, x, axes[1:]), axes[:1])
        if chunk is None or chunk >= source[axes[0]]:
            return self.stage(Reduction(monoid, axes), x)
        if narrow is not None and terms.step.dtype == BOOL and self.limits.counter_bytes < 4:
            chunk = min(chunk, max(1, MOST_COUNTED // terms.inner))
        partials = self.stage(Reduction(monoid, axes, chunk), x)
        if extreme := _EXTREME.get(monoid):
            values = self.stage(Reduction(extreme, axes, chunk), x)
            return rewriter.reshape(self.first_best(extreme, values, partials, (0,)), shape)
        return rewriter.reshape(self.reduce(monoid, partials, (0,)), shape)

    def stage(self, op: Reduction, x: int) -> int:
        """Adds one reduction of `x`. A sum of narrow integers is widened afterwards."""
        add, steps = self.rewriter.add, self.rewriter.steps
        source, wide = steps[x].type
        shape, dtype = op.result_type([(source, wide)])
        if op.monoid == "sum" and op.axes and (narrow := summand(steps, x)) is not None:
            first, *others = (source[axis] for axis in op.axes)
            terms = (op.chunk or first) * math.prod(others)
            if (dtype := counter(steps, narrow, terms, wide, self.limits.counter_bytes)) != wide:
                counts = add(op, [add(Map("cast"), [narrow], source, dtype)], shape, dtype)
                return add(Map("cast"), [counts], shape, wide)
        return add(op, [x], shape, dtype)

    def flat_position(self, monoid: Monoid, x: int, axes: list[int]) -> int:
        """An `argmin` or `argmax` over several axes: along the longest, and then among its rows."""
        rewriter, add, (source, dtype) = (
            self.rewriter,
            self.rewriter.add,
            self.rewriter.steps[x].type,
        )
        along, extreme = max(reversed(axes), key=source.__getitem__), _EXTREME[monoid]
        terms = Terms(rewriter.steps[x], (along,), self.facts[x])
        # As first stages, even of one chunk, the two reductions share a loop.
        chunk = min(self.choose_chunk(terms) or source[along], source[along])
        shape, _ = Reduction(monoid, (along,), chunk).result_type([(source, dtype)])
        places = add(Reduction(monoid, (along,), chunk), [x], shape, I64)
        values = add(Reduction(extreme, (along,), chunk), [x], shape, dtype)
        positions = rewriter.full(0, shape, I64)
        for axis in axes:
            place = places
            if axis != along:
                lengths = tuple(size if k == axis + 1 else 1 for k, size in enumerate(shape))
                place = rewriter.reshape(add(Iota(), [], (source[axis],), I64), lengths)
                place = place if lengths == shape else add(Broadcast(), [place], shape, I64)
            length = rewriter.full(source[axis], (), I64)
            positions = add(Map("multiply"), [positions, length], shape, I64)
            positions = add(Map("add"), [positions, place], shape, I64)
        return self.first_best(extreme, values, positions, (0, *(axis + 1 for axis in axes)))

    def first_best(
        self, extreme: Monoid, values: int, positions: int, axes: tuple[int, ...]
    ) -> int:
        """The least of `positions` over `axes`, among those whose value is the best, or NaN."""
        add, (shape, dtype) = self.rewriter.add, self.rewriter.steps[values].type
        best = add(Broadcast(), [self.reduce(extreme, values, axes)], shape, dtype)
        ties = add(Map("equal"), [values, best], shape, BOOL)
        nans = add(Map("not_equal"), [values, values], shape, BOOL)
        wins = add(Map("bitwise_or"), [ties, nans], shape, BOOL)
        never = self.rewriter.full(np.iinfo(I64).max, (), I64)
        return self.reduce("min", add(Map("where"), [wins, positions, never], shape, I64), axes)


def _spans(shape: Shape) -> dict[int, int]:
    """For each axis longer than 1, the product of the lengths up to and including its own."""
    return {axis: math.prod(shape[: axis + 1]) for axis, size in enumerate(shape) if size > 1}
