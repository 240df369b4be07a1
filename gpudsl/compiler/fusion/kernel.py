"""The fused kernel: for each point of a grid, scalar expressions and where to write them.

A reduction is an expression that binds an axis. Nothing here says how loops map to hardware.
Buffers and scalars are numbered within the kernel, so equal kernels do equal work on any data.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.graph.dtypes import DType
from gpudsl.graph.primitives import Constant, Monoid
from gpudsl.graph.scalar_ops import SCALAR_OPS


@dataclass(frozen=True, slots=True)
class Scalar:
    """The kernel's `number`th scalar argument."""

    number: int


@dataclass(frozen=True, slots=True)
class Read:
    """An element of the kernel's `buffer`th buffer."""

    buffer: int
    offset: Affine


@dataclass(frozen=True, slots=True)
class Position:
    """The value of `offset`, as an int64."""

    offset: Affine


@dataclass(frozen=True, slots=True)
class Apply:
    """An operation from the table of scalar operations."""

    name: str


@dataclass(frozen=True, slots=True)
class Fold:
    """The operand reduced over the loops `axes`. Folds over the same axes share those loops."""

    monoid: Monoid
    axes: tuple[int, ...]
    claimed: bool = False  # By the matmul specialist.


@dataclass(frozen=True, slots=True)
class Combine:
    """The operands reduced in order: a fold that has been unrolled."""

    monoid: Monoid


@dataclass(frozen=True, slots=True)
class Table:
    """Scratch of `size` elements, holding the operand at `offset` for each point of `axes`."""

    axes: tuple[int, ...]
    offset: Affine
    size: int


@dataclass(frozen=True, slots=True)
class Lookup:
    """An element of the operand, which is a table."""

    offset: Affine


Expression: TypeAlias = (
    Scalar | Constant | Read | Position | Apply | Fold | Combine | Table | Lookup
)
ADDRESSED = (Read, Position, Table, Lookup)  # The expressions that have an `offset`.


class Value(NamedTuple):
    """One scalar expression. `operands` are the positions of earlier values."""

    op: Expression
    operands: tuple[int, ...]
    dtype: DType

    @property
    def cost(self) -> int:
        """Rough time, in additions, without that of the operands."""
        match self.op:
            case Apply(name):
                return SCALAR_OPS[name].cost
            case Combine():
                return len(self.operands)
            case Read() | Lookup() | Position():
                return 1
        return 0


class Write(NamedTuple):
    """Stores a value, at each point of the grid."""

    buffer: int
    offset: Affine
    value: int


class Kernel(NamedTuple):
    """`grid` lists the independent loops, from the outside in."""

    axes: tuple[Axis, ...]
    grid: tuple[int, ...]
    values: tuple[Value, ...]
    writes: tuple[Write, ...]

    def summary(self) -> str:
        """The grid and the operations, on one line."""
        names = []
        for op, _, _ in self.values:
            match op:
                case Apply(name) | Combine(name):
                    names.append(name)
                case Fold(monoid, axes):
                    names.append(f"{monoid}{[self.axes[axis].extent for axis in axes]}")
        grid = [self.axes[axis].extent for axis in self.grid]
        return f"{grid} {' '.join(dict.fromkeys(names)) or 'copy'}"


class Values:
    """A growing list of values, in which equal ones are stored once."""

    def __init__(self) -> None:
        self._positions: dict[Value, int] = {}

    def add(self, op: Expression, operands: tuple[int, ...], dtype: DType) -> int:
        """The position of this value."""
        return self._positions.setdefault(Value(op, operands, dtype), len(self._positions))

    def done(self) -> tuple[Value, ...]:
        """All of them, operands first."""
        return tuple(self._positions)
