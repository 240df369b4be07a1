"""Follows what each name stands for through branches and loops.

An assignment only binds a name to a value. Where paths meet and a name differs between them, it
gets a new variable of the type that holds both, and each path ends by setting that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from gpudsl.graph import scalar_ir as s
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.kernels.arithmetic import select
from gpudsl.kernels.source import Source
from gpudsl.kernels.values import Conflict, Scalar, Value, joined, scalars, type_of
from gpudsl.kernels.writer import Attempt, Draft, Writer

# Both arms of a branch are computed if that takes at most so many additions: a mask, or a jump that
# the processor guesses wrong, costs about as much.
_CHEAP = 16
_RESULT = "<result>"


class Unreachable(Exception):
    """The path that is being written goes no further."""


class Edge(NamedTuple):
    """The end of a path. More can be added to `code`."""

    names: dict[str, Value]
    code: Draft


@dataclass
class Target:
    """The end of a block, and the jumps to it."""

    label: int
    edges: list[Edge] = field(default_factory=list)


class Flow(Writer):
    """`names` has the variables that are bound on every path to here."""

    def __init__(self, attempt: Attempt, source: Source | None) -> None:
        super().__init__(attempt, source)
        self.names: dict[str, Value] = {}

    def path(self, write: Callable[[], object], code: Draft) -> list[Edge]:
        """Writes `code` from the present names, and gives its end if that can be reached."""
        names, self.names = self.names, dict(self.names)
        try:
            with self.writing(code):
                write()
            return [Edge(self.names, code)]
        except Unreachable:
            return []
        finally:
            self.names = names

    def branch(
        self, condition: Scalar, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        """An `if`. With a constant condition, the other arm is not looked at."""
        if condition.known is not None:
            (then if condition.known else otherwise)()
            return
        first: Draft = []
        second: Draft = []
        edges = self.path(then, first) + self.path(otherwise, second)
        if len(edges) == 2 and _is_cheap(first + second):
            self.code += first + second
            self._meet(edges, lambda xs: select(self, condition, *xs))
        else:
            self.code.append(s.If(self.operand(condition), first, second))
            self._meet(edges, functools.partial(self._set_on, edges))

    def choose(
        self, condition: Scalar, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """A conditional expression."""

        def arm(evaluate: Callable[[], Value]) -> None:
            value = evaluate()
            self.names[_RESULT] = value

        self.branch(condition, lambda: arm(then), lambda: arm(otherwise))
        if isinstance(result := self.names.pop(_RESULT), Conflict):
            raise self.refusal(f"this is {result.what}", result.advice)
        return result

    def block(self, write: Callable[[Target], object]) -> None:
        """Statements that can `leave` for their end."""
        target = Target(self.next_number())
        code: Draft = []
        edges = self.path(lambda: write(target), code) + target.edges
        self.code.append(s.Block(target.label, code) if target.edges else code)
        self._meet(edges, functools.partial(self._set_on, edges))

    def leave(self, target: Target) -> NoReturn:
        """Jumps to the end of a block."""
        target.edges.append(Edge(self.names, []))
        self.code += [target.edges[-1].code, s.Exit(target.label)]
        raise Unreachable

    def leave_if(self, condition: Scalar, target: Target) -> None:
        """Jumps there, or goes on."""
        self.branch(condition, lambda: self.leave(target), lambda: None)

    def loop(self, site: Hashable, assigned: Iterable[str], trip: Callable[[], object]) -> NoReturn:
        """Repeats `trip`, which may assign these names, until it leaves."""
        first = {name: self.names[name] for name in assigned if name in self.names}
        keys = {name: (site, name, type_of(value)) for name, value in first.items()}
        guesses = self.attempt.guesses
        heads = {name: self.fresh(guesses.setdefault(key, key[2])) for name, key in keys.items()}
        self._copy(heads, first)
        self.names.update(heads)
        code: Draft = []
        for names, _ in self.path(trip, code):
            for name, key in keys.items():
                self.attempt.widen(key, type_of(names[name]))
            if self.attempt.is_settled:
                with self.writing(code):
                    self._copy(heads, names)
        self.code.append(s.Loop(code))
        raise Unreachable

    def _copy(self, heads: dict[str, Value], names: dict[str, Value]) -> None:
        """Sets the variables of a loop, all at once: one may be the old value of another."""
        pairs: list[tuple[Any, s.Operand]] = [
            (target.operand, self.operand(x, target.dtype))
            for name, head in heads.items()
            if not isinstance(head, Conflict)
            for target, x in zip(scalars(head), scalars(names[name]), strict=True)
            if x.operand != target.operand
        ]
        targets = {target for target, _ in pairs}
        saved = [self.let("cast", x.dtype, x) if x in targets else x for _, x in pairs]
        self.code += [
            s.Let(target, "cast", (x,)) for (target, _), x in zip(pairs, saved, strict=True)
        ]

    def _meet(self, edges: Sequence[Edge], either: Callable[[Sequence[Scalar]], Scalar]) -> None:
        if not edges:
            raise Unreachable

        def met(values: Sequence[Any]) -> Value:
            first = values[0]
            if all(_is_same(each, first) for each in values):
                return first  # type: ignore[no-any-return]
            kind = functools.reduce(joined, map(type_of, values))
            if isinstance(kind, Conflict):
                return kind
            if isinstance(first, tuple):
                return tuple(map(met, zip(*values, strict=True)))
            return either(values)

        bound = [name for name in edges[0].names if all(name in each.names for each in edges)]
        self.names = {name: met([each.names[name] for each in edges]) for name in bound}

    def _set_on(self, edges: Sequence[Edge], xs: Sequence[Scalar]) -> Scalar:
        result = self.fresh(functools.reduce(joined, map(type_of, xs)))
        for edge, x in zip(edges, xs, strict=True):
            with self.writing(edge.code):
                edge.code.append(s.Let(result.operand, "cast", (self.operand(x, result.dtype),)))
        return result  # type: ignore[no-any-return]


def _is_same(a: Value, b: Value) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        is_equal = a.type == b.type and a.operand == b.operand
        return a is b or (is_equal and (a.constant != 0 or repr(a.constant) == repr(b.constant)))
    return a == b


def _is_cheap(code: Draft) -> bool:
    costs = (SCALAR_OPS[x.name].cost if isinstance(x, s.Let) else _CHEAP + 1 for x in code)
    return sum(costs) <= _CHEAP
