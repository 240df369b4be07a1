"""Stages the operands of a product in shared memory, one K-tile of the inner axis at a time.

Any operand can go through registers: `fetch` issues its loads, and the arithmetic on them waits
until they are stored, so that other work can hide their latency. One that is a plain, aligned read
can instead go by `copy`, which takes no registers.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, BlockContext, is_aligned
from gpudsl.compiler.schedule.gpu.fragments import SWIZZLED_LINES, swizzle
from gpudsl.compiler.schedule.matmul import strides

_MOST_LOADED = 40  # Registers for a tile's loads. With more, the arithmetic is done at once.


class Pending(NamedTuple):
    """A vector of an operand, whose loads have been issued and are among its `terms`."""

    context: BlockContext
    value_id: int
    terms: dict[int, Term]
    valid: Term

    def get(self) -> Term:
        """Does the rest of its arithmetic, in the current block. It is 0 where not `valid`."""
        context = self.context
        for value_id in backward_slice(context.kernel, [self.value_id]):
            term = self.terms.get(value_id)
            if term is None:
                term = context.evaluate(value_id)
            elif isinstance(context.kernel.values[value_id].op, k.Read | k.Gather):
                term = context.builder.pin(term)
            context.terms[value_id] = term
        value = context.terms[self.value_id]
        return self.valid.select(value, context.zero(value.dtype))


Fetched: TypeAlias = list[tuple[ir.Access, Pending | Accumulator]]


class KTile(NamedTuple):
    """An operand's tile in shared memory: `[i, term]` is at `i * pitch + term * term_pitch`.

    Attributes:
        value_id: The kernel value that it holds.
        axis: The row axis for the left operand, and the column axis for the right.
        inner: The contracted axis.
        size: The tile's length along `axis`.
        k_major: Whether the operand's source in global memory is contiguous along `inner`.
        swizzled: Whether the chunks of each line are then permuted, as in a `SwizzledTile`.
        length: The elements in one stage.
        stages: How many K-tiles `memory` has room for.
        start: Where this one is among them.
    """

    value_id: int
    axis: int
    inner: int
    size: int
    k_major: bool
    memory: ir.Shared
    pitch: int
    term_pitch: int
    swizzled: bool = False
    length: int = 0
    stages: int = 1
    start: Term | int = 0

    def offset(self, position: Term, term: Term) -> Term:
        """Where an element is in shared memory."""
        if self.swizzled and self.k_major:
            term = swizzle(position, term, self.pitch)
        elif self.swizzled:
            position = swizzle(term, position, self.term_pitch)
        return position * self.pitch + term * self.term_pitch + self.start

    def stage(self, step: Term | int) -> "KTile":
        """The tile for that step of a pipeline. The stages are used in rotation."""
        return self._replace(start=step % self.stages * self.length) if self.stages > 1 else self

    def slow_and_fast(self) -> tuple[int, int]:
        """Its two axes. The source is contiguous along the second."""
        return (self.axis, self.inner) if self.k_major else (self.inner, self.axis)


class KTileContext(BlockContext):
    """A K-tile has `depth` terms. `origin` is where the block's tile starts on each axis."""

    depth: int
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
        k_major = self.is_k_major(value_id, *axes)
        return KTile(value_id, *axes, size, k_major, memory, *pitches, length=length)

    def swizzled_tile(
        self, key: Hashable, value_id: int, axes: tuple[int, int], size: int
    ) -> KTile:
        """Allocates a tile of halves for `ldmatrix`, which is contiguous as its source is."""
        k_major, length = self.is_k_major(value_id, *axes), size * self.depth
        memory = self.shared(key, self.kernel.values[value_id].dtype, length)
        pitches = (self.depth, 1) if k_major else (1, size)
        return KTile(value_id, *axes, size, k_major, memory, *pitches, True, length)

    def loads(self, tile: KTile) -> list[int]:
        """The values behind a tile that read memory."""
        sources = backward_slice(self.kernel, [tile.value_id])
        return [v for v in sources if isinstance(self.kernel.values[v].op, k.Read | k.Gather)]

    def vector_lanes(self, tile: KTile) -> int:
        """How many adjacent elements of a tile a thread takes at once."""
        values = self.kernel.values
        reads = [v for v in self.loads(tile) if isinstance(values[v].op, k.Read)]
        moving = [v for v in reads if strides(self.kernel, v, tile.slow_and_fast()[1])]
        widest = max(values[v].dtype.itemsize for v in (tile.value_id, *moving))
        return min(ACCESS_BYTES // widest, tile.size * self.depth // self.threads)

    def loaded_registers(self, tile: KTile) -> int:
        """About how many registers a thread's loads for one K-tile fill."""
        fast, lanes, words = tile.slow_and_fast()[1], self.vector_lanes(tile), 0
        for value_id in self.loads(tile):
            op, _, dtype = self.kernel.values[value_id]
            assert isinstance(op, k.Read | k.Gather)
            own = ceil_div(dtype.itemsize, 4)
            by_digits = isinstance(op, k.DigitRead) and not op.offset.stride(fast)
            if by_digits or not strides(self.kernel, value_id, fast):
                words += own  # A scale, or a few packed bytes.
            elif self._is_whole(op.offset, fast, lanes):
                words += ceil_div(lanes * dtype.itemsize, 4)
            else:
                words += own * lanes
        return words * tile.size * self.depth // (self.threads * lanes)

    def _vectors(self, tile: KTile, first: Term, stop: Term) -> Iterator[tuple[ir.Access, Term]]:
        """Moves to each of this thread's vectors. Gives its place, and whether it is in bounds.

        One that is not moves to the last that is, so that its loads need no branch.
        """
        inner, lanes, (slow, fast) = tile.inner, self.vector_lanes(tile), tile.slow_and_fast()
        starts = {tile.axis: self.origin[tile.axis], inner: first}
        stops = {tile.axis: self.extent(tile.axis), inner: stop}
        sizes = {tile.axis: tile.size, inner: self.depth}
        pitches = {tile.axis: tile.pitch, inner: tile.term_pitch}
        line, column = self.divmod(self.thread, sizes[fast] // lanes)
        across = starts[fast] + column * lanes
        position = across.apply("min", (stops[fast] - 1) & -lanes)
        for below in range(0, sizes[slow], self.threads * lanes // sizes[fast]):
            down, near = starts[slow] + (line + below), below % SWIZZLED_LINES
            local = {slow: line + near, fast: column * lanes}
            offset = tile.offset(local[tile.axis], local[inner]) + (below - near) * pitches[slow]
            self.index[slow] = down.apply("min", stops[slow] - 1)
            with self.vectorised(fast, position, stops[fast], lanes):
                valid = (down < stops[slow]) & (across < stops[fast])
                yield self.shared_access(tile.memory, offset, pitches[fast]), valid

    def fetch(self, tile: KTile, first: Term, stop: Term) -> Fetched:
        """Loads this thread's part of a tile into registers, with zeros out of bounds."""
        sources, lanes = backward_slice(self.kernel, [tile.value_id]), self.vector_lanes(tile)
        if self.loaded_registers(tile) <= _MOST_LOADED:
            early = [v for v in sources if not isinstance(self.kernel.values[v].op, k.Apply)]
            sources = backward_slice(self.kernel, early)
        fetched: Fetched = []
        for access, in_bounds in self._vectors(tile, first, stop):
            self.compute(sources)
            mask, terms = self.mask(), {v: self.terms[v] for v in sources}
            valid = in_bounds.splat(lanes) if mask is None else in_bounds & mask
            fetched.append((access, Pending(self, tile.value_id, terms, valid)))
        return fetched

    def store_fetched(self, fetched: Fetched) -> None:
        """Stores fetched registers in their tiles."""
        for access, vector in fetched:
            self.builder.store(access, vector.get())

    def publish(self, fetched: Fetched) -> None:
        """Stores fetched registers in their tiles, between two barriers."""
        self.barrier()
        self.store_fetched(fetched)
        self.barrier()

    def is_plain(self, tile: KTile) -> bool:
        """Whether a swizzled tile is whole, aligned vectors of a buffer, which `copy` can move."""
        op, _, dtype = self.kernel.values[tile.value_id]
        fast, lanes = tile.slow_and_fast()[1], ACCESS_BYTES // dtype.itemsize
        if not isinstance(op, k.Read) or op.size is not None or self.vector_lanes(tile) != lanes:
            return False
        return self._is_whole(op.offset, fast, lanes)

    def _is_whole(self, offset: Affine, axis: int, lanes: int) -> bool:
        """Whether each vector along `axis` is aligned, and none is cut short."""
        return is_aligned(offset, axis, lanes) and self.kernel.axes[axis].is_multiple_of(lanes)

    def copy(self, tile: KTile, first: Term, stop: Term) -> None:
        """Starts to copy this thread's part of a plain tile, with zeros out of bounds."""
        op, _, dtype = self.kernel.values[tile.value_id]
        assert isinstance(op, k.Read)
        for access, valid in self._vectors(tile, first, stop):
            source, _ = self.buffer_access(op.buffer, op.offset, dtype)
            self.builder.emit(ir.AsyncCopy(access, source, dtype, valid.operand))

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
