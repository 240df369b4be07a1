"""Shrinks a failing test case: first its graph, then its axis lengths, and then its values."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import UnionType

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import is_inexact
from gpudsl.base.errors import GPUError
from gpudsl.graph import primitives as p
from gpudsl.graph.compatibility import map_steps
from gpudsl.graph.composites import COMPOSITES, instantiate
from gpudsl.graph.graph import Graph, Step, is_multi_result
from gpudsl.graph.validation import validate
from gpudsl.testing.cases import LEAVES, Case
from gpudsl.testing.judging import Difference, in_double

_MAX_TRIES = 400  # Each may compile. Not a time limit, so that a report is the same everywhere.
_MAX_ITERATIONS = 32  # How many of a loop's first iterations are tried as cases of their own.
_LENGTHS = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 1025, 4097, 65537)


class Shrinker:
    """Keeps the smallest `case` so far that `differs` finds wrong, with its `difference`."""

    def __init__(
        self, case: Case, difference: Difference, differs: Callable[[Case], Difference | None]
    ) -> None:
        self.case, self.difference, self._differs = case, difference, differs
        self._tries = 0

    def attempt(self, case: Case) -> bool:
        """Keeps `case` if it still fails."""
        self._tries += 1
        if self._tries > _MAX_TRIES or not (difference := self._differs(case)):
            return False
        self.case, self.difference = case, difference
        return True

    def shrink_graph(self) -> None:
        """Ends the graph at the first step that goes wrong, and starts it as late as it can."""
        self._end_early()
        self._start_late()
        if any(map(self.attempt, self.case.first_iterations(_MAX_ITERATIONS))):
            self.shrink_graph()

    def _end_early(self) -> None:
        original, steps = self.case, self.case.graph.steps
        ends = [k for k, step in enumerate(steps) if _computes(step, LEAVES | p.View)]
        last_use = {operand: k for k, step in enumerate(steps) for operand in step.operands}
        last_use |= dict.fromkeys(original.graph.outputs, len(steps))

        def fails_by(end: int) -> bool:
            live = [k for k in ends if k <= end < last_use.get(k, 0)]
            return self.attempt(original.sliced(live or [end]))

        bisect.bisect_left(ends, True, key=fails_by)
        while any(self.attempt(self.case.sliced(outputs)) for outputs in self._earlier_ends()):
            pass

    def _earlier_ends(self) -> Iterator[list[int]]:
        steps, outputs = self.case.graph.steps, list(dict.fromkeys(self.case.graph.outputs))
        if len(outputs) > 1:
            yield from ([k] for k in sorted(outputs))
            yield from ([x for x in outputs if x != k] for k in outputs if len(outputs) > 2)
        for k in outputs:
            ancestors = list(steps[k].operands)
            for operand in ancestors:
                if isinstance(steps[operand].op, p.Broadcast) or is_multi_result(steps[operand].op):
                    ancestors += steps[operand].operands
                elif not isinstance(steps[operand].op, LEAVES) and operand not in outputs:
                    yield [operand if x == k else x for x in outputs]

    def _start_late(self) -> None:
        original, outputs = self.case, self.case.graph.outputs
        cuts = self._cuts()

        def passes_with(count: int) -> bool:
            return not self.attempt(original.sliced(outputs, cuts[:count]))

        bisect.bisect_left(range(1, len(cuts) + 1), True, key=passes_with)
        for origin in [self.case.origins[k] for k in reversed(self._cuts())]:
            if origin in self.case.origins:
                cut = self.case.origins.index(origin)
                self.attempt(self.case.sliced(self.case.graph.outputs, [cut]))

    def _cuts(self) -> list[int]:
        graph, known = self.case.graph, len(self.case.values)
        cuts = (k for k in range(known) if _computes(graph.steps[k], LEAVES | p.Broadcast))
        return [k for k in cuts if k not in graph.outputs]

    def shrink_data(self) -> None:
        """Tries shorter axes, cut around the wrong element, and then rounder input values."""
        for old in sorted({n for x in self.case.inputs for n in x.shape if n > 1}, reverse=True):
            shape, _ = self.case.graph.output_types[0]
            places = zip(shape, self.difference.index or (), strict=False)
            wrong = next((position for size, position in places if size == old), None)
            lengths = sorted(n for n in {*_LENGTHS, *(old % x + x for x in (8, 64))} if n < old)
            starts = [0, old] if wrong is None else [wrong]
            cases = (
                _shortened(self.case, old, n, min(start, old - n))
                for n in lengths
                for start in starts
            )
            any(self.attempt(case) for case in cases if case)
        for digits in (0, 2):
            inputs = [_rounded(x, digits) for x in self.case.inputs]
            if self.attempt(Case(self.case.graph, inputs, self.case.scalars, self.case.origins)):
                break


def _computes(step: Step, free: UnionType) -> bool:
    """Whether `step` has a value of its own, and is none of the `free` operations."""
    return not (isinstance(step.op, free) or is_multi_result(step.op))


def _rounded(x: Array, digits: int) -> Array:
    with np.errstate(all="ignore"):
        return cast(np.asarray(in_double(x).round(digits)), x.dtype) if is_inexact(x.dtype) else x


def _resized(old: int, new: int, owner: Graph, step: Step) -> Step:
    def resize(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if size == old else size for size in shape)

    op = step.op
    if isinstance(op, p.Call) and op.name in COMPOSITES:
        types = (owner.steps[operand].type for operand in step.operands)
        op = instantiate(op.name, tuple((resize(x), dtype) for x, dtype in types), op.attributes)
    elif isinstance(op, p.CheckIndex) and op.length == old:
        op = replace(op, length=new)
    elif isinstance(op, p.Slice):
        op = replace(op, starts=tuple(new - 1 if x == old - 1 else x for x in op.starts))
    return step._replace(op=op, shape=resize(step.shape))


def _shortened(case: Case, old: int, new: int, start: int) -> Case | None:
    """The case with each axis of length `old` cut to `new` from `start`, if it stays valid."""
    window = slice(start, start + new)
    inputs = [x[*(window if n == old else slice(None) for n in x.shape), ...] for x in case.inputs]
    try:
        graph = map_steps(case.graph, partial(_resized, old, new))
        validate(graph, [(x.shape, x.dtype) for x in inputs], [x.dtype for x in case.scalars])
    except GPUError:
        return None
    return Case(graph, [x.copy() for x in inputs], case.scalars, case.origins)
