"""Live-variable analysis of a scalar program, and the uses and definitions of its statements."""

from collections.abc import Iterator
from typing import TypeAlias

from gpudsl.graph import scalar_ir as s

Live: TypeAlias = frozenset[s.Variable]


def targets_of(statement: s.Statement) -> tuple[s.Variable, ...]:
    """The variables that a statement sets, apart from the statements within it."""
    if isinstance(statement, s.Let | s.Length | s.Load | s.Extern):
        return (statement.target,)
    return statement.targets if isinstance(statement, s.Invoke) else ()


def variables_read(statement: s.Statement) -> Iterator[s.Variable]:
    """The variables that a statement reads, apart from the statements within it."""
    fields = ("operands", "pieces", "values", "position", "value", "condition", "index")
    for field in (getattr(statement, name, ()) for name in fields):
        for operand in field if isinstance(field, tuple) else (field,):
            if isinstance(operand, s.Variable):
                yield operand


def exit_labels(body: s.Body) -> set[int]:
    """The labels of the blocks around `body` that it can exit."""
    inside = list(s.walk(body))
    exits = {x.label for x in inside if isinstance(x, s.Exit)}
    return exits - {x.label for x in inside if isinstance(x, s.Block)}


class Liveness:
    """The live variables `before` and `after` each statement, keyed by its `id`."""

    def __init__(self, body: s.Body, at_end: Live = frozenset()) -> None:
        self.before: dict[int, Live] = {}
        self.after: dict[int, Live] = {}
        self.at_exit: dict[int, Live] = {}  # After each block, by its label.
        self._propagate(body, at_end)

    def _propagate(self, body: s.Body, live: Live) -> Live:
        for statement in reversed(body):
            key = id(statement)
            self.after[key] = live.union(self.after.get(key, ()))
            match statement:
                case s.If(_, then, otherwise):
                    live = self._propagate(then, live) | self._propagate(otherwise, live)
                case s.Block(label, inner):
                    self.at_exit[label] = live
                    live = self._propagate(inner, live)
                case s.Loop(inner):
                    # The second pass reaches the fixed point.
                    live = self._propagate(inner, self._propagate(inner, frozenset()))
                case s.Exit(label):
                    live = self.at_exit[label]
                case s.Return() | s.TailCall() | s.Fail():
                    live = frozenset()
            live = live.difference(targets_of(statement)).union(variables_read(statement))
            self.before[key] = live.union(self.before.get(key, ()))
        return live
