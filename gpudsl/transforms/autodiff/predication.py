"""Turns a scalar program into tensor operations, with all of its elements as lanes.

    if c: x = t[i]      ->      x = where(c, t[i], x)

A read from a table becomes a gather, whose transpose is a scatter. A scalar program has no such
write, so this is the form in which reverse mode reaches tables. Each statement runs for all lanes,
and a lane that has left a block keeps what it had then. A value that is the same in all lanes, such
as a loop's counter, stays a scalar. Checks are left out: the program itself makes them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply
from gpudsl.passes.kernel_inlining import flatten
from gpudsl.passes.liveness import Liveness, exit_labels, targets_of
from gpudsl.tensor.axes import flat
from gpudsl.transforms.control import integer, repeat_while
from gpudsl.transforms.facts import clipped, uniform
from gpudsl.transforms.scalar_code import constant_of, edited


def as_tensor_operations(program: s.Program, shape: Shape, operands: Sequence[Node]) -> list[Node]:
    """The results of a `Run` of `program` that does not fail."""
    unchecked = (
        f._replace(body=edited(f.body, lambda x: () if isinstance(x, s.Fail) else (x,)))
        for f in program.functions
    )
    inlined = flatten(s.Program(tuple(unchecked)), prints=False)
    results, count = inlined.results[: len(program.functions[0].results)], len(inlined.parameters)
    converter = _Converter(shape, operands[count:], Liveness(inlined.body, frozenset(results)))
    start = _Lanes(node.full(True, (), BOOL), dict(zip(inlined.parameters, operands, strict=False)))
    end = converter.body(inlined.body, start) or start
    return [node.broadcast(end.get(x), shape) for x in results]


class _Lanes(NamedTuple):
    """The lanes that are at a statement, and their variables."""

    mask: Node
    values: dict[s.Variable, Node]

    def get(self, x: s.Operand) -> Node:
        if isinstance(x, s.Literal):
            return constant_of(x)
        return self.values.get(x) or node.full(0, (), x.dtype)

    def where(self, condition: Node) -> _Lanes:
        is_all = uniform(self.mask) is True
        return _Lanes(
            condition if is_all else apply("bitwise_and", self.mask, condition), {**self.values}
        )


def _merged(groups: Sequence[_Lanes], live: Collection[s.Variable]) -> _Lanes | None:
    """Groups of lanes that have no lane in common, as one."""
    if len(groups) < 2:
        return groups[0] if groups else None
    mask, values = groups[0].mask, {x: groups[0].get(x) for x in _in_order(live)}
    for group in groups[1:]:
        mask = apply("bitwise_or", mask, group.mask)
        for x, old in values.items():
            if (new := group.values.get(x, old)) is not old:
                values[x] = apply("where", group.mask, new, old)
    return _Lanes(mask, values)


def _in_order(variables: Collection[s.Variable]) -> list[s.Variable]:
    return sorted(variables, key=lambda x: x.number)


class _Converter:
    def __init__(self, shape: Shape, tables: Sequence[Node], liveness: Liveness) -> None:
        self.shape, self.tables, self.live = shape, tables, liveness
        self.exits: dict[int, list[_Lanes]] = defaultdict(list)
        self.arrays: dict[s.Local, Node] = {}  # With a last axis for the elements of each lane.

    def body(self, body: s.Body, lanes: _Lanes) -> _Lanes | None:
        """The lanes that reach the end of `body`, or None if none can."""
        for statement in body:
            if (after := self.statement(statement, lanes)) is None:
                return None
            lanes = after
        return lanes

    def statement(self, statement: s.Statement, lanes: _Lanes) -> _Lanes | None:
        live, get, values = self.live.after[id(statement)], lanes.get, lanes.values
        match statement:
            case s.If(condition, then, otherwise):
                arms = (then, get(condition)), (otherwise, apply("bitwise_invert", get(condition)))
                ends = [self.body(arm, lanes.where(holds)) for arm, holds in arms]
                return self.joined(statement, lanes, _merged([x for x in ends if x], live))
            case s.Block(label, inner):
                end = self.body(inner, lanes._replace(values={**values}))
                ends = [*self.exits.pop(label, ()), end]
                return self.joined(statement, lanes, _merged([x for x in ends if x], live))
            case s.Exit(label):
                self.exits[label].append(lanes)
                return None
            case s.Loop():
                self.loop(statement, lanes)
                return None
            case s.Let(target, "cast", (x,)):
                values[target] = node.cast(get(x), target.dtype)
            case s.Let(target, name, operands):
                values[target] = node.elementwise(name, list(map(get, operands)), target.dtype)
            case s.Length(target, table, axis):
                values[target] = integer(self.tables[table.number].shape[axis])
            case s.Load(target, array, position):
                values[target] = self.load(array, get(position))
            case s.Store(array, position, value):
                mask, place, new = (
                    node.reshape(x, (*x.shape, 1)) for x in (lanes.mask, get(position), get(value))
                )
                is_set = apply("bitwise_and", mask, apply("equal", node.iota(array.size), place))
                self.arrays[array] = apply("where", is_set, new, self.array(array))
            case s.Extern(target, _, operands):
                values[target] = self.extern(statement, lanes.mask, list(map(get, operands)))
        return lanes

    def joined(self, statement: s.Statement, before: _Lanes, after: _Lanes | None) -> _Lanes | None:
        """`after`, with the mask from `before` if no lane can have left."""
        return (
            after
            if after is None or exit_labels((statement,))
            else after._replace(mask=before.mask)
        )

    def array(self, array: s.Local) -> Node:
        return self.arrays.get(array) or node.full(0, (*self.shape, array.size), array.dtype)

    def load(self, array: s.Table | s.Local, position: Node) -> Node:
        if isinstance(array, s.Local):
            places = node.reshape(
                node.broadcast(clipped(position, array.size), self.shape), (*self.shape, 1)
            )
            return node.reshape(
                node.gather_along(self.array(array), places, len(self.shape)), self.shape
            )
        table = flat(self.tables[array.number])
        return node.gather(table, position, 0) if table.shape[0] else node.full(0, (), table.dtype)

    def extern(self, call: s.Extern, mask: Node, operands: Sequence[Node]) -> Node:
        dtypes = [BOOL, *(x.dtype for x in operands), call.target.dtype]
        flag, *parameters, result = map(s.Variable, range(len(dtypes)), dtypes)
        called = s.Extern(result, call.function, tuple(parameters)), s.Return((result,))
        body = s.If(flag, called), s.Return((s.Literal.of(0, result.dtype),))
        function = s.Function(call.function.symbol, (flag, *parameters), (result.dtype,), body)
        return node.run(s.Program((function,)), self.shape, [mask, *operands])[0]

    def loop(self, loop: s.Loop, lanes: _Lanes) -> None:
        """Goes round while any lane is in it. Those that leave keep their variables."""
        inside = list(s.walk(loop.body))
        assigned = {x for statement in inside for x in targets_of(statement)}
        arrays = list(dict.fromkeys(x.array for x in inside if isinstance(x, s.Store)))
        labels, outer = sorted(exit_labels(loop.body)), self.exits
        lives = [self.live.before[id(loop)], *(self.live.at_exit[label] for label in labels)]
        variables, none = [_in_order(assigned & live) for live in lives], node.full(False, (), BOOL)

        def packed(groups: Sequence[_Lanes]) -> list[Node]:
            parts = (
                [x.mask, *map(x.get, names)] for x, names in zip(groups, variables, strict=True)
            )
            any_lane = (
                node.reshape(node.reduce("max", flat(groups[0].mask), (0,)), ())
                if groups[0].mask.shape
                else groups[0].mask
            )
            return [any_lane, *(x for part in parts for x in part), *map(self.array, arrays)]

        def unpacked(carry: Sequence[Node]) -> list[_Lanes]:
            rest = iter(carry[1:])
            groups = [
                _Lanes(next(rest), lanes.values | {x: next(rest) for x in names})
                for names in variables
            ]
            self.arrays.update(zip(arrays, rest, strict=True))
            return groups

        def step(carry: list[Node]) -> list[Node]:
            self.exits, (staying, *left) = defaultdict(list), unpacked(carry)
            end = self.body(loop.body, staying) or _Lanes(none, {})
            gone = [
                _merged([old, *self.exits[k]], names) or old
                for old, k, names in zip(left, labels, variables[1:], strict=True)
            ]
            following = packed([end, *gone])
            shapes[:] = [
                max(x.shape, y.shape, key=len) for x, y in zip(carry, following, strict=True)
            ]
            return [
                x if len(y.shape) > len(x.shape) else node.broadcast(y, x.shape)
                for x, y in zip(carry, following, strict=True)
            ]

        first = packed([lanes, *(lanes._replace(mask=none) for _ in labels)])
        shapes = [x.shape for x in first]
        while True:  # A scalar of the state that a pass spreads over the lanes must start so.
            first = list(map(node.broadcast, first, shapes))
            last = repeat_while(step, first)
            if shapes == [x.shape for x in first]:
                break
        self.exits = outer
        for label, group in zip(labels, unpacked(last)[1:], strict=True):
            outer[label].append(group)
