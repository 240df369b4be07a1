"""Turns a function's pending body into final IR.

It flattens the placeholders, finds tail calls, and eliminates dead code and copies.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.writer import PendingBody
from gpudsl.passes.liveness import targets_of, variables_read

_PURE = s.Let | s.Length | s.Load


def finalise(code: PendingBody, first: int) -> s.Body:
    """The final body. Callees are renumbered so that function `first` becomes function 0."""
    body = _map_bodies(tuple(_flat(code)), lambda x: _with_tail_calls(tuple(_flat(x)), first))
    while True:
        live = _live(body)
        pruned = _map_bodies(body, lambda x: tuple(_without_dead_code(x, live)))  # noqa: B023
        if pruned == body:
            break
        body = pruned
    uses = Counter(
        x
        for statement in s.walk(body)
        for x in (*variables_read(statement), *targets_of(statement))
    )
    return _map_bodies(body, lambda x: _without_copies(x, uses))


def _flat(code: PendingBody) -> Iterator[s.Statement]:
    for item in code:
        yield from _flat(item) if isinstance(item, list) else [item]


def _map_bodies(body: s.Body, change: Callable[[s.Body], s.Body]) -> s.Body:
    def within(x: s.Statement) -> s.Statement:
        if isinstance(x, s.If):
            return s.If(x.condition, _map_bodies(x.then, change), _map_bodies(x.otherwise, change))
        return (
            replace(x, body=_map_bodies(x.body, change)) if isinstance(x, s.Block | s.Loop) else x
        )

    return tuple(map(within, change(body)))


def _with_tail_calls(body: s.Body, first: int) -> s.Body:
    body = tuple(
        replace(x, function=x.function - first) if isinstance(x, s.Invoke) else x for x in body
    )
    match body:
        case (*before, s.Invoke(targets, function, operands), s.Return(values)) if (
            targets == values
        ):
            return (*before, s.TailCall(function, operands))
    return body


def _live(body: s.Body) -> set[object]:
    """The live operands: those that a result, a jump or an effect depends on."""
    sources: dict[object, list[object]] = defaultdict(list)
    worklist: list[object] = []
    for statement in s.walk(body):
        (sources[statement.target] if isinstance(statement, _PURE) else worklist).extend(
            variables_read(statement)
        )
    live = set()
    while worklist:
        live.add(x := worklist.pop())
        worklist += sources.pop(x, ())
    return live


def _without_dead_code(body: s.Body, live: set[object]) -> Iterator[s.Statement]:
    for statement in body:
        is_empty = isinstance(statement, s.If) and not statement.then and not statement.otherwise
        if not is_empty and (not isinstance(statement, _PURE) or statement.target in live):
            yield statement


def _without_copies(body: s.Body, uses: Counter[s.Variable]) -> s.Body:
    """Coalesces `t = op(...); x = t` into `x = op(...)`, if `t` has no other use."""
    result: list[s.Statement] = []
    for statement in body:
        result.append(statement)
        if not isinstance(statement, s.Let) or statement.name != "cast":
            continue
        (x,) = statement.operands
        if isinstance(x, s.Literal) or x.dtype != statement.target.dtype or uses[x] != 2:
            continue
        for k in reversed(range(len(result) - 1)):
            earlier = result[k]
            if not isinstance(earlier, _PURE):
                break
            if earlier.target == x:
                result[k] = replace(earlier, target=statement.target)
                result.pop()
                break
            if statement.target in (earlier.target, *variables_read(earlier)):
                break
    return tuple(result)
