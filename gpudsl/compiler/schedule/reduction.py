"""The accumulators of a fold, for one thread of any device."""

from gpudsl.base.dtypes import I32, I64, is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.functions import two_sum
from gpudsl.compiler.schedule.context import EmitterContext

# A float sum adds at most this many terms in a row. The subtotals are then added without error,
# so the whole error stays near that of one such run, however long the sum is.
RUN = 32


def needs_runs(kernel: k.Kernel, loop: Loop, together: int) -> bool:
    """Whether `loop` has a long float sum, even though each pass takes `together` terms."""
    assert loop.axis is not None
    return kernel.axes[loop.axis].extent > 2 * RUN * together and any(
        isinstance(op, k.Fold) and op.monoid == "sum" and is_float(dtype)
        for op, _, dtype in (kernel.values[at] for at in loop.folds)
    )


class Reduction:
    """Value `at` of a kernel, while the loop over `axis` runs."""

    def __init__(
        self, frame: EmitterContext, at: int, axis: int, lanes: int, in_runs: bool
    ) -> None:
        op, (self.operand,), self.dtype = frame.kernel.values[at]
        assert isinstance(op, k.Fold)
        self.frame, self.at, self.axis, self.monoid = frame, at, axis, op.monoid
        position = I32 if frame.kernel.axes[axis].extent < 2**30 else I64
        source = frame.kernel.values[self.operand].dtype
        initial = [
            x.spread(lanes) for x in monoids.identity(frame.builder, op.monoid, source, position)
        ]
        self._run = list(map(Accumulator, initial))
        compensated = in_runs and op.monoid == "sum" and is_float(self.dtype)
        self._total = [Accumulator(initial[0]) for _ in range(2 if compensated else 0)]

    def step(self, counts: Term | None = None) -> None:
        """Takes in the term of this pass, if it `counts`."""
        before = tuple(each.get() for each in self._run)
        after = self.frame.absorb(self.monoid, before, self.operand, self.frame.index[self.axis])
        vector = self.frame.vector
        mask = vector.mask() if vector and vector.axis == self.axis else counts
        for accumulator, old, new in zip(self._run, before, after, strict=True):
            accumulator.set(new if mask is None else mask.select(new, old))

    def end_run(self) -> None:
        """Moves a sum's subtotal to its total."""
        if self._total:
            high, lost = two_sum(self._total[0].get(), self._run[0].get())
            self._total[0].set(high)
            self._total[1].set(self._total[1].get() + lost)
            self._run[0].set(0.0)

    def state(self, lane_step: int | None) -> monoids.State:
        """What the thread has found. `lane_step` is given if the lanes were along the axis."""
        state = tuple(each.get() for each in self._run)
        if self._total:
            high, lost = (each.get() for each in self._total)
            finite = lost - lost == 0.0  # What an infinite sum has lost is NaN.
            state = (high + (finite.select(lost, 0.0) + state[0]),)
        if lane_step is None:
            return state
        if len(state) == 2:  # Each lane has kept the position of the first lane.
            lane = self.frame.builder.ramp(state[1].lanes, state[1].dtype)
            state = state[0], state[1] + lane * lane_step
        while state[0].lanes > 1:
            state = monoids.merge(self.monoid, *zip(*(x.halves() for x in state), strict=True))
        return state

    def finish(self, state: monoids.State) -> None:
        """Gives the value its result."""
        self.frame.terms[self.at] = state[-1].convert(self.dtype)
