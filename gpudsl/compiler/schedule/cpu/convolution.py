"""The CPU's convolution specialist: an implicit GEMM, which stores no windows.

The rows of the product are output channels, and its columns are positions. For each K-tile a task
packs a few channels of the input, as convolution_layout.py describes. The micro-kernel then loads
each term's vectors at an offset from a table.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gpudsl.base.dtypes import I32, I64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY, Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.convolution import (
    Geometry,
    Windowed,
    can_contract,
    find_convolution,
    geometry_of,
    lower_convolution,
)
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.convolution_layout import choose_layout, k_tile
from gpudsl.compiler.schedule.cpu.depthwise import Depthwise, is_depthwise
from gpudsl.compiler.schedule.cpu.tiles import K_TILE
from gpudsl.compiler.schedule.cpu.windows import WindowContext
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph.graph import Graph, Step, is_call

_CACHED_BYTES = 512 << 10  # Weights of no more bytes are not prefetched.


def convolution_specialist(target: CpuTarget) -> Specialist[ir.Routine]:
    """It takes any convolution with more than a few positions, depthwise ones too."""
    return Specialist(partial(_claims, target.processor), lower_convolution, partial(_emit, target))


def _claims(processor: Processor, graph: Graph, step: Step) -> bool:
    is_named = is_call(step, "convolution")
    return is_named and fits(processor, graph, step, geometry_of(graph.steps, step))


def fits(processor: Processor, graph: Graph, step: Step, geometry: Geometry) -> bool:
    """Whether `Convolution` can emit a call, and it has more than a few positions."""
    return (
        can_contract(graph, step, geometry)
        and math.prod(step.shape[3:]) > TINY
        and step.dtype.itemsize >= 4
        and choose_layout(geometry, step.dtype.itemsize, processor) is not None
    )


def _emit(target: CpuTarget, kernel: k.Kernel) -> ir.Routine | None:
    found = find_convolution(kernel)
    if found is None or found.geometry.transposed:
        return None
    is_direct = is_depthwise(found.geometry, kernel.values[found.result].dtype.itemsize)
    return (Depthwise if is_direct else Convolution)(kernel, target, found).finish("convolution")


class Convolution(WindowContext):
    """Scratch holds the packed input in `planes`, the terms' `offsets` there, and `sums`."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, found: Windowed) -> None:
        super().__init__(kernel, target, found)
        geometry, dtype, b = self.geometry, self.dtype, self.builder
        layout = choose_layout(geometry, dtype.itemsize, target.processor)
        assert layout is not None
        self.layout = layout
        self.tile_rows, self.span = layout.rows, layout.vectors * self.width

        depth, channels = k_tile(geometry)
        # A packed vector may pass the end. An odd length spreads planes over the cache's sets.
        plane = (ceil_div(layout.positions + layout.halo, self.width) + 1 | 1) * self.width
        channel = plane * math.prod(x.number for x in layout.planes)
        self.plane, self.channel_pitch = b.size("plane", plane), b.size("channel", channel)
        self.pitch = b.size("sums pitch", layout.positions + self.width)
        self.planes = self.array("planes", channels * channel)
        self.rows = self.array("rows", self.tile_rows * K_TILE + self.tile_lanes)
        self.offsets = self.scratch("offsets", geometry.slots * K_TILE * I32.itemsize)
        terms = geometry.channels * geometry.taps
        kept = layout.outputs if terms > depth else self.tile_rows
        self.slot_size = kept * (layout.positions + self.width)
        self.sums = self.array("sums", geometry.slots * self.slot_size)
        self.advance = b.size("sums advance", layout.positions + self.width if terms > depth else 0)
        first, stop = self.locate_task()
        with b.loop(0, b.size("planes", channels * channel), self.width) as offset:
            self.put(self.planes, offset, b.literal(0, dtype, self.width))
        with b.loop(first, stop) as group:
            self.index[self.group] = group
            self.block(b.size("depth", depth), is_first=group == first)

    def locate_task(self) -> tuple[Term, Term]:
        """Sets channels `top` to `bottom` and positions `left` to `right`, and gives the groups."""
        b, layout, geometry = self.builder, self.layout, self.geometry
        downs, acrosses = (
            ceil_div(geometry.outputs, layout.outputs),
            ceil_div(layout.total, layout.positions),
        )
        self.tasks = ceil_div(geometry.groups, layout.groups) * downs * acrosses
        task, down, across = (
            b.let("task", (), I64, 1),
            b.size("downs", downs),
            b.size("acrosses", acrosses),
        )
        height, width = b.size("outputs", layout.outputs), b.size("positions", layout.positions)
        self.top, self.left = task % down * height, task / down % across * width
        self.bottom = (self.top + height).apply("min", b.size("all outputs", geometry.outputs))
        self.right = (self.left + width).apply("min", b.size("total", layout.total))
        first = task / down / across * (groups := b.size("groups", layout.groups))
        return first, (first + groups).apply("min", b.size("all groups", geometry.groups))

    def block(self, depth: Term, *, is_first: Term) -> None:
        b, terms = self.builder, self.extent(self.inner)
        taps = b.size("taps", self.geometry.taps)
        _, groups, outputs, channels, *_ = self.geometry
        weights = groups * outputs * channels * self.geometry.taps
        prefetches = self.tile_rows > TINY and weights * self.dtype.itemsize > _CACHED_BYTES
        with b.loop(0, terms, depth) as start:
            stop = (start + depth).apply("min", terms)
            with b.when(is_first & (start == 0) | (taps > depth)):
                self.tabulate_offsets(start % taps, depth)
            self.pack_input(start / taps, (stop - 1) / taps + 1)
            with b.loop(self.top, self.bottom, self.tile_rows) as first:
                count = (self.bottom - first).apply("min", self.tile_rows)
                sums = (first - self.top) * self.advance
                self.pack_left(
                    self.rows, self.weight, (self.row, first, count), (self.inner, start, stop)
                )
                ahead = partial(
                    self.prefetch_left, self.weight, (self.row, first), (self.inner, start)
                )
                self.multiply(
                    sums, b.literal(0), stop - start, start, ahead if prefetches else None
                )
                with b.when(stop == terms):
                    self.finish_rows(sums, first, count)
                b.emit(ir.Poll())

    def sizes(self, name: str, axis: int) -> Term:
        """A field of an axis's `Sweep` or `Planes`."""
        sweep, planes = self.geometry.sweeps[axis], self.layout.planes[axis]
        return self.builder.size((name, axis), {**sweep._asdict(), **planes._asdict()}[name])

    def tabulate_offsets(self, first: Term, count: Term) -> None:
        b = self.builder
        with b.loop(0, count) as term:
            b.store(b.access(self.offsets, term), self.offset_of(first + term).convert(I32))

    def offset_of(self, term: Term) -> Term:
        """Where in `planes` a term's input starts. Terms go by channel, and then by tap."""
        rest, offset, area, plane = term, term.like(0), term.like(1), self.plane
        for axis in reversed(range(len(self.geometry.sweeps))):
            size = partial(self.sizes, axis=axis)
            reach, rest = rest % size("taps") * size("dilation"), rest / size("taps")
            offset += reach % size("period") / size("step") * plane + reach / size("period") * area
            area, plane = area * size("pitch"), plane * size("number")
        return offset + rest * self.channel_pitch

    @contextmanager
    def lines(
        self, pitches: Sequence[Term], stop: Term
    ) -> Iterator[tuple[list[Term], Term, Term, Term]]:
        """Loops over the lines of a flat space with these `pitches`, from `left` to `stop`.

        It gives the coordinates of each, how far it starts past `left`, and its range.
        """
        *outer, pitch = pitches
        with self.builder.loop(self.left / pitch, (stop - 1) / pitch + 1) as line:
            rest, coordinates = line, list[Term]()
            for extent in reversed(outer):
                rest, coordinates = rest / extent, [rest % extent, *coordinates]
            self.index[self.image] = rest
            origin = line * pitch - self.left
            yield (
                coordinates,
                origin,
                (-origin).apply("max", 0),
                (stop - line * pitch).apply("min", pitch),
            )

    def pack_input(self, first: Term, stop: Term) -> None:
        """Copies those channels. What is not written is padding, and stays zero."""
        b, rank = self.builder, len(self.geometry.sweeps)
        last = partial(self.sizes, axis=rank - 1)
        pitches = [self.sizes("pitch", axis) for axis in range(rank)]
        counts = [self.sizes("number", axis) for axis in range(rank)]
        with b.loop(0, math.prod(counts[1:], start=counts[0])) as plane:
            rest, starts = plane, list[Term]()
            for axis in reversed(range(rank)):
                start = rest % counts[axis] * self.sizes("step", axis) - self.sizes("before", axis)
                rest, starts = rest / counts[axis], [start, *starts]
            lowest, highest = self.within_line(starts[-1], last("length"))
            end = self.right + b.size("halo", self.layout.halo)
            with self.lines(pitches, end) as (coordinates, origin, low, high):
                low, high, source = (
                    low.apply("max", lowest),
                    high.apply("min", highest),
                    b.literal(0),
                )
                for axis, coordinate in enumerate(coordinates):
                    length = self.sizes("length", axis)
                    position = coordinate * self.sizes("stride", axis) + starts[axis]
                    high = ((position >= 0) & (position < length)).select(high, low)
                    source = source * length + position
                source = source * last("length") + starts[-1]
                with b.when(low < high), b.loop(first, stop) as self.index[self.channel]:
                    target = (self.index[self.channel] - first) * self.channel_pitch
                    self.pack_line(
                        self.planes, target + plane * self.plane + origin, source, (low, high)
                    )

    def multiply(
        self,
        sums: Term,
        first: Term,
        count: Term,
        start: Term,
        prefetch: Callable[[Term], None] | None = None,
    ) -> None:
        """Adds `count` terms, from the `first` of `offsets`. It stores them if `start` is 0."""
        b, vectors = self.builder, range(self.layout.vectors)

        def panel(term: Term) -> list[Term]:
            if prefetch:
                prefetch(term)
            offset = b.load(b.access(self.offsets, first + term), I32, 1).convert(I64) + column
            return [self.get(self.planes, offset + n * self.width, self.width) for n in vectors]

        with b.loop(0, self.right - self.left, self.span) as column:
            tile = self.wide_product(
                count,
                lambda row, term: self.get(self.rows, term + row * K_TILE, 1),
                panel,
                len(vectors),
            )
            places = [
                (sums + self.pitch * row + column + n * self.width, total)
                for row, totals in enumerate(tile)
                for n, total in enumerate(totals)
            ]
            self.accumulate_tile(self.sums, places, start)

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        """Runs the epilogue on each stretch of real results."""
        b, spans = self.builder, [(1, 1)]
        for sweep, planes in reversed(
            list(zip(self.geometry.sweeps, self.layout.planes, strict=True))
        ):
            (flat, real), *others = spans
            is_dense = flat == real and not others  # Then its lines make one longer line.
            merged = [(flat * planes.pitch, real * sweep.results)]
            spans = merged if is_dense else [(planes.pitch, sweep.results), *spans]
        spans = [(1, 1)] * (len(self.geometry.sweeps) - len(spans)) + spans
        pitches = [b.size(("flat pitch", n), pitch) for n, (pitch, _) in enumerate(spans)]
        *outer, length = (b.size(("flat results", n), x) for n, (_, x) in enumerate(spans))
        with self.lines(pitches, self.right) as (coordinates, origin, low, high):
            high, line = high.apply("min", length), b.literal(0)
            for coordinate, results in zip(coordinates, outer, strict=True):
                high, line = (coordinate < results).select(high, low), line * results + coordinate
            start = line * length
            with b.when(low < high), b.loop(0, count) as row:
                self.index[self.row] = first + row
                offset = sums + row * self.pitch + origin - start

                def element() -> None:
                    total = self.get(self.sums, offset + self.index[self.column], self.width)
                    self.epilogue(self.result, total)

                self.vector_loop(self.column, start + low, start + high, self.width, element)
