"""Forward mode for scalar programs: each float variable gets a tangent in each of some directions.

    v1 = sin(v0)      ->      v1 = sin(v0)
                              d1 = d0 * cos(v0)

Control flow stays as it is, so loops, calls and recursion need no tape.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from gpudsl.base.dtypes import DType, accumulator, is_float
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node
from gpudsl.transforms.autodiff.linearising import or_zeros
from gpudsl.transforms.autodiff.slopes import scalar_tangent
from gpudsl.transforms.dependence import PIECEWISE_CONSTANT, members
from gpudsl.transforms.scalar_code import Writer, edited


class DualProgram(NamedTuple):
    """A program with tangents after its arguments, after its tables, and after its results.

    `arguments` and `results` say which those are, as pairs of a primal's number and a direction.
    """

    program: s.Program
    arguments: list[tuple[int, int]]
    results: list[tuple[int, int]]


def no_derivative(function: s.Foreign) -> InvalidArgument:
    """The error for a derivative through a C function."""
    return InvalidArgument(
        f"the C function {function.symbol} has no derivative: give the function that calls it one "
        "with gd.custom_vjp, or pass its argument through gd.stop_gradient"
    )


@lru_cache(maxsize=256)
def with_tangents(
    program: s.Program, arguments: tuple[int, ...], tables: tuple[int, ...]
) -> DualProgram:
    """`program` differentiated, given the set of directions in which each argument varies.

    A table has 1 if it varies, which it may in direction 0 alone.
    """
    directions = _directions(program, arguments, tables)
    writer = _DualWriter(program, directions, tables)
    entry, *others = map(writer.function, range(len(program.functions)))
    dual = s.Program((entry._replace(name=f"derivative of {entry.name}"), *others))
    return DualProgram(dual, writer.parameters(0), writer.results(0))


def _directions(
    program: s.Program, arguments: Sequence[int], tables: Sequence[int]
) -> dict[Hashable, int]:
    """The set of directions for each array, and for each variable and result of each function."""
    functions, found = program.functions, defaultdict[Hashable, int](int)
    found.update(((0, x), mask) for x, mask in zip(functions[0].parameters, arguments, strict=True))
    found.update((s.Table(k), mask) for k, mask in enumerate(tables))

    def flows(number: int, statement: s.Statement) -> Iterator[tuple[Hashable, Hashable]]:
        match statement:
            case s.Let(target, name, operands) if (
                is_float(target.dtype) and name not in PIECEWISE_CONSTANT
            ):
                yield from (((number, x), (number, target)) for x in operands)
            case s.Load(target, array):
                yield array, (number, target)
            case s.Store(array, _, value):
                yield (number, value), array
            case s.Return(values):
                yield from (((number, x), (number, k)) for k, x in enumerate(values))
            case s.Invoke(_, callee, operands) | s.TailCall(callee, operands):
                pairs = zip(operands, functions[callee].parameters, strict=True)
                yield from (((number, x), (callee, y)) for x, y in pairs)
                for k in range(len(functions[callee].results)):
                    if isinstance(statement, s.Invoke):
                        yield (callee, k), (number, statement.targets[k])
                    else:  # The two must keep the same results.
                        yield from (((callee, k), (number, k)), ((number, k), (callee, k)))

    edges = [x for k, f in enumerate(functions) for each in s.walk(f.body) for x in flows(k, each)]
    while any(found[source] & ~found[target] for source, target in edges):
        for source, target in edges:
            found[target] |= found[source]
    return found


class _DualWriter(Writer):
    def __init__(
        self, program: s.Program, directions: dict[Hashable, int], tables: Sequence[int]
    ) -> None:
        super().__init__(program.functions)
        self.functions, self.directions, self.number = program.functions, directions, 0
        varying = (k for k, mask in enumerate(tables) if mask)
        self.tables = {s.Table(k): s.Table(n) for n, k in enumerate(varying, len(tables))}
        self.variable = cache(lambda _function, x, _direction: self.fresh(accumulator(x.dtype)))
        self.local = cache(lambda x, _: s.Local(next(self.numbers), accumulator(x.dtype), x.size))

    def parameters(self, number: int) -> list[tuple[int, int]]:
        given = enumerate(self.functions[number].parameters)
        return [(k, d) for k, x in given for d in members(self.directions[number, x])]

    def results(self, number: int) -> list[tuple[int, int]]:
        given = range(len(self.functions[number].results))
        return [(k, d) for k in given for d in members(self.directions[number, k])]

    def tangent(self, x: s.Operand, direction: int) -> s.Operand:
        if self.directions[self.number, x] >> direction & 1:
            return self.variable(self.number, x, direction)
        return _zero(x.dtype)

    def extended(
        self, xs: Sequence[s.Operand], places: Sequence[tuple[int, int]]
    ) -> tuple[s.Operand, ...]:
        return (*xs, *(self.tangent(xs[k], d) for k, d in places))

    def function(self, number: int) -> s.Function:
        self.number = number
        name, parameters, results, body = self.functions[number]
        tangents = (self.variable(number, parameters[k], d) for k, d in self.parameters(number))
        more = (accumulator(results[k]) for k, _ in self.results(number))
        return s.Function(
            name, (*parameters, *tangents), (*results, *more), edited(body, self.edit)
        )

    def edit(self, statement: s.Statement) -> s.Body:
        add, number = self.statements.append, self.number
        match statement:
            case s.Let(target, name, operands) if self.directions[number, target]:
                result = self.let(name, target.dtype, *operands)  # The target may be an operand.
                self.set_tangents(target, lambda d: self.slope(name, result, operands, d))
                self.assign(target, result)
            case s.Load(target, array, position):
                self.set_tangents(target, lambda d: self.load(array, position, d, target.dtype))
                add(statement)
            case s.Store(array, position, value):
                for d in members(self.directions[array]):
                    add(s.Store(self.local(array, d), position, self.tangent(value, d)))
                add(statement)
            case s.Extern(target, function, operands):
                if is_float(target.dtype) and any(self.directions[number, x] for x in operands):
                    raise no_derivative(function)
                add(statement)
                self.set_tangents(target, lambda _: _zero(target.dtype))
            case s.Invoke(targets, callee, operands, reason):
                given, places = (
                    self.extended(operands, self.parameters(callee)),
                    self.results(callee),
                )
                new = {(k, d): self.fresh(accumulator(targets[k].dtype)) for k, d in places}
                add(s.Invoke((*targets, *new.values()), callee, given, reason))
                for k, target in enumerate(targets):
                    for d in members(self.directions[number, target]):
                        self.assign(
                            self.variable(number, target, d), new.get((k, d), _zero(target.dtype))
                        )
            case s.TailCall(callee, operands):
                add(s.TailCall(callee, self.extended(operands, self.parameters(callee))))
            case s.Return(values):
                add(s.Return(self.extended(values, self.results(number))))
            case _:
                add(statement)
        return self.take()

    def set_tangents(self, target: s.Variable, value: Callable[[int], s.Operand]) -> None:
        for d in members(self.directions[self.number, target]):
            self.assign(self.variable(self.number, target, d), value(d))

    def load(
        self, array: s.Table | s.Local, position: s.Operand, d: int, dtype: DType
    ) -> s.Operand:
        if not self.directions[array] >> d & 1:
            return _zero(dtype)
        value = self.fresh(accumulator(dtype))
        source = self.tables[array] if isinstance(array, s.Table) else self.local(array, d)
        self.statements.append(s.Load(value, source, position))
        return value

    def slope(
        self, name: str, result: s.Variable, operands: Sequence[s.Operand], d: int
    ) -> s.Operand:
        tangents = [self.tangent(x, d) for x in operands]

        def tangent_of(y: Node, *xs: Node) -> list[Node]:
            pairs = zip(xs[len(operands) :], tangents, strict=True)
            given = [x if isinstance(t, s.Variable) else None for x, t in pairs]
            return [or_zeros(scalar_tangent(name, y, xs[: len(operands)], given), y)]

        return self.compute(tangent_of, result, *operands, *tangents)[0]


def _zero(dtype: DType) -> s.Literal:
    return s.Literal.of(0, accumulator(dtype))
