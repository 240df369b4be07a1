"""Convolution as direct loops, for too few filters or terms to fill the tiles of a product.

A thread sums a *strip* of results for each of a few filters, in registers. Neighbouring threads
have neighbouring results, so their accesses coalesce. A strip runs down an image, and short windows
are unrolled, so each element that is loaded serves all the results of the strip that take it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.integers import ceil_div, next_power_of_two, previous_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY, CodegenTarget
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.convolution import Geometry, Windowed
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.gpu.costs import RESIDENT
from gpudsl.compiler.schedule.gpu.windows import (
    PhaseAxis,
    Windows,
    digits_of,
    farthest,
    most_taps,
    with_axes,
)

_RUN = 256  # The most terms to add serially, before the sums are added to separate totals.
_MOST_FILTERS, _LONGEST_STRIP, _MOST_SUMS = 4, 8, 16  # Of one thread.
_LONGEST_UNROLLED, _MOST_WEIGHTS = 7, 25  # Taps along an axis, and weights in registers at once.


class _Strips(NamedTuple):
    """A thread has so many `filters`, at `length` positions of `axis`.

    Attributes:
        is_adjacent: Whether those are consecutive. If not, they are spread evenly along the axis.
        unrolled: For each axis, how many of its taps are unrolled: all, or 1.
    """

    filters: int
    axis: int
    length: int
    is_adjacent: bool
    unrolled: tuple[int, ...]

    def counts(self, geometry: Geometry) -> list[int]:
        """The grid of tasks: images, groups, filters, and each axis's positions and phases."""
        counts = [geometry.batch, geometry.groups, ceil_div(geometry.outputs, self.filters)]
        for axis, sweep in enumerate(geometry.sweeps):
            counts.append(ceil_div(sweep.results, self.length if axis == self.axis else 1))
            counts.append(geometry.transposed[axis].stride if geometry.transposed else 1)
        return counts


def _choose_strips(geometry: Geometry, target: CodegenTarget) -> _Strips:
    """The longest strips that leave enough threads to fill the device."""
    results = [sweep.results for sweep in geometry.sweeps]
    filters = ceil_div(geometry.outputs, ceil_div(geometry.outputs, _MOST_FILTERS))
    is_adjacent = len(results) > 1 and results[-2] > 1 and results[-1] > TINY
    axis = len(results) - 2 if is_adjacent else results.index(max(results))
    planes = geometry.batch * geometry.groups * ceil_div(geometry.outputs, filters)
    spare = planes * math.prod(results) * geometry.slots // (target.spec.units * RESIDENT)
    most = min(_LONGEST_STRIP, _MOST_SUMS // filters, next_power_of_two(results[axis]), spare)
    unrolled = [1] * len(results)
    down, across = geometry.sweeps[axis].taps, geometry.sweeps[-1].taps
    if not geometry.transposed:  # Its taps depend on the phase.
        unrolled[axis] = down if down <= _LONGEST_UNROLLED else 1
        if across <= _LONGEST_UNROLLED and filters * across * unrolled[axis] <= _MOST_WEIGHTS:
            unrolled[-1] = across
    return _Strips(filters, axis, previous_power_of_two(most), is_adjacent, tuple(unrolled))


class DirectConvolution(BlockContext):
    """It needs no shared memory and no barrier, so it takes any convolution on any device."""

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, found: Windowed) -> None:
        self.found, self.geometry = found, found.geometry
        self.strips = strips = _choose_strips(self.geometry, target)
        counts = strips.counts(self.geometry)
        reach = max(math.prod(counts), farthest(self.geometry) * _LONGEST_STRIP)
        super().__init__(with_axes(kernel, reach)[0], target, target.threads)
        self.windows, self.dtype = Windows(self, found), kernel.values[found.result].dtype
        self.layout = f"direct, {strips.filters} filters by {strips.length} positions"
        b = self.builder
        self.apart = 1 if strips.is_adjacent else b.size("apart", counts[3 + 2 * strips.axis])
        with (
            self.grid_stride_loop(math.prod(counts), self.threads) as (first, total),
            b.when(first + self.thread < total),
        ):
            task = self.windows.unflatten("task", first + self.thread, counts)
            self.index[found.image], self.index[found.group], block = task[:3]
            self.rows = [block * strips.filters + row for row in range(strips.filters)]
            self.positions, phase = task[3::2], self.windows.phase(task[4::2])
            self.positions[strips.axis] *= strips.length if strips.is_adjacent else 1
            self.write_strip(phase, self.sum_up(phase))

    def zeros(self) -> list[Accumulator]:
        """A zeroed sum for each position of the strip and each filter."""
        zero = self.builder.literal(0, self.dtype)
        return [Accumulator(zero) for _ in range(self.strips.length * self.strips.filters)]

    def sum_up(self, phase: Sequence[PhaseAxis]) -> list[Accumulator]:
        """One loop, in runs, takes the channels and the taps that are not unrolled."""
        b, geometry, unrolled = self.builder, self.geometry, self.strips.unrolled
        trips = [taps // each for taps, each in zip(most_taps(geometry), unrolled, strict=True)]
        radices = [x.taps if n > 1 else None for x, n in zip(phase, trips, strict=True)]
        counted = (x.taps.count for x, n in zip(phase, unrolled, strict=True) if n == 1)
        length = math.prod(counted, start=b.size("channels", geometry.channels))
        most, run = geometry.channels * math.prod(trips), _RUN // math.prod(unrolled)

        def sum_run(start: Term, stop: Term) -> list[Accumulator]:
            sums = self.zeros()
            with b.loop(start, stop) as term:
                channel, *taps = digits_of(term, radices)
                self.multiply(sums, phase, channel, taps)
            return sums

        if most == 1 and not geometry.transposed:
            self.multiply(sums := self.zeros(), phase, b.literal(0), [b.literal(0)] * len(phase))
            return sums
        if most <= run:
            return sum_run(b.literal(0), length)
        totals = self.zeros()
        with b.loop(0, length, run) as start:
            sums = sum_run(start, (start + run).apply("min", length))
            for total, part in zip(totals, sums, strict=True):
                total.set(total.get() + part.get())
        return totals

    def multiply(
        self, sums: list[Accumulator], phase: Sequence[PhaseAxis], channel: Term, taps: list[Term]
    ) -> None:
        """Adds the terms of one channel, for all the unrolled taps from `taps` on."""
        self.index[self.found.channel] = channel
        totals, elements = [x.get() for x in sums], dict[tuple[object, ...], Term]()
        origins = list(map(PhaseAxis.source, phase, self.positions, taps))
        for offsets in itertools.product(*map(range, self.strips.unrolled)):
            weights = self.weights(phase, channel, list(map(Term.__add__, taps, offsets)))
            for place in range(self.strips.length):
                reaches = [self.reach(x, n, place, offsets[n]) for n, x in enumerate(phase)]
                if (key := tuple(x.operand for x in reaches)) not in elements:
                    elements[key] = self.element(list(map(Term.__add__, origins, reaches)))
                for n, weight in enumerate(weights, place * len(weights)):
                    totals[n] = weight.mad(elements[key], totals[n])
        for accumulator, total in zip(sums, totals, strict=True):
            accumulator.set(total)

    def reach(self, along: PhaseAxis, axis: int, place: int, tap: int) -> Term:
        """How far the input moves for a place in the strip and a tap. Literals show overlaps."""
        b, sweep, strips = self.builder, self.geometry.sweeps[axis], self.strips
        place = place if axis == strips.axis else 0
        if max(sweep.stride, sweep.dilation) <= TINY and (strips.is_adjacent or not place):
            return b.literal(place * sweep.stride + tap * sweep.dilation)
        return b.literal(place) * self.apart * along.stride + b.literal(tap) * along.step

    def element(self, coordinates: list[Term]) -> Term:
        """An element of the padded input. A last strip may reach past even that."""
        windows, strips = self.windows, self.strips
        self.index[self.found.source] = windows.flat_source(coordinates)
        inside = [
            coordinate < windows.lengths[axis]
            for axis, coordinate in enumerate(coordinates)
            if windows.is_padded(axis) or (axis == strips.axis and strips.length > 1)
        ]
        return windows.read(self.found.input, inside).get()

    def weights(self, phase: Sequence[PhaseAxis], channel: Term, taps: list[Term]) -> list[Term]:
        """An element of each of the thread's filters. Those past the last filter repeat it."""
        b, found, geometry, weights = self.builder, self.found, self.geometry, []
        element = self.windows.flat_element(phase, taps)
        if geometry.transposed:
            self.index[found.inner] = element * b.size("channels", geometry.channels) + channel
        else:
            self.index[found.inner] = channel * b.size("all taps", geometry.taps) + element
        for row in self.rows:
            is_ragged = geometry.outputs % self.strips.filters
            self.index[found.row] = row.apply("min", self.outputs() - 1) if is_ragged else row
            self.compute([found.weight])
            weights.append(self.terms[found.weight])
        return weights

    def outputs(self) -> Term:
        """The number of filters in a group."""
        return self.builder.size("outputs", self.geometry.outputs)

    def write_strip(self, phase: Sequence[PhaseAxis], sums: list[Accumulator]) -> None:
        """Runs the epilogue on each sum that is a result."""
        b, found, strips = self.builder, self.found, self.strips
        points = itertools.product(range(strips.length), self.rows)
        for total, (place, row) in zip(sums, points, strict=True):
            positions = list(self.positions)
            positions[strips.axis] += b.literal(place) * self.apart
            self.index[found.row] = row
            self.index[found.column], inside = self.windows.flat_result(phase, positions)
            inside = inside if self.geometry.transposed else [inside[strips.axis]]
            inside += [row < self.outputs()] if self.geometry.outputs % strips.filters else []
            with b.when(self.windows.all_of(inside)):
                self.epilogue(found.result, total.get())
