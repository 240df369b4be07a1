"""Convolution as an implicit GEMM: a tiled product whose right operand is never stored.

A thread gathers its part of each K-tile straight from the input. It keeps the same few columns
throughout, and works out beforehand where their windows start and which of their taps are padding.
An element then costs an addition, a test of a bit mask and a load.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import U32
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu.folded_batch import FoldedProduct, substituted, with_extent
from gpudsl.compiler.schedule.gpu.fragments import SWIZZLED_COLUMNS, SWIZZLED_LINES
from gpudsl.compiler.schedule.gpu.k_tiles import Fetched, KTile, Pending
from gpudsl.compiler.schedule.gpu.windows import (
    Divisor,
    digits_of,
    farthest,
    most_taps,
    with_axes,
)

_ACROSS = 32  # Threads that gather adjacent columns, so that a warp's loads coalesce.
_SHORTEST_SIDE = 32  # Of a tile. A thinner one is deep, and would gather more than registers hold.
_MOST_DECODED = 2  # Terms of a K-tile that a thread works out alone. Shuffles cost less than more.
_MASK_BITS = 31  # For taps. The last bit of a mask is always set, and stands for a missing term.


class _Column(NamedTuple):
    """A window that starts at `origin` in an `image`. `outside` has a bit for each padded tap."""

    image: Term
    origin: list[Term]
    outside: Term


class _Term(NamedTuple):
    """A term `reaches` so far into a window, or `offset` in all. `needed` has its taps' bits."""

    channel: Term
    offset: Term
    needed: Term
    reaches: list[Term]

    def from_lane(self, lane: Term) -> "_Term":
        """That of another lane of the warp."""
        words = self.channel, self.offset, self.needed, *self.reaches
        shuffled = (x.apply("shuffle from", lane) if x.known is None else x for x in words)
        channel, offset, needed, *reaches = shuffled
        return _Term(channel, offset, needed, reaches)


class ImplicitGemm(FoldedProduct):
    """A mixin for a matrix unit, which gathers windows. The terms go by channel, then by tap."""

    def prepare(self, kernel: k.Kernel) -> k.Kernel:
        return with_axes(kernel, farthest(self.geometry))[0]

    def choices(self) -> Sequence[tuple[int, int]]:
        return [shape for shape in super().choices() if min(shape) >= _SHORTEST_SIDE]

    def is_gathered(self, tile: KTile) -> bool:
        """Whether a tile is of the input."""
        return tile.axis == self.found.column

    def is_k_major(self, value_id: int, axis: int, inner: int) -> bool:
        return axis == self.found.row and super().is_k_major(value_id, axis, inner)

    def is_plain(self, tile: KTile) -> bool:
        return not self.is_gathered(tile) and super().is_plain(tile)

    def loaded_registers(self, tile: KTile) -> int:
        if not self.is_gathered(tile):
            return super().loaded_registers(tile)
        words = sum(ceil_div(self.kernel.values[v].dtype.itemsize, 4) for v in self.loads(tile))
        return words * tile.size * self.depth // self.threads

    def start_tile(self, column: Term, phase: Sequence[Term]) -> None:
        windows, geometry = self.windows, self.geometry
        self.phase, self.bits, used = windows.phase(phase), dict[int, Term](), 0
        for axis, taps in enumerate(most_taps(geometry)):
            if windows.is_padded(axis) and used + taps <= _MASK_BITS:
                self.bits[axis] = self.builder.size(("bit", axis), 1 << used).convert(U32)
                used += taps
        first, last = column + (self.thread & _ACROSS - 1), self.extent(self.found.column) - 1
        # A column past the last repeats it. Its sums are dropped.
        own = ((first + n).apply("min", last) for n in range(0, self.columns, _ACROSS))
        self.own_columns = list(map(self.window_of, own))

    def coordinates(self, column: Term) -> list[Term]:
        """The image that a column belongs to, and its position on each axis."""
        counts = [self.geometry.batch, *(sweep.results for sweep in self.geometry.sweeps)]
        return self.windows.unflatten("coordinates", column, counts)

    def window_of(self, column: Term) -> _Column:
        """What the gathering of a column needs."""
        b, (image, *positions) = self.builder, self.coordinates(column)
        origin = [x.source(at, b.literal(0)) for x, at in zip(self.phase, positions, strict=True)]
        outside = Accumulator(b.literal(1 << _MASK_BITS, U32))
        for axis, bit in self.bits.items():
            with b.loop(0, self.phase[axis].taps.count) as tap:
                inside = origin[axis] + tap * self.phase[axis].step < self.windows.lengths[axis]
                outside.set(outside.get() | inside.select(0, bit << tap.convert(U32)))
        return _Column(image, origin, outside.get())

    def radices(self) -> list[Divisor | None]:
        """For each axis, the number of its taps, unless that is 1."""
        pairs = zip(self.phase, most_taps(self.geometry), strict=True)
        return [axis.taps if most > 1 else None for axis, most in pairs]

    def decode(self, first: Term, term: Term, stop: Term) -> tuple[Term, list[Term], Term]:
        """A term of the K-tile from `first`: its channel and taps, and whether it exists."""
        channel, *taps = digits_of(first + term, self.radices())
        return channel, taps, first + term < stop

    def term(self, first: Term, term: Term, stop: Term) -> _Term:
        """What the gathering of a term needs."""
        b, (channel, taps, exists) = self.builder, self.decode(first, term, stop)
        reaches = [tap * axis.step for tap, axis in zip(taps, self.phase, strict=True)]
        bits = (bit << taps[axis].convert(U32) for axis, bit in self.bits.items())
        needed = exists.select(sum(bits, b.literal(0, U32)), 1 << _MASK_BITS)
        offset, plane = self.windows.flat_source(reaches), self.plane()
        if plane is not None:
            channel, offset = b.literal(0), offset + channel * b.size("plane", plane)
        return _Term(channel, offset, needed, reaches)

    def plane(self) -> int | None:
        """If the input is one read, how many steps of its position make one of its channel."""
        op = self.kernel.values[self.product.right].op
        if isinstance(op, k.Read) and op.offset.stride(self.found.source) == 1:
            return op.offset.stride(self.found.channel)
        return None

    def shares_terms(self) -> bool:
        """Whether each lane of a warp works out one term of a K-tile, for all the others."""
        each = self.depth * _ACROSS // self.threads
        can_shuffle = self.target.warp_votes and self.builder.index == U32
        return can_shuffle and each > _MOST_DECODED and self.geometry.taps > 1

    def fetch(self, tile: KTile, first: Term, stop: Term) -> Fetched:
        if not self.is_gathered(tile):
            return super().fetch(tile, first, stop)
        windows, fetched = self.windows, Fetched()
        line, lane = self.divmod(self.thread, _ACROSS)
        for below in range(0, self.depth, self.threads // _ACROSS):
            if self.shares_terms():
                term = self.term(first, lane, stop).from_lane(line + below)
            else:
                term = self.term(first, line + below, stop)
            for number, (image, origin, outside) in enumerate(self.own_columns):
                inside = [(outside & term.needed) == 0]
                inside += [
                    origin[axis] + reach < windows.lengths[axis]
                    for axis, reach in enumerate(term.reaches)
                    if windows.is_padded(axis) and axis not in self.bits
                ]
                place = image, term.channel, windows.flat_source(origin) + term.offset
                # Whole periods of the swizzle stay outside it, and so become immediate offsets.
                right, down = number * _ACROSS % SWIZZLED_COLUMNS, below % SWIZZLED_LINES
                offset = tile.offset(lane + right, line + down)
                offset += number * _ACROSS - right + (below - down) * tile.term_pitch
                access = self.shared_access(tile.memory, offset)
                fetched.append((access, self.gather(tile, place, inside)))
        return fetched

    def gather(
        self, tile: KTile, place: tuple[Term, Term, Term], inside: Sequence[Term]
    ) -> Pending | Accumulator:
        """Loads an element by image, channel and position. Any arithmetic on it is deferred."""
        found, values = self.found, self.kernel.values
        self.index[found.image], self.index[found.channel], self.index[found.source] = place
        if isinstance(values[tile.value_id].op, k.Read):
            return self.windows.read(tile.value_id, inside)
        valid, sources = self.windows.all_of(inside), backward_slice(self.kernel, [tile.value_id])
        last = self.builder.size("channels", self.geometry.channels) - 1
        self.index[found.channel] = self.index[found.channel].apply("min", last)
        self.index[found.source] = valid.select(self.index[found.source], 0)
        early = [v for v in sources if not isinstance(values[v].op, k.Apply)]
        self.compute(early)
        loaded = {v: self.terms[v] for v in backward_slice(self.kernel, early)}
        return Pending(self, tile.value_id, loaded, valid)


class TransposedGemm(ImplicitGemm):
    """A mixin for a matrix unit, whose blocks each take one phase of a transposed convolution.

    The terms go by tap, then by channel. The channels of each tap are padded to whole K-tiles.
    """

    def prepare(self, kernel: k.Kernel) -> k.Kernel:
        """The weights move along the input's `channel`, and along a new axis, `element`."""
        geometry, found = self.geometry, self.found
        self.elements = math.prod(axis.size for axis in geometry.transposed)
        spans = self.elements, geometry.slots, geometry.batch * self.positions * geometry.slots
        kernel, (self.element, phases, _) = with_axes(super().prepare(kernel), *spans)
        parts = (Affine.of(self.element), geometry.channels), (Affine.of(found.channel), 1)
        kernel = substituted(kernel, found.inner, Affine.weighted(parts))
        return kernel._replace(grid=(phases, *kernel.grid))

    def choose_tile(self) -> None:
        super().choose_tile()
        self.tiles_per_tap = ceil_div(self.geometry.channels, self.depth)
        terms = self.geometry.taps * self.tiles_per_tap * self.depth
        self.kernel = with_extent(self.kernel, self.found.inner, terms)

    def is_k_major(self, value_id: int, axis: int, inner: int) -> bool:
        return super().is_k_major(value_id, axis, self.found.channel)

    def operand(self, value_id: int, axis: int, size: int, *, is_left: bool) -> KTile:
        tile = super().operand(value_id, axis, size, is_left=is_left)
        return tile._replace(inner=self.found.channel)

    def start_tile(self, column: Term, phase: Sequence[Term]) -> None:
        super().start_tile(column, phase)
        self.per_tap = Divisor.of(self.builder, "tiles per tap", self.tiles_per_tap)
        counts = (axis.taps.count for axis in self.phase)
        self.length = math.prod(counts, start=self.per_tap.count * self.depth)

    def extent(self, axis: int) -> Term:
        """A phase with no taps still takes one K-tile, of zeros."""
        is_inner = axis == self.found.inner
        return self.length.apply("max", self.depth) if is_inner else super().extent(axis)

    def decode(self, first: Term, term: Term, stop: Term) -> tuple[Term, list[Term], Term]:
        tap, tile = self.per_tap.divmod(self.divmod(first, self.depth)[0])
        is_used = first < stop.apply("min", self.length)
        channel = is_used.select(tile, self.per_tap.count) * self.depth + term
        return (
            channel,
            digits_of(tap, self.radices())[1:],
            channel < self.extent(self.found.channel),
        )

    def shares_terms(self) -> bool:
        return False  # They differ only in their channels.

    def seek_weights(self, first: Term, stop: Term) -> tuple[Term, Term]:
        """Moves to the element of the filters that a K-tile takes. Gives its range of channels."""
        b = self.builder
        channel, taps, _ = self.decode(first, b.literal(0), stop)
        last = b.size("last element", self.elements - 1)
        self.index[self.element] = self.windows.flat_element(self.phase, taps).apply("min", last)
        return channel, self.extent(self.found.channel)

    def fetch(self, tile: KTile, first: Term, stop: Term) -> Fetched:
        span = (first, stop) if self.is_gathered(tile) else self.seek_weights(first, stop)
        return super().fetch(tile, *span)

    def copy(self, tile: KTile, first: Term, stop: Term) -> None:
        super().copy(tile, *self.seek_weights(first, stop))

    def write_fragment(self, value_id: int, position: dict[int, Term], sums: Term) -> None:
        b, found, windows = self.builder, self.found, self.windows
        row = self.index[found.row] = position[found.row]
        for lane in range(sums.lanes):
            column = position[found.column] + lane
            self.index[found.image], *positions = self.coordinates(column)
            self.index[found.column], inside = windows.flat_result(self.phase, positions)
            inside += [column < self.extent(found.column), row < self.extent(found.row)]
            with b.when(windows.all_of(inside)):
                self.epilogue(value_id, b.pin(sums.extract(lane, 1)))
