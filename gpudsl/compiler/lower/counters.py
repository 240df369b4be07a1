"""Sums bools and narrow integers in the narrowest counters that cannot overflow.

A sum of them is cast to 64 bits in the graph, which would leave a vector an eighth of its lanes.
Each stage of a split sum has a counter of its own, which is thus flushed at a chunk's end.
"""

from collections.abc import Sequence

import numpy as np

from gpudsl.base.dtypes import BOOL, DType, extremes, is_float
from gpudsl.compiler.lower.facts import last_long_axis
from gpudsl.graph.graph import Step
from gpudsl.graph.primitives import Map, View

MOST_COUNTED = 1 << 15  # A chunk of this many bools fits a 16-bit counter.
# Masked vectors of under 4-byte elements are slow on most processors. So a counter is that narrow
# only if a row fills this many bytes with it.
_LEAST_ROW_BYTES = 256


def summand(steps: Sequence[Step], x: int) -> int | None:
    """The bools or narrow integers that the step `x` is a widening cast of, if it is one."""
    op, operands, _, dtype = steps[x]
    if op != Map("cast") or is_float(narrow := steps[operands[0]].dtype):
        return None
    return operands[0] if narrow.itemsize < min(4, dtype.itemsize) else None


def counter(steps: Sequence[Step], x: int, terms: int, wide: DType, least_bytes: int) -> DType:
    """The dtype in which to add that many elements of `x`, for the same sum as in `wide`."""
    _, _, shape, dtype = steps[x]
    low, high = (terms * int(bound) for bound in extremes(dtype))
    if is_float(wide) and max(-low, high) > 2 << np.finfo(wide).nmant:
        return wide  # The sum is rounded.
    axis = last_long_axis(shape)
    row = 1 if axis is None else shape[axis]
    least_bytes = max(least_bytes, min(4, _LEAST_ROW_BYTES // row), _compared_bytes(steps, x))
    for size in (1, 2, 4):
        narrow = np.dtype(f"{'i' if low else 'u'}{size}")
        least, greatest = extremes(narrow)
        if least_bytes <= size < wide.itemsize and least <= low and high <= greatest:
            return narrow
    return wide


def _compared_bytes(steps: Sequence[Step], x: int) -> int:
    """The size of the numbers that a mask comes from. To pack its lanes would gain nothing."""
    while steps[x].dtype == BOOL and isinstance(steps[x].op, Map | View):
        x = max(steps[x].operands, key=lambda operand: len(steps[operand].shape))
    return steps[x].dtype.itemsize
