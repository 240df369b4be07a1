"""Writes the statements of one function, and converts numbers between types."""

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
from gpudsl.kernels.source import Source
from gpudsl.kernels.values import (
    INTEGERS,
    TRUTH,
    Number,
    Scalar,
    Type,
    Value,
    Whole,
    described,
    joined,
    mapped,
)

# Statements, in which each body is a draft too. A draft within a draft is a gap to be filled later.
Draft: TypeAlias = Any

_RANGES = {each: range(np.iinfo(each).min, np.iinfo(each).max + 1) for each in INTEGERS}


class NotWhole(Exception):
    """A number is used as a tensor. If it is an argument, that should have been passed whole."""

    def __init__(self, value: Value, error: InvalidArgument) -> None:
        self.operand = value.operand if isinstance(value, Scalar) else None
        self.error = error


class Attempt:
    """One try at a whole program. Types that depend on later code are guessed, and widened.

    Attributes:
        real: What `float` means.
        guesses: Kept from each try to the next.
        is_settled: Whether every guess has held so far.
        doubts: Errors that wider types may yet mend.
        locals: The storage of each array, by its site.
    """

    def __init__(self, real: DType, guesses: dict[Hashable, Type]) -> None:
        self.real, self.guesses = real, guesses
        self.is_settled = True
        self.doubts: list[InvalidArgument] = []
        self.locals: dict[Hashable, s.Local] = {}

    def widen(self, key: Hashable, found: Type) -> Type:
        """Makes a guess cover `found` too."""
        old = self.guesses.get(key)
        new = self.guesses[key] = found if old is None else joined(old, found)
        self.is_settled &= new == old
        return new


class Writer:
    """A variable is set in one place, or else only on the ways into one meeting of paths.

    Attributes:
        at: What errors point at.
        prologue: What runs first, whichever path needs it.
        narrowed: The weak ints that have been given an integer type without a cast.
        ranges: For a counter that is never negative, what it stays below.
    """

    def __init__(self, attempt: Attempt, source: Source | None) -> None:
        self.attempt, self.source = attempt, source
        self.at: ast.expr | ast.stmt | None = source.tree if source else None
        self.weak_float = Number(attempt.real, weak=True)
        self.prologue: Draft = []
        self.code: Draft = [self.prologue]
        self.definitions: dict[object, s.Let] = {}
        self.narrowed: set[tuple[object, DType]] = set()
        self.ranges: dict[object, s.Operand] = {}
        self.next_number = itertools.count().__next__
        self._computed: dict[Hashable, s.Variable] = {}
        self._lengths: dict[tuple[Whole, int], s.Variable] = {}

    def refusal(self, what: str, advice: str) -> InvalidArgument:
        """The error for what is being translated."""
        if self.source is None or self.at is None:
            return InvalidArgument(f"{what}: {advice}")
        return self.source.refusal(self.at, what, advice)

    def reason(self, message: str = "", bounds: Any = None) -> s.Reason:
        """A failure at run time, of what is being translated."""
        where = self.source.where(self.at) if self.source and self.at else ""
        return s.Reason(where, message, bounds)

    @contextmanager
    def blaming(self, node: ast.expr | ast.stmt | None) -> Iterator[None]:
        """Errors point at `node` meanwhile."""
        outer, self.at = self.at, node
        try:
            yield
        finally:
            self.at = outer

    @contextmanager
    def writing(self, code: Draft) -> Iterator[None]:
        """Statements go to `code` meanwhile."""
        outer, self.code, known = self.code, code, len(self._computed)
        try:
            yield
        finally:
            self.code = outer
            while len(self._computed) > known:  # Not every path goes through `code`.
                self._computed.popitem()

    def variable(self, dtype: DType) -> s.Variable:
        """A new one."""
        return s.Variable(self.next_number(), dtype)

    def fresh(self, kind: Type) -> Any:
        """A value of a type, in new variables."""
        return mapped(
            lambda x: Scalar(x, self.variable(x.dtype)) if isinstance(x, Number) else x, kind
        )

    def let(self, name: str, dtype: DType, *operands: s.Operand) -> s.Variable:
        """The result of an operation, which is not repeated if every path here has done it."""
        if (key := (name, dtype, operands)) not in self._computed:
            target = self._computed[key] = self.variable(dtype)
            self.definitions[target] = s.Let(target, name, operands)
            self.code.append(self.definitions[target])
        return self._computed[key]

    def length(self, whole: Whole, axis: int) -> s.Variable:
        """The length of an axis."""
        if (whole, axis) not in self._lengths:
            target = self._lengths[whole, axis] = self.variable(I64)
            self.prologue.append(s.Length(target, whole.table, axis))
        return self._lengths[whole, axis]

    def constant(self, value: float) -> Scalar:
        """A Python number."""
        if isinstance(value, bool):
            return Scalar(TRUTH, value)
        if isinstance(value, float):
            return Scalar(self.weak_float, float(value))
        holders = frozenset(each for each, held in _RANGES.items() if int(value) in held)
        return Scalar(Number(I64, True, holders), int(value))

    def number(self, value: Value) -> Scalar:
        """`value`, which must be a number."""
        if isinstance(value, Scalar):
            return value
        advice = "a kernel computes with one number at a time"
        if isinstance(value, Whole):
            advice = "index it, as in `t[i]`; to map over a tensor as well, pass it twice"
        raise self.refusal(f"a number is needed here, not {described(value)}", advice)

    def operand(self, x: Scalar, dtype: DType | None = None) -> s.Operand:
        """`x` in the type that it meets, or else in its own."""
        dtype = x.dtype if dtype is None else dtype
        if x.type.weak and is_integer(dtype):
            self.narrowed.add((x.operand, dtype))
        return self.cast(x, dtype)

    def cast(self, x: Scalar, dtype: DType) -> s.Operand:
        """`x` converted."""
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
                self.attempt.doubts.append(self.refusal(what, "cast to a type that holds it"))
                array = np.zeros((), dtype)
        return s.Literal(casting.cast(array, dtype).tobytes(), dtype)
