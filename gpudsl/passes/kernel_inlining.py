"""Inlines every call in a scalar program, for the interpreters that generate code.

A cycle of recursive functions becomes a state machine: one dispatch loop over numbered segments. A
tail call is a jump, and any other call first spills its live variables to an explicit stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from gpudsl.base.dtypes import BOOL, I32, I64, DType
from gpudsl.base.errors import Unsupported
from gpudsl.graph import scalar_ir as s
from gpudsl.passes.liveness import Liveness

_MOST_STATEMENTS = 50_000


@dataclass(frozen=True, eq=False)
class FlatProgram:
    """A body with no `Invoke`, `TailCall`, `Return` or `Fail`, which leaves values in `results`.

    If the program can fail there are two more results: an int32 that is 0, or else 1 more than the
    number of the reason, and the int64 index at fault.
    """

    name: str
    parameters: tuple[s.Variable, ...]
    results: tuple[s.Variable, ...]
    body: s.Body

    def __str__(self) -> str:
        return "\n".join(s.spelled(self.body))


@lru_cache(maxsize=256)
def flatten(program: s.Program, *, prints: bool, guarded: bool = False) -> FlatProgram:
    """`program` without calls, and without `Print` unless `prints`. `guarded` is as for `Run`."""
    inliner, entry = _Inliner(program, prints), program.functions[0]
    parameters = tuple(inliner.fresh(x.dtype) for x in entry.parameters)
    results = tuple(map(inliner.fresh, entry.results))
    body = tuple(inliner.call(0, parameters, results))
    if guarded:
        parameters = (inliner.fresh(BOOL), *parameters)
        body = (s.If(parameters[0], body),)
    results += inliner.fault if program.reasons else ()
    if program.reasons or guarded:
        body = (*(_copy(x, s.Literal.of(0, x.dtype)) for x in results), s.Block(inliner.end, body))
    return FlatProgram(entry.name, parameters, results, body)


def _copy(target: s.Variable, value: s.Operand) -> s.Let:
    return s.Let(target, "cast", (value,))


class _Scope(NamedTuple):
    """One inlined copy of a function: its fresh variables and labels, and its rule for jumps."""

    rename: Callable[[Any], Any]
    label: Callable[[int], int]
    lower_jump: Callable[[s.Exit | s.Return | s.TailCall], s.Body | None]


class _Inliner:
    def __init__(self, program: s.Program, prints: bool) -> None:
        self.program, self.prints = program, prints
        self.numbers, self.emitted = itertools.count(), itertools.count()
        self.end, self.fault = next(self.numbers), (self.fresh(I32), self.fresh(I64))
        # Two calls into one cycle are never active at once, so they share its stacks. A stack's
        # number is negative, to differ from those of the program's own arrays.
        self.stack = cache(lambda *key: s.Local(-next(self.numbers), key[-1], s.MAX_DEPTH))

    def fresh(self, dtype: DType) -> s.Variable:
        return s.Variable(next(self.numbers), dtype)

    def scope(self, lower_jump: Callable[[Any], s.Body | None]) -> _Scope:
        rename = cache(lambda x: self.fresh(x.dtype) if isinstance(x, s.Variable) else x)
        return _Scope(rename, cache(lambda _: next(self.numbers)), lower_jump)

    def fail(self, reason: s.Reason, index: s.Operand | None) -> s.Body:
        code = _copy(self.fault[0], s.Literal.of(1 + self.program.reasons.index(reason), I32))
        return code, *([] if index is None else [_copy(self.fault[1], index)]), s.Exit(self.end)

    def call(
        self, number: int, operands: Sequence[s.Operand], targets: Sequence[s.Variable]
    ) -> Iterator[s.Statement]:
        if self.program.cycles[number]:
            yield from _StateMachine(self, number).run(operands, targets)
            return
        function, end = self.program.functions[number], next(self.numbers)

        def lower_jump(statement: s.Statement) -> s.Body | None:
            if isinstance(statement, s.Return):
                return *map(_copy, targets, statement.values), s.Exit(end)
            if isinstance(statement, s.TailCall):
                return *self.call(statement.function, statement.operands, targets), s.Exit(end)
            return None

        scope = self.scope(lower_jump)
        yield from map(_copy, map(scope.rename, function.parameters), operands)
        yield s.Block(end, self.body(function.body, scope))

    def body(self, body: s.Body, scope: _Scope) -> s.Body:
        return tuple(new for old in body for new in self.statement(old, scope))

    def statement(self, old: s.Statement, scope: _Scope) -> s.Body:
        if next(self.emitted) > _MOST_STATEMENTS:
            raise Unsupported(
                f"{self.program.functions[0].name} has over {_MOST_STATEMENTS:,} statements once "
                "each call is replaced by its kernel: use a loop where a call is repeated"
            )
        match old:
            case s.If(condition, then, otherwise):
                arms = self.body(then, scope), self.body(otherwise, scope)
                return (s.If(scope.rename(condition), *arms),)
            case s.Block(label, inner):
                return (s.Block(scope.label(label), self.body(inner, scope)),)
            case s.Loop(inner):
                return (s.Loop(self.body(inner, scope)),)
            case s.Exit(label):
                return scope.lower_jump(old) or (s.Exit(scope.label(label)),)
        match new := s.substituted(old, scope.rename):
            case s.Return() | s.TailCall():
                return scope.lower_jump(new) or ()
            case s.Invoke(targets, function, operands):
                return tuple(self.call(function, operands, targets))
            case s.Fail(reason, index):
                return self.fail(reason, index)
            case s.Print() if not self.prints:
                return ()
        return (new,)


class _StateMachine:
    """The dispatch loop for a cycle of functions. A segment's number also labels its block."""

    def __init__(self, inliner: _Inliner, entry: int) -> None:
        self.inliner, self.functions, self.entry = inliner, inliner.program.functions, entry
        self.cycle = [entry, *sorted(inliner.program.cycles[entry] - {entry})]
        self.has_stack = any(call.function in self.cycle for call in inliner.program.recursions)
        self.starts = {number: next(inliner.numbers) for number in self.cycle}
        self.scopes = {number: inliner.scope(self.lower_jump) for number in self.cycle}
        self.state, self.depth = inliner.fresh(I32), inliner.fresh(I64)
        self.end = next(inliner.numbers)
        self.result = cache(lambda _, dtype: inliner.fresh(dtype))
        self.stack = partial(inliner.stack, min(self.cycle))
        self.segments: dict[int, list[s.Statement]] = {}
        self.current = 0  # The segment being emitted.
        self.exits: dict[int, int] = {}  # For a block that has been split, the segment after it.

    def run(self, operands: Sequence[s.Operand], targets: Sequence[s.Variable]) -> s.Body:
        for number in self.cycle:
            body, self.exits = self.functions[number].body, {}
            self.begin(self.starts[number])
            self.split(body, self.scopes[number], Liveness(body))
        cases: list[s.Statement] = []
        for number, statements in self.segments.items():
            block, is_current = s.Block(number, tuple(statements)), self.inliner.fresh(BOOL)
            test = s.Let(is_current, "equal", (self.state, s.Literal.of(number, I32)))
            cases += [test, s.If(is_current, (block,))] if len(self.segments) > 1 else [block]
        return (
            *self.pass_arguments(self.entry, operands),
            _copy(self.depth, s.Literal.of(0, I64)),
            _copy(self.state, s.Literal.of(self.starts[self.entry], I32)),
            s.Block(self.end, (s.Loop(tuple(cases)),)),
            *map(_copy, targets, self.results(self.entry)),
        )

    def results(self, number: int) -> list[s.Variable]:
        return list(itertools.starmap(self.result, enumerate(self.functions[number].results)))

    def begin(self, number: int) -> None:
        self.current, self.segments[number] = number, []

    def add(self, *statements: s.Statement) -> None:
        self.segments[self.current] += statements

    def jump(self, number: int) -> s.Body:
        return _copy(self.state, s.Literal.of(number, I32)), s.Exit(self.current)

    def pass_arguments(self, number: int, operands: Sequence[s.Operand]) -> s.Body:
        """Sets a function's parameters by a parallel copy, since the operands may be those."""
        temporaries = [self.inliner.fresh(x.dtype) for x in operands]
        parameters = map(self.scopes[number].rename, self.functions[number].parameters)
        return *map(_copy, temporaries, operands), *map(_copy, parameters, temporaries)

    def lower_jump(self, statement: s.Statement) -> s.Body | None:
        match statement:
            case s.Exit(label) if label in self.exits:
                return self.jump(self.exits[label])
            case s.TailCall(number, operands) if number in self.cycle:
                return *self.pass_arguments(number, operands), *self.jump(self.starts[number])
            case s.TailCall(number, operands):
                call = self.inliner.call(number, operands, self.results(number))
                return *call, *self.return_to_caller()
            case s.Return(values):
                copies = (_copy(self.result(k, x.dtype), x) for k, x in enumerate(values))
                return *copies, *self.return_to_caller()
        return None

    def return_to_caller(self) -> s.Body:
        if not self.has_stack:
            return (s.Exit(self.end),)
        is_outermost = self.inliner.fresh(BOOL)
        return (
            s.Let(is_outermost, "equal", (self.depth, s.Literal.of(0, I64))),
            s.If(is_outermost, (s.Exit(self.end),)),
            s.Let(self.depth, "subtract", (self.depth, s.Literal.of(1, I64))),
            s.Load(self.state, self.stack(None, I32), self.depth),
            s.Exit(self.current),
        )

    def split(self, body: s.Body, scope: _Scope, live: Liveness) -> None:
        """Adds `body`, ending the segment wherever a call needs the stack."""
        for statement in body:
            calls = (x.function for x in s.walk((statement,)) if isinstance(x, s.Invoke))
            if set(self.cycle).isdisjoint(calls):
                self.add(*self.inliner.statement(statement, scope))
                continue
            after = next(self.inliner.numbers)
            if isinstance(statement, s.Invoke):
                spilled = live.after[id(statement)].difference(statement.targets)
                in_order = [scope.rename(x) for x in sorted(spilled, key=lambda x: x.number)]
                self.invoke(s.substituted(statement, scope.rename), in_order, after)
                continue
            bodies = s.bodies_of(statement)
            starts = [next(self.inliner.numbers) for _ in bodies]
            if isinstance(statement, s.If):
                self.add(s.If(scope.rename(statement.condition), *map(self.jump, starts)))
            else:
                self.add(*self.jump(starts[0]))
            if isinstance(statement, s.Block):
                self.exits[statement.label] = after
            for start, inner in zip(starts, bodies, strict=True):
                self.begin(start)
                self.split(inner, scope, live)
                self.add(*self.jump(start if isinstance(statement, s.Loop) else after))
            self.begin(after)

    def invoke(self, call: s.Invoke, spilled: Sequence[s.Variable], after: int) -> None:
        is_full, one = self.inliner.fresh(BOOL), s.Literal.of(1, I64)
        stacks = [self.stack(number, x.dtype) for number, x in enumerate(spilled)]
        self.add(
            s.Let(is_full, "equal", (self.depth, s.Literal.of(s.MAX_DEPTH, I64))),
            s.If(is_full, self.inliner.fail(call.reason, None)),
            s.Store(self.stack(None, I32), self.depth, s.Literal.of(after, I32)),
            *(s.Store(stack, self.depth, x) for stack, x in zip(stacks, spilled, strict=True)),
            s.Let(self.depth, "add", (self.depth, one)),
            *self.pass_arguments(call.function, call.operands),
            *self.jump(self.starts[call.function]),
        )
        self.begin(after)
        self.add(
            *(s.Load(x, stack, self.depth) for stack, x in zip(stacks, spilled, strict=True)),
            *map(_copy, call.targets, self.results(call.function)),
        )
