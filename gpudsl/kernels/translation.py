"""From a function and the types of its arguments to a program, which is cached.

The whole program is written again and again until no guess of a type has to widen. Types only go
up, and there are few of them, so that ends.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from gpudsl.base.cache import Cache
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import simplify
from gpudsl.kernels.calls import Calls, result_dtypes
from gpudsl.kernels.captures import Captures, Read, fingerprint
from gpudsl.kernels.flow import Unreachable
from gpudsl.kernels.values import (
    NOTHING,
    Array,
    Number,
    Scalar,
    Static,
    Type,
    Whole,
    described,
    leaves,
    mapped,
    scalars,
    type_of,
)
from gpudsl.kernels.writer import Attempt, NotWhole, Writer
from gpudsl.passes.liveness import variables_read

_VARIANTS = 32  # Programs kept for one function and its argument types, for different captures.


@dataclass(frozen=True)
class Argument:
    """`rank` is None for what cannot be passed whole."""

    type: Number
    rank: int | None = None


class Translation(NamedTuple):
    """A program, and how to call it. Arguments are counted through their tuples.

    Attributes:
        whole: The arguments that are its first tables. The others are its parameters.
        captured: Its other tables, by their positions among the captures.
        narrowed: Arguments that are weak ints, each with a type that has to hold it.
    """

    program: s.Program
    result: Type
    whole: tuple[int, ...]
    captured: tuple[int, ...]
    narrowed: tuple[tuple[int, DType], ...]
    reads: tuple[Read, ...]


_TRANSLATIONS: Cache[deque[Translation]] = Cache(1024)


def translated(f: object, arguments: tuple[Any, ...], real: DType) -> tuple[Translation, list[Any]]:
    """The program for a tree of `Argument`, and the tensors and arrays that `f` has captured."""
    key = fingerprint(f, 0), arguments, real
    variants = _TRANSLATIONS.get(key, lambda: deque(maxlen=_VARIANTS))
    for each in tuple(variants):
        if (found := Captures(f)).repeats(each.reads):
            break
    else:
        try:
            each = _translated(found := Captures(f), arguments, real)
        except RecursionError:
            where = None
            if isinstance(f, FunctionType):
                where = f"{f.__code__.co_filename}:{f.__code__.co_firstlineno}"
            raise InvalidArgument(
                "the expressions, calls or captured tuples of this kernel nest too deeply: "
                "split a long expression into statements",
                where=where,
            ) from None
        variants.appendleft(each)
    return each, [found.found[position] for position in each.captured]


def _translated(found: Captures, arguments: tuple[Any, ...], real: DType) -> Translation:
    whole: list[int] = []
    guesses: dict[Hashable, Type] = {}
    captured: list[int] = []
    while True:
        attempt = Attempt(real, guesses)
        w, calls = Writer(attempt, None), Calls(attempt, found, captured, len(whole))
        values = _given(w, arguments, whole)
        variables = [getattr(each, "operand", None) for each in leaves(values)]
        try:
            calls.check_callable(w, Static(found.found[0]))
            result = calls.call(w, Static(found.found[0]), values, {})
        except NotWhole as wanted:
            pairs = enumerate(zip(leaves(arguments), variables, strict=True))
            more = [k for k, (x, v) in pairs if v and v == wanted.operand and x.rank is not None]
            if not more:
                raise wanted.error from None
            whole, guesses, captured = whole + more, {}, []
            continue
        except Unreachable:
            result = NOTHING  # A doubt says why, if this is the last attempt.
        if attempt.is_settled:
            break
    odd = [each for each in leaves(result) if not isinstance(each, Scalar)]
    if not attempt.doubts and (odd or not scalars(result)):
        blamed = next((each.writer for each in calls.instances.values()), w)
        what = f"the result is {described(odd[0] if odd else result)}"
        raise blamed.refusal(what, "return a number, or a tuple of numbers")
    w.code.append(s.Return(tuple(map(w.operand, scalars(result)))))
    if attempt.doubts:
        raise attempt.doubts[0]
    narrowed = [(k, to) for k, v in enumerate(variables) for x, to in w.narrowed if v and x == v]
    parameters = [each for each in variables if each is not None]
    program = _program(w, calls, parameters, result_dtypes(type_of(result)))
    return Translation(
        program, type_of(result), tuple(whole), tuple(captured), tuple(narrowed), tuple(found.reads)
    )


def _given(w: Writer, arguments: tuple[Any, ...], whole: list[int]) -> Any:
    positions = itertools.count()

    def value(x: Argument) -> Any:
        if (k := next(positions)) in whole:
            return Whole(s.Table(whole.index(k)), x.type.dtype, x.rank or 0)
        return w.fresh(x.type)

    return mapped(value, arguments)


def _program(
    w: Writer, calls: Calls, parameters: list[Any], results: tuple[DType, ...]
) -> s.Program:
    """The first function converts the arguments and calls, unless there is no need for it."""
    body = simplify.finished(w.code, 0)
    # What is only converted arrives converted, so a Python float is rounded once.
    uses = Counter(x for each in s.walk(body) for x in variables_read(each))
    for each in body:
        match each:
            case s.Let(target, "cast", (s.Variable() as x,)) if x in parameters and uses[x] == 1:
                parameters[parameters.index(x)] = target
                body = tuple(other for other in body if other is not each)
    first = int(body == (s.TailCall(1, tuple(parameters)),))
    name = getattr(calls.captures.found[0], "__name__", "kernel")
    functions = [s.Function(name, tuple(parameters), results, body)][first:]
    instances = list(calls.instances.values())
    functions += [
        s.Function(
            each.writer.function.__name__,
            tuple(each.variables),
            result_dtypes(each.result),
            simplify.finished(each.writer.code, first),
        )
        for each in instances
    ]
    program = s.Program(tuple(functions))
    stacked = {k for call in program.recursions for k in program.cycles[call.function]}
    for instance in instances:
        writer, given = instance.writer, leaves(tuple(instance.parameters.values()))
        has_array = writer.first_array or any(isinstance(each, Array) for each in given)
        if has_array and instance.number - first in stacked:
            with writer.blaming(writer.first_array or writer.at):
                raise writer.refusal(
                    "a kernel that recurses by a call that is not a tail call has no lists",
                    "use a tuple, or turn the recursion into a loop",
                )
    return program
