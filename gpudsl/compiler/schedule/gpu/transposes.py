"""Elementwise kernels that read against the grain, done in tiles.

A block reads a square of such an operand along its grain into shared memory, and takes it out the
other way, so that reads and writes are both coalesced.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.gpu.context import BlockContext, CodegenTarget

_SIDE = 32
_PITCH = _SIDE + 1  # So that a column lies in as many banks as a row does.
_MOST_LANES = 4


def emit_transposed(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for a kernel that tiles would help, or None."""
    if len(kernel.grid) < 2 or any(isinstance(x.op, k.Fold | k.Table) for x in kernel.values):
        return None
    if not all(each.is_plain for each in kernel.programs(range(len(kernel.values)))):
        return None
    *outer, last = kernel.grid
    for axis in reversed(outer):
        room, staged = target.profile.shared_bytes, []
        for at, (op, _, dtype) in enumerate(kernel.values):
            if isinstance(op, k.Read) and abs(op.offset.stride(axis)) == 1:
                size = _SIDE * _PITCH * dtype.itemsize
                if abs(op.offset.stride(last)) > TINY and size <= room:
                    room -= size
                    staged.append(at)
        if staged and 2 * min(kernel.axes[each].extent for each in (axis, last)) >= _SIDE:
            return _Tiles(kernel, target, staged, axis, last).finish("general")
    return None


class _Tiles(BlockContext):
    def __init__(
        self, kernel: k.Kernel, target: CodegenTarget, staged: list[int], grain: int, last: int
    ) -> None:
        super().__init__(kernel, target, target.threads)
        b, self.layout = self.builder, f"transposing tiles of {_SIDE} x {_SIDE}"
        tiles = {at: self.shared(at, kernel.values[at].dtype, _SIDE * _PITCH) for at in staged}
        with self.tiles({grain: _SIDE, last: _SIDE}) as self.corner:
            self.barrier()  # For those who still read the last tile.
            with self.sweep(last, grain) as (line, place, lanes):
                for at, tile in tiles.items():
                    access = self.within(tile, line * _PITCH + place, _PITCH)
                    b.emit(ir.Store(access, self.evaluate(at).spread(lanes).operand))
            self.barrier()
            with self.sweep(grain, last) as (line, place, lanes):
                for at, value in enumerate(kernel.values):
                    if at in tiles:
                        access = self.within(tiles[at], place * _PITCH + line, 1)
                        self.terms[at] = b.load(access, value.dtype, lanes)
                    else:
                        self.terms[at] = self.evaluate(at)
                self.write(kernel.writes)

    @contextmanager
    def sweep(self, across: int, along: int) -> Iterator[tuple[Term, Term, int]]:
        """Covers the tile, with neighbouring threads `along` one axis and lanes `across` it."""
        b, lines = self.builder, self.threads // _SIDE
        lanes = min(_MOST_LANES, _SIDE // lines)
        first, place = self.split(self.thread, _SIDE)
        self.index[along] = self.corner[along] + place
        with b.loop(first, _SIDE, lines * lanes) as line:
            position, stop = self.corner[across] + line, self.extent(across)
            with (
                b.when((position < stop) & (self.index[along] < self.extent(along))),
                self.lanes(across, position, stop, lanes, lines),
            ):
                yield line, place, lanes

    def within(self, tile: ir.Shared, offset: Term, stride: int) -> ir.Access:
        """The active lanes, in a tile whose lines are `stride` apart."""
        step, count = (self.vector.step, self.vector.count) if self.vector else (1, None)
        along = self.builder.literal(stride * step).operand
        return ir.Access(tile, offset.operand, along, None if count is None else count.operand)
