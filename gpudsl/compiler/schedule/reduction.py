"""One thread's accumulators for a reduction, on any device. Long float sums are compensated."""

from gpudsl.base.dtypes import I32, I64, is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.loops.floats import two_sum
from gpudsl.compiler.schedule.context import EmitterContext

# A float sum adds at most this many terms serially. The subtotals go into a compensated sum, so the
# whole error stays near that of one run, however long the sum is.
RUN = 32


def needs_runs(kernel: k.Kernel, loop: Loop, terms_per_iteration: int) -> bool:
    """Whether `loop` has a float sum so long that it must be added in runs of `RUN` iterations."""
    assert loop.axis is not None
    return kernel.axes[loop.axis].extent > 2 * RUN * terms_per_iteration and any(
        isinstance(op, k.Fold) and op.monoid == "sum" and is_float(dtype)
        for op, _, dtype in (kernel.values[value_id] for value_id in loop.folds)
    )


class Reduction:
    """The partial result of the fold `value_id`, while the loop over `axis` runs."""

    def __init__(
        self, context: EmitterContext, value_id: int, axis: int, lanes: int, in_runs: bool
    ) -> None:
        op, (self.operand,), self.dtype = context.kernel.values[value_id]
        assert isinstance(op, k.Fold)
        self.context, self.value_id, self.axis, self.monoid = context, value_id, axis, op.monoid
        position_dtype = I32 if context.kernel.axes[axis].extent < 2**30 else I64
        source_dtype = context.kernel.values[self.operand].dtype
        identity = monoids.identity(context.builder, op.monoid, source_dtype, position_dtype)
        initial = [x.splat(lanes) for x in identity]
        self._run = list(map(Accumulator, initial))
        compensated = in_runs and op.monoid == "sum" and is_float(self.dtype)
        self._total = [Accumulator(initial[0]) for _ in range(2 if compensated else 0)]

    def step(self, guard: Term | None = None) -> None:
        """Accumulates this iteration's term, where `guard` holds."""
        before = tuple(accumulator.get() for accumulator in self._run)
        position = self.context.index[self.axis]
        after = self.context.accumulate(self.monoid, before, self.operand, position)
        vector = self.context.vector
        mask = self.context.mask() if vector and vector.axis == self.axis else guard
        for accumulator, old, new in zip(self._run, before, after, strict=True):
            accumulator.set(new if mask is None else mask.select(new, old))

    def end_run(self) -> None:
        """Adds a run's subtotal to the compensated total, and starts a new run."""
        if self._total:
            high, error = two_sum(self._total[0].get(), self._run[0].get())
            self._total[0].set(high)
            self._total[1].set(self._total[1].get() + error)
            self._run[0].set(0.0)

    def state(self, lane_step: int | None) -> monoids.State:
        """This thread's result. With `lane_step`, the lanes lay along `axis` and are merged too."""
        state = tuple(accumulator.get() for accumulator in self._run)
        if self._total:
            high, error = (accumulator.get() for accumulator in self._total)
            finite = error - error == 0.0  # The rounding error of an infinite sum is NaN.
            state = (high + (finite.select(error, 0.0) + state[0]),)
        if lane_step is None:
            return state
        if len(state) == 2:  # An argmin's positions are so far those of the first lane.
            lane = self.context.builder.ramp(state[1].lanes, state[1].dtype)
            state = state[0], state[1] + lane * lane_step
        while state[0].lanes > 1:
            state = monoids.merge(self.monoid, *zip(*(x.halves() for x in state), strict=True))
        return state

    def finish(self, state: monoids.State) -> None:
        """Records the final `state` as the value of the fold."""
        self.context.terms[self.value_id] = state[-1].convert(self.dtype)
