"""The kernel IR: for each point of a grid, scalar expressions and where to write them.

A reduction is an expression that binds an axis. Nothing here says how loops map to hardware.
Buffers and scalars are numbered within the kernel, so equal kernels do equal work on any data.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import I64, DType
from gpudsl.compiler.digits import Digit, Progression, dense_run
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.lattices import lattice_of
from gpudsl.compiler.fusion.traffic import Touch, distinct_bytes, largest_touches
from gpudsl.compiler.lower.facts import GATHER_COST
from gpudsl.compiler.lower.ops import Contraction, RowRoutine
from gpudsl.graph import scalar_ir
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Combine as Combining
from gpudsl.graph.primitives import Constant, Monoid
from gpudsl.graph.scalar_ops import COSTS
from gpudsl.passes.divergence import Divergence, divergence_of
from gpudsl.passes.kernel_inlining import FlatProgram

_SCATTERED = 1031  # Stands for a stride that depends on data: far, and never aligned.
_RUN = 8  # The lanes that one load should serve, for digits to count as cheap.
_DEEPEST_INDEX = 6  # Of the arithmetic in which an affine index is looked for.
SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}  # Linear operations' weights.


@dataclass(frozen=True, slots=True)
class Scalar:
    """The kernel's `number`th scalar argument."""

    number: int


@dataclass(frozen=True, slots=True)
class Read:
    """An element of the kernel's `buffer`th buffer.

    With `size` it is speculative: `offset` may leave the buffer, which has that many elements. The
    value is then unspecified, and goes unused.
    """

    buffer: int
    offset: Affine
    size: int | None = None

    def narrowed(self, axes: Sequence[Axis]) -> Read:
        """The same read, no longer speculative if it stays within its buffer."""
        if self.size is None:
            return self
        low, high = self.offset.bounds(axes)
        return Read(self.buffer, self.offset) if low >= 0 and high < self.size else self


@dataclass(frozen=True, slots=True)
class Gather:
    """The element at `offset + stride * i`, where `i` is the operand clamped to `range(length)`."""

    buffer: int
    offset: Affine
    stride: int
    length: int


@dataclass(frozen=True, slots=True)
class DigitRead(Gather):
    """A `Gather` with a stride of 1, whose operand is `Digits` and needs no clamping."""


@dataclass(frozen=True, slots=True)
class Scatter:
    """Combines the second operand into the element that `Gather` would read given the first.

    Nothing happens if that is out of range. The third operand is the iteration: a `Position`
    whose axis must run in order, or on a GPU use atomics. A second operand
    of a wider dtype than the buffer's is combined in that dtype.
    """

    buffer: int
    offset: Affine
    stride: int
    length: int
    combine: Combining


@dataclass(frozen=True, slots=True)
class Scan:
    """An inclusive scan of the first operand, which starts from the second.

    The third operand is the iteration: a `Position` on the grid's last axis, which is serial.
    """

    monoid: Monoid


@dataclass(frozen=True, slots=True)
class BlockScan(Scan):
    """A GPU's scan, along the axis of the second operand, which is a `Position`.

    The first and the next few are the `inputs` of the lowered `BlockScan`. With `chunk`, the rest
    are the words of a chunk's total, and for them the axis counts chunks. With `word` it is that
    word of the whole axis's total.
    """

    inputs: int
    chunk: int | None = None
    word: int | None = None


@dataclass(frozen=True, slots=True)
class Position:
    """The value of `offset`, as an int64."""

    offset: Affine


@dataclass(frozen=True, slots=True)
class Digits:
    """The sum of these digits of `offset`, as an int32, and of any operand, which is `Digits`."""

    offset: Affine
    digits: tuple[Digit, ...] = ()

    def slope(self) -> Affine:
        """For estimates: how the sum moves. Digits that no few loads can serve are scattered."""
        weight = self.digits[0].weight if self.digits else 0
        is_regular = dense_run([Progression(self.digits, 1, _RUN)], _RUN) == _RUN
        return Affine.weighted([(Affine(self.offset.terms), weight if is_regular else _SCATTERED)])


@dataclass(frozen=True, slots=True)
class Within:
    """Whether `offset` is in `range(length)`."""

    offset: Affine
    length: int


@dataclass(frozen=True, slots=True)
class Apply:
    """An operation from the table of scalar operations."""

    name: str


COMPARISONS = Apply("less"), Apply("less_equal")


@dataclass(frozen=True, slots=True)
class Run:
    """A scalar program on the operands, whose results `Pick` takes.

    Each of `tables` is a buffer, or None if it is empty, and a shape.
    """

    flat: FlatProgram
    tables: tuple[tuple[int | None, Shape], ...]


@dataclass(frozen=True, slots=True)
class Pick:
    """The `number`th result of the operand, which is a `Run`."""

    number: int


@dataclass(frozen=True, slots=True)
class Fold:
    """A reduction of the operand over the loops `axes`. Folds with equal axes share the loops."""

    monoid: Monoid
    axes: tuple[int, ...]
    contraction: Contraction | None = None  # If given, the operand is a product of its operands.
    in_order: bool = False  # If so, no vector or team divides its loops.

    @property
    def label(self) -> str:
        """What `explain` calls it."""
        return self.contraction.label if self.contraction else self.monoid


@dataclass(frozen=True, slots=True)
class Combine:
    """The operands reduced in order: a fold that has been unrolled."""

    monoid: Monoid


@dataclass(frozen=True, slots=True)
class Table:
    """Scratch of `size` elements, holding the operand at `offset` for each point of `axes`."""

    axes: tuple[int, ...]
    offset: Affine
    size: int


@dataclass(frozen=True, slots=True)
class RowTable(Table):
    """One row of the result of a `Rowwise` step. Each operand is computed over its `operand_axes`.

    Only a specialist emits it, and then once for each row, wherever the loop nest puts it.
    """

    routine: RowRoutine
    operand_axes: tuple[tuple[int, ...], ...]
    batched: int


@dataclass(frozen=True, slots=True)
class Lookup:
    """An element of the operand, which is a table."""

    offset: Affine


Expression: TypeAlias = (
    Scalar
    | Constant
    | Read
    | Gather
    | Scatter
    | Scan
    | Position
    | Digits
    | Within
    | Apply
    | Run
    | Pick
    | Fold
    | Combine
    | Table
    | Lookup
)
# Those that have an `offset`.
ADDRESSED = (Read, Gather, Scatter, Position, Digits, Within, Table, Lookup)


class Value(NamedTuple):
    """One scalar expression. `operands` are the positions of earlier values."""

    op: Expression
    operands: tuple[int, ...]
    dtype: DType

    @property
    def cost(self) -> int:
        """Rough time, in additions, without that of the operands."""
        match self.op:
            case Apply(name):
                return COSTS[name]
            case Run(flat):
                return divergence_of(flat).cost
            case Combine():
                return len(self.operands)
            case Read() | Lookup() | Position() | Digits() | DigitRead() | Within():
                return 1
            case Gather() | Scatter() | Scan():
                return GATHER_COST
        return 0


class Write(NamedTuple):
    """Stores a value, at each point of the grid."""

    buffer: int
    offset: Affine
    value: int


class Kernel(NamedTuple):
    """A fused kernel. `grid` lists the axes that may run in parallel, from the outside in."""

    axes: tuple[Axis, ...]
    grid: tuple[int, ...]
    values: tuple[Value, ...]
    writes: tuple[Write, ...]

    def summary(self) -> str:
        """The grid and the operations, on one line."""
        names = []
        for op, _, _ in self.values:
            match op:
                case Apply(name) | Combine(name):
                    names.append(name)
                case Run(flat):
                    names.append(flat.name)
                case Gather() if not isinstance(op, DigitRead):
                    names.append("gather")
                case Scatter():
                    names.append(f"scatter {op.combine}")
                case BlockScan(monoid, word=int()):
                    names.append(f"{monoid} of each chunk")
                case Scan(monoid):
                    names.append(f"running {monoid}")
                case RowTable():
                    names.append(
                        f"{op.routine.name}{[self.axes[x].extent for x in op.operand_axes[0]]}"
                    )
                case Fold(_, axes):
                    names.append(f"{op.label}{[self.axes[axis].extent for axis in axes]}")
        grid = [self.axes[axis].extent for axis in self.grid]
        moves = "copy" if any(isinstance(x.op, Read | DigitRead) for x in self.values) else "fill"
        return f"{grid} {' '.join(dict.fromkeys(names)) or moves}"

    def span(self, offset: Affine) -> int:
        """About how many different elements an access touches."""
        low, high = offset.bounds(self.axes)
        return min(high - low + 1, math.prod(self.axes[axis].extent for axis, _ in offset.terms))

    def footprint(self) -> int:
        """The bytes of the distinct elements that it reads, plus those that it writes."""
        return distinct_bytes([*self.touches(), *self.table_touches()])

    def working_sets(self) -> dict[int, int]:
        """The bytes of its largest access to each buffer, which heuristics compare with a cache."""
        return largest_touches(self.touches())

    def touches(
        self, value_ids: Iterable[int] | None = None, writes: Iterable[Write] | None = None
    ) -> Iterator[Touch]:
        """The loads and stores of these values and writes, by default all, outside of programs."""
        for buffer, offset, value_id in self.writes if writes is None else writes:
            itemsize = self.values[value_id].dtype.itemsize
            yield Touch(buffer, True, itemsize, lattice_of(offset, self.axes), self.span(offset))
        gathers = self.apparent_offsets() if any(type(x.op) is Gather for x in self.values) else {}
        for value_id in range(len(self.values)) if value_ids is None else value_ids:
            op, _, dtype = self.values[value_id]
            if isinstance(op, Read):
                within = lattice_of(op.offset, self.axes)
                yield Touch(op.buffer, False, dtype.itemsize, within, self.span(op.offset), op.size)
            elif isinstance(op, Gather | Scatter):
                if isinstance(op, DigitRead):
                    most = self.span(op.offset) * self._settings(value_id)
                else:
                    moving = dict(gathers[value_id].terms) if value_id in gathers else self.grid
                    points = math.prod(self.axes[axis].extent for axis in moving)
                    most = min(self.span(op.offset) * op.length, points)
                within = lattice_of(op.offset, self.axes, (op.stride, op.length))
                if isinstance(op, Scatter):
                    yield Touch(op.buffer, True, dtype.itemsize, within, most)
                if isinstance(op, Gather) or op.combine != "set":
                    yield Touch(op.buffer, False, dtype.itemsize, within, most)

    def table_touches(self) -> Iterator[Touch]:
        """The loads of its scalar programs. One with a loop is taken to read all of its table."""
        points = math.prod(axis.extent for axis in self.axes)
        for op in (op for op, _, _ in self.values if isinstance(op, Run)):
            for load in (x for x in scalar_ir.walk(op.flat.body) if isinstance(x, scalar_ir.Load)):
                if isinstance(load.array, scalar_ir.Table):
                    buffer, shape = op.tables[load.array.number]
                    within = lattice_of(Affine(), (), (1, size := math.prod(shape)))
                    most = size if divergence_of(op.flat).usually_loops else points
                    if buffer is not None:
                        yield Touch(buffer, False, load.target.dtype.itemsize, within, most)

    def with_extents(self, most: Mapping[int, int]) -> Kernel:
        """The part of the kernel in which these axes have at most so many positions."""
        axes = list(self.axes)
        for number, axis in enumerate(self.axes):
            is_whole = axis.limit and most.keys().isdisjoint(dict(axis.limit.terms))
            extent = min(axis.extent, most.get(number, axis.extent))
            axes[number] = axis._replace(extent=extent, limit=axis.limit if is_whole else None)
        return self._replace(axes=tuple(axes))

    def digits(self, value_id: int) -> dict[int, Digits]:
        """The `Digits` that add up to this one, or to the position of a `DigitRead`, by id."""
        op, operands, _ = self.values[value_id]
        own = {value_id: op} if isinstance(op, Digits) else {}
        return self.digits(operands[0]) | own if operands else own

    def _settings(self, value_id: int) -> int:
        """About how many different positions the digits of a `DigitRead` give."""
        return math.prod(
            max(1, digit.settings(self.span(op.offset)))
            for op in self.digits(value_id).values()
            for digit in op.digits
        )

    def has_digits_along(self, axis: int) -> bool:
        """Whether digits move along `axis`, so that its vectors had better be aligned."""
        return any(isinstance(op, Digits) and op.offset.stride(axis) for op, _, _ in self.values)

    def written(self) -> set[int]:
        """The buffers that it changes, by a write or by a scatter."""
        scattered = (op.buffer for op, _, _ in self.values if isinstance(op, Scatter))
        return {*scattered, *(write.buffer for write in self.writes)}

    def is_in_place(self) -> bool:
        """Whether it reads a buffer that it writes, so that no point of the grid may run twice."""
        read = (op.buffer for op, _, _ in self.values if isinstance(op, Read | Gather))
        return not self.written().isdisjoint(read)

    def with_buffers(self, numbers: Mapping[int, int] | Sequence[int]) -> Kernel:
        """The same kernel with each buffer renumbered. Two may become one."""
        values = []
        for op, operands, dtype in self.values:
            if isinstance(op, Read | Gather | Scatter):
                op = replace(op, buffer=numbers[op.buffer])
            elif isinstance(op, Run):
                tables = ((None if x is None else numbers[x], shape) for x, shape in op.tables)
                op = Run(op.flat, tuple(tables))
            values.append(Value(op, operands, dtype))
        writes = tuple(write._replace(buffer=numbers[write.buffer]) for write in self.writes)
        return self._replace(values=tuple(values), writes=writes)

    def programs(self, values: Iterable[int]) -> list[Divergence]:
        """The analysis of each scalar program among these values."""
        ops = (self.values[value_id].op for value_id in values)
        return [divergence_of(op.flat) for op in ops if isinstance(op, Run)]

    def prints(self) -> bool:
        """Whether any of its scalar programs does."""
        return any(program.prints for program in self.programs(range(len(self.values))))

    def needs_specialist(self) -> bool:
        """Whether it is built around a contraction or a row routine."""
        ops = (op for op, _, _ in self.values)
        return any(isinstance(x, RowTable) or (isinstance(x, Fold) and x.contraction) for x in ops)

    def ordered_axes(self) -> set[int]:
        """The axes of the folds that must take their terms in order."""
        folds = (op for op, _, _ in self.values if isinstance(op, Fold) and op.in_order)
        return {axis for fold in folds for axis in fold.axes}

    def serial_axes(self, kind: type[Scatter | Scan]) -> set[int]:
        """The axes that values of a `kind` need to run in order, on one thread."""
        iterations = (self.values[x.operands[2]].op for x in self.values if isinstance(x.op, kind))
        return {
            axis for op in iterations if isinstance(op, Position) for axis, _ in op.offset.terms
        }

    def slope(self, value_id: int, depth: int = 0) -> Affine | None:
        """How an int64 value moves with the axes, if it is affine but for a few breaks.

        Those come from wrapping around, as a negative index does, or from clamping.
        """
        op, operands, dtype = self.values[value_id]
        if isinstance(op, Position):
            return Affine(op.offset.terms)
        if isinstance(op, Scalar | Constant) or (isinstance(op, Read) and not op.offset.terms):
            return Affine()
        if isinstance(op, Gather) and not op.offset.terms and depth <= _DEEPEST_INDEX:
            return Affine() if self.slope(operands[0], depth + 1) == Affine() else None
        if not isinstance(op, Apply) or depth > _DEEPEST_INDEX:
            return None
        slopes = [self.slope(operand, depth + 1) for operand in operands[op.name == "where" :]]
        known = [slope for slope in slopes if slope is not None]
        if len(known) < len(slopes):
            return None
        if op.name == "where":
            _, compared, _ = self.values[operands[0]]
            is_test = self.values[operands[0]].op in COMPARISONS
            is_affine = is_test and all(self.slope(x, depth + 1) is not None for x in compared)
            return known[0] if is_affine and known[0] == known[1] and dtype == I64 else None
        if not any(slope.terms for slope in known):
            return Affine()
        if op.name in SIGNS and dtype == I64:
            return Affine.weighted(zip(known, SIGNS[op.name], strict=True))
        is_cut = op.name in ("minimum", "maximum", "remainder") and not known[1].terms
        return known[0] if is_cut and dtype == I64 else None

    def apparent_offsets(self) -> dict[int, Affine]:
        """For estimates: how each `Gather` moves through memory, were its positions at random."""
        moves: list[set[int]] = []
        found = {}
        for value_id, (op, operands, _) in enumerate(self.values):
            axes = {axis for operand in operands for axis in moves[operand]}
            if isinstance(op, Gather):
                jumps = [(Affine.of(axis), _SCATTERED) for axis in axes]
                if isinstance(op, DigitRead):
                    jumps = [(x.slope(), 1) for x in self.digits(value_id).values()]
                elif axes and (slope := self.slope(operands[0])) is not None:
                    jumps = [(slope, op.stride)]
                found[value_id] = Affine.weighted([(op.offset, 1), *jumps])
            axes.update(axis for axis, _ in (op.offset.terms if isinstance(op, ADDRESSED) else ()))
            moves.append(axes.difference(op.axes) if isinstance(op, Fold | Table) else axes)
        return found


class Values:
    """A growing list of values, with value numbering: equal ones are stored once."""

    def __init__(self) -> None:
        self._positions: dict[Value, int] = {}

    def add(self, op: Expression, operands: tuple[int, ...], dtype: DType) -> int:
        """The position of this value."""
        return self._positions.setdefault(Value(op, operands, dtype), len(self._positions))

    def done(self) -> tuple[Value, ...]:
        """All of them, operands first."""
        return tuple(self._positions)
