"""Makes a failing case small: first its steps, then its lengths, and then its numbers."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, is_float
from gpudsl.base.errors import GPUError
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph
from gpudsl.graph.validation import validate
from gpudsl.testing.cases import LEAVES, SEVERAL, Case
from gpudsl.testing.judging import Difference

_MOST_TRIES = 400  # Each may be a compile. It is a count, so that a report is the same everywhere.
_PASSES = 32  # Of a loop, in which to look for a fault of its body.
_LENGTHS = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 1025, 4097, 65537)


class Shrinker:
    """`case` is the smallest so far for which `differs` has given its `difference`."""

    def __init__(
        self, case: Case, difference: Difference, differs: Callable[[Case], Difference | None]
    ) -> None:
        self.case, self.difference, self._differs = case, difference, differs
        self._tries = 0

    def take(self, case: Case) -> bool:
        """Keeps `case` if it still fails."""
        self._tries += 1
        if self._tries > _MOST_TRIES or not (difference := self._differs(case)):
            return False
        self.case, self.difference = case, difference
        return True

    def fewest_steps(self) -> None:
        """Ends the graph at the first step that goes wrong, and starts it as late as it can."""
        self._end_early()
        self._start_late()
        if any(map(self.take, self.case.early_passes(_PASSES))):
            self.fewest_steps()

    def _end_early(self) -> None:
        whole, steps = self.case, self.case.graph.steps
        ends = [at for at, x in enumerate(steps) if not isinstance(x.op, LEAVES | SEVERAL | p.View)]
        last_use = {each: at for at, step in enumerate(steps) for each in step.operands}
        last_use |= dict.fromkeys(whole.graph.outputs, len(steps))

        def fails_by(end: int) -> bool:
            live = [at for at in ends if at <= end < last_use.get(at, 0)]
            return self.take(whole.part(live or [end]))

        bisect.bisect_left(ends, True, key=fails_by)
        while any(self.take(self.case.part(each)) for each in self._earlier_ends()):
            pass

    def _earlier_ends(self) -> Iterator[list[int]]:
        steps, outputs = self.case.graph.steps, list(dict.fromkeys(self.case.graph.outputs))
        if len(outputs) > 1:
            yield from ([at] for at in sorted(outputs))
            yield from ([x for x in outputs if x != at] for at in outputs if len(outputs) > 2)
        for at in outputs:
            before = list(steps[at].operands)
            for each in before:
                if isinstance(steps[each].op, SEVERAL | p.Broadcast):
                    before += steps[each].operands
                elif not isinstance(steps[each].op, LEAVES) and each not in outputs:
                    yield [each if x == at else x for x in outputs]

    def _start_late(self) -> None:
        whole, outputs = self.case, self.case.graph.outputs
        cuts = self._cuts()
        bisect.bisect_left(
            range(1, len(cuts) + 1),
            True,
            key=lambda n: not self.take(whole.part(outputs, cuts[:n])),
        )
        for origin in [self.case.origins[at] for at in reversed(self._cuts())]:
            if origin in self.case.origins:
                self.take(
                    self.case.part(self.case.graph.outputs, [self.case.origins.index(origin)])
                )

    def _cuts(self) -> list[int]:
        graph, known = self.case.graph, len(self.case.values)
        kept = LEAVES | SEVERAL | p.Broadcast
        ready = (at for at, step in enumerate(graph.steps[:known]) if not isinstance(step.op, kept))
        return [at for at in ready if at not in graph.outputs]

    def least_data(self) -> None:
        """Tries shorter lengths, around the wrong element, and then plainer numbers."""
        for old in sorted({n for x in self.case.inputs for n in x.shape if n > 1}, reverse=True):
            graph = self.case.graph
            places = zip(
                graph.steps[graph.outputs[0]].shape, self.difference.index or (), strict=False
            )
            wrong = next((at for size, at in places if size == old), None)
            lengths = sorted(n for n in {*_LENGTHS, *(old % x + x for x in (8, 64))} if n < old)
            starts = [0, old] if wrong is None else [wrong]
            cases = (
                _shortened(self.case, old, n, min(at, old - n)) for n in lengths for at in starts
            )
            any(self.take(each) for each in cases if each)
        for digits in (0, 2):
            inputs = [_rounded(each, digits) for each in self.case.inputs]
            if self.take(Case(self.case.graph, inputs, self.case.scalars, self.case.origins)):
                break


def _rounded(x: Array, digits: int) -> Array:
    with np.errstate(all="ignore"):
        return cast(np.asarray(cast(x, F64).round(digits)), x.dtype) if is_float(x.dtype) else x


def _resized(graph: Graph, old: int, new: int) -> Graph:
    steps = []
    for step in graph.steps:
        op = step.op
        if isinstance(op, p.Call | p.Loop):
            op = replace(op, body=_resized(op.body, old, new))
        elif isinstance(op, p.CheckIndex) and op.length == old:
            op = replace(op, length=new)
        elif isinstance(op, p.Slice):
            op = replace(op, starts=tuple(new - 1 if x == old - 1 else x for x in op.starts))
        steps.append(step._replace(op=op, shape=tuple(new if n == old else n for n in step.shape)))
    return Graph(tuple(steps), graph.outputs)


def _shortened(case: Case, old: int, new: int, start: int) -> Case | None:
    """With `new` positions of each axis of length `old`, if that still makes a graph."""
    window = slice(start, start + new)
    inputs = [
        x[(*(window if n == old else slice(None) for n in x.shape), ...)] for x in case.inputs
    ]
    graph = _resized(case.graph, old, new)
    try:
        validate(graph, [(x.shape, x.dtype) for x in inputs], [x.dtype for x in case.scalars])
    except GPUError:
        return None
    return Case(graph, [x.copy() for x in inputs], case.scalars, case.origins)
