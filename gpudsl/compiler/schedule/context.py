"""The emitter context: evaluates a fused kernel's values at the current point of its loops.

Every emitter, for CPUs and GPUs, is a subclass. It opens loops and sets `index`; this class turns
affine offsets into memory accesses and kernel values into loop IR.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from gpudsl.base.dtypes import I32, I64, U16, U32, U64, DType, is_half
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.hardware import SHORTEST_TILED_SIDE, TINY
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.compiler.loops.digit_vectors import Numeral, load_in_runs, sum_in_lanes
from gpudsl.compiler.loops.predication import MaskedRun, Table
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph.primitives import Constant, Monoid


class Vector(NamedTuple):
    """The vectorised loop: `lanes` positions of `axis`, `step` apart, the first `count` active."""

    axis: int
    lanes: int
    count: Term | None  # type: ignore[assignment]
    step: int = 1


def transposed_reads(kernel: k.Kernel) -> tuple[int, list[int]] | None:
    """For an elementwise kernel, the reads that are contiguous along an outer axis of the grid.

    Gives that axis and their value ids, or None if no read is worth transposing in tiles.
    """
    has_loops = any(isinstance(x.op, k.Fold | k.Table | k.Scatter | k.Scan) for x in kernel.values)
    programs = kernel.programs(range(len(kernel.values)))
    if len(kernel.grid) < 2 or has_loops or not all(program.is_plain for program in programs):
        return None
    *outer, last = kernel.grid
    for axis in reversed(outer):
        reads = [
            value_id
            for value_id, (op, _, _) in enumerate(kernel.values)
            if isinstance(op, k.Read)
            and abs(op.offset.stride(axis)) == 1
            and abs(op.offset.stride(last)) > TINY
        ]
        if reads and min(kernel.axes[axis].extent, kernel.axes[last].extent) >= SHORTEST_TILED_SIDE:
            return axis, reads
    return None


def backward_slice(kernel: k.Kernel, roots: Iterable[int]) -> list[int]:
    """The ids of the values that `roots` depend on, in order. It stops at folds, and omits them."""
    needed = set(roots)
    for value_id in range(max(needed), -1, -1):
        if value_id in needed and not isinstance(kernel.values[value_id].op, k.Fold):
            needed.update(kernel.values[value_id].operands)
    return [v for v in sorted(needed) if not isinstance(kernel.values[v].op, k.Fold)]


class EmitterContext(ABC):
    """The state of code generation for one kernel.

    Attributes:
        index: The current position on each axis. On the vectorised axis, that of the first lane.
        terms: The loop IR for each value computed so far, by its id.
        vector: The vectorised loop around the current point, if there is one.
        non_temporal: Whether `write` bypasses the caches with its full vectors.
    """

    interleaves = False  # Whether two writes with a stride of 2 become one store.

    def __init__(self, kernel: k.Kernel, arithmetic: Arithmetic, builder: Builder) -> None:
        self.kernel = kernel
        self.arithmetic = arithmetic
        self.builder = builder
        self.index: dict[int, Term] = {}
        self.terms: dict[int, Term] = {}
        self.results: dict[int, list[Term]] = {}  # Of each `Run`, by its value id.
        self.vector: Vector | None = None
        self.non_temporal = False
        self._group_starts: dict[Hashable, list[int]] = {}
        reads = [(op.buffer, op.offset) for op, _, _ in kernel.values if isinstance(op, k.Read)]
        for buffer, offset in sorted([*reads, *(write[:2] for write in kernel.writes)]):
            starts = self._group_starts.setdefault((buffer, offset.terms), [])
            if not starts or offset.constant - starts[-1] > TINY:
                starts.append(offset.constant)

    @abstractmethod
    def buffer_access(self, buffer: int, offset: Affine, dtype: DType) -> tuple[ir.Access, int]:
        """Like `access`, for one of the kernel's buffers."""

    def access_group(self, buffer: int, offset: Affine) -> tuple[Hashable, int]:
        """Groups accesses to `buffer` whose offsets differ by a small constant, as in a stencil.

        Gives a key for the group and its lowest constant. That base is a run-time argument, and
        only the distances from it are compiled in.
        """
        starts = self._group_starts[buffer, offset.terms]
        group = sum(start <= offset.constant for start in starts) - 1
        return ("buffer", buffer, offset.terms, group), starts[group]

    def mask(self) -> Term | None:
        """Which lanes are active, or None if all are."""
        if self.vector is None or self.vector.count is None:
            return None
        return self.builder.ramp(self.vector.lanes, I32) < self.vector.count.convert(I32)

    def zero_inactive(self, term: Term) -> Term:
        """`term`, with 0 in the lanes that are not active."""
        mask = self.mask()
        return term if mask is None else mask.select(term, 0)

    def extent(self, axis: int) -> Term:
        """The trip count of the loop over `axis`, at the current point."""
        extent, _, _, _, limit = self.kernel.axes[axis]
        size = self.builder.size(("extent", axis), extent)
        if limit is None:
            return size
        return size.apply("min", self.position(limit, ("limit", axis)))

    def stride(self, axis: int, stride: int) -> Term:
        """A stride, as a literal where it selects the instructions, and else as an argument."""
        has_lanes = self.vector is not None and axis == self.vector.axis
        if stride in (0, 1) or (has_lanes and -1 <= stride <= TINY):
            return self.builder.literal(stride)
        return self.builder.size(("stride", axis, stride), stride)

    def position(self, offset: Affine, key: Hashable) -> Term:
        """`offset` in the first lane. Its constant is the argument `key`, or a literal for None."""
        b = self.builder
        total = b.literal(0) if key is None else b.size(key, offset.constant)
        for axis, stride in sorted(offset.terms, key=lambda term: self.index[term[0]].depth):
            total += self.index[axis] * self.stride(axis, stride)
        return total + offset.constant if key is None else total

    def access(
        self, memory: ir.Memory, offset: Affine, key: Hashable = None, shift: Term | int = 0
    ) -> tuple[ir.Access, int]:
        """The elements at `offset + shift` for the active lanes, and how many lanes that takes."""
        first, vector = self.position(offset, key) + shift, self.vector
        if vector is None or not (stride := offset.stride(vector.axis)):
            return self.builder.access(memory, first), 1
        access = self.builder.access(memory, first, self.lane_stride(stride), vector.count)
        return access, vector.lanes

    def lane_stride(self, stride: int) -> Term:
        """The distance between neighbouring lanes, given the `stride` of the vectorised axis."""
        assert self.vector is not None
        axis_stride = self.stride(self.vector.axis, stride)
        if axis_stride.known is None:
            return axis_stride * self.vector.step
        return self.builder.literal(stride * self.vector.step)

    def lane_positions(self, offset: Affine, key: Hashable) -> Term:
        """`offset` in every lane."""
        first, b = self.position(offset, key), self.builder
        if self.vector and (stride := offset.stride(self.vector.axis)):
            return first + b.ramp(self.vector.lanes, b.index) * self.lane_stride(stride)
        return first

    def buffer_pointer(self, buffer: int) -> ir.Buffer:
        """One of the kernel's buffers, from its start."""
        return ir.Buffer(self.builder.argument(("buffer", buffer), ir.BufferArgument(buffer, 0)))

    def owns_work(self) -> Term | None:
        """A condition that is false where a thread only repeats another's work, or None if none."""
        return None

    def run_program(self, op: k.Run, operands: Sequence[int]) -> list[Term]:
        """Emits a scalar program on the values `operands`, and gives its results."""
        b, tables = self.builder, []
        for buffer, shape in op.tables:
            memory = None if buffer is None else self.buffer_pointer(buffer)
            sizes = (b.size(("shape", buffer, shape, axis), n) for axis, n in enumerate(shape))
            tables.append(Table(memory, [size.convert(I64) for size in sizes]))
        arguments, active = [self.terms[operand] for operand in operands], self.mask()
        run = MaskedRun(b, self.arithmetic, op.flat, arguments, tables, active, self.owns_work())
        return run.results

    def indirect_access(
        self, value_id: int, op: k.Gather | k.Scatter, position: Term
    ) -> tuple[ir.Access, int]:
        """The access of a gather or scatter at an int64 `position`, which must be in range."""
        b, key = self.builder, ("indirect", value_id)
        memory = self.buffer_pointer(op.buffer)
        shift = position.convert(b.index) * (1 if op.stride == 1 else b.size((key, 0), op.stride))
        if shift.lanes == 1:
            return self.access(memory, op.offset, key, shift)
        offsets = self.zero_inactive(self.lane_positions(op.offset, key) + shift)
        return b.access(memory, offsets, 0), offsets.lanes

    def zero(self, dtype: DType) -> Term:
        """A zero of any dtype."""
        return self.builder.literal(0, U16 if is_half(dtype) else dtype).bitcast(dtype)

    def within(self, value_id: int, offset: Affine, length: int) -> Term:
        """Whether `offset` is in `range(length)`, compared in 32 bits if it fits those."""
        b, vector = self.builder, self.vector
        is_short = max(length, *map(abs, offset.bounds(self.kernel.axes))) < 2**30
        dtype = U32 if is_short or b.index == U32 else U64
        positions = self.position(offset, ("within", value_id)).convert(dtype)
        if vector and (stride := offset.stride(vector.axis)):
            positions += b.ramp(vector.lanes, dtype) * self.lane_stride(stride).convert(dtype)
        return positions < b.size(("length", value_id), length).convert(dtype)

    def numerals(self, value_id: int) -> list[Numeral]:
        """The positions whose digits make up a `Digits` or a `DigitRead`, at the current point."""
        axis, _, _, step = self.vector or (None, 1, None, 0)
        return [
            Numeral(self.position(x.offset, ("digits", n)), x.offset.stride(axis) * step, x.digits)
            for n, x in self.kernel.digits(value_id).items()
        ]

    def digit_read(self, value_id: int, op: k.DigitRead, dtype: DType) -> Term:
        """Evaluates a read at a sum of digits, with as few loads as their alignment allows."""
        b, vector, numerals = self.builder, self.vector, self.numerals(value_id)
        if vector and any(x.step for x in numerals) and not op.offset.stride(vector.axis):
            key, size = ("indirect", value_id), None
            if vector.count is not None:
                size = b.size((key, "size"), op.offset.bounds(self.kernel.axes)[1] + op.length)
            memory, base = self.buffer_pointer(op.buffer), self.position(op.offset, key)
            loaded = load_in_runs(memory, base, numerals, dtype, vector.lanes, size)
            if loaded is not None:
                return loaded
        position = self.terms[self.kernel.values[value_id].operands[0]].bitcast(U32)
        access, lanes = self.indirect_access(value_id, op, position)
        return b.load(access, dtype, lanes)

    @abstractmethod
    def speculative_read(self, value_id: int, op: k.Read, dtype: DType) -> Term:
        """Evaluates a read whose lanes may lie outside its buffer."""

    def evaluate(self, value_id: int) -> Term:
        """Computes a value that has no loop or table of its own, from its operands."""
        b, (op, operands, dtype) = self.builder, self.kernel.values[value_id]
        match op:
            case k.Scalar(number):
                return b.scalar(op, ir.ScalarArgument(number), dtype)
            case Constant():
                return b.literal(op.value(dtype).item(), dtype)
            case k.Read(_, _, int()):
                return self.speculative_read(value_id, op, dtype)
            case k.Within(offset, length):
                return self.within(value_id, offset, length)
            case k.Read(buffer, offset):
                access, lanes = self.buffer_access(buffer, offset, dtype)
                return b.load(access, dtype, lanes)
            case k.Position(offset):
                return self.lane_positions(offset, ("position", value_id)).convert(I64)
            case k.Digits():
                lanes = self.vector.lanes if self.vector else 1
                return sum_in_lanes(b, self.numerals(value_id), lanes).bitcast(I32)
            case k.DigitRead():
                return self.digit_read(value_id, op, dtype)
            case k.Gather(buffer, _, stride, length):
                last = b.size(("last", buffer, stride, length), length - 1).convert(I64)
                position = self.terms[operands[0]].apply("min", last).apply("max", 0)
                access, lanes = self.indirect_access(value_id, op, position)
                return b.load(access, dtype, lanes)
            case k.Run():
                self.results[value_id] = self.run_program(op, operands)
                return b.literal(0, dtype)
            case k.Pick(number):
                return self.results[operands[0]][number]
            case k.Apply(name):
                return self.arithmetic.apply(name, [self.terms[v] for v in operands], dtype)
        assert isinstance(op, k.Combine)
        state = monoids.identity(b, op.monoid, self.kernel.values[operands[0]].dtype, I32)
        for iteration, operand in enumerate(operands):
            state = self.accumulate(op.monoid, state, operand, b.literal(iteration, I32))
        return state[-1].convert(dtype)

    def compute(self, roots: Iterable[int]) -> None:
        """Evaluates the backward slice of `roots`. Any fold in it must be in `terms` already."""
        for value_id in backward_slice(self.kernel, roots):
            self.terms[value_id] = self.evaluate(value_id)

    def complete(self, roots: Iterable[int]) -> None:
        """Evaluates what `roots` need, but for the values that are in `terms` already."""
        needed = set(roots)
        for value_id in range(max(needed, default=-1), -1, -1):
            if value_id in needed and value_id not in self.terms:
                needed.update(self.kernel.values[value_id].operands)
        for value_id in sorted(needed - self.terms.keys()):
            self.terms[value_id] = self.evaluate(value_id)

    def accumulate(
        self, monoid: Monoid, state: monoids.State, value_id: int, position: Term
    ) -> monoids.State:
        """A reduction's state after one more value. A sum of products uses multiply-add."""
        op, operands, _ = self.kernel.values[value_id]
        if monoid == "sum" and op == k.Apply("multiply"):
            return (self.terms[operands[0]].mad(self.terms[operands[1]], state[0]),)
        return monoids.absorb(monoid, state, self.terms[value_id], position)

    def scatter(self, value_id: int, op: k.Scatter) -> None:
        """Applies one update of a scatter, unless its position is out of range."""
        position, value, _ = (self.terms[x] for x in self.kernel.values[value_id].operands)
        if position.lanes > 1:
            self._scatter_lanes(value_id, op, position, value)
        else:
            self._update(value_id, op, position, value)

    def _scatter_lanes(self, value_id: int, op: k.Scatter, positions: Term, values: Term) -> None:
        """Applies the update of each active lane by itself."""
        vector, b = self.vector, self.builder
        assert vector is not None
        first, self.vector = self.index[vector.axis], None
        for lane in range(vector.lanes):
            self.index[vector.axis] = first + lane * vector.step
            with nullcontext() if vector.count is None else b.when(vector.count > lane):
                position, value = (
                    x.extract(lane, 1) if x.lanes > 1 else x for x in (positions, values)
                )
                self._update(value_id, op, position, value)
        self.index[vector.axis], self.vector = first, vector

    def _update(self, value_id: int, op: k.Scatter, position: Term, value: Term) -> None:
        b = self.builder
        with b.when(position.bitcast(U64) < b.size(("rows", value_id), op.length).convert(U64)):
            self.combine_into(value_id, *self.indirect_access(value_id, op, position), value)

    def combine_into(self, value_id: int, access: ir.Access, lanes: int, value: Term) -> None:
        """Applies an update of the scatter `value_id` to the elements at `access`."""
        b, (op, _, dtype) = self.builder, self.kernel.values[value_id]
        assert isinstance(op, k.Scatter)

        def cast(x: Term, dtype: DType) -> Term:
            return x if x.dtype == dtype else self.arithmetic.apply("cast", [x], dtype)

        if op.combine != "set":
            old = cast(b.load(access, dtype, lanes), value.dtype)
            (value,) = monoids.merge(op.combine, (old,), (value,))
        b.store(access, cast(value, dtype).splat(lanes))

    def write(self, writes: Sequence[k.Write]) -> None:
        """Stores the kernel's results at the current point."""
        non_temporal = self.non_temporal and self.vector is not None and self.vector.count is None
        is_whole = self.vector is not None and self.vector.count is None and self.vector.step == 1
        axis = self.vector.axis if self.vector and is_whole and self.interleaves else None
        for (buffer, offset, value_id), partner in self.paired(writes, axis):
            access, lanes = self.buffer_access(buffer, offset, self.kernel.values[value_id].dtype)
            value = self.terms[value_id].splat(lanes)
            if partner is not None:
                order = (n // 2 + n % 2 * lanes for n in range(2 * lanes))
                value = value.permute(self.terms[partner.value], order)
                access = access._replace(stride=self.builder.literal(1).operand)
            self.builder.store(access, value, non_temporal=non_temporal)

    @staticmethod
    def paired(writes: Sequence[k.Write], axis: int | None) -> list[tuple[k.Write, k.Write | None]]:
        """Each write, with any that fills its gaps along `axis`, as a complex number's parts do."""
        pairs: list[tuple[k.Write, k.Write | None]] = []
        for write in writes:
            before = write.buffer, write.offset._replace(constant=write.offset.constant - 1)
            if (
                pairs
                and pairs[-1][1] is None
                and pairs[-1][0][:2] == before
                and write.offset.stride(axis) == 2
            ):
                pairs[-1] = pairs[-1][0], write
            else:
                pairs.append((write, None))
        return pairs

    def epilogue(self, value_id: int, result: Term) -> None:
        """Given the `result` of the fold `value_id`, computes and stores all that follows it."""
        self.terms[value_id] = result
        self.compute([write.value for write in self.kernel.writes])
        self.write(self.kernel.writes)
