"""A fusion group: a kernel that fusion is still filling, with its loops and its budget."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence, Set
from typing import Literal, NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.digits import stride_of
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis, innermost, path
from gpudsl.compiler.fusion.indices import (
    BUFFER,
    ZERO,
    Index,
    axes_in,
    is_flat,
    offset_of,
    pieces_at,
    through_view,
)
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.hardware import TINY, Limits
from gpudsl.compiler.lower.facts import Analysis
from gpudsl.compiler.lower.ops import (
    ChunkedScan,
    Contraction,
    DigitIota,
    DigitView,
    DynamicUpdate,
    PrivatisedScatter,
    ProgramResult,
    Reduction,
    ScalarArgument,
    UniqueScatter,
    WindowedContraction,
)
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Assemble, Gather, Iota, Map, Reshape, Scatter, View
from gpudsl.passes.kernel_inlining import FlatProgram

_GRID_COPIES, _COPIES = 16, 64  # The most that unrolling may multiply the grid's code, or any.
_PROGRAM_COST_PER_OPERATION = 4
_NEVER_BUFFERS = ScalarArgument | Iota | DigitIota
# The share of a kernel's budget that steps no larger than its result may take. See `fits_budget`.
_OPERATIONS_SHARE, _BUFFERS_SHARE = 1 / 3, 3 / 4


class Element(NamedTuple):
    """One element of a step, at an index that is a function of a group's loop variables."""

    step_id: int
    index: Index  # type: ignore[assignment]


class Synthetic(NamedTuple):
    """A value that a group makes for a step, and that no step has. It takes that step's dtype.

    But a test is a bool, an iteration an int64, and a sum of digits an int32.
    """

    step_id: int
    role: Literal[
        "table", "product", "iteration", "destination", "test", "choice", "digits", "word"
    ]
    key: Hashable = None  # Tells apart those of one step and role.


class Definition(NamedTuple):
    """How a group gets a value.

    Attributes:
        source: A buffer, or an expression over `operands`. None is for a view, which is its one
            operand, and for a scalar argument, which has none.
        position: Added to an `argmin` or `argmax` within a chunk, or passed to a scalar program.
    """

    value: Element | Synthetic
    source: Slot | k.Expression | None
    operands: Sequence[Element | Synthetic] = ()
    position: Affine | None = None


class FusionGroup:
    """The steps that one kernel computes. They arrive users first, as fusion walks backwards.

    Attributes:
        number: A group with a higher one runs earlier.
        trips: The mean trip count of each axis, given its limit.
        loops: The loops inside the grid, by a key that reductions which can share them have equal.
        contractions: Those that it is built around, by their inner axis, outermost first.
        buffers: What is, or may yet be, read from a buffer.
        rematerialised: The steps that are computed again elsewhere, and must have the same bits.
        is_closed: Whether it takes on no other results, and only the cheapest producers.
        takes_costly: Whether it takes any producer even so, since its points all run at once.
        is_piecewise: Whether it computes an assembly, and so may ask for elements out of range.
        is_specialised: Whether it must stay elementwise: it has a GPU's scan or atomics, or was
            given the `grid` of a `Rowwise` step's epilogue, which may split its shape's axes.
        convolution: The first step that is one of its shape. Such a grid is never unrolled.
        rows_of: For each loop of a `Rowwise` step's operands, how often its body runs.
        serves: The materialised steps that it writes to.
        index: That of the element which each point of the grid writes.
    """

    def __init__(
        self,
        analysis: Analysis,
        limits: Limits,
        shape: Shape,
        number: int,
        grid: Shape | None = None,
    ) -> None:
        self.analysis, self.steps, self.limits = analysis, analysis.steps, limits
        self.shape, self.number = shape, number
        self.axes: list[Axis] = []
        self.trips: list[float] = []
        self.loops: dict[Hashable, tuple[int, ...]] = {}
        self.contractions: dict[int, Contraction] = {}
        self.operations = self.table_bytes = 0
        self.buffers: set[int | Synthetic] = set()
        self.definitions: list[Definition] = []
        self.writes: list[tuple[Slot, Affine, Element]] = []
        self.rematerialised: set[int] = set()
        self.is_closed = self.takes_costly = self.is_piecewise = False
        self.serves: set[int] = set()
        self.rows_of: dict[int, int] = {}
        self.is_specialised = grid is not None

        extents = [size for size in grid or shape if size > 1]
        looped = len(extents)
        self.convolution = analysis.convolutions.get(tuple(extents))
        while looped > 1 and extents[looped - 1] <= TINY and self.convolution is None:
            if math.prod(extents[looped - 1 :]) > _GRID_COPIES:
                break
            looped -= 1
        self.grid = self._add_axes(None, extents, [n >= looped for n in range(len(extents))])
        axes = iter(self.grid)
        self.index: Index = tuple(self._position(size, axes) for size in shape)

    def _position(self, length: int, axes: Iterator[int]) -> Affine:
        """The position on an axis of `length`, which the next few of the grid's `axes` make up."""
        position = ZERO
        while length > 1:
            length //= (extent := self.axes[axis := next(axes)].extent)
            position = Affine.weighted([(position, extent), (Affine.of(axis), 1)])
        return position

    def roll(self, loops: Set[int]) -> None:
        """Makes loops of these axes of the grid, if they were to be unrolled. It has no others."""
        parent = None
        for axis in self.grid:
            is_unrolled = self.axes[axis].unrolled and axis not in loops
            self.axes[axis] = self.axes[axis]._replace(parent=parent, unrolled=is_unrolled)
            parent = parent if is_unrolled else axis

    def add_row_loops(self, extents: Shape, batch: Set[int]) -> tuple[int, ...]:
        """Loops that run once for each point of the axes `batch`, within all loops so far."""
        parent = innermost(n for n, axis in enumerate(self.axes) if not axis.unrolled)
        axes = self._add_axes(parent, extents, [False] * len(extents))
        self.rows_of |= dict.fromkeys(axes, math.prod(extents) * self._points(batch))
        return axes

    def _points(self, axes: Set[int]) -> int:
        return math.prod(self.axes[axis].extent for axis in axes)

    def _add_axes(
        self, parent: int | None, extents: Sequence[int], unrolled: Sequence[bool], level: int = 0
    ) -> tuple[int, ...]:
        """New loops, each inside the one before."""
        first = len(self.axes)
        for extent, is_unrolled in zip(extents, unrolled, strict=True):
            self.axes.append(Axis(extent, parent, is_unrolled, level))
            self.trips.append(extent)
            parent = parent if is_unrolled else len(self.axes) - 1
        return tuple(range(first, len(self.axes)))

    def _chunked(self, chunk: Affine, axis: int, length: int) -> Affine:
        """The position `chunk * extent + axis`. It limits `axis`, to keep that below `length`."""
        extent = self.axes[axis].extent
        limit = Affine.weighted([(chunk, -extent)], length)
        self.axes[axis] = self.axes[axis]._replace(limit=limit)
        self.trips[axis] = length / ceil_div(length, extent)
        return Affine.weighted([(chunk, extent), (Affine.of(axis), 1)])

    def is_elementwise(self) -> bool:
        """Whether it has no loop within its grid, and no scalar program that loops."""
        has_programs = any(isinstance(key, FlatProgram) for key in self.loops)
        return len(self.axes) == len(self.grid) and not has_programs

    def specialise(self, step_id: int) -> None:
        """Builds the group around a step whose emitter takes only elementwise work with it."""
        self.is_specialised = self.takes_costly = True
        self.buffers.discard(step_id)
        self.buffers.update(self._may_be_buffers(self.steps[step_id].operands))

    def scope(self, index: Index) -> int | None:
        """The outermost loop that binds all of `index`."""
        return innermost(axis for axis in axes_in(index) if not self.axes[axis].unrolled)

    def copies(self, index: Index) -> int:
        """How many times unrolling repeats the code for an element at `index`."""
        return math.prod(self.axes[a].extent for a in axes_in(index) if self.axes[a].unrolled)

    def iterations(self, scope: int | None) -> float:
        """How many times the body of the loop `scope` runs in all."""
        return math.prod(self.trips[axis] for axis in path(self.axes, scope))

    def parallelism(self, scope: int | None) -> int:
        """Among how many points of the grid the body of the loop `scope` is shared out."""
        return math.prod(self.axes[a].extent for a in path(self.axes, scope) if a in self.grid)

    def evaluations(self, index: Index) -> float:
        """How many times the kernel would compute an element at `index`."""
        axes = axes_in(index)
        if in_rows := [self.rows_of[axis] for axis in axes if axis in self.rows_of]:
            return max(in_rows)
        around = [op for axis, op in self.contractions.items() if axis in axes]
        if not around:
            return self.iterations(self.scope(index)) * self.copies(index)
        if around[0].chain == "consumer" and not axes.isdisjoint(self.grid[-2:-1]):
            # It serves all the columns.
            return math.prod(self.trips[axis] for axis in {*axes, *self.grid[:-1]})
        repeats = max(around[0].repeats, 1 if self.grid[-1] in axes else around[0].column_blocks)
        return repeats * math.prod(self.trips[axis] for axis in axes)

    def fits_budget(self, step_id: int, copies: int, writes: int = 0) -> bool:
        """Whether so many `copies` of a step fit, should its operands all become buffers.

        Part of the budget is reserved for steps that are larger than the kernel's result. To cut
        the kernel at one of those would store all the terms of a reduction.
        """
        step, operations, buffers = self.steps[step_id], self.limits.operations, self.limits.buffers
        if math.prod(step.shape) <= math.prod(self.shape):
            operations, buffers = int(operations * _OPERATIONS_SHARE), int(buffers * _BUFFERS_SHARE)
        read = (self.buffers - {step_id}).union(self._may_be_buffers(step.operands))
        return (
            self.operations + copies * self._code_size(step_id) <= operations
            and len(read) + len({slot for slot, _, _ in self.writes}) + writes <= buffers
        )

    def _code_size(self, step_id: int) -> int:
        op = self.steps[step_id].op
        if isinstance(op, Assemble):
            return 2 * len(op.places)
        size = op.divergence.size if isinstance(op, ProgramResult) else 0
        return 1 + size // _PROGRAM_COST_PER_OPERATION

    def _may_be_buffers(self, step_ids: Sequence[int]) -> list[int]:
        return [x for x in step_ids if not isinstance(self.steps[x].op, _NEVER_BUFFERS)]

    def read(self, element: Element, slot: Slot | None) -> None:
        """Gets an element from a buffer, or else from a scalar argument or its own index."""
        is_iota = slot is None and isinstance(self.steps[element.step_id].op, Iota)
        self.definitions.append(
            Definition(element, k.Position(*element.index) if is_iota else slot)
        )

    def sources(self) -> dict[int, Slot]:
        """The buffer of each step that is read from one."""
        return {x.value.step_id: x.source for x in self.definitions if isinstance(x.source, Slot)}

    def write(
        self, slot: Slot, step_id: int, offset: Affine | None = None, index: Index | None = None
    ) -> Element:
        """Stores a step that has the group's shape, in row-major order or else at `offset`.

        With `index` it stores those elements of a larger step.
        """
        element = Element(step_id, index or self.index)
        self.writes.append((slot, offset or offset_of(self.index, self.shape), element))
        self.buffers.update(self._may_be_buffers([step_id]))
        return element

    def scatter(self, slot: Slot, step_id: int) -> Sequence[Element]:
        """Applies a scatter's updates to `slot`, over a grid of (chunk, iteration, column).

        Like the other methods that add work, it returns the elements that the work needs.
        """
        op, (_, positions, updates), (*_, rows, width), _ = self.steps[step_id]
        assert isinstance(op, Scatter | PrivatisedScatter | UniqueScatter)
        chunk, iteration, column = self.index
        row = self.serial_position(step_id, 0, self.steps[updates].shape[0])
        offset = Affine.weighted([(chunk, rows * width), (column, 1)])
        # A CPU has no vector scatter, so it gains nothing from the freedom to reorder.
        is_serial = self.limits.long_tasks or not isinstance(op, UniqueScatter)
        if self.limits.gpu:
            self.is_specialised, self.takes_costly = is_serial, True
        needs = [Element(positions, (row,)), Element(updates, (row, column))]
        update = k.Scatter(0, offset, width, rows, op.combine)
        return self._store_indirectly(
            slot, step_id, update, needs, iteration if is_serial else ZERO
        )

    def update(self, slot: Slot, step_id: int) -> Sequence[Element]:
        """Applies a `DynamicUpdate` to `slot`, over a grid of the shape of its updates."""
        op, (_, start, updates), (_, width), _ = self.steps[step_id]
        assert isinstance(op, DynamicUpdate)
        self.is_closed, self.loops[step_id] = True, ()  # So no contraction joins this group.
        offset = Affine.weighted(zip(self.index, op.strides, strict=True), op.offset)
        update = k.Scatter(0, offset, width, op.length, op.combine)
        needs = [Element(start, ()), Element(updates, self.index)]
        return self._store_indirectly(slot, step_id, update, needs, ZERO)

    def _store_indirectly(
        self, slot: Slot, step_id: int, update: k.Scatter, needs: list[Element], iteration: Affine
    ) -> Sequence[Element]:
        counter, destination = Synthetic(step_id, "iteration"), Synthetic(step_id, "destination")
        self.definitions += [
            Definition(Element(step_id, self.index), update, [*needs, counter, destination]),
            Definition(counter, k.Position(iteration)),
            Definition(destination, slot),
        ]
        self.buffers.update([*(element.step_id for element in needs), destination])
        return needs

    def scan(self, slot: Slot, step_id: int) -> Sequence[Element]:
        """Writes a `ChunkedScan` to `slot`, over a grid of (row, chunk, iteration)."""
        op, (x, starts), shape, _ = self.steps[step_id]
        assert isinstance(op, ChunkedScan)
        (row, chunk, iteration), column = self.index, self.serial_position(step_id, 1, shape[1])
        needs = [Element(x, (row, column)), Element(starts, (row, chunk))]
        result = self.write(slot, step_id, offset_of((row, column), shape))
        counter = Synthetic(step_id, "iteration")
        self.definitions.append(Definition(result, k.Scan(op.monoid), [*needs, counter]))
        self.definitions.append(Definition(counter, k.Position(iteration)))
        self.buffers.update((x, starts))
        return needs

    def serial_position(self, step_id: int, dimension: int, length: int) -> Affine:
        """`chunk * chunk_size + i`, where `chunk` is this grid dimension and `i` the next."""
        self.is_closed, self.loops[step_id] = True, ()  # So no contraction joins this group.
        (chunk, iteration), size = self.index[dimension:][:2], self.shape[dimension + 1]
        if length % size:
            ((axis, _),) = iteration.terms
            return self._chunked(chunk, axis, length)
        return Affine.weighted([(chunk, size), (iteration, 1)])

    def compute(self, element: Element) -> Sequence[Element]:
        """Computes an element in this group, and returns the elements that it needs."""
        step_id, index = element
        step, count = self.steps[step_id], len(self.definitions)
        match step.op:
            case Map(name):
                needs = self._elementwise(step.operands, index)
                self.definitions.append(Definition(element, k.Apply(name), needs))
            case Reduction():
                needs = self._reduce(element, step.op)
            case Contraction():
                needs = self._contract(element, step.op)
            case ProgramResult():
                needs = self._run_program(element, step.op)
            case Gather(axis):
                needs = self._gather(element, axis)
            case DigitIota() | DigitView():
                needs = self._by_digits(element, step.op)
            case Assemble():
                needs = self._choose_part(element)
            case _:
                (source,) = step.operands
                inner = through_view(step, self.steps[source].shape, index, self.axes)
                needs = [Element(source, inner)]
                self.definitions.append(Definition(element, None, needs))
        if self.definitions[count].source is not None or isinstance(step.op, Assemble):
            self.operations += self.copies(index) * self._code_size(step_id)
        self.buffers.discard(step_id)
        self.buffers.update(self._may_be_buffers(step.operands))
        return needs

    def _elementwise(self, operands: Sequence[int], index: Index) -> list[Element]:
        return [Element(x, index if self.steps[x].shape else ()) for x in operands]

    def _choose_part(self, element: Element) -> list[Element]:
        """Selects the last part that has the element. The others are computed too, and dropped."""
        step_id, index = element
        pieces = pieces_at(self.steps, step_id, index, self.axes)
        self.is_piecewise, self.loops[step_id] = True, ()  # So no contraction joins this group.
        needs = [Element(piece.step_id, piece.index) for piece in pieces]
        chosen: Element | Synthetic = needs[0]
        definitions: list[Definition] = []
        for part, piece in zip(needs[1:], pieces[1:], strict=True):
            fallback, chosen = chosen, part
            for position, length in piece.tests:
                key = index, len(definitions)
                test, choice = Synthetic(step_id, "test", key), Synthetic(step_id, "choice", key)
                definitions.append(Definition(test, k.Within(position, length)))
                definitions.append(Definition(choice, k.Apply("where"), [test, chosen, fallback]))
                chosen = choice
        self.definitions += [Definition(element, None, [chosen]), *reversed(definitions)]
        return needs

    def _run_program(self, element: Element, op: ProgramResult) -> list[Element]:
        operands, count = self.steps[element.step_id].operands, len(op.flat.parameters)
        needs = self._elementwise(operands[:count], element.index)
        needs += [Element(x, BUFFER) for x in operands[count:] if self.steps[x].nbytes]
        # A GPU's epilogue is unrolled for a whole tile, so there even a rare loop is too much code.
        if not (op.divergence.is_plain if self.limits.gpu else op.divergence.is_usually_plain):
            self.loops[op.flat] = ()  # So no contraction joins this group.
        # What prints must run for each element, even if their arguments are the same.
        position = offset_of(element.index, op.shape) if op.divergence.prints else None
        self.definitions.append(Definition(element, k.Pick(op.number), needs, position))
        return needs

    def _gather(self, element: Element, axis: int) -> list[Element]:
        """Follows the gathered position through views to a buffer, as if it were one more loop."""
        source, positions = self.steps[element.step_id].operands
        length, end = self.steps[source].shape[axis], axis + len(self.steps[positions].shape)
        gathered, axes = len(self.axes), [*self.axes, Axis(length, None)]
        position = Affine.of(gathered) if length > 1 else ZERO
        index = (*element.index[:axis], position, *element.index[end:])
        while gathered in axes_in(index):
            op, operands, shape, _ = step = self.steps[source]
            is_view = isinstance(op, View) and source not in self.analysis.stored
            if not is_view or (is_flat(index, shape) and not isinstance(op, Reshape)):
                offset = offset_of(index, shape)
                read = k.Gather(0, offset.fixed({gathered: 0}), offset.stride(gathered), length)
                needs = [Element(positions, element.index[axis:end]), Element(source, BUFFER)]
                self.definitions.append(Definition(element, read, needs))
                return needs
            (source,) = operands
            index = through_view(step, self.steps[source].shape, index, axes)
        self.definitions.append(Definition(element, None, needs := [Element(source, index)]))
        return needs

    def _by_digits(self, element: Element, op: DigitIota | DigitView) -> list[Element]:
        """Adds up the digits on each axis in turn. A view's constant strides stay affine."""
        step_id, index = element
        strided, sums = list[tuple[Affine, int]](), list[Definition]()
        for position, digits in zip(index, op.layout.digits, strict=True):
            stride = stride_of(digits)
            if stride is None or (stride and isinstance(op, DigitIota)):
                total = Synthetic(step_id, "digits", (index, len(sums)))
                earlier = [x.value for x in sums[:1]]
                sums.insert(0, Definition(total, k.Digits(position, digits), earlier))
            else:
                strided.append((position, stride))
        needs, totals = [], [x.value for x in sums[:1]]
        if isinstance(op, DigitIota):
            own = Definition(element, None, totals) if sums else Definition(element, k.Digits(ZERO))
        else:
            (source,), offset = self.steps[step_id].operands, Affine.weighted(strided, op.start)
            needs = [Element(source, BUFFER)]
            read = k.DigitRead(0, offset, 1, op.layout.reach + 1) if sums else k.Read(0, offset)
            own = Definition(element, read, [*totals, *needs])
        self.definitions += [own, *sums]
        return needs

    def _reduce(self, element: Element, op: Reduction) -> list[Element]:
        (source,) = self.steps[element.step_id].operands
        extents = [self.steps[source].shape[dimension] for dimension in op.axes]
        axes, positions = self._reduction_loops(element, extents, op.chunk)
        index = list(element.index[bool(op.chunk) :])
        for dimension, position in zip(op.axes, positions, strict=True):
            index[dimension] = position
        needs = [Element(source, tuple(index))]
        start = positions[0].fixed({axes[0]: 0}) if op.chunk and "arg" in op.monoid else None
        fold = k.Fold(op.monoid, axes, in_order=element.step_id in self.rematerialised)
        self.definitions.append(Definition(element, fold, needs, start))
        return needs

    def _contract(self, element: Element, op: Contraction) -> list[Element]:
        left, right = self.steps[element.step_id].operands
        *batch, row, column = element.index[bool(op.chunk) :]
        if isinstance(op, WindowedContraction):
            extents = [self.steps[left].shape[-1], *self.steps[right].shape[-2:]]
            axes = self.loops[element.step_id] = self._add_axes(self.grid[-1], extents, [False] * 3)
            inner, *source = (
                Affine.of(x) if n > 1 else ZERO for x, n in zip(axes, extents, strict=True)
            )
            needs = [Element(left, (batch[-1], row, inner)), Element(right, (*batch, *source))]
            self.contractions |= dict.fromkeys(axes, op)
        else:
            axes, (inner,) = self._reduction_loops(element, self.steps[left].shape[-1:], op.chunk)
            needs = [Element(left, (*batch, row, inner)), Element(right, (*batch, inner, column))]
            self.contractions[axes[0]] = op
        product = Synthetic(element.step_id, "product")
        self.definitions.append(Definition(element, k.Fold("sum", axes, op), [product]))
        self.definitions.append(Definition(product, k.Apply("multiply"), needs))
        return needs

    def _reduction_loops(
        self, element: Element, lengths: Sequence[int], chunk: int | None
    ) -> tuple[tuple[int, ...], list[Affine]]:
        """Loops over `lengths`, which independent reductions share, and their positions.

        With `chunk`, the first covers only the chunk that is the element's first position.
        """
        scope, copies = self.scope(element.index), self.copies(element.index)
        level = self.analysis.facts[element.step_id].level
        is_nested = scope is not None and scope not in self.grid
        is_tiled = isinstance(self.steps[element.step_id].op, Contraction)
        short = self.limits.unrolled_terms if is_nested and not is_tiled else TINY
        extents, unrolled = [chunk, *lengths[1:]] if chunk else lengths, list[bool]()
        for extent in extents:
            is_limited = bool(chunk) and not unrolled
            unrolled.append(extent <= short and copies * extent <= _COPIES and not is_limited)
            copies *= extent if unrolled[-1] else 1
        key = (scope, level, chunk and (element.index[0], lengths[0]), *extents, *unrolled)
        if key not in self.loops:
            self.loops[key] = self._add_axes(scope, extents, unrolled, level)
        axes = self.loops[key]
        positions = list(map(Affine.of, axes))
        if chunk:
            positions[0] = self._chunked(element.index[0], axes[0], lengths[0])
        return axes, positions

    def tabulate(
        self, step_id: int, uses: list[Index], scope: int | None, free: list[int]
    ) -> Element:
        """Serves `uses` from a table over the dimensions `free`, filled in each pass of `scope`.

        It returns the element that fills the table.
        """
        step = self.steps[step_id]
        shape = tuple(step.shape[dimension] for dimension in free)
        axes = self.loops[step_id] = self._add_axes(scope, shape, [False] * len(free))
        self.table_bytes += math.prod(shape) * step.dtype.itemsize
        moving = dict(zip(free, map(Affine.of, axes), strict=True))
        fill = Element(step_id, tuple(moving.get(d, fixed) for d, fixed in enumerate(uses[0])))
        table = Synthetic(step_id, "table")
        for index in uses:
            offset = offset_of(tuple(index[dimension] for dimension in free), shape)
            self.definitions.append(Definition(Element(step_id, index), k.Lookup(offset), [table]))
        scratch = k.Table(axes, offset_of(tuple(moving.values()), shape), math.prod(shape))
        self.definitions.append(Definition(table, scratch, [fill]))
        return fill
