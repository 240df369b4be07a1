"""The running total of a scan, while one thread goes along its axis."""

from gpudsl.base.dtypes import I64, is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import two_sum
from gpudsl.compiler.loops.number_parts import frexp, frexp_of_normal, ldexp
from gpudsl.compiler.schedule.context import EmitterContext
from gpudsl.graph.primitives import Monoid

_OUT_OF_RANGE = 1 << 30  # No vector of factors brings back a product with this exponent.


class Carry:
    """The state of the scan `value_id`.

    A float sum is compensated, so its error does not grow. A float product keeps its exponent
    apart, so it can leave the range and come back. Its start must be near 1.
    """

    def __init__(self, context: EmitterContext, value_id: int, axis: int) -> None:
        op, (self.operand, start, _), dtype = context.kernel.values[value_id]
        assert isinstance(op, k.Scan)
        self.context, self.axis, self.monoid = context, axis, op.monoid
        first = context.terms[start].splat(context.vector.lanes if context.vector else 1)
        self.total = Accumulator(first)
        is_rounded = op.monoid == "sum" and is_float(dtype)
        self.compensation = Accumulator(first.like(0).splat(first.lanes)) if is_rounded else None
        is_scaled = op.monoid == "prod" and is_float(dtype)
        zero = context.builder.literal(0, I64, first.lanes)
        self.exponent = Accumulator(zero) if is_scaled else None

    def step(self) -> Term:
        """Advances by one iteration, and gives its running totals."""
        x, before = self.context.terms[self.operand], self.total.get()
        if self.exponent is not None:
            return self._scaled_step(x, before, self.exponent)
        terms, last = self._prefixes(self.monoid, x)
        if self.compensation is None:
            self.total.set(_combine(self.monoid, before, last))
            return _combine(self.monoid, before, terms)
        compensation, (total, error) = self.compensation.get(), two_sum(before, last)
        self.total.set(total)
        self.compensation.set(compensation - (error - error == 0.0).select(error, 0.0))
        return before + (terms - compensation)

    def _scaled_step(self, x: Term, before: Term, exponent: Accumulator) -> Term:
        (mantissas, exponents), scale = frexp(x), exponent.get()
        mantissas, last_mantissa = self._prefixes("prod", mantissas)
        exponents, last_exponent = self._prefixes("sum", exponents)
        total, carry = frexp_of_normal(before * last_mantissa)
        self.total.set(total)
        exponent.set(scale + (last_exponent + carry).convert(I64))
        scale = scale.apply("min", _OUT_OF_RANGE).apply("max", -_OUT_OF_RANGE)
        return ldexp(before * mantissas, exponents + scale.convert(exponents.dtype))

    def _prefixes(self, monoid: Monoid, x: Term) -> tuple[Term, Term]:
        """This iteration's own running totals, by Sklansky's algorithm, and the last of them."""
        vector = self.context.vector
        if vector is None or vector.axis != self.axis:
            return x, x
        x, lanes = x.splat(vector.lanes), range(vector.lanes)
        for half in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
            combined = _combine(monoid, x.permute(x, [n & -2 * half | half - 1 for n in lanes]), x)
            x = x.permute(combined, [n + x.lanes * bool(n & half) for n in lanes])
        return x, x.extract(vector.lanes - 1, 1)


def _combine(monoid: Monoid, a: Term, b: Term) -> Term:
    return monoids.merge(monoid, (a,), (b,))[0]
