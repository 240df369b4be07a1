"""The lowered operations, which replace `Call`, `Reduce`, `Run`, `Scan` and `Sort` for fusion."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpudsl.base.dtypes import I64
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.graph.graph import TensorType
from gpudsl.graph.primitives import Attributes, Combine, LoweredOp, Monoid
from gpudsl.passes.divergence import Divergence, divergence_of
from gpudsl.passes.kernel_inlining import FlatProgram


@dataclass(frozen=True, slots=True)
class Reduction(LoweredOp):
    """A reduction whose `axes` are in loop order. None of them has length 1.

    With `chunk` it is the first stage of a split reduction: each run of that many positions of
    `axes[0]` is reduced apart, and the result has a new first axis over the runs.
    """

    monoid: Monoid
    axes: tuple[int, ...]
    chunk: int | None = None

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((source, dtype),) = operands
        require(all(source[axis] > 1 for axis in self.axes), "an axis is too short")
        chunks = [ceil_div(source[self.axes[0]], self.chunk)] if self.chunk else []
        kept = (1 if axis in self.axes else size for axis, size in enumerate(source))
        return (*chunks, *kept), I64 if self.monoid.startswith("arg") else dtype


@dataclass(frozen=True, slots=True)
class Contraction(LoweredOp):
    """`result[..., i, j]` from `left[..., i, :]` and `right[..., :, j]`, by a specialist's emitter.

    Fusion treats it as the sum of their products. It builds a kernel around it that has no other
    loop, and whose last two grid axes are `i` and `j`. The work that makes its operands fuses as a
    prologue, and that on its result as an epilogue.

    Attributes:
        label: What `explain` calls it. This and `attributes` tell the emitter what it really is.
        chunk: For split-K, as in `Reduction`.
        isolated: Whether it takes no prologue or epilogue, as a vendor's library does not.
        chain: For back-to-back fusion. A `consumer` computes each element of `left` just once,
            and one `producer` may run inside it to make them.
    """

    label: str = "sum"
    attributes: Attributes = ()
    chunk: int | None = None
    isolated: bool = False
    chain: Literal["producer", "consumer"] | None = None

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((*batch, rows, inner), dtype), (right, right_dtype) = operands
        require((*batch, inner, dtype) == (*right[:-1], right_dtype), "its operands do not fit")
        chunks = [ceil_div(inner, self.chunk)] if self.chunk else []
        return (*chunks, *batch, rows, right[-1]), dtype


@dataclass(frozen=True, slots=True)
class ProgramResult(LoweredOp):
    """The `number`th result of an inlined scalar program, whose operands are those of its `Run`.

    With `together`, one kernel stores all of its results, since it is too costly to run twice.
    """

    flat: FlatProgram = field(repr=False)
    number: int
    together: bool
    shape: tuple[int, ...] = field(repr=False)

    @property
    def divergence(self) -> Divergence:
        """The analysis of the program."""
        return divergence_of(self.flat)

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        parameters = [parameter.dtype for parameter in self.flat.parameters]
        require([x[1] for x in operands[: len(parameters)]] == parameters, "its arguments differ")
        return self.shape, self.flat.results[self.number].dtype


@dataclass(frozen=True, slots=True)
class ChunkedScan(LoweredOp):
    """Scans each `chunk` of each row of a matrix serially, from its element of a second matrix."""

    monoid: Monoid
    chunk: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((rows, length), dtype), starts = operands
        require(starts == ((rows, ceil_div(length, self.chunk)), dtype), "its starts do not fit")
        return operands[0]


@dataclass(frozen=True, slots=True)
class PrivatisedScatter(LoweredOp):
    """A `Scatter` in which each `chunk` of the updates has its own matrix, on a new first axis."""

    combine: Combine
    chunk: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((copies, _, width), dtype), ((count,), index_dtype), updates = operands
        fits = copies == ceil_div(count, self.chunk) and updates == ((count, width), dtype)
        require(fits and index_dtype == I64, "its updates do not fit")
        return operands[0]


class CustomCall(LoweredOp):
    """A kernel that fusion cannot look into, for which the schedule has an emitter of its own.

    It is given a buffer for each operand, and then one for its result.
    """

    __slots__ = ()

    @abstractmethod
    def summary(self) -> str:
        """Its extents and its work, on one line."""

    @abstractmethod
    def footprint(self) -> int:
        """The bytes that it reads and writes."""
