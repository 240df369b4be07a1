"""Turns a draft into a body: closes its gaps, finds its tail calls and drops what is needless."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpudsl.graph import scalar_ir as s
from gpudsl.kernels.writer import Draft
from gpudsl.passes.liveness import targets_of, variables_read

_PURE = s.Let | s.Length | s.Load


def finished(code: Draft, first: int) -> s.Body:
    """The body, in a program that starts with the function that drafts know as `first`."""
    body = _each_body(tuple(_flat(code)), lambda x: _with_tail_calls(tuple(_flat(x)), first))
    while True:
        needed = _needed(body)
        pruned = _each_body(body, lambda x: tuple(_pruned(x, needed)))  # noqa: B023
        if pruned == body:
            break
        body = pruned
    uses = Counter(x for each in s.walk(body) for x in (*variables_read(each), *targets_of(each)))
    return _each_body(body, lambda x: _without_copies(x, uses))


def _flat(code: Draft) -> Iterator[s.Statement]:
    for each in code:
        yield from _flat(each) if isinstance(each, list) else [each]


def _each_body(body: s.Body, change: Callable[[s.Body], s.Body]) -> s.Body:
    def within(x: s.Statement) -> s.Statement:
        if isinstance(x, s.If):
            return s.If(x.condition, _each_body(x.then, change), _each_body(x.otherwise, change))
        return replace(x, body=_each_body(x.body, change)) if isinstance(x, s.Block | s.Loop) else x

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


def _needed(body: s.Body) -> set[object]:
    """The operands that a result, a jump or an effect depends on."""
    sources: dict[object, list[object]] = defaultdict(list)
    waiting: list[object] = []
    for each in s.walk(body):
        (sources[each.target] if isinstance(each, _PURE) else waiting).extend(variables_read(each))
    needed = set()
    while waiting:
        needed.add(x := waiting.pop())
        waiting += sources.pop(x, ())
    return needed


def _pruned(body: s.Body, needed: set[object]) -> Iterator[s.Statement]:
    for each in body:
        is_empty = isinstance(each, s.If) and not each.then and not each.otherwise
        if not is_empty and (not isinstance(each, _PURE) or each.target in needed):
            yield each


def _without_copies(body: s.Body, uses: Counter[s.Variable]) -> s.Body:
    """A value that is only copied is computed in place, if nothing looks there in between."""
    result: list[s.Statement] = []
    for each in body:
        result.append(each)
        if not isinstance(each, s.Let) or each.name != "cast":
            continue
        (x,) = each.operands
        if isinstance(x, s.Literal) or x.dtype != each.target.dtype or uses[x] != 2:
            continue
        for at in reversed(range(len(result) - 1)):
            earlier = result[at]
            if not isinstance(earlier, _PURE):
                break
            if earlier.target == x:
                result[at] = replace(earlier, target=each.target)
                result.pop()
                break
            if each.target in (earlier.target, *variables_read(earlier)):
                break
    return tuple(result)
