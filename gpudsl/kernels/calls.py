"""Calls between kernels. Each function is specialised once for each set of argument types."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from gpudsl.base.dtypes import is_float
from gpudsl.base.errors import GPUError
from gpudsl.base.location import is_own_module
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import advice, captures
from gpudsl.kernels import values as v
from gpudsl.kernels.annotations import Declared, annotation
from gpudsl.kernels.arrays import int64
from gpudsl.kernels.captures import Captures
from gpudsl.kernels.coercion import coerce, declared_type
from gpudsl.kernels.control_flow import Unreachable
from gpudsl.kernels.decorators import Prototype, is_kernel, prototype_of
from gpudsl.kernels.intrinsics import Text, bind_arguments, rule_for
from gpudsl.kernels.statements import FunctionTranslator
from gpudsl.kernels.values import Conflict, LocalArray, Scalar, ScalarType, Static, Type, Value
from gpudsl.kernels.writer import InferencePass, NeedsTensor, Writer
from gpudsl.tensor.host import host_array
from gpudsl.tensor.tensor import Tensor

_MAX_NESTED_SPECIALISATIONS = 16  # Of one function. It stops polymorphic recursion.


@dataclass
class Specialisation:
    """A function specialised to its argument types. `in_progress` detects recursion."""

    number: int
    writer: FunctionTranslator
    parameters: dict[str, Value]
    result: Type | None
    in_progress: bool = True
    is_recursive: bool = False

    @property
    def variables(self) -> list[Any]:
        """The variables that hold the scalars of the parameters."""
        return [x.operand for x in v.scalars(tuple(self.parameters.values()))]


class ProgramBuilder:
    """The specialisations that one inference pass reaches, numbered from 1.

    Attributes:
        tables: The captured tensors, as indices into `captures.objects`.
        first: The table number of the first of them. Tensor arguments come before.
    """

    def __init__(
        self, inference: InferencePass, reads: Captures, tables: list[int], first: int
    ) -> None:
        self.inference, self.captures, self.tables, self.first = inference, reads, tables, first
        self.instances: dict[Hashable, Specialisation] = {}

    def captured(self, w: Writer, obj: Any) -> Value:
        """The value in the kernel of a captured Python object."""
        if isinstance(obj, int | float) and not isinstance(obj, np.generic):
            return w.constant(obj)
        if isinstance(obj, tuple | list):
            reads = (self.captures.read(operator.getitem, obj, k) for k in range(len(obj)))
            items = tuple(self.captured(w, item) for item in reads)
            named: Value = getattr(obj, "_make", tuple)(items)  # Fields keep their names.
            return named
        if isinstance(obj, str) or not isinstance(obj, Tensor | np.ndarray | np.generic):
            return Static(obj)
        try:
            array = obj if isinstance(obj, Tensor) else host_array(obj, copy=False)
        except GPUError as error:
            raise w.error(error.message, "capture numbers, or arrays of them") from None
        if captures.is_constant(obj):
            literal = s.Literal(np.asarray(array).tobytes(), array.dtype)
            return Scalar(ScalarType(array.dtype), literal)
        if (position := self.captures.position(obj)) not in self.tables:
            self.tables.append(position)
        table = s.Table(self.first + self.tables.index(position))
        if array.ndim:
            return v.TensorArg(table, array.dtype, array.ndim)
        x = w.fresh(w.weak_float if is_weak_float(obj) else ScalarType(array.dtype))
        w.prologue.append(s.Load(x.operand, table, int64(0)))
        return x  # type: ignore[no-any-return]

    def check_callable(self, w: Writer, callee: Value) -> None:
        """Refuses what a kernel cannot call. A combinator's own function needs no `@kernel`."""
        if not isinstance(callee, Static):
            raise w.error(f"{v.describe(callee)} cannot be called", "is an operator missing?")
        function = callee.value
        is_given = function is self.captures.objects[0] and isinstance(function, FunctionType)
        is_given = is_given and not is_own_module(function.__module__ or "")
        if not (rule_for(callee) or is_kernel(function) or prototype_of(function) or is_given):
            raise w.error(*advice.for_call(function))

    def call(
        self, w: Writer, callee: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """Emits a call of a callee that has passed `check_callable`."""
        assert isinstance(callee, Static)
        function = callee.value
        if rule := rule_for(callee):
            bind_arguments(w, function, inspect.signature(rule), [w, *args], kwargs)
            return rule(w, *args, **kwargs)
        if prototype := prototype_of(function):
            bound = bind_arguments(w, function, prototype.signature, args, kwargs)
            return _extern(w, prototype, bound.arguments)
        signature = inspect.signature(function, follow_wrapped=False)
        given = bind_arguments(w, function, signature, args, kwargs).arguments
        arguments, undeclared = {}, set()
        for name, parameter in signature.parameters.items():
            declared = self.captures.read(annotation, function, name)
            if parameter.kind is parameter.VAR_KEYWORD:
                raise w.error(f"{function.__name__} takes `**{name}`", "name each parameter")
            if parameter.kind is parameter.VAR_POSITIONAL:
                value, declared = given.get(name, ()), Declared("repeated", items=(declared,))
            elif name in given:
                value = given[name]
            else:
                value = self.captured(w, self.captures.read(captures.default, function, name))
            arguments[name] = coerce(w, value, declared, f"`{name}` of {function.__name__}")
            undeclared |= {name} if declared.kind != "number" else set()
        return self._invoke(w, function, arguments, undeclared)

    def _invoke(
        self, w: Writer, function: FunctionType, arguments: dict[str, Value], undeclared: set[str]
    ) -> Value:
        values = tuple(arguments.values())
        key = Static(function), v.type_of(values)
        if key not in self.instances:
            self._check_new(w, function, values)
            writer = FunctionTranslator(self, function, key)
            parameters = dict(zip(arguments, writer.fresh(key[1]), strict=True))
            result = self.inference.assumed.get(key, declared_type(writer, writer.result))
            number = len(self.instances) + 1
            self.instances[key] = Specialisation(number, writer, parameters, result)
            try:
                self._write(key, self.instances[key])
            except NeedsTensor as wanted:
                for name in undeclared:
                    inside, outside = v.scalars(parameters[name]), v.scalars(arguments[name])
                    for inner, outer in zip(inside, outside, strict=True):
                        if inner.operand == wanted.operand:
                            raise NeedsTensor(outer, wanted.error) from None
                raise wanted.error from None
        instance, xs = self.instances[key], v.scalars(values)
        instance.is_recursive |= instance.in_progress
        for variable, x in zip(instance.variables, xs, strict=True):
            w.narrowed |= {(x.operand, to) for y, to in instance.writer.narrowed if y == variable}
        if instance.result is None:
            raise Unreachable  # The next inference pass will know the result type.
        returned = w.fresh(instance.result)
        targets: Any = tuple(x.operand for x in v.scalars(returned))
        reason = w.reason(f"recursion in {function.__name__} is over {s.MAX_DEPTH} calls deep")
        w.code.append(s.Invoke(targets, instance.number, tuple(map(w.operand, xs)), reason))
        return returned  # type: ignore[no-any-return]

    def _check_new(self, w: Writer, function: FunctionType, values: Value) -> None:
        for leaf in v.leaves(values):
            if isinstance(leaf, LocalArray) and leaf.owner is function:
                raise w.error(
                    f"a list that {function.__name__} made is passed back to it",
                    "make the list in a kernel that does not recurse, or pass a tuple",
                )
            if isinstance(leaf, Static) and isinstance(leaf.value, Text):
                raise w.error("an f-string is only for `gd.debug_print`", "pass the numbers")
        depth = sum(
            x.in_progress and x.writer.function is function for x in self.instances.values()
        )
        if depth >= _MAX_NESTED_SPECIALISATIONS:
            raise w.error(
                f"the types of the arguments of {function.__name__} change with every call",
                "annotate its parameters, and keep each tuple at one length",
            )

    def _write(self, key: Hashable, instance: Specialisation) -> None:
        writer = instance.writer
        type_ = writer.write(instance.parameters)
        if type_ is not None and instance.is_recursive and type_ != instance.result:
            if instance.result is not None:
                self.inference.assumed[key] = instance.result
            type_ = self.inference.widen(key, type_)
        if isinstance(type_, Conflict):
            raise writer.error(f"the result is {type_.what}", type_.advice)
        if any(isinstance(x, Static) and isinstance(x.value, Text) for x in v.leaves(type_)):
            raise writer.error("an f-string is only for `gd.debug_print`", "return the numbers")
        instance.in_progress, instance.result = False, type_
        if type_ is None:
            way = "give it a path that ends in `return value`, or annotate its result"
            self.inference.deferred_errors.append(writer.error("no path returns a value", way))
        else:
            writer.finish(type_)


def is_weak_float(x: object) -> bool:
    """Whether `x` is a tensor that stands for a Python float."""
    return isinstance(x, Tensor) and x._weak and is_float(x.dtype)


def _extern(w: Writer, prototype: Prototype, given: dict[str, Value]) -> Scalar:
    operands = []
    parameters = prototype.signature.parameters.items()
    for (name, parameter), dtype in zip(parameters, prototype.parameters, strict=True):
        if (value := given.get(name)) is None:
            default = parameter.default
            default = default.item() if isinstance(default, np.generic) else default
            value = w.constant(default) if isinstance(default, int | float) else Static(default)
        what = f"`{name}` of {prototype.foreign.symbol}"
        value = coerce(w, value, Declared("number", str(dtype), dtype), what)
        operands.append(w.operand(w.as_scalar(value)))
    target = w.variable(prototype.result)
    w.code.append(s.Extern(target, prototype.foreign, tuple(operands)))
    return Scalar(ScalarType(prototype.result), target)
