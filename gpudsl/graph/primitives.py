"""The few operations that graphs are made of. An interpreter has one rule for each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gpudsl.graph.dtypes import DType
    from gpudsl.graph.graph import Graph

Monoid: TypeAlias = Literal["sum", "min", "max", "argmin", "argmax"]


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
class Reduce:
    """Folds `axes` (ascending) down to length 1. `argmin` and `argmax` take exactly one."""

    monoid: Monoid
    axes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """Means `body` applied to the operands. An interpreter that knows `name` may do better."""

    name: str
    body: Graph


Primitive: TypeAlias = (
    Input | Parameter | Constant | Map | Reshape | Broadcast | Transpose | Slice | Reduce | Call
)
