"""What the CPU's emitters of convolutions share: the parts of the kernel, and packing a line."""

from gpudsl.base.integers import next_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import Vector, backward_slice
from gpudsl.compiler.schedule.convolution import Windowed
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.tiles import TileContext


class WindowContext(TileContext):
    """Its attributes are those of a `Windowed`."""

    def __init__(self, kernel: k.Kernel, target: CpuTarget, found: Windowed) -> None:
        super().__init__(kernel, target, kernel.values[found.result].dtype)
        self.geometry, self.result, self.weight, self.input = found[:4]
        self.image, self.group, self.row, self.column = found[4:8]
        self.inner, self.channel, self.source = found[8:]

    def within_line(self, start: Term, length: Term) -> tuple[Term, Term]:
        """The range of `x` for which `start + x * stride` lies in a line of that `length`."""
        stride = self.geometry.sweeps[-1].stride
        low, high = ((end - start).apply("max", 0) for end in (start.like(0), length))
        return (low + (stride - 1)) / stride, (high + (stride - 1)) / stride

    def pack_line(
        self,
        memory: ir.Scratch,
        target: Term,
        source: Term,
        span: tuple[Term, Term],
        ahead: int = 0,
    ) -> None:
        """Copies `source + x * stride` to `target + x`, for `x` in `span`.

        Zeros may run on past its end. It prefetches so many positions `ahead`, if any.
        """
        low, high = span
        b, stride, width = self.builder, self.geometry.sweeps[-1].stride, self.width
        is_dense = stride <= TINY  # Whole vectors are loaded, and the phase is picked from them.
        lanes = width * next_power_of_two(stride) if is_dense else width

        def copy(x: Term, count: Term | None) -> None:
            self.index[self.source] = source + x * stride
            if is_dense and stride > 1:
                count = (b.literal(width) if count is None else count) * stride - (stride - 1)
            self.vector = Vector(self.source, lanes, count, 1 if is_dense else stride)
            self.compute([self.input])
            vector = self.zero_inactive(self.terms[self.input].splat(lanes))
            picked = (
                vector.permute(vector, range(0, width * stride, stride))
                if lanes > width
                else vector
            )
            self.put(memory, target + x, picked)
            for read in backward_slice(self.kernel, [self.input]) if ahead else ():
                self.prefetch(read, self.source, ahead)
            self.vector = None

        end = self.vector_end(low, high, width)
        with b.loop(low, end, width) as x:
            copy(x, None)
        with b.when(end < high):
            copy(b.pin(end), high - end)

    def prefetch_results(self, nbytes: int) -> None:
        """Asks for the lines that the kernel will write so many bytes further on."""
        for buffer, offset, value_id in self.kernel.writes:
            dtype = self.kernel.values[value_id].dtype
            access, _ = self.buffer_access(buffer, offset, dtype)
            later = self.builder.wrap(access.offset) + nbytes // dtype.itemsize
            self.builder.emit(ir.Prefetch(self.builder.access(access.memory, later), dtype))
