"""Counts through a `range`, without overflow at its ends."""

from __future__ import annotations

from collections.abc import Sequence

from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.arithmetic import binary, compare, select
from gpudsl.kernels.arrays import integer
from gpudsl.kernels.values import INT, Scalar, Value
from gpudsl.kernels.writer import Writer

_ZERO_STEP = "the step of a range is zero"


class Counter:
    """A range that is known not to be empty is tested after each trip, and any other before.

    So what the first kind assigns is bound once the loop is over.
    """

    def __init__(self, w: Writer, bounds: Sequence[Value]) -> None:
        zero, one = w.constant(0), w.constant(1)
        full = (zero, *bounds, one) if len(bounds) == 1 else (*bounds, one)[:3]
        start, stop, step = (Scalar(INT, integer(w, x, "a bound of a range")) for x in full)
        self.w, self.start, self.stop, self.step = w, start, stop, step
        if step.known == 0:
            raise w.refusal(_ZERO_STEP, "give it another")
        if step.known is None:
            is_zero = w.operand(compare(w, "equal", step, zero))
            w.code.append(s.If(is_zero, (s.Fail(w.reason(_ZERO_STEP)),)))
        known = [start.known, stop.known, step.known]
        self._known = range(0) if None in known else range(*known)
        self._falls = (
            compare(w, "less", step, zero) if step.known is None else w.constant(step.known < 0)
        )

    def is_past(self, at: Scalar) -> Scalar:
        """Whether the loop is over before this trip. It also notes what is known of `at`."""
        w = self.w
        if self._known:
            ends = self._known[0], self._known[-1]
            if min(ends) >= 0 and max(ends) < 2**63 - 1:
                w.ranges[at.operand] = s.Literal.of(max(ends) + 1, INT.dtype)
            return w.constant(False)
        if self._falls.known is False and self.start.known is not None and self.start.known >= 0:
            w.ranges[at.operand] = w.operand(self.stop)
        ways = compare(w, "less_equal", at, self.stop), compare(w, "less_equal", self.stop, at)
        return select(w, self._falls, *ways)

    def is_last(self, at: Scalar) -> Scalar:
        """Whether it is over after this trip."""
        w = self.w
        return (
            compare(w, "equal", at, w.constant(self._known[-1]))
            if self._known
            else w.constant(False)
        )

    def after(self, at: Scalar) -> Scalar:
        """The next value, or the stop if that would overflow."""
        w = self.w
        following = binary(w, "add", at, self.step)
        if self._known or self.step.known in (1, -1):
            return following
        ways = compare(w, "less", at, following), compare(w, "less", following, at)
        return select(w, select(w, self._falls, *ways), self.stop, following)
