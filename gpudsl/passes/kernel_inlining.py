"""Makes a scalar program one body with no calls, for interpreters that generate code.

A call is replaced by its function. Functions that call each other become one loop over numbered
segments, in which a tail call is a jump, and any other call first saves its variables on a stack.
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
class Flat:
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
def flatten(program: s.Program, *, prints: bool, guarded: bool = False) -> Flat:
    """`program`, with its `Print` statements only if `prints`. `guarded` is as for `Run`."""
    writer, entry = _Writer(program, prints), program.functions[0]
    parameters = tuple(writer.new(each.dtype) for each in entry.parameters)
    results = tuple(map(writer.new, entry.results))
    body = tuple(writer.call(0, parameters, results))
    if guarded:
        parameters = (writer.new(BOOL), *parameters)
        body = (s.If(parameters[0], body),)
    results += writer.fault if program.reasons else ()
    if program.reasons or guarded:
        body = (*(_copy(x, s.Literal.of(0, x.dtype)) for x in results), s.Block(writer.end, body))
    return Flat(entry.name, parameters, results, body)


def _copy(target: s.Variable, value: s.Operand) -> s.Let:
    return s.Let(target, "cast", (value,))


class _Scope(NamedTuple):
    """One copy of a function: its new names, and what its jumps become."""

    rename: Callable[[Any], Any]
    label: Callable[[int], int]
    leave: Callable[[s.Exit | s.Return | s.TailCall], s.Body | None]


class _Writer:
    def __init__(self, program: s.Program, prints: bool) -> None:
        self.program, self.prints = program, prints
        self.numbers, self.written = itertools.count(), itertools.count()
        self.end, self.fault = next(self.numbers), (self.new(I32), self.new(I64))
        # Two calls into one cycle are never under way at once, so they share its stacks. A stack's
        # number is negative, to differ from those of the program's own arrays.
        self.stack = cache(lambda *key: s.Local(-next(self.numbers), key[-1], s.MAX_DEPTH))

    def new(self, dtype: DType) -> s.Variable:
        return s.Variable(next(self.numbers), dtype)

    def scope(self, leave: Callable[[Any], s.Body | None]) -> _Scope:
        rename = cache(lambda x: self.new(x.dtype) if isinstance(x, s.Variable) else x)
        return _Scope(rename, cache(lambda _: next(self.numbers)), leave)

    def fail(self, reason: s.Reason, index: s.Operand | None) -> s.Body:
        code = _copy(self.fault[0], s.Literal.of(1 + self.program.reasons.index(reason), I32))
        return code, *([] if index is None else [_copy(self.fault[1], index)]), s.Exit(self.end)

    def call(
        self, number: int, operands: Sequence[s.Operand], targets: Sequence[s.Variable]
    ) -> Iterator[s.Statement]:
        if self.program.cycles[number]:
            yield from _Machine(self, number).run(operands, targets)
            return
        function, end = self.program.functions[number], next(self.numbers)

        def leave(statement: s.Statement) -> s.Body | None:
            if isinstance(statement, s.Return):
                return *map(_copy, targets, statement.values), s.Exit(end)
            if isinstance(statement, s.TailCall):
                return *self.call(statement.function, statement.operands, targets), s.Exit(end)
            return None

        scope = self.scope(leave)
        yield from map(_copy, map(scope.rename, function.parameters), operands)
        yield s.Block(end, self.body(function.body, scope))

    def body(self, body: s.Body, scope: _Scope) -> s.Body:
        return tuple(new for old in body for new in self.statement(old, scope))

    def statement(self, old: s.Statement, scope: _Scope) -> s.Body:
        if next(self.written) > _MOST_STATEMENTS:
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
                return scope.leave(old) or (s.Exit(scope.label(label)),)
        match new := s.substituted(old, scope.rename):
            case s.Return() | s.TailCall():
                return scope.leave(new) or ()
            case s.Invoke(targets, function, operands):
                return tuple(self.call(function, operands, targets))
            case s.Fail(reason, index):
                return self.fail(reason, index)
            case s.Print() if not self.prints:
                return ()
        return (new,)


class _Machine:
    """The loop for a cycle of functions. A segment's number is also the label of its block."""

    def __init__(self, writer: _Writer, entry: int) -> None:
        self.writer, self.functions, self.entry = writer, writer.program.functions, entry
        self.cycle = [entry, *sorted(writer.program.cycles[entry] - {entry})]
        self.has_stack = any(each.function in self.cycle for each in writer.program.recursions)
        self.starts = {number: next(writer.numbers) for number in self.cycle}
        self.scopes = {number: writer.scope(self.leave) for number in self.cycle}
        self.next, self.depth, self.end = writer.new(I32), writer.new(I64), next(writer.numbers)
        self.result = cache(lambda _, dtype: writer.new(dtype))
        self.stack = partial(writer.stack, min(self.cycle))
        self.segments: dict[int, list[s.Statement]] = {}
        self.here = 0
        self.exits: dict[int, int] = {}  # For a block that has been cut up, the segment after it.

    def run(self, operands: Sequence[s.Operand], targets: Sequence[s.Variable]) -> s.Body:
        for number in self.cycle:
            body, self.exits = self.functions[number].body, {}
            self.begin(self.starts[number])
            self.cut(body, self.scopes[number], Liveness(body))
        passes: list[s.Statement] = []
        for number, statements in self.segments.items():
            block, is_next = s.Block(number, tuple(statements)), self.writer.new(BOOL)
            test = s.Let(is_next, "equal", (self.next, s.Literal.of(number, I32)))
            passes += [test, s.If(is_next, (block,))] if len(self.segments) > 1 else [block]
        return (
            *self.passed(self.entry, operands),
            _copy(self.depth, s.Literal.of(0, I64)),
            _copy(self.next, s.Literal.of(self.starts[self.entry], I32)),
            s.Block(self.end, (s.Loop(tuple(passes)),)),
            *map(_copy, targets, self.results(self.entry)),
        )

    def results(self, number: int) -> list[s.Variable]:
        return list(itertools.starmap(self.result, enumerate(self.functions[number].results)))

    def begin(self, number: int) -> None:
        self.here, self.segments[number] = number, []

    def add(self, *statements: s.Statement) -> None:
        self.segments[self.here] += statements

    def jump(self, number: int) -> s.Body:
        return _copy(self.next, s.Literal.of(number, I32)), s.Exit(self.here)

    def passed(self, number: int, operands: Sequence[s.Operand]) -> s.Body:
        """Sets a function's parameters, which the operands may be."""
        held = [self.writer.new(each.dtype) for each in operands]
        parameters = map(self.scopes[number].rename, self.functions[number].parameters)
        return *map(_copy, held, operands), *map(_copy, parameters, held)

    def leave(self, statement: s.Statement) -> s.Body | None:
        match statement:
            case s.Exit(label) if label in self.exits:
                return self.jump(self.exits[label])
            case s.TailCall(number, operands) if number in self.cycle:
                return *self.passed(number, operands), *self.jump(self.starts[number])
            case s.TailCall(number, operands):
                return *self.writer.call(number, operands, self.results(number)), *self.back()
            case s.Return(values):
                return *(
                    _copy(self.result(k, x.dtype), x) for k, x in enumerate(values)
                ), *self.back()
        return None

    def back(self) -> s.Body:
        if not self.has_stack:
            return (s.Exit(self.end),)
        is_last = self.writer.new(BOOL)
        return (
            s.Let(is_last, "equal", (self.depth, s.Literal.of(0, I64))),
            s.If(is_last, (s.Exit(self.end),)),
            s.Let(self.depth, "subtract", (self.depth, s.Literal.of(1, I64))),
            s.Load(self.next, self.stack(None, I32), self.depth),
            s.Exit(self.here),
        )

    def cut(self, body: s.Body, scope: _Scope, live: Liveness) -> None:
        """Adds `body`, ending the segment wherever a call needs the stack."""
        for statement in body:
            calls = (x.function for x in s.walk((statement,)) if isinstance(x, s.Invoke))
            if set(self.cycle).isdisjoint(calls):
                self.add(*self.writer.statement(statement, scope))
                continue
            after = next(self.writer.numbers)
            if isinstance(statement, s.Invoke):
                saved = live.after[id(statement)].difference(statement.targets)
                in_order = [scope.rename(x) for x in sorted(saved, key=lambda x: x.number)]
                self.invoke(s.substituted(statement, scope.rename), in_order, after)
                continue
            bodies = s.bodies_of(statement)
            starts = [next(self.writer.numbers) for _ in bodies]
            if isinstance(statement, s.If):
                self.add(s.If(scope.rename(statement.condition), *map(self.jump, starts)))
            else:
                self.add(*self.jump(starts[0]))
            if isinstance(statement, s.Block):
                self.exits[statement.label] = after
            for start, inner in zip(starts, bodies, strict=True):
                self.begin(start)
                self.cut(inner, scope, live)
                self.add(*self.jump(start if isinstance(statement, s.Loop) else after))
            self.begin(after)

    def invoke(self, call: s.Invoke, saved: Sequence[s.Variable], after: int) -> None:
        is_full, one = self.writer.new(BOOL), s.Literal.of(1, I64)
        stacks = [self.stack(number, each.dtype) for number, each in enumerate(saved)]
        self.add(
            s.Let(is_full, "equal", (self.depth, s.Literal.of(s.MAX_DEPTH, I64))),
            s.If(is_full, self.writer.fail(call.reason, None)),
            s.Store(self.stack(None, I32), self.depth, s.Literal.of(after, I32)),
            *(s.Store(stack, self.depth, x) for stack, x in zip(stacks, saved, strict=True)),
            s.Let(self.depth, "add", (self.depth, one)),
            *self.passed(call.function, call.operands),
            *self.jump(self.starts[call.function]),
        )
        self.begin(after)
        self.add(
            *(s.Load(x, stack, self.depth) for stack, x in zip(stacks, saved, strict=True)),
            *map(_copy, call.targets, self.results(call.function)),
        )
