"""A kernel while fusion is filling it: its loops, what it computes, and the room that is left."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64, is_integer
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis, innermost, path
from gpudsl.compiler.fusion.indices import (
    WHOLE,
    ZERO,
    Index,
    axes_in,
    is_flat,
    offset_of,
    through_view,
)
from gpudsl.compiler.fusion.launches import Launch, Nested, Slot
from gpudsl.compiler.hardware import TINY, Limits
from gpudsl.compiler.lower.facts import Attending, Folding, Picked
from gpudsl.compiler.lower.prepare import Prepared
from gpudsl.graph.graph import Path, Shape
from gpudsl.graph.primitives import (
    Constant,
    Gather,
    Iota,
    Map,
    Parameter,
    Reshape,
    Scan,
    Scatter,
    View,
)

_GRID_COPIES, _COPIES = 16, 64  # The most that unrolling may multiply the grid's code, or any.
_PROGRAM_COST_PER_OPERATION = 4
_OPERATIONS_FOR_THE_REST, _BUFFERS_FOR_THE_REST = 1 / 3, 3 / 4  # See `has_room`.

# An integer constant on the right of these is part of the code, which it makes much shorter.
# Any other is an argument, because constants are often lengths, and those must not recompile.
_WANT_LITERALS = {"pow", "bitwise_left_shift", "bitwise_right_shift"}


class Element(NamedTuple):
    """The element of a step that a kernel needs."""

    at: int
    index: Index  # type: ignore[assignment]


class _Entry(NamedTuple):
    """How an element is had: from a slot, through an expression, or as its operand's (a view)."""

    element: Element
    how: Slot | k.Expression | None
    operands: Sequence[Element] = ()
    shift: Affine | None = None  # Added to a position found within a piece, or given to a program.


class Draft:
    """Entries arrive users first, as fusion walks the graph backwards."""

    def __init__(self, prepared: Prepared, limits: Limits, shape: Shape, number: int) -> None:
        self.steps, self.facts, self.limits = prepared.graph.steps, prepared.facts, limits
        self.stored, self.paths = prepared.stored, prepared.paths
        self.shape = shape
        self.number = number
        self.axes: list[Axis] = []
        self.trips: list[float] = []  # The mean extent of each axis, given its limit.
        self.loops: dict[Hashable, tuple[int, ...]] = {}
        self.product: int | None = None  # The axis of a claimed sum.
        self.keys: int | None = None  # That of an attention, whose scores may be such a sum.
        self.operations = 0
        self.table_bytes = 0
        self.needed: set[int] = set()  # Steps that are, or may yet be, read from a buffer.
        self.entries: list[_Entry] = []
        self.writes: list[tuple[Slot, Affine, Element]] = []
        self.is_closed = False  # Then it takes on no other results, and only the cheapest work.

        extents = [size for size in shape if size > 1]
        looped = len(extents)
        while looped > 1 and extents[looped - 1] <= TINY:
            if math.prod(extents[looped - 1 :]) > _GRID_COPIES:
                break
            looped -= 1
        self.grid = self.add_axes(None, extents, [at >= looped for at in range(len(extents))])
        positions = map(Affine.of, self.grid)
        self.index: Index = tuple(next(positions) if size > 1 else ZERO for size in shape)

    def add_axes(
        self, parent: int | None, extents: Sequence[int], unrolled: Sequence[bool], level: int = 0
    ) -> tuple[int, ...]:
        """New loops, each inside the one before."""
        first = len(self.axes)
        for extent, copies in zip(extents, unrolled, strict=True):
            self.axes.append(Axis(extent, parent, copies, level))
            self.trips.append(extent)
            parent = parent if copies else len(self.axes) - 1
        return tuple(range(first, len(self.axes)))

    def scope(self, index: Index) -> int | None:
        """The outermost loop that binds all of `index`."""
        return innermost(axis for axis in axes_in(index) if not self.axes[axis].unrolled)

    def copies(self, index: Index) -> int:
        """How many times unrolling repeats the code for an element at `index`."""
        return math.prod(self.axes[a].extent for a in axes_in(index) if self.axes[a].unrolled)

    def passes(self, scope: int | None) -> float:
        """How many times the body of `scope` runs."""
        return math.prod(self.trips[axis] for axis in path(self.axes, scope))

    def rows(self, scope: int | None) -> int:
        """Among how many independent iterations the body of `scope` can be shared out."""
        return math.prod(self.axes[a].extent for a in path(self.axes, scope) if a in self.grid)

    def evaluations(self, index: Index) -> float:
        """How many times the kernel would compute an element at `index`."""
        axes = axes_in(index)
        if self.keys in axes and self.grid[-2] in axes:  # A score serves all the columns.
            return math.prod(self.trips[axis] for axis in {*axes, *self.grid[:-1]})
        if self.product in axes or self.keys in axes:  # It is packed, once for each large block.
            return 2 * math.prod(self.trips[axis] for axis in axes)
        return self.passes(self.scope(index)) * self.copies(index)

    def has_room(self, at: int, operations: int, writes: int = 0) -> bool:
        """Whether step `at` fits, given that its operands may all become buffers.

        Room is held back for what is larger than the kernel's result. To cut the kernel there
        would store all the terms of a reduction.
        """
        most_operations, most_buffers = self.limits.operations, self.limits.buffers
        if math.prod(self.steps[at].shape) <= math.prod(self.shape):
            most_operations = int(most_operations * _OPERATIONS_FOR_THE_REST)
            most_buffers = int(most_buffers * _BUFFERS_FOR_THE_REST)
        needed = (self.needed - {at}).union(filter(self.may_be_buffer, self.steps[at].operands))
        return (
            self.operations + operations * self.size_of(at) <= most_operations
            and len(needed) + len({slot for slot, _, _ in self.writes}) + writes <= most_buffers
        )

    def size_of(self, at: int) -> int:
        """How many operations step `at` counts as."""
        op = self.steps[at].op
        return 1 + op.facts.size // _PROGRAM_COST_PER_OPERATION if isinstance(op, Picked) else 1

    def may_be_buffer(self, at: int) -> bool:
        """Whether step `at` could take one of the kernel's buffer arguments."""
        return not isinstance(self.steps[at].op, Constant | Parameter | Iota)

    def read(self, element: Element, slot: Slot | None) -> None:
        """Gets an element from a buffer, or else from a scalar argument or its own index."""
        is_iota = slot is None and isinstance(self.steps[element.at].op, Iota)
        self.entries.append(_Entry(element, k.Position(*element.index) if is_iota else slot))

    def sources(self) -> dict[int, Slot]:
        """The buffer of each step that is read from one."""
        return {x.element.at: x.how for x in self.entries if isinstance(x.how, Slot)}

    def write(self, slot: Slot, at: int, offset: Affine | None = None) -> Element:
        """Stores step `at`, which has the kernel's shape, in order or else at `offset`."""
        element = Element(at, self.index)
        self.writes.append((slot, offset or offset_of(self.index, self.shape), element))
        self.needed.update(filter(self.may_be_buffer, [at]))
        return element

    def update(self, slot: Slot, at: int) -> Sequence[Element]:
        """Applies the updates of the scatter `at` to `slot`, and says which elements that needs."""
        op, (_, positions, updates), (*_, rows, width), _ = self.steps[at]
        assert isinstance(op, Scatter)
        (piece, turn, column), row = self.index, self._in_order(at, 0, self.steps[updates].shape[0])
        needs = [Element(positions, (row,)), Element(updates, (row, column))]
        own = [Element(~positions, (turn,)), Element(at, WHOLE)]
        offset = Affine.weighted([(piece, rows * width), (column, 1)])
        how = k.Scatter(0, offset, width, rows, op.combine)
        self.entries.append(_Entry(Element(at, self.index), how, needs + own))
        self.entries += [_Entry(own[0], k.Position(turn)), _Entry(own[1], slot)]
        self.needed.update((positions, updates, ~at))
        return needs

    def scan(self, slot: Slot, at: int) -> Sequence[Element]:
        """Writes the pieces of the scan `at` to `slot`, and says which elements that needs."""
        op, (x, starts), shape, _ = self.steps[at]
        assert isinstance(op, Scan)
        (row, piece, turn), column = self.index, self._in_order(at, 1, shape[1])
        needs = [Element(x, (row, column)), Element(starts, (row, piece))]
        result, own = self.write(slot, at, offset_of((row, column), shape)), Element(~at, (turn,))
        self.entries.append(_Entry(result, k.Scan(op.monoid), [*needs, own]))
        self.entries.append(_Entry(own, k.Position(turn)))
        self.needed.update((x, starts))
        return needs

    def _in_order(self, at: int, dimension: int, length: int) -> Affine:
        """A position below `length`, from two dimensions of the grid: pieces, and turns in each."""
        self.is_closed, self.loops[at] = True, ()  # So no specialist takes this kernel.
        (piece, turn), size = self.index[dimension:][:2], self.shape[dimension + 1]
        if length % size:
            ((axis, _),) = turn.terms
            limit = Affine.weighted([(piece, -size)], length)
            self.axes[axis] = self.axes[axis]._replace(limit=limit)
            self.trips[axis] = length / self.shape[dimension]
        return Affine.weighted([(piece, size), (turn, 1)])

    def compute(self, element: Element) -> Sequence[Element]:
        """Computes an element here, and says which elements that needs."""
        at, index = element
        step = self.steps[at]
        match step.op:
            case Map(name):
                needs = [Element(x, index if self.steps[x].shape else ()) for x in step.operands]
                entry = _Entry(element, k.Apply(name), needs)
            case Attending():
                entry = self._attend(element, step.op)
            case Folding():
                entry = self._fold(element, step.op)
            case Picked():
                entry = self._pick(element, step.op)
            case Gather(axis):
                entry = self._fetch(element, axis)
            case _:
                (source,) = step.operands
                inner = through_view(step, self.steps[source].shape, index, self.axes)
                entry = _Entry(element, None, [Element(source, inner)])
        self.operations += 0 if entry.how is None else self.copies(index) * self.size_of(at)
        self.needed.discard(at)
        self.needed.update(filter(self.may_be_buffer, step.operands))
        self.entries.append(entry)
        return entry.operands

    def _pick(self, element: Element, op: Picked) -> _Entry:
        index, (_, operands, shape, _) = element.index, self.steps[element.at]
        count = len(op.flat.parameters)
        needs = [Element(x, index if self.steps[x].shape else ()) for x in operands[:count]]
        needs += [Element(x, WHOLE) for x in operands[count:] if self.steps[x].nbytes]
        if not op.facts.is_plain:
            self.loops[op.flat] = ()  # So no specialist takes this kernel.
        # What prints must run for each element, even if their arguments are the same.
        return _Entry(
            element, k.Pick(op.number), needs, offset_of(index, shape) if op.facts.prints else None
        )

    def _run(self, entry: _Entry, operands: tuple[int, ...], values: k.Values) -> int:
        op, sources, _, _ = self.steps[entry.element.at]
        assert isinstance(op, Picked)
        count = len(op.flat.parameters)
        arguments, buffers = operands[:count], iter(operands[count:])
        whole = [self.steps[each] for each in sources[count:]]
        tables = tuple((next(buffers) if each.nbytes else None, each.shape) for each in whole)
        if entry.shift is not None:
            arguments += (values.add(k.Position(entry.shift), (), I64),)
        return values.add(k.Run(op.flat, tables), arguments, BOOL)

    def _fetch(self, element: Element, axis: int) -> _Entry:
        """The position is followed through views as if it were one more loop."""
        source, positions = self.steps[element.at].operands
        length, end = self.steps[source].shape[axis], axis + len(self.steps[positions].shape)
        moving, axes = len(self.axes), [*self.axes, Axis(length, None)]
        own = Affine.of(moving) if length > 1 else ZERO
        index = (*element.index[:axis], own, *element.index[end:])
        while moving in axes_in(index):
            op, operands, shape, _ = step = self.steps[source]
            is_view = isinstance(op, View) and source not in self.stored
            if not is_view or (is_flat(index, shape) and not isinstance(op, Reshape)):
                offset = offset_of(index, shape)
                how = k.Gather(0, offset.fixed({moving: 0}), offset.stride(moving), length)
                needs = [Element(positions, element.index[axis:end]), Element(source, WHOLE)]
                return _Entry(element, how, needs)
            (source,) = operands
            index = through_view(step, self.steps[source].shape, index, axes)
        return _Entry(element, None, [Element(source, index)])

    def _attend(self, element: Element, op: Attending) -> _Entry:
        """The entry for the terms, after that for their sum."""
        (scores, values), (*batch, row, _, column) = self.steps[element.at].operands, element.index
        extent, level = self.steps[scores].shape[-1], self.facts[element.at].level
        axes = self.add_axes(self.scope(element.index), [extent], [False], level)
        self.loops[element.at] = axes
        self.product = self.keys = axes[0]
        key, term = Affine.of(self.keys), Element(~element.at, ())
        self.entries.append(
            _Entry(element, k.Attend("sum", axes, True, guarded=op.guarded), [term])
        )
        needs = [Element(scores, (*batch, row, key)), Element(values, (*batch, key, column))]
        return _Entry(term, k.Apply("multiply"), needs)

    def _fold(self, element: Element, op: Folding) -> _Entry:
        (source,) = self.steps[element.at].operands
        index, copies = list(element.index), self.copies(element.index)
        extents = [self.steps[source].shape[each] for each in op.axes]
        start = limit = None
        if op.piece:
            start = Affine.weighted([(index.pop(0), op.piece)])
            limit = Affine.weighted([(start, -1)], extents[0])
            extents[0] = op.piece
        scope, level = self.scope(element.index), self.facts[element.at].level
        is_nested = scope is not None and scope not in self.grid
        short = self.limits.unrolled_terms if is_nested else TINY
        unrolled: list[bool] = []
        for extent in extents:
            is_cut = limit is not None and not unrolled
            unrolled.append(extent <= short and copies * extent <= _COPIES and not is_cut)
            copies *= extent if unrolled[-1] else 1

        key = (scope, level, limit, *extents, *unrolled)
        if key not in self.loops:
            self.loops[key] = self.add_axes(scope, extents, unrolled, level)
        axes = self.loops[key]
        for dimension, axis in zip(op.axes, axes, strict=True):
            index[dimension] = Affine.of(axis)
        if start is not None and limit is not None:
            self.axes[axes[0]] = self.axes[axes[0]]._replace(limit=limit)
            self.trips[axes[0]] = limit.constant / self.steps[element.at].shape[0]
            index[op.axes[0]] = Affine.weighted([(start, 1), (Affine.of(axes[0]), 1)])
        if op.claimed:
            (self.product,) = axes
        shift = start if op.monoid.startswith("arg") else None
        how = k.Fold(op.monoid, axes, op.claimed)
        return _Entry(element, how, [Element(source, tuple(index))], shift)

    def tabulate(self, at: int, uses: list[Index], scope: int | None, free: list[int]) -> Element:
        """Serves `uses` from a table over the dimensions `free`. Gives what fills it."""
        step = self.steps[at]
        shape = tuple(step.shape[each] for each in free)
        axes = self.add_axes(scope, shape, [False] * len(free))
        self.loops[at] = axes
        self.table_bytes += math.prod(shape) * step.dtype.itemsize
        moving = dict(zip(free, map(Affine.of, axes), strict=True))
        fill = Element(at, tuple(moving.get(each, fixed) for each, fixed in enumerate(uses[0])))
        table = Element(~at, ())
        for index in uses:
            offset = offset_of(tuple(index[each] for each in free), shape)
            self.entries.append(_Entry(Element(at, index), k.Lookup(offset), [table]))
        how = k.Table(axes, offset_of(tuple(moving.values()), shape), math.prod(shape))
        self.entries.append(_Entry(table, how, [fill]))
        return fill

    def finish(self) -> Launch | Nested:
        """The kernel, and what to pass to it."""
        values = k.Values()
        position: dict[Element, int] = {}
        constants: dict[int, Constant] = {}
        buffers: dict[Slot, int] = {}
        scalars: dict[int, int] = {}
        for entry in reversed(self.entries):
            element, how, needs, shift = entry
            op, _, shape, dtype = self.steps[max(element.at, ~element.at)]
            operands = tuple([position[each] for each in needs])
            if isinstance(how, Slot) and element.index == WHOLE:
                made = buffers.setdefault(how, len(buffers))
            elif isinstance(how, k.Pick):
                made, shift = values.add(how, (self._run(entry, operands, values),), dtype), None
            elif isinstance(how, k.Gather | k.Scatter):
                made = values.add(replace(how, buffer=operands[-1]), operands[:-1], dtype)
            elif isinstance(how, Slot):
                read = k.Read(
                    buffers.setdefault(how, len(buffers)), offset_of(element.index, shape)
                )
                made = values.add(read, (), dtype)
            elif how is None and needs:
                (made,) = operands
            elif how is None:
                made = values.add(k.Scalar(scalars.setdefault(element.at, len(scalars))), (), dtype)
                if isinstance(op, Constant) and is_integer(dtype):
                    constants[made] = op
            else:
                if (
                    isinstance(how, k.Apply)
                    and how.name in _WANT_LITERALS
                    and operands[1] in constants
                ):
                    operands = (operands[0], values.add(constants[operands[1]], (), dtype))
                made = values.add(how, operands, dtype)
            if shift is not None:
                made = values.add(
                    k.Apply("add"), (made, values.add(k.Position(shift), (), I64)), I64
                )
            position[element] = made
        writes = tuple(
            k.Write(buffers.setdefault(slot, len(buffers)), offset, position[element])
            for slot, offset, element in self.writes
        )
        # Only the order of levels matters, so the kernels of one layer equal those of the next.
        levels = sorted({0, *(axis.level for axis in self.axes)})
        axes = tuple(axis._replace(level=levels.index(axis.level)) for axis in self.axes)
        kernel = k.Kernel(axes, self.grid, values.done(), writes)
        arguments = (self.steps[at].op for at in scalars)
        return Launch(kernel, tuple(buffers), tuple(arguments), self._origins())  # type: ignore[arg-type]

    def _origins(self) -> tuple[Path, ...]:
        """The user's steps that it computes. To view the result of one is not to compute it."""
        own = [x for x in self.entries if x.operands and x.element.at >= 0]
        viewed = set(self.paths(x.element.at for x in own if x.how is None))
        viewed -= set(self.paths(at for at in self.sources() if at >= 0))
        computed = self.paths(x.element.at for x in own if x.how is not None)
        return tuple(sorted(viewed.union(computed)))
