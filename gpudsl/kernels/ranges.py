"""The induction variable of `for i in range(...)`, with no overflow at the ends of the range."""

from __future__ import annotations

from collections.abc import Sequence

from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.arithmetic import binary, compare, select
from gpudsl.kernels.arrays import integer
from gpudsl.kernels.values import INT, Scalar, Value
from gpudsl.kernels.writer import Writer

_ZERO_STEP = "the step of a range is zero"


class RangeLoop:
    """The bounds and exit tests of a loop over a `range`.

    A range that is known to be non-empty is tested after each iteration, so the names that its body
    assigns are bound after the loop. Any other range is tested before each iteration.
    """

    def __init__(self, w: Writer, bounds: Sequence[Value]) -> None:
        zero, one = w.constant(0), w.constant(1)
        full = (zero, *bounds, one) if len(bounds) == 1 else (*bounds, one)[:3]
        start, stop, step = (Scalar(INT, integer(w, x, "a bound of a range")) for x in full)
        self.w, self.start, self.stop, self.step = w, start, stop, step
        if step.known == 0:
            raise w.error(_ZERO_STEP, "give it another")
        if step.known is None:
            is_zero = w.operand(compare(w, "equal", step, zero))
            w.code.append(s.If(is_zero, (s.Fail(w.reason(_ZERO_STEP)),)))
        known = [start.known, stop.known, step.known]
        self._known = range(0) if None in known else range(*known)
        self._descending = (
            compare(w, "less", step, zero) if step.known is None else w.constant(step.known < 0)
        )

    def is_past(self, counter: Scalar) -> Scalar:
        """The exit test before an iteration. It also records the upper bound of `counter`."""
        w = self.w
        if self._known:
            ends = self._known[0], self._known[-1]
            if min(ends) >= 0 and max(ends) < 2**63 - 1:
                w.upper_bounds[counter.operand] = s.Literal.of(max(ends) + 1, INT.dtype)
            return w.constant(False)
        start = self.start.known
        if self._descending.known is False and start is not None and start >= 0:
            w.upper_bounds[counter.operand] = w.operand(self.stop)
        is_below = compare(w, "less_equal", counter, self.stop)
        return select(w, self._descending, is_below, compare(w, "less_equal", self.stop, counter))

    def is_last(self, counter: Scalar) -> Scalar:
        """The exit test after an iteration."""
        if not self._known:
            return self.w.constant(False)
        return compare(self.w, "equal", counter, self.w.constant(self._known[-1]))

    def after(self, counter: Scalar) -> Scalar:
        """The next value of `counter`, or the stop if the step would overflow."""
        w = self.w
        following = binary(w, "add", counter, self.step)
        if self._known or self.step.known in (1, -1):
            return following
        tests = compare(w, "less", counter, following), compare(w, "less", following, counter)
        return select(w, select(w, self._descending, *tests), self.stop, following)
