"""The emitter context for GPUs: the grid-stride loop, shared memory and the device's limits."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from gpudsl.base.dtypes import U32, U64, DType
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import CodegenTarget, PastLimitError
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.alignment import alignment
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.loops.dead_code import prune
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.context import EmitterContext, Vector

ACCESS_BYTES = 16  # The most that one instruction loads or stores for a thread.
WARP = 32  # The threads that a vote or a matrix instruction spans.
_BLOCKS_PER_UNIT = 64  # Several times what can be resident, to balance the load.


def is_aligned(offset: Affine, axis: int, lanes: int) -> bool:
    """Whether an access to `lanes` positions of `axis`, from a multiple of `lanes`, is aligned."""
    others = [offset.constant, *(stride for other, stride in offset.terms if other != axis)]
    return offset.stride(axis) == 1 and not any(step % lanes for step in others)


def _index_dtype(kernel: k.Kernel) -> DType:
    """The narrowest type for offsets. It is unsigned, so a negative stride is a defined wrap."""
    offsets = [op.offset for op, _, _ in kernel.values if isinstance(op, k.ADDRESSED)]
    offsets += [write.offset for write in kernel.writes]
    offsets += [axis.limit for axis in kernel.axes if axis.limit]
    reach = [offset.bounds(kernel.axes)[1] for offset in offsets] + [x.extent for x in kernel.axes]
    reach += [
        op.offset.bounds(kernel.axes)[1] + abs(op.stride) * op.length
        for op, _, _ in kernel.values
        if isinstance(op, k.Gather | k.Scatter)
    ]
    reach += [op.length for op, _, _ in kernel.values if isinstance(op, k.Within)]
    reach += [-offset.bounds(kernel.axes)[0] for offset in offsets]
    reach += [op.size or 0 for op, _, _ in kernel.values if isinstance(op, k.Read)]
    reach += [math.prod(kernel.axes[x].extent for x in kernel.grid) - 1]  # A scatter may repeat.
    programs = (op for op, _, _ in kernel.values if isinstance(op, k.Run))
    reach += [math.prod(filter(None, shape)) for op in programs for _, shape in op.tables]
    return U32 if max(reach, default=0) < 2**31 else U64


class BlockContext(EmitterContext):
    """Emits the code that each of the `threads` of a block runs."""

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, threads: int) -> None:
        arithmetic = Arithmetic(
            target.spec.converts_half,
            False,
            divides_directly=True,
            exact_division=target.spec.exact_division,
        )
        super().__init__(kernel, arithmetic, Builder(_index_dtype(kernel)))
        self.target, self.threads = target, threads
        self.thread = self.builder.let("thread", (), self.builder.index, 1)
        self.layout = ""
        self._blocks = 0
        self._shared: dict[Hashable, tuple[DType, int]] = {}

    def finish(self, emitter: str) -> ir.Routine:
        """The routine. Raises `PastLimitError` if it does not fit the device."""
        routine = self.builder.finish(self._blocks, emitter)
        spec, shared = self.target.spec, tuple(self._shared.values())
        vectors = sum(ceil_div(size * dtype.itemsize, ACCESS_BYTES) for dtype, size in shared)
        shared_bytes = vectors * ACCESS_BYTES
        if shared_bytes > spec.shared_bytes:
            raise PastLimitError(f"{shared_bytes} bytes of shared memory on {spec.arch}")
        sizes = sum(isinstance(argument, ir.SizeArgument) for argument in routine.arguments)
        buffers = sum(isinstance(argument, ir.BufferArgument) for argument in routine.arguments)
        scalars = [dtype for op, _, dtype in self.kernel.values if isinstance(op, k.Scalar)]
        argument_bytes = 8 * (buffers + 1) + sizes * self.builder.index.itemsize
        argument_bytes += sum(max(4, dtype.itemsize) for dtype in scalars)
        if buffers > spec.buffers:
            raise PastLimitError(f"{buffers} buffers on {spec.arch}")
        if argument_bytes > spec.argument_bytes:
            raise PastLimitError(f"{argument_bytes} bytes of arguments on {spec.arch}")
        return routine._replace(
            body=prune(routine.body, set()), threads=self.threads, shared=shared, layout=self.layout
        )

    @contextmanager
    def grid_stride_loop(self, count: int, per_block: int = 1) -> Iterator[tuple[Term, Term]]:
        """Loops over `count` tasks, `per_block` at a time. Gives the first of them, and `count`."""
        b, spec = self.builder, self.target.spec
        groups = ceil_div(count, per_block)
        rounds = ceil_div(groups, min(spec.most_blocks, _BLOCKS_PER_UNIT * spec.units))
        self._blocks = ceil_div(groups, rounds)
        total, stride = b.size("tasks", count), b.size("task stride", self._blocks * per_block)
        start = b.let("task", (), b.index, 1) * per_block
        with b.loop(start, total, stride, entered=True) as first:
            yield first, total

    @contextmanager
    def block_each(self, count: int, per_block: int = 1) -> Iterator[tuple[Term, Term]]:
        """Like `grid_stride_loop`, but with no loop if the device allows that many blocks.

        Compilers hoist what a loop does not change, and in long code that takes many registers.
        """
        b, blocks = self.builder, ceil_div(count, per_block)
        if blocks > self.target.spec.most_blocks:
            with self.grid_stride_loop(count, per_block) as tasks:
                yield tasks
        else:
            self._blocks = blocks
            yield b.let("task", (), b.index, 1) * per_block, b.size("tasks", count)

    @contextmanager
    def tile_loop(self, sizes: Mapping[int, int]) -> Iterator[dict[int, Term]]:
        """Loops over tiles with these `sizes`, and 1 on the grid's other axes. Gives the origin."""
        counts = {
            axis: ceil_div(self.kernel.axes[axis].extent, sizes.get(axis, 1))
            for axis in self.kernel.grid
        }
        with self.grid_stride_loop(math.prod(counts.values())) as (task, _):
            coordinates = self.unflatten(task, counts)
            self.index |= coordinates
            yield {axis: coordinates[axis] * size for axis, size in sizes.items()}

    def unflatten(self, task: Term, counts: Mapping[int, int]) -> dict[int, Term]:
        """The coordinates of the flat index `task`, in a row-major grid with these `counts`."""
        b, coordinates = self.builder, {}
        for depth, (axis, count) in reversed(list(enumerate(counts.items()))):
            coordinates[axis] = task
            if depth:
                task = self._divide(task, axis, count)
                coordinates[axis] -= task * b.size(("count", axis), count)
        return coordinates

    def _divide(self, x: Term, axis: int, count: int) -> Term:
        """`x // count`. GPUs have no integer divider, and below 2^31 a reciprocal is exact."""
        b = self.builder
        if b.index != U32:
            return x / b.size(("count", axis), count)
        bits = 31 + (count - 1).bit_length()
        reciprocal = b.size(("reciprocal", axis), ceil_div(1 << bits, count))
        shift = b.size(("shift", axis), bits)
        return ((x.convert(U64) * reciprocal.convert(U64)) >> shift.convert(U64)).convert(U32)

    def divmod(self, x: Term, divisor: int) -> tuple[Term, Term]:
        """The quotient and remainder for a `divisor` that is a power of two."""
        return (x >> divisor.bit_length() - 1, x & divisor - 1) if divisor > 1 else (x, x.like(0))

    @contextmanager
    def vectorised(
        self, axis: int, first: Term, stop: Term, lanes: int, step: int = 1
    ) -> Iterator[None]:
        """Sets `axis` to `lanes` positions, `step` apart, from `first`, which is below `stop`."""
        self.index[axis], outer = first, self.vector
        if lanes > 1:
            count = None
            if step > 1 or not self.kernel.axes[axis].is_multiple_of(lanes):
                count = self.divmod(stop - first + (step - 1), step)[0].apply("min", lanes)
            self.vector = Vector(axis, lanes, count, step)
        yield
        self.vector = outer

    def shared(self, key: Hashable, dtype: DType, size: int) -> ir.Shared:
        """A shared array of at least `size` elements: the same one for the same `key`."""
        self._shared[key] = dtype, max(size, self._shared.get(key, (dtype, 0))[1])
        return ir.Shared(list(self._shared).index(key))

    def shared_access(self, memory: ir.Shared, offset: Term, stride: int = 1) -> ir.Access:
        """An access to shared memory. With a stride of 1, `offset` must be vector-aligned."""
        return self.builder.access(memory, offset, stride)._replace(aligned=stride == 1)

    def barrier(self) -> None:
        """Waits for the whole block."""
        self.builder.emit(ir.Barrier())

    def buffer_access(self, buffer: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        key, start = self.access_group(buffer, offset)
        memory = self.buffer_pointer(buffer)
        return self.based_access(memory, offset, self.builder.size(key, start), start)

    def based_access(
        self, memory: ir.Memory, offset: Affine, base: Term, constant: int
    ) -> tuple[ir.Access, int]:
        """Like `access`, noting alignment. `base` is an aligned start plus `constant`."""
        access, lanes = self.access(memory, Affine(offset.terms, offset.constant - constant))
        first = self.position(Affine(offset.terms), None) + base + (offset.constant - constant)
        vector = self.vector
        aligned = vector is not None and vector.step == 1 and is_aligned(offset, vector.axis, lanes)
        return access._replace(offset=first.operand, aligned=aligned), lanes

    def indirect_access(
        self, value_id: int, op: k.Gather | k.Scatter, position: Term
    ) -> tuple[ir.Access, int]:
        (access, lanes), vector = super().indirect_access(value_id, op, position), self.vector
        if vector is None or vector.step > 1 or position.lanes > 1:
            return access, lanes
        if op.stride * (alignment(position) if isinstance(op, k.DigitRead) else 1) % lanes:
            return access, lanes
        return access._replace(aligned=is_aligned(op.offset, vector.axis, lanes)), lanes

    def speculative_read(self, value_id: int, op: k.Read, dtype: DType) -> Term:
        b = self.builder
        assert op.size is not None
        offsets = self.lane_positions(op.offset, ("speculative", value_id))
        offsets = offsets.apply("min", b.size(("last", op.buffer), op.size - 1))  # It is unsigned.
        return b.load(b.access(self.buffer_pointer(op.buffer), offsets, 0), dtype, offsets.lanes)
