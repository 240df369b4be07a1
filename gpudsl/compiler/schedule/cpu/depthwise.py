"""Depthwise convolution of images, as direct loops.

With one channel and one filter there is no product to tile, and loads are the limit. So the
register tile is a column of rows, and each vector that is loaded serves all of its vertical taps.
"""

from gpudsl.base.dtypes import I64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.convolution import Geometry, Windowed
from gpudsl.compiler.schedule.cpu.context import LEAST_TASK_COST, CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import K_TILE, even_block
from gpudsl.compiler.schedule.cpu.windows import WindowContext

_ROWS = 7  # Of the tile. Networks halve 224, so their heights are multiples of it.
_MOST_VERTICAL_TAPS, _LONGEST_STRIDE = 7, 2
_LINES_BYTES = 256 << 10  # Of scratch, for the packed lines of a task.
_WIDEST_BYTES = _LINES_BYTES // 32  # Of a line, so that those of one tile fit.
_TASKS_PER_THREAD = 8
_PREFETCH_BYTES = 4 << 10


def is_depthwise(geometry: Geometry, itemsize: int) -> bool:
    """Whether `Depthwise` can emit it."""
    if (geometry.outputs, geometry.channels, len(geometry.sweeps)) != (1, 1, 2):
        return False
    down, across = geometry.sweeps
    line = across.results * across.stride + across.taps * across.dilation
    return (
        (down.taps <= _MOST_VERTICAL_TAPS and down.dilation == 1 and down.results > _ROWS // 2)
        and (max(down.stride, across.stride) <= _LONGEST_STRIDE and geometry.taps <= K_TILE)
        and line * itemsize <= _WIDEST_BYTES
    )


class Depthwise(WindowContext):
    """A task has a band of rows in each of a few planes.

    Scratch holds its padded `lines`, each with the phases of the stride one after another, and the
    filter's `taps`.
    """

    def __init__(self, kernel: k.Kernel, target: CpuTarget, found: Windowed) -> None:
        super().__init__(kernel, target, found)
        b, geometry, threads = self.builder, self.geometry, self.processor.threads
        self.down, self.across = down, across = geometry.sweeps
        halo = (across.taps - 1) * across.dilation // across.stride
        phase = even_block(across.results + halo, 1, self.width) + self.width
        self.phase, self.pitch = b.size("phase", phase), b.size("pitch", phase * across.stride)
        fitting = _LINES_BYTES // (phase * across.stride * self.dtype.itemsize)
        planes = geometry.batch * geometry.groups
        cost = planes * down.results * phase // self.width * (geometry.taps + 4)
        wanted = max(1, min(_TASKS_PER_THREAD * threads, cost // LEAST_TASK_COST))
        tallest = max(1, (fitting - down.taps) // down.stride // _ROWS) * _ROWS
        bands = max(ceil_div(down.results, tallest), ceil_div(wanted, planes))
        height, each = even_block(down.results, bands, _ROWS), ceil_div(planes, wanted)
        bands = ceil_div(down.results, height)
        self.tasks = bands * ceil_div(planes, each)

        size = (height * down.stride + down.taps) * phase * across.stride
        self.lines, self.taps = self.array("lines", size), self.array("taps", K_TILE)
        self.sums = self.array("sums", _ROWS * phase)
        task, count = b.let("task", (), I64, 1), b.size("bands", bands)
        top, first = task % count * b.size("height", height), task / count * b.size("each", each)
        bottom = (top + b.size("height", height)).apply("min", b.size("rows", down.results))
        with b.loop(0, b.size("lines", size), self.width) as offset:
            self.put(self.lines, offset, b.literal(0, self.dtype, self.width))
        stop, groups = first + b.size("each", each), b.size("groups", geometry.groups)
        with b.loop(first, stop.apply("min", b.size("planes", planes))) as plane:
            self.index[self.image], self.index[self.group] = plane / groups, plane % groups
            self.band(top, bottom)
            b.emit(ir.Poll())

    def band(self, top: Term, bottom: Term) -> None:
        b, down = self.builder, self.down

        def tap() -> None:
            self.pack(self.taps, self.index[self.inner], self.weight)

        self.vector_loop(self.inner, b.literal(0), self.extent(self.inner), self.width, tap)
        packed, origin = Accumulator(b.literal(0)), top * down.stride - b.size("above", down.before)
        with b.loop(0, bottom - top, _ROWS) as row:
            needed = row * down.stride + ((_ROWS - 1) * down.stride + down.taps)
            with b.loop(packed.get(), needed) as line:
                self.pack_phases(line * self.pitch, origin + line)
            packed.set(needed)
            with b.loop(0, b.size("columns", self.across.results), self.width) as column:
                self.multiply(row * down.stride * self.pitch + column, column)
            self.finish_rows(top + row, (bottom - top - row).apply("min", _ROWS))

    def pack_phases(self, target: Term, y: Term) -> None:
        """Packs line `y` of the image, or zeros if it is padding."""
        b, across = self.builder, self.across
        length, stride = b.size("length", across.length), across.stride
        is_inside = (y >= 0) & (y < b.size("lines in", self.down.length))
        with b.when(is_inside ^ 1), b.loop(0, self.pitch, self.width) as offset:
            self.put(self.lines, target + offset, b.literal(0, self.dtype, self.width))
        with b.when(is_inside), b.loop(0, stride) as phase:
            start = phase - b.size("before", across.before)
            low, high = self.within_line(start, length)
            high = high.apply("min", self.phase - self.width)
            ahead = _PREFETCH_BYTES // self.dtype.itemsize
            self.pack_line(
                self.lines, target + phase * self.phase, y * length + start, (low, high), ahead
            )

    def multiply(self, origin: Term, column: Term) -> None:
        b, down, across = self.builder, self.down, self.across
        tile = [Accumulator(b.literal(0, self.dtype, self.width)) for _ in range(_ROWS)]
        with b.loop(0, taps := b.size("taps", across.taps)) as tap:
            reach = tap * b.size("dilation", across.dilation)
            start = origin + (
                reach if across.stride == 1 else (reach & 1) * self.phase + (reach >> 1)
            )
            weights = [self.get(self.taps, taps * n + tap, 1) for n in range(down.taps)]
            sums = [total.get() for total in tile]
            for line in range((_ROWS - 1) * down.stride + down.taps):
                vector = self.get(self.lines, start, self.width)
                start += self.pitch
                for row in range(_ROWS):
                    if 0 <= (n := line - row * down.stride) < down.taps:
                        sums[row] = weights[n].mad(vector, sums[row])
            for total, value in zip(tile, sums, strict=True):
                total.set(value)
        for row, total in enumerate(tile):
            self.put(self.sums, self.phase * row + column, total.get())

    def finish_rows(self, first: Term, count: Term) -> None:
        b, columns = self.builder, self.builder.size("columns", self.across.results)

        def element() -> None:
            offset = row * self.phase + (self.index[self.column] - start)
            self.epilogue(self.result, self.get(self.sums, offset, self.width))
            self.prefetch_results(_PREFETCH_BYTES)

        with b.loop(0, count) as row:
            start = (first + row) * columns
            self.vector_loop(self.column, start, start + columns, self.width, element)
