"""The arithmetic of a scan on a GPU: states for runs of elements, and a thread's running total."""

from gpudsl.base.dtypes import I64, DType, is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term
from gpudsl.compiler.loops.floats import two_sum
from gpudsl.compiler.loops.monoids import State
from gpudsl.compiler.loops.number_parts import frexp, frexp_of_normal, ldexp
from gpudsl.compiler.lower.scan_ops import state_dtypes
from gpudsl.compiler.schedule.gpu.block_scan import Operator, choose


class States:
    """The states of a scan of `dtype`, as `state_dtypes` lays them out, with so many `lanes`."""

    def __init__(self, builder: Builder, scan: k.BlockScan, dtype: DType, lanes: int) -> None:
        self.monoid, self.is_segmented = scan.monoid, scan.inputs > 1
        self.is_scaled = scan.monoid == "prod" and is_float(dtype)
        self.is_rounded = scan.monoid == "sum" and is_float(dtype)
        (total,) = monoids.identity(builder, scan.monoid, dtype, I64)
        total = total.like(-0.0) if self.is_rounded else total  # A sum of nothing but -0 is -0.
        others = (builder.literal(0, x) for x in state_dtypes(scan.monoid, dtype, scan.inputs)[1:])
        self.identity = tuple(x.splat(lanes) for x in (total, *others))
        self.operator = Operator(self.merge, self.identity, commutes=not self.is_segmented)

    def of(self, x: Term, head: Term | None = None, start: Term | None = None) -> State:
        """The state of one element."""
        state = self._split(x)
        if head is None:
            return state
        if start is not None:
            state = choose(head, self._combined(self._split(start), state), state)
        return *state, head

    def extend(self, a: State, b: State) -> State:
        """The state of two adjacent runs. A mantissa may drift, so this suits only short chains."""
        if not self.is_segmented:
            return self._combined(a, b)
        return *choose(b[-1], b[:-1], self._combined(a[:-1], b[:-1])), a[-1] | b[-1]

    def merge(self, a: State, b: State) -> State:
        """Like `extend`, with any mantissa near 1 again."""
        state = self.extend(a, b)
        if not self.is_scaled:
            return state
        mantissa, carry = frexp_of_normal(state[0])
        return mantissa, state[1] + carry.convert(I64), *state[2:]

    def result(self, state: State) -> Term:
        """The total that a state stands for."""
        return ldexp(state[0], state[1]) if self.is_scaled else state[0]

    def _split(self, x: Term) -> State:
        if not self.is_scaled:
            return (x,)
        mantissa, exponent = frexp(x)
        return mantissa, exponent.convert(I64)

    def _combined(self, a: State, b: State) -> State:
        total = monoids.merge(self.monoid, a[:1], b[:1])
        return (*total, a[1] + b[1]) if self.is_scaled else total


class Carry:
    """A state that a loop adds to. A float sum is compensated, so its error does not grow."""

    def __init__(self, states: States, initial: State) -> None:
        self._states, self._parts = states, list(map(Accumulator, initial))
        self._excess = None
        if states.is_rounded:
            self._excess = Accumulator(initial[0].like(0).splat(initial[0].lanes))

    def get(self) -> State:
        """The state so far."""
        total, *others = (part.get() for part in self._parts)
        return total if self._excess is None else total - self._excess.get(), *others

    def add(self, state: State) -> None:
        """Appends a run."""
        before = tuple(part.get() for part in self._parts)
        for part, value in zip(self._parts, self._states.merge(before, state), strict=True):
            part.set(value)
        if self._excess is not None:
            _, error = two_sum(before[0], state[0])  # It is NaN for an infinite sum.
            excess = self._excess.get() - (error - error == 0.0).select(error, 0.0)
            self._excess.set(state[-1].select(0.0, excess) if self._states.is_segmented else excess)
