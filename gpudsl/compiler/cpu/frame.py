"""What every CPU emitter needs to evaluate a kernel's values at a point of its loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gpudsl.compiler.cpu.lanes import SCRATCH_BYTES
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.dtypes import I32, I64, DType
from gpudsl.graph.primitives import Constant, Monoid

_CACHE_LINE = 64


class Vector(NamedTuple):
    """The loop that has the lanes. In its last, partial pass only `count` of them are active."""

    axis: int
    lanes: int
    count: Term | None  # type: ignore[assignment]

    def mask(self) -> Term | None:
        """Which lanes are active, or None for all."""
        count = self.count
        return None if count is None else count.builder.ramp(self.lanes, I32) < count.convert(I32)


class Frame:
    """The current value of each axis, and of each kernel value computed so far."""

    def __init__(self, kernel: k.Kernel, arithmetic: Arithmetic) -> None:
        self.kernel = kernel
        self.arithmetic = arithmetic
        self.builder = Builder()
        self.index: dict[int, Term] = {}
        self.terms: dict[int, Term] = {}
        self.vector: Vector | None = None
        self._scratch: dict[Hashable, ir.Scratch] = {}
        self.scratch_bytes = 0  # In use now.
        self._starts: dict[Hashable, list[int]] = {}
        reads = [(op.buffer, op.offset) for op, _, _ in kernel.values if isinstance(op, k.Read)]
        for buffer, offset in sorted([*reads, *(write[:2] for write in kernel.writes)]):
            starts = self._starts.setdefault((buffer, offset.terms), [])
            if not starts or offset.constant - starts[-1] > TINY:
                starts.append(offset.constant)

    def tile(self, blocks: Sequence[int]) -> tuple[int, dict[int, tuple[Term, Term]]]:
        """How many tasks `blocks` cut the grid into, and this task's range of each axis."""
        b, ranges, counts = self.builder, {}, []
        task = b.let("task", (), I64, 1)
        for axis, block in reversed(list(zip(self.kernel.grid, blocks, strict=True))):
            counts.append(-(-self.kernel.axes[axis].extent // block))
            number = task
            if axis != self.kernel.grid[0]:
                count = b.size(("blocks", axis), counts[-1])
                number, task = task % count, task / count
            size = b.size(("block", axis), block)
            ranges[axis] = number * size, (number * size + size).apply("min", self.extent(axis))
        return math.prod(counts), ranges

    def extent(self, axis: int) -> Term:
        """The trip count of a loop here."""
        extent, _, _, _, limit = self.kernel.axes[axis]
        size = self.builder.size(("extent", axis), extent)
        if limit is None:
            return size
        return size.apply("min", self.position(limit, ("limit", axis)))

    def sweep(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over a range of `axis`, in whole vectors and then a partial one."""
        whole = self.whole_vectors(start, stop, lanes)
        self.passes(axis, start, whole, lanes, body)
        self.last_pass(axis, whole, stop, lanes, body)

    def whole_vectors(self, start: Term, stop: Term, lanes: int) -> Term:
        """Where the whole vectors of a range end."""
        return stop if lanes == 1 else start + ((stop - start) & -lanes)

    def passes(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over a range that is a whole number of vectors."""
        with self.builder.loop(start, stop, lanes) as self.index[axis]:
            self._run(body, Vector(axis, lanes, None))

    def last_pass(
        self, axis: int, start: Term, stop: Term, lanes: int, body: Callable[[], None]
    ) -> None:
        """Runs `body` over what is left of a range, which is less than a vector."""
        if lanes > 1:
            with self.builder.when(start < stop):
                self.index[axis] = self.builder.here(start)
                self._run(body, Vector(axis, lanes, stop - start))

    def _run(self, body: Callable[[], None], vector: Vector) -> None:
        outer = self.vector
        self.vector = vector if vector.lanes > 1 else outer
        body()
        self.vector = outer

    def stride(self, axis: int, stride: int) -> Term:
        """A stride. It is part of the code only where that changes the instructions."""
        has_lanes = self.vector is not None and axis == self.vector.axis
        if stride in (0, 1) or (has_lanes and -1 <= stride <= TINY):
            return self.builder.literal(stride)
        return self.builder.size(("stride", axis, stride), stride)

    def position(self, offset: Affine, key: Hashable) -> Term:
        """`offset` in the first lane. Its constant is part of the code if `key` is None."""
        b = self.builder
        total = b.literal(0) if key is None else b.size(key, offset.constant)
        for axis, stride in sorted(offset.terms, key=lambda term: self.index[term[0]].depth):
            total += self.index[axis] * self.stride(axis, stride)
        return total + offset.constant if key is None else total

    def access(
        self, memory: ir.Buffer | ir.Scratch, offset: Affine, key: Hashable = None
    ) -> tuple[ir.Access, int]:
        """The elements at `offset` for the active lanes, and how many lanes that takes."""
        first = self.position(offset, key).operand
        if self.vector is None or not (stride := offset.stride(self.vector.axis)):
            return ir.Access(memory, first, self.builder.literal(1).operand), 1
        axis, lanes, count = self.vector
        count_operand = None if count is None else count.operand
        return ir.Access(memory, first, self.stride(axis, stride).operand, count_operand), lanes

    def dense(self, memory: ir.Scratch, offset: Term) -> ir.Access:
        """A whole vector of scratch."""
        return ir.Access(memory, offset.operand, self.builder.literal(1).operand)

    def _buffer(self, number: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        """Neighbouring accesses share a pointer, and where it starts is a run-time matter."""
        starts = self._starts[number, offset.terms]
        group = sum(start <= offset.constant for start in starts) - 1
        pointer = ir.BufferArgument(number, starts[group] * dtype.itemsize)
        memory = ir.Buffer(self.builder.argument(("buffer", number, offset.terms, group), pointer))
        return self.access(memory, Affine(offset.terms, offset.constant - starts[group]))

    def scratch(self, key: Hashable, size: int) -> ir.Scratch:
        """`size` bytes of the thread's scratch, the same ones for the same `key`."""
        if key not in self._scratch:
            start = self.builder.size(("scratch", key), self.scratch_bytes)
            self._scratch[key] = ir.Scratch(start.operand)
            self.scratch_bytes += -(-size // _CACHE_LINE) * _CACHE_LINE
            if self.scratch_bytes > SCRATCH_BYTES:
                raise AssertionError(
                    f"a kernel was scheduled with {self.scratch_bytes} bytes of scratch"
                )
        return self._scratch[key]

    def evaluate(self, at: int) -> Term:
        """Computes a value that has no loop or table of its own, from its operands."""
        b, (op, operands, dtype) = self.builder, self.kernel.values[at]
        match op:
            case k.Scalar(number):
                return b.scalar(op, ir.ScalarArgument(number), dtype)
            case Constant():
                return b.literal(op.value(dtype).item(), dtype)
            case k.Read(buffer, offset):
                access, lanes = self._buffer(buffer, offset, dtype)
                return b.load(access, dtype, lanes)
            case k.Position(offset):
                first = self.position(offset, ("position", at))
                if self.vector is None or not (stride := offset.stride(self.vector.axis)):
                    return first
                return first + b.ramp(self.vector.lanes, I64) * self.stride(
                    self.vector.axis, stride
                )
            case k.Apply(name):
                return self.arithmetic.apply(name, [self.terms[each] for each in operands], dtype)
        assert isinstance(op, k.Combine)
        state = monoids.identity(b, op.monoid, self.kernel.values[operands[0]].dtype, I32)
        for position, operand in enumerate(operands):
            state = self.absorb(op.monoid, state, operand, b.literal(position, I32))
        return state[-1].convert(dtype)

    def absorb(
        self, monoid: Monoid, state: monoids.State, at: int, position: Term
    ) -> monoids.State:
        """Adds value `at` to a reduction. A sum of products is fused."""
        op, operands, _ = self.kernel.values[at]
        if monoid == "sum" and op == k.Apply("multiply"):
            return (self.terms[operands[0]].mad(self.terms[operands[1]], state[0]),)
        return monoids.absorb(monoid, state, self.terms[at], position)

    def write(self, writes: Sequence[k.Write]) -> None:
        """Stores results."""
        for buffer, offset, at in writes:
            access, lanes = self._buffer(buffer, offset, self.kernel.values[at].dtype)
            self.builder.emit(ir.Store(access, self.terms[at].spread(lanes).operand))
