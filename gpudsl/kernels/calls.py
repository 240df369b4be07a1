"""Puts the functions of a program together: one for each kernel and choice of argument types."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np

from gpudsl.base.dtypes import DType, is_float
from gpudsl.base.errors import GPUError
from gpudsl.base.location import is_own_module
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import advice, captures
from gpudsl.kernels.annotations import Declared, annotation
from gpudsl.kernels.arrays import int64
from gpudsl.kernels.captures import Captures
from gpudsl.kernels.conforming import conformed, declared_type
from gpudsl.kernels.flow import Unreachable
from gpudsl.kernels.library import Text, rule_for
from gpudsl.kernels.marks import Prototype, is_kernel, prototype_of
from gpudsl.kernels.statements import Statements
from gpudsl.kernels.values import (
    Array,
    Conflict,
    Number,
    Scalar,
    Static,
    Type,
    Value,
    Whole,
    described,
    leaves,
    scalars,
    type_of,
)
from gpudsl.kernels.writer import Attempt, NotWhole, Writer
from gpudsl.tensor.host import host_array
from gpudsl.tensor.tensor import Tensor

_MOST_FORMS = 16  # Of one function, each called from within the one before with other types.


@dataclass
class Instance:
    """A function for one choice of argument types."""

    number: int
    writer: Statements
    parameters: dict[str, Value]
    result: Type | None
    is_open: bool = True
    is_recursive: bool = False
    variables: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        self.variables = [x.operand for x in scalars(tuple(self.parameters.values()))]


class Calls:
    """The functions that one attempt reaches. They are numbered from 1.

    Attributes:
        tables: The captured tensors, by their positions among the captures. `first` come before.
    """

    def __init__(self, attempt: Attempt, found: Captures, tables: list[int], first: int) -> None:
        self.attempt, self.captures, self.tables, self.first = attempt, found, tables, first
        self.instances: dict[Hashable, Instance] = {}

    def captured(self, w: Writer, found: Any) -> Value:
        """The value for an object that has been read."""
        if isinstance(found, int | float) and not isinstance(found, np.generic):
            return w.constant(found)
        if isinstance(found, tuple | list):
            reads = (self.captures.read(captures.item, found, k) for k in range(len(found)))
            items = tuple(self.captured(w, each) for each in reads)
            named: Value = getattr(found, "_make", tuple)(items)  # Fields keep their names.
            return named
        if isinstance(found, str) or not isinstance(found, Tensor | np.ndarray | np.generic):
            return Static(found)
        try:
            like = found if isinstance(found, Tensor) else host_array(found, copy=False)
        except GPUError as error:
            raise w.refusal(error.message, "capture numbers, or arrays of them") from None
        if captures.is_constant(found):
            return Scalar(Number(like.dtype), s.Literal(np.asarray(like).tobytes(), like.dtype))
        if (position := self.captures.position(found)) not in self.tables:
            self.tables.append(position)
        table = s.Table(self.first + self.tables.index(position))
        if like.ndim:
            return Whole(table, like.dtype, like.ndim)
        x = w.fresh(w.weak_float if is_weak_float(found) else Number(like.dtype))
        w.prologue.append(s.Load(x.operand, table, int64(0)))
        return x  # type: ignore[no-any-return]

    def check_callable(self, w: Writer, callee: Value) -> None:
        """Refuses what a kernel cannot call. What a combinator is given needs no decorator."""
        if not isinstance(callee, Static):
            raise w.refusal(f"{described(callee)} cannot be called", "is an operator missing?")
        function = callee.value
        is_given = function is self.captures.found[0] and isinstance(function, FunctionType)
        is_given = is_given and not is_own_module(function.__module__ or "")
        if not (rule_for(callee) or is_kernel(function) or prototype_of(function) or is_given):
            raise w.refusal(*advice.for_call(function))

    def call(
        self, w: Writer, callee: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """Writes a call of what has been checked."""
        assert isinstance(callee, Static)
        function = callee.value
        if rule := rule_for(callee):
            _bound(w, function, inspect.signature(rule), [w, *args], kwargs)
            return rule(w, *args, **kwargs)
        signature = inspect.signature(function, follow_wrapped=False)
        if prototype := prototype_of(function):
            return _extern(w, prototype, _bound(w, function, prototype.signature, args, kwargs))
        given = _bound(w, function, signature, args, kwargs).arguments
        arguments, undeclared = {}, set()
        for name, parameter in signature.parameters.items():
            declared = self.captures.read(annotation, function, name)
            if parameter.kind is parameter.VAR_KEYWORD:
                raise w.refusal(f"{function.__name__} takes `**{name}`", "name each parameter")
            if parameter.kind is parameter.VAR_POSITIONAL:
                value, declared = given.get(name, ()), Declared("repeated", items=(declared,))
            elif name in given:
                value = given[name]
            else:
                value = self.captured(w, self.captures.read(captures.default, function, name))
            arguments[name] = conformed(w, value, declared, f"`{name}` of {function.__name__}")
            undeclared |= {name} if declared.kind != "number" else set()
        return self._invoke(w, function, arguments, undeclared)

    def _invoke(
        self, w: Writer, function: FunctionType, arguments: dict[str, Value], undeclared: set[str]
    ) -> Value:
        values = tuple(arguments.values())
        key = Static(function), type_of(values)
        if key not in self.instances:
            self._check_new(w, function, values)
            writer = Statements(self.attempt, self, function, key)
            parameters = dict(zip(arguments, writer.fresh(key[1]), strict=True))
            result = self.attempt.guesses.get(key, declared_type(writer, writer.result))
            self.instances[key] = Instance(len(self.instances) + 1, writer, parameters, result)
            try:
                self._write(key, self.instances[key])
            except NotWhole as wanted:
                for name in undeclared:
                    for inner, outer in zip(
                        *map(scalars, (parameters[name], arguments[name])), strict=True
                    ):
                        if inner.operand == wanted.operand:
                            raise NotWhole(outer, wanted.error) from None
                raise wanted.error from None
        instance, xs = self.instances[key], scalars(values)
        instance.is_recursive |= instance.is_open
        for variable, x in zip(instance.variables, xs, strict=True):
            w.narrowed |= {(x.operand, to) for v, to in instance.writer.narrowed if v == variable}
        if instance.result is None:
            raise Unreachable  # For now: the next attempt knows what the other paths return.
        found = w.fresh(instance.result)
        targets: Any = tuple(each.operand for each in scalars(found))
        reason = w.reason(f"recursion in {function.__name__} is over {s.MAX_DEPTH} calls deep")
        w.code.append(s.Invoke(targets, instance.number, tuple(map(w.operand, xs)), reason))
        return found  # type: ignore[no-any-return]

    def _check_new(self, w: Writer, function: FunctionType, values: Value) -> None:
        for each in leaves(values):
            if isinstance(each, Array) and each.owner is function:
                raise w.refusal(
                    f"a list that {function.__name__} made is passed back to it",
                    "make the list in a kernel that does not recurse, or pass a tuple",
                )
            if isinstance(each, Static) and isinstance(each.value, Text):
                raise w.refusal("an f-string is only for `gd.debug_print`", "pass the numbers")
        forms = sum(x.is_open and x.writer.function is function for x in self.instances.values())
        if forms >= _MOST_FORMS:
            raise w.refusal(
                f"the types of the arguments of {function.__name__} change with every call",
                "annotate its parameters, and keep each tuple at one length",
            )

    def _write(self, key: Hashable, instance: Instance) -> None:
        writer = instance.writer
        kind = writer.write(instance.parameters)
        if kind is not None and instance.is_recursive and kind != instance.result:
            if instance.result is not None:
                self.attempt.guesses[key] = instance.result
            kind = self.attempt.widen(key, kind)
        if isinstance(kind, Conflict):
            raise writer.refusal(f"the result is {kind.what}", kind.advice)
        if any(isinstance(x, Static) and isinstance(x.value, Text) for x in leaves(kind)):
            raise writer.refusal("an f-string is only for `gd.debug_print`", "return the numbers")
        instance.is_open, instance.result = False, kind
        if kind is None:
            way = "give it a path that ends in `return value`, or annotate its result"
            self.attempt.doubts.append(writer.refusal("no path returns a value", way))
        else:
            writer.finish(kind)


def is_weak_float(x: object) -> bool:
    """Whether `x` is a tensor that stands for a Python float. A loop's counter is just an `int`."""
    return isinstance(x, Tensor) and x._weak and is_float(x.dtype)


def result_dtypes(kind: Type | None) -> tuple[DType, ...]:
    """Those of the numbers in a type."""
    return tuple(each.dtype for each in leaves(kind) if isinstance(each, Number))


def _bound(
    w: Writer,
    function: Callable[..., Any],
    signature: inspect.Signature,
    args: Sequence[object],
    kwargs: dict[str, Value],
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise w.refusal(f"{function.__name__}: {error}", "mend the arguments") from None


def _extern(w: Writer, prototype: Prototype, bound: inspect.BoundArguments) -> Scalar:
    operands = []
    for (name, each), dtype in zip(
        bound.signature.parameters.items(), prototype.parameters, strict=True
    ):
        value = bound.arguments.get(name)
        if value is None:
            default = each.default.item() if isinstance(each.default, np.generic) else each.default
            value = w.constant(default) if isinstance(default, int | float) else Static(default)
        what = f"`{name}` of {prototype.foreign.symbol}"
        operands.append(
            w.operand(w.number(conformed(w, value, Declared("number", str(dtype), dtype), what)))
        )
    target = w.variable(prototype.result)
    w.code.append(s.Extern(target, prototype.foreign, tuple(operands)))
    return Scalar(Number(prototype.result), target)
