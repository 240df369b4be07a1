"""Translates a Python function, given its argument types, to a cached scalar program.

Type inference is a fixed-point iteration: the whole program is translated again until no assumed
type has to widen. Types only widen and the lattice is finite, so it terminates.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from gpudsl.base.cache import Cache
from gpudsl.base.dtypes import DType, is_float
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import simplify
from gpudsl.kernels import values as v
from gpudsl.kernels.calls import ProgramBuilder
from gpudsl.kernels.captures import Captures, Read, fingerprint
from gpudsl.kernels.control_flow import Unreachable
from gpudsl.kernels.values import LocalArray, Scalar, ScalarType, Static, TensorArg, Type
from gpudsl.kernels.writer import InferencePass, NeedsTensor, Writer
from gpudsl.passes.liveness import variables_read

_MAX_VARIANTS = 32  # Programs kept for one function and its argument types, for different captures.


@dataclass(frozen=True)
class Argument:
    """The type of an argument's elements, and its rank if it may be passed whole."""

    type: ScalarType
    rank: int | None = None


class Translation(NamedTuple):
    """A scalar program, and how to call it. Arguments are numbered with tuples flattened.

    Attributes:
        tensor_args: The arguments passed whole, as its first tables. The rest are its parameters.
        captured: Its other tables, as indices into `Captures.objects`.
        narrowed: The arguments that are weak ints, each with a dtype that it must fit.
        reads: The guards under which it can be reused.
        narrow_accumulators: The name and dtype of each one to warn of, by its `file:line`.
    """

    program: s.Program
    result: Type
    tensor_args: tuple[int, ...]
    captured: tuple[int, ...]
    narrowed: tuple[tuple[int, DType], ...]
    reads: tuple[Read, ...]
    narrow_accumulators: dict[str, tuple[str, DType]]


_TRANSLATIONS: Cache[deque[Translation]] = Cache(1024)


def translate(
    f: object, arguments: tuple[Any, ...], float_dtype: DType
) -> tuple[Translation, list[Any]]:
    """Translates `f` for a tree of `Argument`. Also returns the arrays that `f` captures."""
    key = fingerprint(f, 0), arguments, float_dtype
    variants = _TRANSLATIONS.get(key, lambda: deque(maxlen=_MAX_VARIANTS))
    for translation in tuple(variants):
        if (captures := Captures(f)).replay(translation.reads):
            break
    else:
        try:
            translation = _translate(captures := Captures(f), arguments, float_dtype)
        except RecursionError:
            where = None
            if isinstance(f, FunctionType):
                where = f"{f.__code__.co_filename}:{f.__code__.co_firstlineno}"
            raise InvalidArgument(
                "the expressions, calls or captured tuples of this kernel nest too deeply: "
                "split a long expression into statements",
                where=where,
            ) from None
        variants.appendleft(translation)
    return translation, [captures.objects[position] for position in translation.captured]


def _translate(captures: Captures, arguments: tuple[Any, ...], float_dtype: DType) -> Translation:
    tensor_args: list[int] = []
    assumed: dict[Hashable, Type] = {}
    captured: list[int] = []
    while True:
        inference = InferencePass(float_dtype, assumed)
        w = Writer(inference, None)
        calls = ProgramBuilder(inference, captures, captured, len(tensor_args))
        values = _argument_values(w, arguments, tensor_args)
        variables = [getattr(leaf, "operand", None) for leaf in v.leaves(values)]
        try:
            calls.check_callable(w, Static(captures.objects[0]))
            result = calls.call(w, Static(captures.objects[0]), values, {})
        except NeedsTensor as wanted:
            pairs = enumerate(zip(v.leaves(arguments), variables, strict=True))
            more = [k for k, (x, y) in pairs if y and y == wanted.operand and x.rank is not None]
            if not more:
                raise wanted.error from None
            tensor_args, assumed, captured = tensor_args + more, {}, []
            continue
        except Unreachable:
            result = v.NONE  # If this is the last pass, a deferred error says why.
        if inference.converged:
            break
    non_scalars = [leaf for leaf in v.leaves(result) if not isinstance(leaf, Scalar)]
    if not inference.deferred_errors and (non_scalars or not v.scalars(result)):
        blamed = next((instance.writer for instance in calls.instances.values()), w)
        what = f"the result is {v.describe(non_scalars[0] if non_scalars else result)}"
        raise blamed.error(what, "return a number, or a tuple of numbers")
    result = v.map_leaves(lambda x: _as_result(w, x), result)
    w.code.append(s.Return(tuple(map(w.operand, v.scalars(result)))))
    if inference.deferred_errors:
        raise inference.deferred_errors[0]
    narrowed = [(k, to) for k, y in enumerate(variables) for x, to in w.narrowed if y and x == y]
    parameters = [x for x in variables if x is not None]
    program = _program(w, calls, parameters, v.dtypes_in(v.type_of(result)))
    return Translation(
        program,
        v.type_of(result),
        tuple(tensor_args),
        tuple(captured),
        tuple(narrowed),
        tuple(captures.reads),
        inference.narrow_accumulators,
    )


def _as_result(w: Writer, x: Any) -> Any:
    """A weak float leaves a kernel as the dtype that `float` means."""
    if not (isinstance(x, Scalar) and x.type.weak and is_float(x.dtype)):
        return x
    dtype = w.inference.float_dtype
    return Scalar(ScalarType(dtype, weak=True), w.cast(x, dtype))


def _argument_values(w: Writer, arguments: tuple[Any, ...], tensor_args: list[int]) -> Any:
    positions = itertools.count()

    def value(x: Argument) -> Any:
        if (k := next(positions)) in tensor_args:
            return TensorArg(s.Table(tensor_args.index(k)), x.type.dtype, x.rank or 0)
        return w.fresh(x.type)

    return v.map_leaves(value, arguments)


def _program(
    w: Writer, calls: ProgramBuilder, parameters: list[Any], results: tuple[DType, ...]
) -> s.Program:
    """Assembles the program. An entry function converts the arguments, if any need it."""
    body = simplify.finalise(w.code, 0)
    # A parameter that is only cast takes the cast's dtype, so that a Python float is rounded once.
    uses = Counter(x for statement in s.walk(body) for x in variables_read(statement))
    for statement in body:
        match statement:
            case s.Let(target, "cast", (s.Variable() as x,)) if x in parameters and uses[x] == 1:
                parameters[parameters.index(x)] = target
                body = tuple(other for other in body if other is not statement)
    first = int(body == (s.TailCall(1, tuple(parameters)),))
    name = getattr(calls.captures.objects[0], "__name__", "kernel")
    functions = [s.Function(name, tuple(parameters), results, body)][first:]
    instances = list(calls.instances.values())
    functions += [
        s.Function(
            instance.writer.function.__name__,
            tuple(instance.variables),
            v.dtypes_in(instance.result),
            simplify.finalise(instance.writer.code, first),
        )
        for instance in instances
    ]
    program = s.Program(tuple(functions))
    stacked = {k for call in program.recursions for k in program.cycles[call.function]}
    for instance in instances:
        writer, given = instance.writer, v.leaves(tuple(instance.parameters.values()))
        has_array = writer.first_array or any(isinstance(leaf, LocalArray) for leaf in given)
        if has_array and instance.number - first in stacked:
            with writer.located_at(writer.first_array or writer.location):
                raise writer.error(
                    "a kernel that recurses by a call that is not a tail call has no lists",
                    "use a tuple, or turn the recursion into a loop",
                )
    return program
