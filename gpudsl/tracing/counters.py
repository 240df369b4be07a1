"""The counter of a loop over a `range`, with no overflow at the ends of its dtype."""

from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, U64, is_integer, promote
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Constant
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.operands import converted, fits, promotable
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.carries import type_of


class LoopCounter(NamedTuple):
    """Counts from `start` by `step`, and stops short of `stop` unless it `is_inclusive`."""

    start: Node
    stop: Node
    step: int
    is_inclusive: bool = False

    @property
    def trips(self) -> int | None:
        """The number of passes, if both bounds are constants."""
        start, stop = (
            int(x.op.value(x.dtype).item()) if isinstance(x.op, Constant) else None
            for x in (self.start, self.stop)
        )
        if start is None or stop is None:
            return None
        distance = (stop - start if self.step > 0 else start - stop) + self.is_inclusive
        return max(-(-distance // abs(self.step)), 0)

    def on_entry(self) -> list[Node]:
        """Whether there is a first pass, and the counter in it."""
        test = "less_equal" if self.is_inclusive else "less"
        return [apply(test, *self._ascending(self.start)), self.start]

    def after(self, counter: Node) -> list[Node]:
        """Whether another pass follows the one at `counter`, and the counter in it.

        The sum may wrap, but only when no pass follows.
        """
        stride = np.array(self.step % 2**64, U64).astype(counter.dtype)
        following = apply("add", counter, node.constant(stride))
        if abs(self.step) == 1 and not self.is_inclusive:  # It gets no further than `stop`.
            return [apply("less", *self._ascending(following)), following]
        low, high = (node.cast(x, U64) for x in self._ascending(counter))
        distance = apply("subtract", high, low)  # That of any two integers fits a uint64.
        too_short = min(abs(self.step) - self.is_inclusive, 2**64 - 1)
        return [apply("less", too_short, distance), following]

    def _ascending(self, counter: Node) -> tuple[Node, Node]:
        """`counter` and `stop`, with the one first that is lower while the loop runs."""
        return (counter, self.stop) if self.step > 0 else (self.stop, counter)


def counter_for(lower: Any, upper: Any, step: object) -> LoopCounter:
    """The counter of `range(lower, upper, step)`. A bound is a number or a tensor of rank 0."""
    if isinstance(step, Tensor):
        raise InvalidArgument(
            "fori_loop: the step must be a Python int, not a tensor: count the passes instead, "
            "and compute `lower + i * step` in the body"
        )
    if not (stride := integer("fori_loop: the step", step)):
        raise InvalidArgument("fori_loop: the step must not be 0")
    bounds = lower, upper
    dtype = promote(*map(promotable, bounds))
    if not is_integer(dtype) or any(type_of(bound).dtype == BOOL for bound in bounds):
        found = " and ".join(str(type_of(bound)) for bound in bounds)
        raise InvalidArgument(f"fori_loop: the bounds must fit one integer dtype, not be {found}")
    if dtype.itemsize < 8 and any(isinstance(x, int) and not fits(x, dtype) for x in bounds):
        dtype = I64
    # No dtype holds both -1 and a uint64, so a count down through 0 gets 0 as its last value.
    through_zero = dtype == U64 and stride < 0 and isinstance(upper, int) and upper == -1
    stop = converted(0 if through_zero else upper, dtype)
    return LoopCounter(converted(lower, dtype), stop, stride, through_zero)
