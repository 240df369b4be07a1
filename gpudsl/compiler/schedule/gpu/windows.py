"""The index arithmetic of a convolution on a GPU: which elements meet in each of its products.

Results are numbered by *phase* and *position*. An ordinary convolution has one phase. A transposed
one has a phase for each slot of its strides, which is an ordinary convolution with only some of the
filter's elements as its taps (see graph/subpixel.py). Coordinates are unsigned and wrap, so one
comparison tells whether a tap is inside the image.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, U32
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term
from gpudsl.compiler.loops.division import high_product
from gpudsl.compiler.schedule.convolution import Geometry, Windowed
from gpudsl.compiler.schedule.gpu.context import BlockContext

_WORD = (1 << 32) - 1


class Divisor(NamedTuple):
    """A count with its reciprocal, `(2**32 - 1) // count`."""

    count: Term  # type: ignore[assignment]
    reciprocal: Term

    @staticmethod
    def of(b: Builder, key: Hashable, count: int) -> "Divisor":
        """A count that is an argument of the kernel."""
        reciprocal = b.size((key, "reciprocal"), _WORD // max(count, 1))
        return Divisor(b.size(key, count), reciprocal.convert(U32))

    def divmod(self, x: Term) -> tuple[Term, Term]:
        """The quotient and remainder, by multiplying. Exact while `(x + 1) * count <= 2**32`."""
        quotient = high_product(x.convert(U32) + 1, self.reciprocal).convert(x.dtype)
        return quotient, x - quotient * self.count


def digits_of(x: Term, radices: Sequence[Divisor | None]) -> list[Term]:
    """`x` in a mixed radix. The first digit has no bound, and one with no radix is 0."""
    digits = []
    for radix in reversed(radices):
        x, digit = radix.divmod(x) if radix else (x, x.like(0))
        digits.append(digit)
    return [x, *reversed(digits)]


class PhaseAxis(NamedTuple):
    """One spatial axis of one phase.

    Tap `t` of position `p` multiplies input `p * stride + start + t * step` by the filter's element
    `first + t * period`, for result `p * spacing + slot`.
    """

    taps: Divisor
    stride: Term
    start: Term
    step: Term
    first: Term
    period: Term
    spacing: Term
    slot: Term

    def source(self, position: Term, tap: Term) -> Term:
        """The coordinate in the input."""
        return position * self.stride + self.start + tap * self.step


def with_axes(kernel: k.Kernel, *extents: int) -> tuple[k.Kernel, range]:
    """`kernel` with further axes, and their numbers. Its index type then holds their extents."""
    axes = (*kernel.axes, *(Axis(extent, None) for extent in extents))
    return kernel._replace(axes=axes), range(len(kernel.axes), len(axes))


def farthest(geometry: Geometry) -> int:
    """A bound on the magnitude of any coordinate, padding included."""
    spans = [x.results * x.stride + x.taps * x.dilation + abs(x.before) for x in geometry.sweeps]
    return max(spans + [x.stride * (x.dilation + x.strides + 1) for x in geometry.transposed])


def most_taps(geometry: Geometry) -> list[int]:
    """Along each axis, the most taps that any phase has."""
    return [x.taps(0) for x in geometry.transposed] or [x.taps for x in geometry.sweeps]


class Windows:
    """Emits that arithmetic for the kernel of `context`, and sets its `index`."""

    def __init__(self, context: BlockContext, found: Windowed) -> None:
        self.context, self.found = context, found
        self.builder, self.geometry = context.builder, found.geometry
        sweeps, size = self.geometry.sweeps, self.builder.size
        self.lengths = [size(("input", axis), x.length) for axis, x in enumerate(sweeps)]
        self._digits: dict[Hashable, int] = {}

    def unflatten(self, key: str, x: Term, counts: Sequence[int]) -> list[Term]:
        """The coordinates of `x` in a row-major grid. The kernel has no digit for a count of 1."""
        unused = len(self.context.kernel.axes)  # The context names its divisors by axis.
        names = [
            self._digits.setdefault((key, digit), unused + len(self._digits))
            for digit in range(len(counts))
        ]
        long = {name: count for name, count in zip(names, counts, strict=True) if count > 1}
        coordinates = self.context.unflatten(x, long)
        return [coordinates.get(name, x.like(0)) for name in names]

    def phase(self, numbers: Sequence[Term]) -> list[PhaseAxis]:
        """The phase with these numbers, each below the stride of a transposed axis."""
        if self.geometry.transposed:
            return [self._transposed(axis, number) for axis, number in enumerate(numbers)]
        b, axes = self.builder, []
        for axis, sweep in enumerate(self.geometry.sweeps):
            taps, zero, one = Divisor.of(b, ("taps", axis), sweep.taps), b.literal(0), b.literal(1)
            stride = b.size(("window stride", axis), sweep.stride)
            start = b.size(("window start", axis), -sweep.before)
            step = b.size(("dilation", axis), sweep.dilation)
            axes.append(PhaseAxis(taps, stride, start, step, zero, one, one, zero))
        return axes

    def _transposed(self, axis: int, number: Term) -> PhaseAxis:
        """Phases are numbered by their first element. Those past the period have none."""
        b, given = self.builder, self.geometry.transposed[axis]

        def size(name: str, value: int) -> Term:
            return b.size((name, axis), value)

        gap, first = self.unflatten(f"phase {axis}", number, [given.stride, given.period])
        shift, slot = given.place(0)
        reach = first * size("dilation", given.dilation) + size("slot", slot) + gap
        beyond, own_slot = self.unflatten(f"reach {axis}", reach, [2, given.stride])
        most = given.taps(0)
        longer, shorter = (Divisor.of(b, ("taps", axis, n), most - n) for n in (0, 1))
        is_longer = first < size("longer", given.size - (most - 1) * given.period)
        count, reciprocal = map(is_longer.select, longer, shorter)
        return PhaseAxis(
            Divisor((gap == 0).select(count, 0), reciprocal),
            b.literal(1),
            size("window start", -shift) - beyond,
            size("step", -given.dilation * given.period // given.stride),
            first,
            size("period", given.period),
            size("spacing", given.stride),
            own_slot,
        )

    def is_padded(self, axis: int) -> bool:
        """Whether a tap may lie outside the image along `axis`."""
        length, results, taps, stride, dilation, before = self.geometry.sweeps[axis]
        return before > 0 or (results - 1) * stride + (taps - 1) * dilation - before >= length

    def all_of(self, conditions: Sequence[Term]) -> Term:
        """Their conjunction."""
        return reduce(and_, conditions) if conditions else self.builder.literal(1, BOOL)

    def read(self, value_id: int, conditions: Sequence[Term]) -> Accumulator:
        """Computes an element of the input if `conditions` hold. It is padding, and 0, if not."""
        context = self.context
        element = Accumulator(context.zero(context.kernel.values[value_id].dtype))
        with self.builder.when(self.all_of(conditions)):
            context.compute([value_id])
            element.set(context.terms[value_id])
        return element

    def flat_source(self, coordinates: Sequence[Term]) -> Term:
        """The row-major position in an image. It is linear, so offsets may be flattened apart."""
        return _row_major(coordinates, self.lengths)

    def flat_element(self, phase: Sequence[PhaseAxis], taps: Sequence[Term]) -> Term:
        """The row-major position in a filter's window."""
        sizes = [x.size for x in self.geometry.transposed] or most_taps(self.geometry)
        elements = [x.first + tap * x.period for x, tap in zip(phase, taps, strict=True)]
        return _row_major(
            elements, [self.builder.size(("window", n), x) for n, x in enumerate(sizes)]
        )

    def flat_result(
        self, phase: Sequence[PhaseAxis], positions: Sequence[Term]
    ) -> tuple[Term, list[Term]]:
        """The row-major position of a result, and the conditions on which there is one."""
        geometry = self.geometry
        counts = [x.length for x in geometry.transposed] or [x.results for x in geometry.sweeps]
        lengths = [self.builder.size(("results", axis), x) for axis, x in enumerate(counts)]
        places = [at * x.spacing + x.slot for x, at in zip(phase, positions, strict=True)]
        return _row_major(places, lengths), list(map(Term.__lt__, places, lengths))


def _row_major(coordinates: Sequence[Term], lengths: Sequence[Term]) -> Term:
    flat = coordinates[0]
    for coordinate, length in zip(coordinates[1:], lengths[1:], strict=True):
        flat = flat * length + coordinate
    return flat
