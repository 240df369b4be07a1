"""The few operations that graphs are made of. An interpreter has one rule for each."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

import numpy as np

from gpudsl.base.dtypes import DType
from gpudsl.graph.scalar_ir import Program

if TYPE_CHECKING:  # Graphs and the primitives that have bodies contain each other.
    from gpudsl.graph.graph import Graph, TensorType

Monoid: TypeAlias = Literal["sum", "prod", "min", "max", "argmin", "argmax"]
Combine: TypeAlias = Literal["set", "sum", "prod", "min", "max"]
Attribute: TypeAlias = bool | int | str | tuple[int, ...] | None
Attributes: TypeAlias = tuple[tuple[str, Attribute], ...]
OPERATION_OF = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True, slots=True)
class Input:
    """The graph's `index`th buffer. If `packed`, its one use is a cast to the tensor's dtype."""

    index: int
    packed: bool = field(default=False, repr=False)


@dataclass(frozen=True, slots=True)
class Parameter:
    """The graph's `index`th scalar. A new value needs no new code."""

    index: int


@dataclass(frozen=True, slots=True)
class Constant:
    """A scalar, kept as bits so that 0.0 differs from -0.0 and a NaN equals itself."""

    bits: bytes

    def value(self, dtype: DType) -> np.generic:
        """The scalar that the bits spell in `dtype`."""
        return np.frombuffer(self.bits, dtype)[0]  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Iota:
    """0, 1, 2 and so on: one axis of int64."""


@dataclass(frozen=True, slots=True)
class Map:
    """A scalar operation on each element. An operand has the result's shape, or rank 0."""

    name: str


@dataclass(frozen=True, slots=True)
class Reshape:
    """The same elements in row-major order."""


@dataclass(frozen=True, slots=True)
class Broadcast:
    """Repeats axes of length 1. The rank does not change."""


@dataclass(frozen=True, slots=True)
class Transpose:
    """Axis `k` of the result is axis `axes[k]` of the operand."""

    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slice:
    """Position `i` on axis `k` of the result is `starts[k] + i * steps[k]` of the operand."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Window:
    """Position `i` on `axis`, with `j` on a new last axis, is position `i + j` of the operand."""

    axis: int


@dataclass(frozen=True, slots=True)
class Assemble:
    """Operand `k` is the slice `places[k]` of the result, unless a later one overwrites it.

    The operands cover the result, and none is empty.
    """

    places: tuple[Slice, ...]


@dataclass(frozen=True, slots=True)
class CheckIndex:
    """Integers as int64 positions on an axis of `length`. If it `wraps`, -1 is the last.

    One that is out of range fails the whole graph. `axis` is only for the message.
    """

    axis: int
    length: int
    wraps: bool = True

    @property
    def least(self) -> int:
        """The lowest index that is in range."""
        return -self.length if self.wraps else 0


@dataclass(frozen=True, slots=True)
class Gather:
    """The first operand with `axis` replaced by the axes of the second, which has int64 positions.

    A position that is out of range stands for the nearer end.
    """

    axis: int


@dataclass(frozen=True, slots=True)
class Scatter:
    """A matrix, in which row `positions[k]` is combined with `updates[k]` for each `k` in turn.

    Those are the three operands. A position that is out of range changes nothing. `ascending`
    promises that no position is below the one before it.
    """

    combine: Combine
    ascending: bool = False


@dataclass(frozen=True, slots=True)
class Sort:
    """The int64 positions that sort the last axis. Ties keep their order, and NaN comes last."""


@dataclass(frozen=True, slots=True)
class Scan:
    """An inclusive prefix scan along `axis`. `monoid` is not `argmin` or `argmax`."""

    monoid: Monoid
    axis: int


@dataclass(frozen=True, slots=True)
class Reduce:
    """Reduces `axes` (ascending) down to length 1. `argmin` and `argmax` take exactly one."""

    monoid: Monoid
    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """Means `body` applied to the operands. An interpreter that knows `name` may do better.

    The names that mean something are the [composites](architecture.md#composites). `attributes` are
    the static arguments that `body` was made from, as pairs sorted by name. If `body` has several
    outputs, only `Result` takes them, and this step's own shape and dtype mean nothing.
    """

    name: str
    body: Graph
    attributes: Attributes = ()


@dataclass(frozen=True, slots=True)
class Loop:
    """While the first operand, a lone bool, is true, the outputs of `body` replace the first ones.

    The operands are the inputs of `body`. `trips` is how many times it runs, if that is known.
    Only `Result` takes the values of a loop or a branch, whose own shape and dtype mean nothing.
    """

    body: Graph
    trips: int | None = None

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs inside."""
        return (self.body,)


@dataclass(frozen=True, slots=True)
class Branch:
    """Runs `bodies[0]` if the first operand, a lone bool, is true, and else `bodies[1]`.

    The operands, that one included, are the inputs of both.
    """

    bodies: tuple[Graph, ...]


@dataclass(frozen=True, slots=True)
class Run:
    """Runs a scalar program for each element. Its dtype means nothing: `Result` takes its values.

    The operands are the program's arguments, each with this step's shape or rank 0, and then its
    tables: the tensors that it indexes. If elements fail, the graph fails as the first does.

    Only passes make one that is `guarded`: a lone bool comes first, and false gives zeros.
    """

    program: Program
    guarded: bool = field(default=False, repr=False)


@dataclass(frozen=True, slots=True)
class Result:
    """The `index`th value of a `Loop`, a `Branch`, a `Run`, or a `Call` that has several."""

    index: int


# These two have no `ABCMeta`, whose `isinstance` would take a twentieth of the time to plan.
class LoweredOp:
    """The base of the operations that exist only between passes. No interpreter is given one."""

    __slots__ = ()

    @abstractmethod
    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        """For the validator. Raises `InvalidArgument` if the operands do not fit."""


class TraceOp:
    """The base of the operations that exist only until `freeze`, which puts a body in their place.

    They tell `grad` and `vmap` what a decomposition would hide. No pass or interpreter sees one.
    """

    __slots__ = ()

    # Whether a graph that has one keeps all of its steps in the order in which they were built.
    keeps_order: ClassVar[bool] = False

    @abstractmethod
    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        """What it means for operands of these types."""


@dataclass(frozen=True)
class Region(TraceOp):
    """A user's function, whose `body` has source lines of its own. `Result` takes its values."""

    body: Graph

    def decomposition(self, operands: tuple[TensorType, ...]) -> Graph:
        return self.body


View: TypeAlias = Reshape | Broadcast | Transpose | Slice | Window
Control: TypeAlias = Loop | Branch
Primitive: TypeAlias = (
    Input | Parameter | Constant | Iota | Map | View | Assemble | CheckIndex | Gather | Scatter
) | (Sort | Scan | Reduce | Call | Control | Run | Result)
