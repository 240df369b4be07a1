"""Stages the operands of a product in shared memory, one K-tile of the inner axis at a time."""

from collections.abc import Hashable
from typing import ClassVar, NamedTuple, TypeAlias

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext
from gpudsl.compiler.schedule.matmul import strides

Fetched: TypeAlias = list[tuple[ir.Access, Accumulator]]


class KTile(NamedTuple):
    """An operand's tile in shared memory: `[i, term]` is at `i * pitch + term * term_pitch`.

    Attributes:
        value_id: The kernel value that it holds.
        axis: The row axis for the left operand, and the column axis for the right.
        inner: The contracted axis.
        size: The tile's length along `axis`.
        k_major: Whether the operand's source in global memory is contiguous along `inner`.
    """

    value_id: int
    axis: int
    inner: int
    size: int
    k_major: bool
    memory: ir.Shared
    pitch: int
    term_pitch: int

    def offset(self, position: Term, term: Term) -> Term:
        """Where an element is in shared memory."""
        return position * self.pitch + term * self.term_pitch


class KTileContext(BlockContext):
    """A K-tile has `depth` terms. `origin` is where the block's tile starts on each axis."""

    depth: ClassVar[int]
    origin: dict[int, Term]

    def is_k_major(self, value_id: int, axis: int, inner: int) -> bool:
        """Whether the reads behind a value are more nearly contiguous along `inner` than `axis`."""
        along, across = (strides(self.kernel, value_id, other) for other in (inner, axis))
        return not across or 0 < along <= across

    def k_tile(
        self, key: Hashable, value_id: int, axes: tuple[int, int], size: int, *, k_inner: bool
    ) -> KTile:
        """Allocates a tile, contiguous along the inner axis if `k_inner`, and else along the other.

        Its lines are padded by one vector, to avoid bank conflicts.
        """
        dtype = self.kernel.values[value_id].dtype
        padding = ACCESS_BYTES // min(dtype.itemsize, 4)
        if k_inner:
            pitches, length = (self.depth + padding, 1), size * (self.depth + padding)
        else:
            pitches, length = (1, size + padding), self.depth * (size + padding)
        memory = self.shared(key, dtype, length)
        return KTile(value_id, *axes, size, self.is_k_major(value_id, *axes), memory, *pitches)

    def fetch(self, tile: KTile, first: Term, stop: Term) -> Fetched:
        """Computes this thread's part of a tile into registers, with zeros out of bounds."""
        b, values, inner = self.builder, self.kernel.values, tile.inner
        sources = backward_slice(self.kernel, [tile.value_id])
        reads = [v for v in sources if isinstance(values[v].op, k.Read)]
        widest = max(values[v].dtype.itemsize for v in (tile.value_id, *reads))
        lanes = min(ACCESS_BYTES // widest, tile.size * self.depth // self.threads)
        starts = {tile.axis: self.origin[tile.axis], inner: first}
        stops = {tile.axis: self.extent(tile.axis), inner: stop}
        sizes = {tile.axis: tile.size, inner: self.depth}
        slow, fast = (tile.axis, inner) if tile.k_major else (inner, tile.axis)
        line, column = self.divmod(self.thread, sizes[fast] // lanes)
        fetched = []
        for line_offset in range(0, sizes[slow], self.threads * lanes // sizes[fast]):
            local = {slow: line + line_offset, fast: column * lanes}
            self.index[slow], position = (starts[axis] + local[axis] for axis in (slow, fast))
            staged = Accumulator(b.literal(0, values[tile.value_id].dtype, lanes))
            with (
                b.when((self.index[slow] < stops[slow]) & (position < stops[fast])),
                self.vectorised(fast, position, stops[fast], lanes),
            ):
                self.compute([tile.value_id])
                staged.set(self.zero_inactive(self.terms[tile.value_id]))
            offset = tile.offset(local[tile.axis], local[inner])
            stride = tile.term_pitch if tile.k_major else tile.pitch
            fetched.append((self.shared_access(tile.memory, offset, stride), staged))
        return fetched

    def publish(self, fetched: Fetched) -> None:
        """Stores fetched registers in their tiles, between two barriers."""
        self.barrier()
        for access, staged in fetched:
            self.builder.store(access, staged.get())
        self.barrier()

    def load_row(self, tile: KTile, position: Term, term: Term, lanes: int) -> Term:
        """Loads `lanes` positions at one term, from a tile whose positions are adjacent."""
        access = self.shared_access(tile.memory, tile.offset(position, term))
        return self.builder.load(access, self.kernel.values[tile.value_id].dtype, lanes)

    def write_fragment(self, value_id: int, position: dict[int, Term], sums: Term) -> None:
        """Runs the epilogue on `sums`: adjacent columns of a fold, from a row and column on."""
        (row, self.index[row]), (column, start) = position.items()
        stop = self.extent(column)
        with (
            self.builder.when((self.index[row] < self.extent(row)) & (start < stop)),
            self.vectorised(column, start, stop, sums.lanes),
        ):
            self.epilogue(value_id, self.builder.pin(sums))
