"""Writes and edits scalar programs, for the transformations of `@kernel` functions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import DType
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Constant, Map, TraceOp
from gpudsl.transforms.replay import Body, Visit, closure, replay


class _Scalar(NamedTuple):
    dtype: DType
    shape: tuple[()] = ()


class Writer:
    """Appends `statements`, whose variables differ from all of those in `functions`."""

    def __init__(self, functions: Iterable[s.Function] = ()) -> None:
        used = [0]
        for function in functions:
            parts = function.parameters, function.body
            s.substituted(parts, lambda x: used.append(getattr(x, "number", 0)))
        self.numbers = itertools.count(max(used) + 1)
        self.statements: list[s.Statement] = []

    def fresh(self, dtype: DType) -> s.Variable:
        """A new variable."""
        return s.Variable(next(self.numbers), dtype)

    def take(self) -> s.Body:
        """The statements so far, which it then forgets."""
        body, self.statements = tuple(self.statements), []
        return body

    def let(self, name: str, dtype: DType, *operands: s.Operand) -> s.Variable:
        """The result of one scalar operation."""
        target = self.fresh(dtype)
        self.statements.append(s.Let(target, name, operands))
        return target

    def assign(self, target: s.Variable, value: s.Operand) -> None:
        """Copies `value`."""
        self.statements.append(s.Let(target, "cast", (value,)))

    def compute(self, f: Callable[..., Sequence[Node]], *operands: s.Operand) -> list[s.Operand]:
        """The results of an elementwise function of nodes. It is given a literal as a constant."""
        variables = [x for x in operands if isinstance(x, s.Variable)]

        def with_constants(*nodes: Node) -> Sequence[Node]:
            rest = iter(nodes)
            return f(*(next(rest) if x in variables else constant_of(x) for x in operands))

        body, _ = closure(with_constants, [_Scalar(x.dtype) for x in variables])
        given: list[s.Operand] = [*variables]
        return replay(body, given, self._statement)

    def _statement(self, visit: Visit, operands: list[s.Operand]) -> list[s.Operand]:
        if isinstance(visit.op, Constant):
            return [s.Literal(visit.op.bits, visit.dtype)]
        if isinstance(visit.op, Map):
            return [self.let(visit.op.name, visit.dtype, *operands)]
        assert isinstance(visit.op, TraceOp)
        inner = visit.op.decomposition(tuple(((), x.dtype) for x in operands))
        return replay(Body(inner), operands, self._statement)


def constant_of(x: s.Operand) -> Node:
    """A literal as a node."""
    assert isinstance(x, s.Literal)
    return node.constant(x.value)


def edited(body: s.Body, edit: Callable[[s.Statement], Iterable[s.Statement]]) -> s.Body:
    """`body` with `edit(statement)` in place of each statement that has no body of its own."""
    result: list[s.Statement] = []
    for statement in body:
        match statement:
            case s.If(condition, then, otherwise):
                result.append(s.If(condition, edited(then, edit), edited(otherwise, edit)))
            case s.Block(label, inner):
                result.append(s.Block(label, edited(inner, edit)))
            case s.Loop(inner):
                result.append(s.Loop(edited(inner, edit)))
            case _:
                result += edit(statement)
    return tuple(result)
