"""What every emitter needs to evaluate a kernel's values at a point of its loops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import I32, I64, U64, DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.loops.masking import Table, run_masked
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.primitives import Constant, Monoid


class Vector(NamedTuple):
    """The loop that has the lanes, `step` positions apart. Only the first `count` are active."""

    axis: int
    lanes: int
    count: Term | None  # type: ignore[assignment]
    step: int = 1

    def mask(self) -> Term | None:
        """Which lanes are active, or None for all."""
        count = self.count
        return None if count is None else count.builder.ramp(self.lanes, I32) < count.convert(I32)


def backward_slice(kernel: k.Kernel, roots: Iterable[int]) -> list[int]:
    """The values that `roots` need, in order, short of any fold."""
    needed = set(roots)
    for at in range(max(needed), -1, -1):
        if at in needed and not isinstance(kernel.values[at].op, k.Fold):
            needed.update(kernel.values[at].operands)
    return [at for at in sorted(needed) if not isinstance(kernel.values[at].op, k.Fold)]


class EmitterContext(ABC):
    """The current value of each axis, and of each kernel value computed so far."""

    def __init__(self, kernel: k.Kernel, arithmetic: Arithmetic, index: DType) -> None:
        self.kernel = kernel
        self.arithmetic = arithmetic
        self.builder = Builder(index)
        self.index: dict[int, Term] = {}
        self.terms: dict[int, Term] = {}
        self.results: dict[int, list[Term]] = {}  # Of each scalar program.
        self.vector: Vector | None = None
        self._starts: dict[Hashable, list[int]] = {}
        reads = [(op.buffer, op.offset) for op, _, _ in kernel.values if isinstance(op, k.Read)]
        for buffer, offset in sorted([*reads, *(write[:2] for write in kernel.writes)]):
            starts = self._starts.setdefault((buffer, offset.terms), [])
            if not starts or offset.constant - starts[-1] > TINY:
                starts.append(offset.constant)

    @abstractmethod
    def element(self, buffer: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        """Like `access`, for one of the kernel's buffers."""

    def neighbourhood(self, buffer: int, offset: Affine) -> tuple[Hashable, int]:
        """A key for the accesses that lie close to this one, and the constant of their first.

        Where they start is a run-time matter, and only how far apart they are is in the code.
        """
        starts = self._starts[buffer, offset.terms]
        group = sum(start <= offset.constant for start in starts) - 1
        return ("buffer", buffer, offset.terms, group), starts[group]

    def extent(self, axis: int) -> Term:
        """The trip count of a loop here."""
        extent, _, _, _, limit = self.kernel.axes[axis]
        size = self.builder.size(("extent", axis), extent)
        if limit is None:
            return size
        return size.apply("min", self.position(limit, ("limit", axis)))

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
        self, memory: ir.Memory, offset: Affine, key: Hashable = None, moved: Term | int = 0
    ) -> tuple[ir.Access, int]:
        """The elements at `offset + moved` for the active lanes, and how many lanes that takes."""
        first = (self.position(offset, key) + moved).operand
        if self.vector is None or not (stride := offset.stride(self.vector.axis)):
            return ir.Access(memory, first, self.builder.literal(1).operand), 1
        count = None if self.vector.count is None else self.vector.count.operand
        return ir.Access(memory, first, self.lane_stride(stride).operand, count), self.vector.lanes

    def lane_stride(self, stride: int) -> Term:
        """From one lane to the next, for a `stride` along the axis that has the lanes."""
        assert self.vector is not None
        along = self.stride(self.vector.axis, stride)
        if along.known is None:
            return along * self.vector.step
        return self.builder.literal(stride * self.vector.step)

    def each_position(self, offset: Affine, key: Hashable) -> Term:
        """`offset` in every lane."""
        first, b = self.position(offset, key), self.builder
        if self.vector and (stride := offset.stride(self.vector.axis)):
            return first + b.ramp(self.vector.lanes, b.index) * self.lane_stride(stride)
        return first

    def whole(self, buffer: int) -> ir.Buffer:
        """One of the kernel's buffers, from its start."""
        return ir.Buffer(self.builder.argument(("buffer", buffer), ir.BufferArgument(buffer, 0)))

    def counted(self) -> Term | None:
        """Whether this thread's work here is its own, and no repeat of another's. None if it is."""
        return None

    def results_of(self, op: k.Run, operands: Sequence[int]) -> list[Term]:
        """The results of a scalar program."""
        b = self.builder
        tables = [
            Table(
                None if buffer is None else self.whole(buffer),
                [
                    b.size(("shape", buffer, shape, axis), n).convert(I64)
                    for axis, n in enumerate(shape)
                ],
            )
            for buffer, shape in op.tables
        ]
        arguments, active = (
            [self.terms[each] for each in operands],
            self.vector and self.vector.mask(),
        )
        return run_masked(b, self.arithmetic, op.flat, arguments, tables, active, self.counted())

    def indirect(self, at: int, op: k.Gather | k.Scatter, position: Term) -> tuple[ir.Access, int]:
        """Like `element`, for an int64 `position` that is in range."""
        b, key = self.builder, ("indirect", at)
        memory = self.whole(op.buffer)
        moved = position.convert(b.index) * (1 if op.stride == 1 else b.size((key, 0), op.stride))
        if moved.lanes == 1:
            return self.access(memory, op.offset, key, moved)
        offsets, mask = (
            self.each_position(op.offset, key) + moved,
            self.vector and self.vector.mask(),
        )
        offsets = offsets if mask is None else mask.select(offsets, 0)
        return ir.Access(memory, offsets.operand, b.literal(0).operand), offsets.lanes

    def evaluate(self, at: int) -> Term:
        """Computes a value that has no loop or table of its own, from its operands."""
        b, (op, operands, dtype) = self.builder, self.kernel.values[at]
        match op:
            case k.Scalar(number):
                return b.scalar(op, ir.ScalarArgument(number), dtype)
            case Constant():
                return b.literal(op.value(dtype).item(), dtype)
            case k.Read(buffer, offset):
                access, lanes = self.element(buffer, offset, dtype)
                return b.load(access, dtype, lanes)
            case k.Position(offset):
                return self.each_position(offset, ("position", at)).convert(I64)
            case k.Gather(buffer, _, stride, length):
                last = b.size(("last", buffer, stride, length), length - 1).convert(I64)
                position = self.terms[operands[0]].apply("min", last).apply("max", 0)
                access, lanes = self.indirect(at, op, position)
                return b.load(access, dtype, lanes)
            case k.Run():
                self.results[at] = self.results_of(op, operands)
                return b.literal(0, dtype)
            case k.Pick(number):
                return self.results[operands[0]][number]
            case k.Apply(name):
                return self.arithmetic.apply(name, [self.terms[each] for each in operands], dtype)
        assert isinstance(op, k.Combine)
        state = monoids.identity(b, op.monoid, self.kernel.values[operands[0]].dtype, I32)
        for turn, operand in enumerate(operands):
            state = self.absorb(op.monoid, state, operand, b.literal(turn, I32))
        return state[-1].convert(dtype)

    def compute(self, roots: Iterable[int]) -> None:
        """Evaluates `roots` and all that they need, short of any fold."""
        for at in backward_slice(self.kernel, roots):
            self.terms[at] = self.evaluate(at)

    def absorb(
        self, monoid: Monoid, state: monoids.State, at: int, position: Term
    ) -> monoids.State:
        """Adds value `at` to a reduction. A sum of products is fused."""
        op, operands, _ = self.kernel.values[at]
        if monoid == "sum" and op == k.Apply("multiply"):
            return (self.terms[operands[0]].mad(self.terms[operands[1]], state[0]),)
        return monoids.absorb(monoid, state, self.terms[at], position)

    def update(self, at: int, op: k.Scatter) -> None:
        """Carries out value `at`."""
        b, (_, operands, dtype) = self.builder, self.kernel.values[at]
        position, value, _ = (self.terms[each] for each in operands)
        with b.when(position.bitcast(U64) < b.size(("rows", at), op.length).convert(U64)):
            access, lanes = self.indirect(at, op, position)
            if op.combine != "set":
                (value,) = monoids.merge(op.combine, (b.load(access, dtype, lanes),), (value,))
            b.emit(ir.Store(access, value.spread(lanes).operand))

    def write(self, writes: Sequence[k.Write]) -> None:
        """Stores results."""
        for buffer, offset, at in writes:
            access, lanes = self.element(buffer, offset, self.kernel.values[at].dtype)
            self.builder.emit(ir.Store(access, self.terms[at].spread(lanes).operand))
