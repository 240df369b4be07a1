"""Brings the operands of a product into shared memory, a few terms at a time."""

from collections.abc import Hashable
from typing import ClassVar, NamedTuple, TypeAlias

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext
from gpudsl.compiler.schedule.matmul import strides

Fetched: TypeAlias = list[tuple[ir.Access, Accumulator]]


class Slab(NamedTuple):
    """An operand in shared memory. `[position, term]` is at the sum of those times their pitches.

    Attributes:
        at: The kernel's value.
        axis: The row axis for the left operand, and the column axis for the right.
        inner: The axis of the terms.
        size: How many positions of that axis the tile has.
        by_terms: Whether the data behind it is contiguous along the inner axis.
    """

    at: int
    axis: int
    inner: int
    size: int
    by_terms: bool
    memory: ir.Shared
    pitch: int
    term_pitch: int

    def offset(self, position: Term, term: Term) -> Term:
        """Where an element is."""
        return position * self.pitch + term * self.term_pitch


class KTileContext(BlockContext):
    """A slab has `depth` terms. `corner` is where the block's tile starts on each axis."""

    depth: ClassVar[int]
    corner: dict[int, Term]

    def runs_by_terms(self, at: int, axis: int, inner: int) -> bool:
        """Whether the data behind value `at` is more nearly contiguous along `inner`."""
        along, across = (strides(self.kernel, at, each) for each in (inner, axis))
        return not across or 0 < along <= across

    def slab(
        self, key: Hashable, at: int, axes: tuple[int, int], size: int, *, terms_adjacent: bool
    ) -> Slab:
        """Lines are padded by one access, which spreads a column over the banks."""
        dtype = self.kernel.values[at].dtype
        padding = ACCESS_BYTES // min(dtype.itemsize, 4)
        if terms_adjacent:
            pitches, length = (self.depth + padding, 1), size * (self.depth + padding)
        else:
            pitches, length = (1, size + padding), self.depth * (size + padding)
        memory = self.shared(key, dtype, length)
        return Slab(at, *axes, size, self.runs_by_terms(at, *axes), memory, *pitches)

    def fetch(self, slab: Slab, first: Term, stop: Term) -> Fetched:
        """This thread's part of a slab, and where it goes. All that is past an end is zero."""
        b, values, inner = self.builder, self.kernel.values, slab.inner
        reads = [
            at for at in backward_slice(self.kernel, [slab.at]) if isinstance(values[at].op, k.Read)
        ]
        widest = max(values[at].dtype.itemsize for at in (slab.at, *reads))
        lanes = min(ACCESS_BYTES // widest, slab.size * self.depth // self.threads)
        starts = {slab.axis: self.corner[slab.axis], inner: first}
        stops = {slab.axis: self.extent(slab.axis), inner: stop}
        sizes = {slab.axis: slab.size, inner: self.depth}
        slow, fast = (slab.axis, inner) if slab.by_terms else (inner, slab.axis)
        line, place = self.split(self.thread, sizes[fast] // lanes)
        fetched = []
        for more in range(0, sizes[slow], self.threads * lanes // sizes[fast]):
            local = {slow: line + more, fast: place * lanes}
            self.index[slow], position = (starts[each] + local[each] for each in (slow, fast))
            held = Accumulator(b.literal(0, values[slab.at].dtype).spread(lanes))
            with (
                b.when((self.index[slow] < stops[slow]) & (position < stops[fast])),
                self.lanes(fast, position, stops[fast], lanes),
            ):
                self.compute([slab.at])
                mask, value = self.vector and self.vector.mask(), self.terms[slab.at]
                held.set(value if mask is None else mask.select(value, 0))
            offset = slab.offset(local[slab.axis], local[inner])
            stride = slab.term_pitch if slab.by_terms else slab.pitch
            fetched.append((self.place(slab.memory, offset, stride), held))
        return fetched

    def publish(self, fetched: Fetched) -> None:
        """Replaces what the slabs hold, once every thread is done with that."""
        self.barrier()
        for access, held in fetched:
            self.builder.emit(ir.Store(access, held.get().operand))
        self.barrier()

    def across(self, slab: Slab, position: Term, term: Term, lanes: int) -> Term:
        """Neighbouring positions, at one term, of a slab that has those adjacent."""
        place = self.place(slab.memory, slab.offset(position, term))
        return self.builder.load(place, self.kernel.values[slab.at].dtype, lanes)

    def write_piece(self, at: int, first: dict[int, Term], sums: Term) -> None:
        """Stores what follows from value `at`, for adjacent columns from a row and a column on."""
        (row, self.index[row]), (column, start) = first.items()
        stop = self.extent(column)
        with (
            self.builder.when((self.index[row] < self.extent(row)) & (start < stop)),
            self.lanes(column, start, stop, sums.lanes),
        ):
            self.terms[at] = self.builder.here(sums)
            self.compute([write.value for write in self.kernel.writes])
            self.write(self.kernel.writes)
