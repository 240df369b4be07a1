"""Emits a small graph as serial loops, which each thread or vector lane runs on its own data.

Views and elementwise steps are computed where they are read. A reduction is stored, and so is what
would otherwise be computed twice. A step that depends on no data is *uniform*: it has one lane, is
never stored, and alone may be the position of a gather.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import I32, I64, DType
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.lower.small_matrices import RowProgram
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step

Index: TypeAlias = Sequence[Term]
Array: TypeAlias = Callable[[Term], ir.Access]  # Gives the access to an element, in all lanes.

_USUAL_PASSES = 8  # Of a loop that runs until it converges.


class _Value(NamedTuple):
    """A tensor whose elements `at` emits. One that is stored also takes a `flat` position."""

    shape: Shape
    at: Callable[[Index], Term]
    varies: bool = True
    flat: Callable[[Term], Term] | None = None


def _stored(graph: Graph, varies: Sequence[bool]) -> set[int]:
    """The steps that need arrays of their own, given which inputs are not uniform."""
    varying: set[int] = set()
    for position, (op, operands, _, _) in enumerate(graph.steps):
        is_varying = varies[op.index] if isinstance(op, p.Input) else isinstance(op, p.Loop)
        if is_varying or varying.intersection(operands):
            varying.add(position)
    # The loop nests that read each step. Outputs of one shape share one, and None is any number.
    nests: list[set[Hashable]] = [set() for _ in graph.steps]
    for output in graph.outputs:
        nests[output].add(graph.steps[output].shape)
    stored = set()
    for position, (op, operands, shape, _) in reversed(list(enumerate(graph.steps))):
        readers = nests[position]
        is_repeated = position in varying and (len(readers) > 1 or None in readers)
        if isinstance(op, p.Reduce | p.Assemble) or (isinstance(op, p.Map) and is_repeated):
            stored.add(position)
            readers = {position}
        for operand in operands if nests[position] else ():
            repeats = isinstance(op, p.Broadcast | p.Gather | p.Loop)
            repeats |= isinstance(op, p.Map) and graph.steps[operand].shape != shape
            nests[operand] |= {None} if repeats else readers
    return {position for position in stored if nests[position]}


def footprint(program: RowProgram) -> int:
    """At most how many elements the arrays of one lane have, with its operands and its result."""

    def within(graph: Graph) -> int:
        stored, total = _stored(graph, [True] * len(graph.steps)), 0
        for position, (op, _, shape, _) in enumerate(graph.steps):
            total += math.prod(shape) * (position in stored)
            if isinstance(op, p.Loop):
                total += within(op.body) + 2 * sum(math.prod(x) for x, _ in op.body.output_types)
        return total

    inputs = (math.prod(x.shape) for x in program.body.steps if isinstance(x.op, p.Input))
    return within(program.body) + sum(inputs) + program.starts[-1]


def cost(graph: Graph) -> int:
    """About how many instructions a program runs."""
    return sum(
        cost(op.body) * (op.trips or _USUAL_PASSES) if isinstance(op, p.Loop) else math.prod(shape)
        for op, _, shape, _ in graph.steps
    )


def flat_position(b: Builder, index: Index, shape: Shape) -> Term:
    """The row-major position of an element."""
    position = b.literal(0)
    for coordinate, length in zip(index, shape, strict=True):
        position = position * length + coordinate
    return position


class ProgramEmitter:
    """Emits row programs. `allocate` gives a new array of so many elements, in each of `lanes`."""

    def __init__(
        self,
        builder: Builder,
        arithmetic: Arithmetic,
        lanes: int,
        allocate: Callable[[DType, int], Array],
    ) -> None:
        self._builder, self._arithmetic = builder, arithmetic
        self._lanes, self._allocate = lanes, allocate
        self._known: dict[Hashable, Term] = {}  # The elements computed in the innermost loop.

    def run(
        self, program: RowProgram, operands: Sequence[Array], result: Array, dtype: DType
    ) -> None:
        """Emits `program`, whose operands and result have this `dtype`."""
        body, b = program.body, self._builder
        shapes = {x.op.index: x.shape for x in body.steps if isinstance(x.op, p.Input)}
        inputs = [self._read(x, shapes[number], dtype) for number, x in enumerate(operands)]
        outputs = self._graph(body, inputs)
        cast = [x._replace(at=partial(self._cast, x, dtype)) for x in outputs]
        self._write(cast, [_shifted(result, b.literal(start)) for start in program.starts[:-1]])

    def _cast(self, x: _Value, dtype: DType, index: Index) -> Term:
        return self._arithmetic.apply("cast", [x.at(index)], dtype)

    @contextmanager
    def _points(self, shape: Shape) -> Iterator[Index]:
        b = self._builder
        with ExitStack() as loops:
            self._known = {}
            yield [
                loops.enter_context(b.loop(0, n, entered=True)) if n > 1 else b.literal(0)
                for n in shape
            ]

    def _read(self, array: Array, shape: Shape, dtype: DType) -> _Value:
        def flat(position: Term) -> Term:
            if (access := array(position)) not in self._known:
                self._known[access] = self._builder.load(access, dtype, self._lanes)
            return self._known[access]

        return _Value(shape, lambda at: flat(flat_position(self._builder, at, shape)), True, flat)

    def _write(self, values: Sequence[_Value], arrays: Sequence[Array]) -> None:
        """Stores each of `values` in its array. Those of one shape share their loops."""
        b = self._builder
        for shape in dict.fromkeys(x.shape for x in values):
            with self._points(shape) as index:
                for value, array in zip(values, arrays, strict=True):
                    if value.shape == shape:
                        element = value.at(index).splat(self._lanes)
                        b.store(array(flat_position(b, index, shape)), element)

    def _graph(self, graph: Graph, inputs: Sequence[_Value]) -> list[_Value]:
        stored = _stored(graph, [x.varies for x in inputs])
        values: dict[int, _Value] = {}
        results: dict[int, list[_Value]] = {}
        for position, step in enumerate(graph.steps):
            if not graph.use_counts[position]:
                continue
            if isinstance(step.op, p.Result):
                values[position] = results[step.operands[0]][step.op.index]
                continue
            operands = [values[x] for x in step.operands]
            if isinstance(step.op, p.Input):
                values[position] = inputs[step.op.index]
            elif isinstance(step.op, p.Loop):
                results[position] = self._loop(step.op, operands)
            elif position in stored:
                array = self._allocate(step.dtype, math.prod(step.shape))
                self._fill(array, step, operands)
                values[position] = self._read(array, step.shape, step.dtype)
            else:
                values[position] = self._lazy(step, operands)
        return [values[output] for output in graph.outputs]

    def _fill(self, array: Array, step: Step, operands: Sequence[_Value]) -> None:
        b = self._builder
        if isinstance(step.op, p.Assemble):
            for place, piece in zip(step.op.places, operands, strict=True):
                with self._points(piece.shape) as index:
                    position = flat_position(b, _sliced(place, index), step.shape)
                    b.store(array(position), piece.at(index).splat(self._lanes))
        else:
            self._write([self._lazy(step, operands)], [array])

    def _lazy(self, step: Step, operands: Sequence[_Value]) -> _Value:
        identity = object()

        def at(index: Index) -> Term:
            key = identity, *(x.operand for x in index)
            if key not in self._known:
                element = self._element(step, operands, index)
                self._known[key] = element
            return self._known[key]

        return _Value(step.shape, at, any(x.varies for x in operands))

    def _element(self, step: Step, xs: Sequence[_Value], index: Index) -> Term:
        b, (op, _, shape, dtype) = self._builder, step
        match op:
            case p.Constant():
                return b.literal(op.value(dtype).item(), dtype)
            case p.Iota():
                return index[0].convert(I64)
            case p.Map(name):
                return self._arithmetic.apply(
                    name, [x.at(index[: len(x.shape)]) for x in xs], dtype
                )
            case p.Broadcast():
                return xs[0].at(
                    [x if n > 1 else b.literal(0) for x, n in zip(index, xs[0].shape, strict=True)]
                )
            case p.Transpose(axes):
                return xs[0].at([index[axes.index(axis)] for axis in range(len(axes))])
            case p.Slice():
                return xs[0].at(_sliced(op, index))
            case p.Gather(axis):
                end = axis + len(xs[1].shape)
                chosen = xs[1].at(index[axis:end]).apply("min", xs[0].shape[axis] - 1)
                assert chosen.lanes == 1
                return xs[0].at(
                    [*index[:axis], chosen.apply("max", 0).convert(b.index), *index[end:]]
                )
            case p.Reduce():
                return self._reduced(op, xs[0], index).convert(dtype)
        assert isinstance(op, p.Reshape)
        return self._reshaped(xs[0], shape, index)

    def _reshaped(self, x: _Value, shape: Shape, index: Index) -> Term:
        b = self._builder
        if [n for n in x.shape if n > 1] == [n for n in shape if n > 1]:
            kept = (coordinate for coordinate, n in zip(index, shape, strict=True) if n > 1)
            return x.at([next(kept) if n > 1 else b.literal(0) for n in x.shape])
        position = flat_position(b, index, shape)
        if x.flat is not None:
            return x.flat(position)
        strides = (math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
        return x.at([position / stride % n for stride, n in zip(strides, x.shape, strict=True)])

    def _reduced(self, op: p.Reduce, x: _Value, index: Index) -> Term:
        b, first = self._builder, x.at(index).splat(self._lanes)
        start = (first, b.literal(0, I32, self._lanes))[: 1 + op.monoid.startswith("arg")]
        state, lengths = list(map(Accumulator, start)), [x.shape[axis] for axis in op.axes]
        with b.loop(1, math.prod(lengths)) as position:
            self._known, term, rest = {}, list(index), position
            for axis in op.axes[:0:-1]:
                rest, term[axis] = rest / x.shape[axis], rest % x.shape[axis]
            term[op.axes[0]] = rest
            after = monoids.absorb(op.monoid, tuple(s.get() for s in state), x.at(term), position)
            for accumulator, value in zip(state, after, strict=True):
                accumulator.set(value)
        self._known = {}
        return state[-1].get()

    def _loop(self, op: p.Loop, operands: Sequence[_Value]) -> list[_Value]:
        """Each carry has two buffers, which take turns. A counted loop's first two need none."""
        b, counted = self._builder, 2 * (op.trips is not None)
        types = op.body.output_types[counted:]
        arrays = [(self._allocate(dtype, 2 * math.prod(x)), math.prod(x)) for x, dtype in types]
        turn = Accumulator(b.literal(0))

        def buffers(which: Term) -> list[Array]:
            return [_shifted(array, which * size) for array, size in arrays]

        def carries() -> list[_Value]:
            return [
                self._read(x, *kind) for x, kind in zip(buffers(turn.get()), types, strict=True)
            ]

        def advance(after: Sequence[_Value]) -> None:
            self._write(after, buffers(other := 1 - turn.get()))
            turn.set(other)

        self._write(operands[counted : counted + len(types)], buffers(b.literal(0)))
        captured = operands[counted + len(types) :]
        if op.trips is not None:
            with b.loop(0, op.trips) as k:
                counter = _Value((), lambda _: k.convert(I64), varies=False)
                advance(self._graph(op.body, [operands[0], counter, *carries(), *captured])[2:])
            return [*operands[:2], *carries()]
        with b.repeat() as again:  # A lane that has finished keeps its values.
            before = carries()
            pairs = zip(self._graph(op.body, [*before, *captured]), before, strict=True)
            advance([_Value(x.shape, partial(_chosen, before[0], x, y)) for x, y in pairs])
            again(carries()[0].at(()).any())
        return carries()


def _chosen(flag: _Value, x: _Value, y: _Value, index: Index) -> Term:
    return flag.at(()).select(x.at(index), y.at(index))


def _shifted(array: Array, start: Term) -> Array:
    return lambda position: array(position + start)


def _sliced(place: p.Slice, index: Index) -> Index:
    return [
        x * step + start for x, start, step in zip(index, place.starts, place.steps, strict=True)
    ]
