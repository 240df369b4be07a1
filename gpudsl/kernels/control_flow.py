"""Structured control flow: tracks the value of each Python name through branches and loops.

This is SSA construction. An assignment only binds a name to a value. At a merge, a name whose
values differ gets a phi: a new variable of the joined type, which each incoming path sets last.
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
from gpudsl.kernels.values import Conflict, Scalar, Value, join_all, scalars, type_of
from gpudsl.kernels.writer import InferencePass, PendingBody, Writer

# A branch is if-converted when both arms together cost at most this many additions, which is about
# the cost of a mask or of a mispredicted jump.
_MAX_SELECT_COST = 16
_RESULT = "<result>"


class Unreachable(Exception):
    """Raised to end the current path, after a jump, a return or a failure."""


class Edge(NamedTuple):
    """A path into a merge: its bindings, and the code to which phi copies are appended."""

    names: dict[str, Value]
    code: PendingBody


@dataclass
class JumpTarget:
    """The end of a block, and the edges that jump to it."""

    label: int
    edges: list[Edge] = field(default_factory=list)


class ControlFlow(Writer):
    """A writer with branches and loops. `names` has the names that are bound on every path here."""

    def __init__(self, inference: InferencePass, source: Source | None) -> None:
        super().__init__(inference, source)
        self.names: dict[str, Value] = {}

    def path(self, write: Callable[[], object], code: PendingBody) -> list[Edge]:
        """Runs `write` into `code` on a copy of the bindings. Gives an edge if it falls through."""
        names, self.names = self.names, dict(self.names)
        try:
            with self.inserting_into(code):
                write()
            return [Edge(self.names, code)]
        except Unreachable:
            return []
        finally:
            self.names = names

    def branch(
        self, condition: Scalar, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        """Emits an `if`, or selects if both arms are cheap. A constant condition skips one arm."""
        if condition.known is not None:
            (then if condition.known else otherwise)()
            return
        first: PendingBody = []
        second: PendingBody = []
        edges = self.path(then, first) + self.path(otherwise, second)
        if len(edges) == 2 and _is_cheap(first + second):
            self.code += first + second
            self._merge(edges, lambda xs: select(self, condition, *xs))
        else:
            self.code.append(s.If(self.operand(condition), first, second))
            self._merge(edges, functools.partial(self._phi, edges))

    def choose(
        self, condition: Scalar, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """Emits a conditional expression."""

        def arm(evaluate: Callable[[], Value]) -> None:
            value = evaluate()
            self.names[_RESULT] = value

        self.branch(condition, lambda: arm(then), lambda: arm(otherwise))
        if isinstance(result := self.names.pop(_RESULT), Conflict):
            raise self.error(f"this is {result.what}", result.advice)
        return result

    def block(self, write: Callable[[JumpTarget], object]) -> None:
        """Emits a block. `write` is given the target that jumps to its end."""
        target = JumpTarget(self.next_number())
        code: PendingBody = []
        edges = self.path(lambda: write(target), code) + target.edges
        self.code.append(s.Block(target.label, code) if target.edges else code)
        self._merge(edges, functools.partial(self._phi, edges))

    def jump(self, target: JumpTarget) -> NoReturn:
        """Jumps to the end of a block."""
        target.edges.append(Edge(self.names, []))
        self.code += [target.edges[-1].code, s.Exit(target.label)]
        raise Unreachable

    def jump_if(self, condition: Scalar, target: JumpTarget) -> None:
        """Jumps to the end of a block if `condition` holds."""
        self.branch(condition, lambda: self.jump(target), lambda: None)

    def loop(
        self, site: Hashable, assigned: Iterable[str], iteration: Callable[[], object]
    ) -> NoReturn:
        """Emits a loop of `iteration`, which may assign the names `assigned` and ends by a jump."""
        first = {name: self.names[name] for name in assigned if name in self.names}
        keys = {name: (site, name, type_of(value)) for name, value in first.items()}
        assumed = self.inference.assumed
        phis = {name: self.fresh(assumed.setdefault(key, key[2])) for name, key in keys.items()}
        self._set_phis(phis, first)
        self.names.update(phis)
        code: PendingBody = []
        for names, _ in self.path(iteration, code):
            for name, key in keys.items():
                self.inference.widen(key, type_of(names[name]))
            if self.inference.converged:
                with self.inserting_into(code):
                    self._set_phis(phis, names)
        self.code.append(s.Loop(code))
        raise Unreachable

    def _set_phis(self, phis: dict[str, Value], names: dict[str, Value]) -> None:
        """Sets a loop's phis as a parallel copy, since one may take the old value of another."""
        pairs: list[tuple[Any, s.Operand]] = [
            (target.operand, self.operand(x, target.dtype))
            for name, phi in phis.items()
            if not isinstance(phi, Conflict)
            for target, x in zip(scalars(phi), scalars(names[name]), strict=True)
            if x.operand != target.operand
        ]
        targets = {target for target, _ in pairs}
        saved = [self.let("cast", x.dtype, x) if x in targets else x for _, x in pairs]
        self.code += [
            s.Let(target, "cast", (x,)) for (target, _), x in zip(pairs, saved, strict=True)
        ]

    def _merge(self, edges: Sequence[Edge], either: Callable[[Sequence[Scalar]], Scalar]) -> None:
        """Merges the bindings of `edges`. `either` combines scalars that differ."""
        if not edges:
            raise Unreachable

        def merged(values: Sequence[Any]) -> Value:
            first = values[0]
            if all(_is_same(value, first) for value in values):
                return first  # type: ignore[no-any-return]
            type_ = join_all(values)
            if isinstance(type_, Conflict):
                return type_
            if isinstance(first, tuple):
                return tuple(map(merged, zip(*values, strict=True)))
            return either(values)

        bound = [name for name in edges[0].names if all(name in edge.names for edge in edges)]
        self.names = {name: merged([edge.names[name] for edge in edges]) for name in bound}

    def _phi(self, edges: Sequence[Edge], xs: Sequence[Scalar]) -> Scalar:
        """A new variable that each edge sets to its own one of `xs`."""
        result = self.fresh(join_all(xs))
        for edge, x in zip(edges, xs, strict=True):
            with self.inserting_into(edge.code):
                edge.code.append(s.Let(result.operand, "cast", (self.operand(x, result.dtype),)))
        return result  # type: ignore[no-any-return]


def _is_same(a: Value, b: Value) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        is_equal = a.type == b.type and a.operand == b.operand
        return a is b or (is_equal and (a.constant != 0 or repr(a.constant) == repr(b.constant)))
    return a == b


def _is_cheap(code: PendingBody) -> bool:
    costs = (
        SCALAR_OPS[x.name].cost if isinstance(x, s.Let) else _MAX_SELECT_COST + 1 for x in code
    )
    return sum(costs) <= _MAX_SELECT_COST
