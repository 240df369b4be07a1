"""The running total of a scan, while one thread goes along its axis."""

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import two_sum
from gpudsl.compiler.schedule.context import EmitterContext


class Carry:
    """The state of the scan `value_id`. A float sum is compensated, so its error does not grow."""

    def __init__(self, context: EmitterContext, value_id: int, axis: int) -> None:
        op, (self.operand, start, _), dtype = context.kernel.values[value_id]
        assert isinstance(op, k.Scan)
        self.context, self.axis, self.monoid = context, axis, op.monoid
        first = context.terms[start].splat(context.vector.lanes if context.vector else 1)
        self.total = Accumulator(first)
        is_rounded = op.monoid == "sum" and is_float(dtype)
        self.compensation = Accumulator(first.like(0).splat(first.lanes)) if is_rounded else None

    def combine(self, a: Term, b: Term) -> Term:
        """The monoid's operation."""
        return monoids.merge(self.monoid, (a,), (b,))[0]

    def step(self) -> Term:
        """Advances by one iteration, and gives its running totals."""
        terms = last = self.context.terms[self.operand]
        if (vector := self.context.vector) and vector.axis == self.axis:
            terms = self.prefixes(terms.splat(vector.lanes))
            last = terms.extract(vector.lanes - 1, 1)
        before = self.total.get()
        if self.compensation is None:
            self.total.set(self.combine(before, last))
            return self.combine(before, terms)
        compensation, (total, error) = self.compensation.get(), two_sum(before, last)
        self.total.set(total)
        self.compensation.set(compensation - (error - error == 0.0).select(error, 0.0))
        return before + (terms - compensation)

    def prefixes(self, x: Term) -> Term:
        """An inclusive scan across the lanes of `x`, by Sklansky's algorithm."""
        lanes = range(x.lanes)
        for half in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
            combined = self.combine(x.permute(x, [n & -2 * half | half - 1 for n in lanes]), x)
            x = x.permute(combined, [n + x.lanes * bool(n & half) for n in lanes])
        return x
