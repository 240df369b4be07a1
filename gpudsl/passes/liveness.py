"""Which variables of a scalar program still matter, at each of its statements."""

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
    for found in (getattr(statement, name, ()) for name in fields):
        for each in found if isinstance(found, tuple) else (found,):
            if isinstance(each, s.Variable):
                yield each


def ways_out(body: s.Body) -> set[int]:
    """The labels of the blocks around `body` that it can exit."""
    inside = list(s.walk(body))
    exits = {each.label for each in inside if isinstance(each, s.Exit)}
    return exits - {each.label for each in inside if isinstance(each, s.Block)}


class Liveness:
    """The variables that may be read before they are set again. Statements go by their `id`."""

    def __init__(self, body: s.Body, at_end: Live = frozenset()) -> None:
        self.before: dict[int, Live] = {}
        self.after: dict[int, Live] = {}
        self.at_exit: dict[int, Live] = {}  # By label.
        self._back(body, at_end)

    def _back(self, body: s.Body, live: Live) -> Live:
        for statement in reversed(body):
            key = id(statement)
            self.after[key] = live.union(self.after.get(key, ()))
            match statement:
                case s.If(_, then, otherwise):
                    live = self._back(then, live) | self._back(otherwise, live)
                case s.Block(label, inner):
                    self.at_exit[label] = live
                    live = self._back(inner, live)
                case s.Loop(inner):
                    live = self._back(inner, self._back(inner, frozenset()))
                case s.Exit(label):
                    live = self.at_exit[label]
                case s.Return() | s.TailCall() | s.Fail():
                    live = frozenset()
            live = live.difference(targets_of(statement)).union(variables_read(statement))
            self.before[key] = live.union(self.before.get(key, ()))
        return live
