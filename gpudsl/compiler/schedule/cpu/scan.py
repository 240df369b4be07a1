"""The state of a scan, while one thread goes along its axis."""

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import two_sum
from gpudsl.compiler.schedule.context import EmitterContext


class Carry:
    """For value `at`. A float sum keeps the `debt` of its roundings, so its error does not grow."""

    def __init__(self, frame: EmitterContext, at: int, axis: int) -> None:
        op, (self.operand, start, _), dtype = frame.kernel.values[at]
        assert isinstance(op, k.Scan)
        self.frame, self.axis, self.monoid = frame, axis, op.monoid
        first = frame.terms[start].spread(frame.vector.lanes if frame.vector else 1)
        self.total = Accumulator(first)
        is_rounded = op.monoid == "sum" and is_float(dtype)
        self.debt = Accumulator(first.like(0).spread(first.lanes)) if is_rounded else None

    def join(self, a: Term, b: Term) -> Term:
        """The monoid's operation."""
        return monoids.merge(self.monoid, (a,), (b,))[0]

    def step(self) -> Term:
        """The running totals of this pass."""
        terms = last = self.frame.terms[self.operand]
        if (vector := self.frame.vector) and vector.axis == self.axis:
            terms = self.prefixes(terms.spread(vector.lanes))
            last = terms.part(vector.lanes - 1, 1)
        before = self.total.get()
        if self.debt is None:
            self.total.set(self.join(before, last))
            return self.join(before, terms)
        debt, (total, lost) = self.debt.get(), two_sum(before, last)
        self.total.set(total)
        self.debt.set(debt - (lost - lost == 0.0).select(lost, 0.0))
        return before + (terms - debt)

    def prefixes(self, x: Term) -> Term:
        """In each round, the upper half of each group of lanes takes in the last of the lower."""
        lanes = range(x.lanes)
        for half in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
            joined = self.join(x.permute(x, [n & -2 * half | half - 1 for n in lanes]), x)
            x = x.permute(joined, [n + x.lanes * bool(n & half) for n in lanes])
        return x
