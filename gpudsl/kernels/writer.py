"""The IR builder: appends the statements of one scalar function, with casts and constants."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from gpudsl.base import casting
from gpudsl.base.dtypes import F64, I64, DType, is_integer
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import scalar_ir as s
from gpudsl.kernels import values as v
from gpudsl.kernels.source import Source
from gpudsl.kernels.values import Scalar, ScalarType, TensorArg, Type, Value

# A mutable list of statements, whose own bodies are mutable too. A list nested directly in the list
# is a placeholder that is filled in later, such as for the copies on an edge into a merge.
PendingBody: TypeAlias = Any

_RANGES = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in v.INTEGERS}


class NeedsTensor(Exception):
    """Raised when a scalar is used as a tensor.

    If it is an argument of the combinator, translation restarts with that tensor passed whole.
    Otherwise `error` is reported.
    """

    def __init__(self, value: Value, error: InvalidArgument) -> None:
        self.operand = value.operand if isinstance(value, Scalar) else None
        self.error = error


class InferencePass:
    """One pass of the fixed-point type inference, which translates the whole program.

    A type that depends on later code (of a loop variable, a list or a recursive call) is assumed,
    and widened when that code is reached.

    Attributes:
        float_dtype: The dtype that `float` means.
        assumed: The assumed types, carried from each pass to the next.
        converged: Whether no assumed type has had to widen in this pass.
        deferred_errors: Errors that wider types may remove. Only the last pass raises them.
        locals: The storage of each local array, by allocation site.
        narrow_accumulators: The name and dtype of each one to warn of, by its `file:line`.
    """

    def __init__(self, float_dtype: DType, assumed: dict[Hashable, Type]) -> None:
        self.float_dtype, self.assumed = float_dtype, assumed
        self.converged = True
        self.deferred_errors: list[InvalidArgument] = []
        self.locals: dict[Hashable, s.Local] = {}
        self.narrow_accumulators: dict[str, tuple[str, DType]] = {}

    def widen(self, key: Hashable, observed: Type) -> Type:
        """Joins `observed` into the type that is assumed for `key`, and returns the result."""
        old = self.assumed.get(key)
        new = self.assumed[key] = observed if old is None else v.join_types(old, observed)
        self.converged &= new == old
        return new


class Writer:
    """Builds one function in SSA form. A phi is a variable that each incoming edge sets.

    Attributes:
        location: The AST node that errors point at.
        integer_float: The type of a weak float that is computed from integers.
        prologue: Statements hoisted to the function's entry.
        definitions: The statement that defines each variable made by `let`.
        narrowed: The weak ints that were implicitly converted, each with its integer dtype.
        upper_bounds: The exclusive upper bound of each loop counter known to be non-negative.
    """

    def __init__(self, inference: InferencePass, source: Source | None) -> None:
        self.inference, self.source = inference, source
        self.location: ast.expr | ast.stmt | None = source.tree if source else None
        self.weak_float = v.weak_float(inference.float_dtype)
        self.integer_float = v.weak_float(inference.float_dtype, from_integer=True)
        self.prologue: PendingBody = []
        self.code: PendingBody = [self.prologue]
        self.definitions: dict[object, s.Let] = {}
        self.narrowed: set[tuple[object, DType]] = set()
        self.upper_bounds: dict[object, s.Operand] = {}
        self.next_number = itertools.count().__next__
        self._computed: dict[Hashable, s.Variable] = {}
        self._lengths: dict[tuple[TensorArg, int], s.Variable] = {}

    def error(self, what: str, advice: str) -> InvalidArgument:
        """A translation error at the current location."""
        if self.source is None or self.location is None:
            return InvalidArgument(f"{what}: {advice}")
        return self.source.error(self.location, what, advice)

    def reason(self, message: str = "", bounds: Any = None) -> s.Reason:
        """The reason for a run-time failure at the current location."""
        where = self.source.where(self.location) if self.source and self.location else ""
        return s.Reason(where, message, bounds)

    @contextmanager
    def located_at(self, node: ast.expr | ast.stmt | None) -> Iterator[None]:
        """Makes `node` the current location, within the context."""
        outer, self.location = self.location, node
        try:
            yield
        finally:
            self.location = outer

    @contextmanager
    def inserting_into(self, code: PendingBody) -> Iterator[None]:
        """Makes `code` the insertion point, within the context."""
        outer, self.code, known = self.code, code, len(self._computed)
        try:
            yield
        finally:
            self.code = outer
            while len(self._computed) > known:  # `code` does not dominate what follows.
                self._computed.popitem()

    def variable(self, dtype: DType) -> s.Variable:
        """A new variable."""
        return s.Variable(self.next_number(), dtype)

    def fresh(self, type_: Type) -> Any:
        """A value of the given type, made of new variables."""
        return v.map_leaves(
            lambda x: Scalar(x, self.variable(x.dtype)) if isinstance(x, ScalarType) else x, type_
        )

    def let(self, name: str, dtype: DType, *operands: s.Operand) -> s.Variable:
        """Emits an operation, or reuses an identical one that dominates this point."""
        if (key := (name, dtype, operands)) not in self._computed:
            target = self._computed[key] = self.variable(dtype)
            self.definitions[target] = s.Let(target, name, operands)
            self.code.append(self.definitions[target])
        return self._computed[key]

    def length(self, tensor: TensorArg, axis: int) -> s.Variable:
        """The length of a tensor's axis, loaded once in the prologue."""
        if (tensor, axis) not in self._lengths:
            target = self._lengths[tensor, axis] = self.variable(I64)
            self.prologue.append(s.Length(target, tensor.table, axis))
        return self._lengths[tensor, axis]

    def constant(self, value: float) -> Scalar:
        """A Python number as a value: weakly typed, unless it is a bool."""
        if isinstance(value, bool):
            return Scalar(v.BOOLEAN, value)
        if isinstance(value, float):
            return Scalar(self.weak_float, float(value))
        fits_in = frozenset(dtype for dtype, values in _RANGES.items() if int(value) in values)
        return Scalar(ScalarType(I64, True, fits_in), int(value))

    def as_scalar(self, value: Value) -> Scalar:
        """`value`, which must be a scalar."""
        if isinstance(value, Scalar):
            return value
        advice = "a kernel computes with one number at a time"
        if isinstance(value, TensorArg):
            advice = "index it, as in `t[i]`; to map over a tensor as well, pass it twice"
        raise self.error(f"a number is needed here, not {v.describe(value)}", advice)

    def operand(self, x: Scalar, dtype: DType | None = None) -> s.Operand:
        """`x` as an IR operand, implicitly converted to `dtype` if that is given."""
        dtype = x.dtype if dtype is None else dtype
        if x.type.weak and is_integer(dtype):
            self.narrowed.add((x.operand, dtype))
        return self.cast(x, dtype)

    def cast(self, x: Scalar, dtype: DType) -> s.Operand:
        """`x` converted to `dtype`. A constant is folded."""
        if isinstance(x.operand, s.Variable):
            return x.operand if x.dtype == dtype else self.let("cast", dtype, x.operand)
        if isinstance(x.operand, s.Literal):
            array = np.array(x.operand.value)
        elif isinstance(x.operand, float):
            array = np.array(x.operand)
        else:
            try:
                array = np.array(x.operand, dtype if is_integer(dtype) else F64)
            except OverflowError:
                shown = x.operand if abs(x.operand) < 10**40 else "here"
                what = f"the integer {shown} does not fit {dtype}"
                error = self.error(what, "cast to a type that holds it")
                self.inference.deferred_errors.append(error)
                array = np.zeros((), dtype)
        return s.Literal(casting.cast(array, dtype).tobytes(), dtype)
