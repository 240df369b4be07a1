"""Cuts a vector loop at run time, where its masks change or its gathers jump.

Within a segment a mask is one bool for all lanes, and a gather is an ordinary load.
"""

from collections.abc import Callable, Mapping
from functools import partial

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.cpu.context import CpuTarget, TaskContext
from gpudsl.compiler.schedule.cpu.lines import Segment, Slopes

_LEAST_VECTORS = 16  # A shorter loop is not cut for the sake of its masks.


class SegmentingContext(TaskContext):
    """Cuts the loops over the axes `segmented`. `known` gives the values that a segment decides."""

    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        super().__init__(kernel, target)
        self.segmented: dict[int, Slopes] = {}
        self.known: dict[int, Callable[[], Term]] = {}

    def find_segments(self, root: Loop, lanes: Mapping[int, int]) -> None:
        """Chooses among the innermost loops, given the `lanes` of those that are vectorised."""
        for loop in root.walk():
            if loop.axis is None or loop.inner() or lanes.get(loop.axis, 1) == 1:
                continue
            slopes = Slopes(self.kernel, loop.axis)
            slopes.tests.intersection_update(loop.values())
            slopes.gathers.intersection_update(loop.values())
            is_long = self.kernel.axes[loop.axis].extent >= _LEAST_VECTORS * lanes[loop.axis]
            if slopes.gathers or (slopes.tests and is_long):
                self.segmented[loop.axis] = slopes

    def main_loop(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Goes from one segment to the next. A vector that spans two takes no short cuts."""
        if axis not in self.segmented or lanes == 1:
            super().main_loop(axis, start, stop, lanes, body)
            return
        b, slopes, position = self.builder, self.segmented[axis], Accumulator(start)
        self.has_dead_code = True
        with b.when(start < stop), b.repeat() as again:
            segment = Segment(self, slopes, first := position.get())
            b.note_steps(first, start, b.literal(lanes))
            known = {
                x: partial(segment.load, x, segment.positions(x)) for x in sorted(slopes.gathers)
            }
            for test in sorted(slopes.tests):
                segment.holds(test)
            end = first + (segment.length().apply("min", stop - first) & -lanes)
            self.known = known | {x: partial(segment.holds, x) for x in slopes.tests}
            super().main_loop(axis, first, end, lanes, body)
            self.known, after = {}, end.apply("max", first + lanes)
            super().main_loop(axis, end, after, lanes, body)
            position.set(after)
            again(after < stop)

    def tail(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], object]
    ) -> None:
        """Its gathers, too, load consecutive elements if they can."""
        slopes, b = self.segmented.get(axis), self.builder

        def gather(value_id: int) -> Term:
            assert slopes is not None
            segment = Segment(self, slopes, self.index[axis])
            positions, dtype = segment.positions(value_id), self.kernel.values[value_id].dtype
            is_whole, result = (
                segment.length() >= stop - start,
                Accumulator(self.zero(dtype).splat(lanes)),
            )
            with b.when(is_whole):
                result.set(segment.load(value_id, positions))
            with b.when(is_whole ^ 1):
                result.set(self.evaluate(value_id))
            return result.get()

        outer = self.known
        self.known = {x: partial(gather, x) for x in slopes.gathers} if slopes else outer
        super().tail(axis, start, stop, lanes, body)
        self.known = outer
