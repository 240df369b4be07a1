"""Computes sums of digits for a vector of positions, and reads memory at them.

A vector is cut into as few runs as its alignment allows. Within a run the sums are one scalar plus
a constant pattern. So a read is a scalar load and a splat, or a short load and a fixed shuffle.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import U32, DType
from gpudsl.base.integers import next_power_of_two
from gpudsl.compiler.digits import Digit, Progression, combined_pattern, dense_run
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.alignment import alignment
from gpudsl.compiler.loops.builder import Builder, Term, stack

_MOST_RUNS = 8  # A vector that would need more computes the digits of each lane.


class Numeral(NamedTuple):
    """The `digits` of a position, which is `first` in the first lane and goes up by `step`."""

    first: Term
    step: int
    digits: Sequence[Digit]

    def progression(self) -> Progression:
        """What is known of it when the kernel is compiled."""
        return Progression(self.digits, self.step, alignment(self.first))

    def at(self, position: Term) -> Term:
        """The sum of the digits of a uint32, but for those that its alignment makes 0."""
        b, total, aligned = position.builder, position.like(0), alignment(position)
        for divisor, modulus, weight in self.digits:
            if modulus and aligned % (divisor * modulus) == 0:
                continue
            digit = position if divisor == 1 else _quotient(position, divisor)
            if modulus:
                digit = digit % modulus if modulus & modulus - 1 else digit & modulus - 1
            total += digit * (1 if weight == 1 else b.size(("weight", weight), weight).convert(U32))
        return total


def _quotient(x: Term, divisor: int) -> Term:
    return x / divisor if divisor & divisor - 1 else x >> divisor.bit_length() - 1


def sum_in_lane(b: Builder, numerals: Sequence[Numeral], lane: int) -> Term:
    """The sum of all the digits in one lane, as a uint32."""
    sums = (x.at(x.first.convert(U32) + lane * x.step) for x in numerals)
    return sum(sums, b.literal(0, U32))


def sum_in_lanes(b: Builder, numerals: Sequence[Numeral], lanes: int) -> Term:
    """The same in every lane. It is a scalar if the lanes are known to agree."""
    moving, run = [x for x in numerals if x.step], lanes
    progressions = [x.progression() for x in moving]
    while not all(x.repeats_every(run) for x in progressions) and run > 1:
        run //= 2
    if _is_fragmented(lanes, run):
        ramp = b.ramp(lanes, U32)
        sums = (x.at(x.first.convert(U32) + ramp * x.step) for x in moving)
        return sum(sums, sum_in_lane(b, [x for x in numerals if not x.step], 0))
    starts = [sum_in_lane(b, numerals, lane) for lane in range(0, lanes, run)]
    total = starts[0] if run == lanes else stack([x.splat(run) for x in starts])
    if any(combined_pattern(progressions, run)):
        within = b.ramp(lanes, U32) & run - 1
        total += sum((x.at(within * x.step) for x in moving), b.literal(0, U32))
    return total


def load_in_runs(
    memory: ir.Memory,
    base: Term,
    numerals: Sequence[Numeral],
    dtype: DType,
    lanes: int,
    size: Term | None,
) -> Term | None:
    """The elements at `base` plus the digits, or None if they do not lie in a few dense runs.

    If some lanes are inactive, and so may lie past the end of `memory`, `size` is its length.
    """
    b, progressions = base.builder, [x.progression() for x in numerals if x.step]
    run = dense_run(progressions, lanes)
    if _is_fragmented(lanes, run):
        return None
    pattern, runs = combined_pattern(progressions, run), []
    span = max(pattern) + 1
    width = next_power_of_two(span)
    for lane in range(0, lanes, run):
        first = base + sum_in_lane(b, numerals, lane).convert(b.index)
        count = None if span == width else b.literal(span)
        is_aligned = alignment(first) % width == 0
        if size is not None and (lane or span > 1):
            first = first.apply("min", size - 1)
            count = (size - first).apply("min", span) if span > 1 else None
        access = b.access(memory, first, 1, count)._replace(aligned=is_aligned and count is None)
        loaded = b.load(access, dtype, width)
        is_in_order = span == 1 or pattern == list(range(run))
        runs.append(loaded if is_in_order else loaded.permute(loaded, pattern))
    return runs[0] if run == lanes else stack([x.splat(run) for x in runs])


def _is_fragmented(lanes: int, run: int) -> bool:
    return lanes > run * _MOST_RUNS or lanes > run == 1
