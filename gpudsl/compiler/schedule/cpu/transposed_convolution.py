"""The CPU's specialist for a transposed convolution with a stride, which stores no phases.

graph/subpixel.py defines the phases. Each is an ordinary convolution of the same packed input, with
its own taps. A task keeps the sums of all phases in scratch, and interleaves them a line at a time.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from gpudsl.base.dtypes import I32
from gpudsl.base.integers import next_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.convolution import find_convolution, geometry_of, lower_convolution
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.convolution import Convolution, fits
from gpudsl.compiler.schedule.cpu.tiles import K_TILE
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph.graph import Graph, Step, is_call

_MOST_SLOTS = 64  # The product of the strides. The sums of more would not fit in scratch.
_LONGEST_SHUFFLED = 8  # A longer stride is interleaved an element at a time.


def transposed_specialist(target: CpuTarget) -> Specialist[ir.Routine]:
    """It leaves a stride of 1, which needs no interleaving, to the ordinary convolution."""
    return Specialist(partial(_claims, target.processor), lower_convolution, partial(_emit, target))


def _claims(processor: Processor, graph: Graph, step: Step) -> bool:
    if not is_call(step, "transposed_convolution"):
        return False
    geometry = geometry_of(graph.steps, step)
    is_bounded = 1 < geometry.slots <= _MOST_SLOTS and geometry.taps <= K_TILE
    return is_bounded and fits(processor, graph, step, geometry)


def _emit(target: CpuTarget, kernel: k.Kernel) -> ir.Routine | None:
    found = find_convolution(kernel)
    if found is None or not found.geometry.transposed:
        return None
    return _Transposed(kernel, target, found).finish("convolution")


class _Transposed(Convolution):
    """`sums` has a matrix for each slot of a stride. The terms go by phase, tap and channel."""

    def block(self, depth: Term, *, is_first: Term) -> None:
        b, geometry = self.builder, self.geometry
        channels, each = (
            b.size("channels", geometry.channels),
            depth / b.size("taps", geometry.taps),
        )
        has_gaps = any(axis.phases < axis.stride for axis in geometry.transposed)
        size = b.size("sums to clear", has_gaps * geometry.slots * self.slot_size)
        with b.when(is_first), b.loop(0, size, self.width) as offset:
            self.put(self.sums, offset, b.literal(0, self.dtype, self.width))
        with b.loop(0, channels, each) as start:
            stop = (start + each).apply("min", channels)
            with b.when(is_first | (channels > each)):
                self.tabulate_phases(stop - start)
            self.pack_input(start, stop)
            with b.loop(self.top, self.bottom, self.tile_rows) as first:
                count = (self.bottom - first).apply("min", self.tile_rows)
                sums, done = (first - self.top) * self.advance, Accumulator(b.literal(0))
                with self.phases() as phase:
                    terms = self.pack_weights(phase, (first, count), (start, stop), channels)
                    origin = sums + self.slot_of(phase) * b.size("slot", self.slot_size)
                    self.multiply(origin, done.get(), terms, start)
                    done.set(done.get() + terms)
                with b.when(stop == channels):
                    self.finish_rows(sums, first, count)
                b.emit(ir.Poll())

    def field(self, name: str, axis: int) -> Term:
        """An attribute of a `TransposedAxis`."""
        value = getattr(self.geometry.transposed[axis], name)
        return self.builder.size(("transposed", name, axis), value)

    @contextmanager
    def nest(self, starts: Sequence[Term], stop: str, step: str | None) -> Iterator[list[Term]]:
        """A loop for each axis, whose bound and step are those attributes of it."""
        with ExitStack() as loops:
            yield [
                loops.enter_context(
                    self.builder.loop(
                        start, self.field(stop, n), self.field(step, n) if step else 1
                    )
                )
                for n, start in enumerate(starts)
            ]

    @contextmanager
    def phases(self) -> Iterator[list[Term]]:
        """Loops over the phases. Each is given by its first element of a filter."""
        zeros = [self.builder.literal(0)] * len(self.geometry.transposed)
        with self.nest(zeros, "phases", None) as phase:
            yield phase

    def reached(self, element: Term, axis: int) -> Term:
        """How far an element of a filter reaches past the start of the stride of element 0."""
        _, slot = self.geometry.transposed[axis].place(0)
        return element * self.field("dilation", axis) + self.builder.size(("slot", axis), slot)

    def slot_of(self, phase: Sequence[Term]) -> Term:
        slot = self.builder.literal(0)
        for axis, element in enumerate(phase):
            stride = self.field("stride", axis)
            slot = slot * stride + self.reached(element, axis) % stride
        return slot

    def tabulate_phases(self, channels: Term) -> None:
        b, done = self.builder, Accumulator(self.builder.literal(0))
        with self.phases() as phase, self.nest(phase, "size", "period") as element:
            tap, first = b.literal(0), done.get()
            for axis, each in enumerate(element):  # A later element reads an earlier input.
                taps, ahead = self.sizes("taps", axis), self.reached(each, axis)
                tap = tap * taps + (taps - 1 - ahead / self.field("stride", axis))
            offset = self.offset_of(tap)
            with b.loop(0, channels) as channel:
                term = (offset + channel * self.channel_pitch).convert(I32)
                b.store(b.access(self.offsets, first + channel), term)
            done.set(first + channels)

    def pack_weights(
        self, phase: Sequence[Term], rows: tuple[Term, Term], span: tuple[Term, Term], pitch: Term
    ) -> Term:
        """Packs `rows` (the first, and a count) for a `span` of channels. It gives their length."""
        b, (first, count), (start, stop) = self.builder, rows, span
        with b.loop(0, self.tile_rows) as row:  # Outermost, as a last vector runs on past its end.
            self.index[self.row] = first + row.apply("min", count - 1)
            done = Accumulator(row * K_TILE)
            with self.nest(phase, "size", "period") as element:
                tap, target = b.literal(0), done.get()
                for axis, each in enumerate(element):
                    tap = tap * self.field("size", axis) + each
                low = tap * pitch + start

                def vector() -> None:
                    self.pack(self.rows, target + (self.index[self.inner] - low), self.weight)

                self.vector_loop(self.inner, low, low + (stop - start), self.width, vector)
                done.set(target + (stop - start))
        terms = stop - start
        for axis, each in enumerate(phase):
            terms *= (self.field("size", axis) - 1 - each) / self.field("period", axis) + 1
        return terms

    def finish_rows(self, sums: Term, first: Term, count: Term) -> None:
        """Runs the epilogue on each line of results, once its slots are interleaved."""
        b, last = self.builder, len(self.geometry.sweeps) - 1
        stride, length = self.field("stride", last), self.field("length", last)
        room = (self.layout.positions + 2 * self.width) * self.geometry.transposed[-1].stride
        line, pitches = self.array("line", room), [self.sizes("pitch", n) for n in range(last + 1)]
        with (
            self.lines(pitches, self.right) as (coordinates, origin, low, high),
            self.nest([b.literal(0)] * last, "stride", None) as slots,
        ):
            end, number, slot = (high * stride).apply("min", length), b.literal(0), b.literal(0)
            for axis, (coordinate, each) in enumerate(zip(coordinates, slots, strict=True)):
                step, results = self.field("stride", axis), self.field("length", axis)
                position = coordinate * step + each
                end = (position < results).select(end, 0)
                number, slot = number * results + position, slot * step + each
            start = number * length + low * stride
            source = sums + slot * stride * b.size("slot", self.slot_size) + origin + low
            with b.when(low * stride < end), b.loop(0, count) as row:
                self.index[self.row] = first + row
                self.interleave(line, source + row * self.pitch, high - low)

                def element() -> None:
                    total = self.get(line, self.index[self.column] - start, self.width)
                    self.epilogue(self.result, total)

                self.vector_loop(self.column, start, number * length + end, self.width, element)

    def interleave(self, line: ir.Scratch, source: Term, count: Term) -> None:
        """Fills `line` with `count` sums from each slot of the last axis, from `source` on."""
        b, axis = self.builder, len(self.geometry.sweeps) - 1
        stride, apart = self.geometry.transposed[axis].stride, b.size("slot", self.slot_size)
        with b.loop(0, count, self.width) as x:
            if stride <= _LONGEST_SHUFFLED:
                starts = (source + x + apart * n for n in range(stride))
                self.put(
                    line, x * stride, _zipped([self.get(self.sums, n, self.width) for n in starts])
                )
            else:
                with b.loop(0, step := self.field("stride", axis)) as slot:
                    vector = self.get(self.sums, source + x + apart * slot, self.width)
                    b.store(b.access(line, x * step + slot, step), vector)


def _zipped(vectors: list[Term]) -> Term:
    """The first lane of each, then the second, and so on. Spare lanes make up a power of two."""
    count, padded = len(vectors), next_power_of_two(len(vectors))
    vectors = vectors + vectors[: padded - count]
    while half := len(vectors) // 2:
        lanes = vectors[0].lanes
        order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
        vectors = [vectors[n].permute(vectors[n + half], order) for n in range(half)]
    (whole,) = vectors
    kept = [n for n in range(whole.lanes) if n % padded < count]
    return whole.permute(whole, kept + kept[: whole.lanes - len(kept)]) if count < padded else whole
