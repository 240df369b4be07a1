"""Tiles an elementwise kernel on a GPU when an operand is contiguous along an outer axis.

A block stages a square of each such operand in shared memory and reads it back transposed, so that
both loads and stores are coalesced.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import transposed_reads
from gpudsl.compiler.schedule.gpu.context import BlockContext

_SIDE = 32
_PITCH = _SIDE + 1  # Padded, so that a column has no bank conflicts.
_MOST_LANES = 4


def transposing_emitter(kernel: k.Kernel, target: CodegenTarget) -> BlockContext | None:
    """The kernel emitted in tiles, or None if it has no read worth transposing."""
    if (transposed := transposed_reads(kernel)) is None:
        return None
    (axis, reads), free_bytes, staged = transposed, target.spec.shared_bytes, []
    for value_id in reads:
        size = _SIDE * _PITCH * kernel.values[value_id].dtype.itemsize
        if size <= free_bytes:
            free_bytes -= size
            staged.append(value_id)
    return _Tiles(kernel, target, staged, axis, kernel.grid[-1]) if staged else None


class _Tiles(BlockContext):
    """The reads `staged` are contiguous along `read_axis`, and the result along `last`."""

    def __init__(
        self, kernel: k.Kernel, target: CodegenTarget, staged: list[int], read_axis: int, last: int
    ) -> None:
        super().__init__(kernel, target, target.threads)
        b, self.layout = self.builder, f"transposing tiles of {_SIDE} x {_SIDE}"
        tiles = {v: self.shared(v, kernel.values[v].dtype, _SIDE * _PITCH) for v in staged}
        with self.tile_loop({read_axis: _SIDE, last: _SIDE}) as self.origin:
            self.barrier()  # Other threads may still be reading the previous tile.
            with self.over_tile(last, read_axis) as (line, column, lanes):
                for value_id, tile in tiles.items():
                    access = self.tile_access(tile, line * _PITCH + column, _PITCH)
                    b.store(access, self.evaluate(value_id).splat(lanes))
            self.barrier()
            with self.over_tile(read_axis, last) as (line, column, lanes):
                for value_id, value in enumerate(kernel.values):
                    if value_id in tiles:
                        access = self.tile_access(tiles[value_id], column * _PITCH + line, 1)
                        self.terms[value_id] = b.load(access, value.dtype, lanes)
                    else:
                        self.terms[value_id] = self.evaluate(value_id)
                self.write(kernel.writes)

    @contextmanager
    def over_tile(self, across: int, along: int) -> Iterator[tuple[Term, Term, int]]:
        """Covers the tile, with neighbouring threads `along` one axis and lanes `across` it."""
        b, lines = self.builder, self.threads // _SIDE
        lanes = min(_MOST_LANES, _SIDE // lines)
        first, column = self.divmod(self.thread, _SIDE)
        self.index[along] = self.origin[along] + column
        with b.loop(first, _SIDE, lines * lanes) as line:
            position, stop = self.origin[across] + line, self.extent(across)
            with (
                b.when((position < stop) & (self.index[along] < self.extent(along))),
                self.vectorised(across, position, stop, lanes, lines),
            ):
                yield line, column, lanes

    def tile_access(self, tile: ir.Shared, offset: Term, stride: int) -> ir.Access:
        """The active lanes' elements of a tile whose lines are `stride` apart."""
        step, count = (self.vector.step, self.vector.count) if self.vector else (1, None)
        return self.builder.access(tile, offset, stride * step, count)
