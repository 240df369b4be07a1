"""The lowered operations: those that the compiler's passes make for fusion."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gpudsl.base.dtypes import BOOL, I32, I64
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.digits import Digit, stride_of
from gpudsl.graph.graph import Graph, Path, Shape, TensorType
from gpudsl.graph.primitives import (
    Attributes,
    Combine,
    Constant,
    Input,
    LoweredOp,
    Monoid,
    Parameter,
    Scatter,
)
from gpudsl.passes.divergence import Divergence, divergence_of
from gpudsl.passes.kernel_inlining import FlatProgram


@dataclass(frozen=True, slots=True)
class Counter(LoweredOp):
    """How many of its `trips` passes a loop has made. That loop lies within `depth` others."""

    depth: int
    trips: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(not operands, "it has no operands")
        return (), I64


ScalarArgument: TypeAlias = Constant | Parameter | Counter  # A kernel is given these by value.


@dataclass(frozen=True, slots=True)
class Undefined(LoweredOp):
    """An int64 matrix that may hold anything, and so costs nothing to make. Scatters fill it."""

    shape: tuple[int, int]

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        return self.shape, I64


class Layout(NamedTuple):
    """Gives each element of `shape` a number: the sum of the `digits` of its place on each axis."""

    shape: Shape
    digits: tuple[tuple[Digit, ...], ...]

    @property
    def elements(self) -> int:
        """How many settings its digits have."""
        axes = zip(self.shape, self.digits, strict=True)
        return math.prod(x.settings(length) for length, digits in axes for x in digits)

    @property
    def reach(self) -> int:
        """The most that is added by the axes which have no constant stride."""
        axes = zip(self.shape, self.digits, strict=True)
        return sum(x.of(n - 1) for n, digits in axes if stride_of(digits) is None for x in digits)


@dataclass(frozen=True, slots=True)
class DigitView(LoweredOp):
    """The operand's elements, at the row-major positions that `layout` gives, from `start` on."""

    layout: Layout
    start: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((source, dtype),), (shape, digits) = operands, self.layout
        last = self.start + sum(
            x.of(n - 1) for n, xs in zip(shape, digits, strict=True) for x in xs
        )
        require(0 <= min(self.start, last) <= last < math.prod(source), "its view does not fit")
        return shape, dtype


@dataclass(frozen=True, slots=True)
class DigitIota(LoweredOp):
    """The numbers that `layout` gives, as int32."""

    layout: Layout

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(not operands, "it has no operands")
        return self.layout.shape, I32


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
        has_rows: False if `left` is one row. The grid then has no axis for `i`.
        repeats: How many times fusion reckons that it computes each element of an operand.
        column_blocks: If it is more, the same for `left`, which each block of columns computes.
    """

    label: str = "sum"
    attributes: Attributes = ()
    chunk: int | None = None
    isolated: bool = False
    chain: Literal["producer", "consumer"] | None = None
    has_rows: bool = True
    repeats: float = 2  # Once for each large block.
    column_blocks: int = field(default=1, kw_only=True)

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((*batch, rows, inner), dtype), (right, right_dtype) = operands
        require((*batch, inner, dtype) == (*right[:-1], right_dtype), "its operands do not fit")
        chunks = [ceil_div(inner, self.chunk)] if self.chunk else []
        return (*chunks, *batch, rows, right[-1]), dtype


@dataclass(frozen=True, slots=True)
class WindowedContraction(Contraction):
    """A convolution: `result[n, g, o, p]` from `left[g, o, :]` and windows of `right[n, g, :, :]`.

    Positions are flat. Only the specialist, from its own `geometry`, knows which of them meet.
    The kernel's grid is exactly `shape`, and its fold has an axis for each `:`.
    """

    geometry: Hashable = None
    shape: tuple[int, ...] = ()

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        (left, dtype), (right, right_dtype) = operands
        fits = (left[:2], right[:2], dtype) == (self.shape[1:3], self.shape[:2], right_dtype)
        require(fits, "its operands do not fit")
        return self.shape, dtype


class RowRoutine:
    """What a `Rowwise` step does to each row."""

    __slots__ = ()

    @property
    @abstractmethod
    def name(self) -> str:
        """What `explain` calls it."""


@dataclass(frozen=True, slots=True)
class Rowwise(LoweredOp):
    """Each row of the result, of `size` elements, from the same row of each operand.

    A specialist's emitter runs the `routine` in scratch memory, with the work that makes the
    operands as its prologue and that on the result as its epilogue. The first `batched` operands
    have the result's `rank` leading axes, and a row is all the rest. The others serve all rows.
    """

    routine: RowRoutine
    batched: int
    rank: int
    size: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        batch, dtype = operands[0][0][: self.rank], operands[0][1]
        fits = all((x[: self.rank], y) == (batch, dtype) for x, y in operands[: self.batched])
        require(fits, "its operands do not fit")
        return (*batch, self.size), dtype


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


@dataclass(frozen=True, slots=True)
class UniqueScatter(LoweredOp):
    """A `Scatter` in which no position that is in range occurs twice, so any order will do.

    The updates may have a wider dtype than the matrix. They are then combined in that.
    """

    combine: Combine

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((_, width), _), ((count,), index_dtype), (shape, _) = operands
        require((shape, index_dtype) == ((count, width), I64), "its updates do not fit")
        return operands[0]


@dataclass(frozen=True, slots=True)
class DynamicUpdate(LoweredOp):
    """Combines the third operand into a strided view of the first, a matrix.

    The second is an int64 scalar. The view starts that many rows after the element `offset`, and
    has these `strides`, in elements. Nothing changes unless that scalar is in `range(length)`.
    As in `UniqueScatter`, no element occurs twice, and the updates may have a wider dtype.
    """

    combine: Combine
    offset: int
    strides: tuple[int, ...]
    length: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        ((rows, width), _), start, (shape, _) = operands
        spans = [stride * (size - 1) for stride, size in zip(self.strides, shape, strict=True)]
        low = self.offset + sum(span for span in spans if span < 0)
        high = low + sum(map(abs, spans)) + (self.length - 1) * width
        require(start == ((), I64) and 0 <= low <= high < rows * width, "its view does not fit")
        return operands[0]


AnyScatter: TypeAlias = Scatter | PrivatisedScatter | UniqueScatter | DynamicUpdate


class CustomKernel:
    """A kernel for which the schedule has an emitter of its own."""

    __slots__ = ()

    @abstractmethod
    def summary(self) -> str:
        """Its extents and its work, on one line."""

    def render(self) -> str:
        """Its loops as text."""
        return self.summary()

    @abstractmethod
    def footprint(self) -> int:
        """The bytes that it reads and writes."""

    def result_count(self) -> int:
        """How many of its buffers, which are the last, it writes."""
        return 1


class CustomCall(CustomKernel, LoweredOp):
    """A kernel that fusion cannot look into.

    It is given a buffer for each operand, and then one for each result.
    """

    __slots__ = ()

    def second_type(self) -> TensorType | None:
        """The type of its `SecondResult`, if it has one."""
        return None

    def result_count(self) -> int:
        return 2 if self.second_type() else 1


@dataclass(frozen=True, slots=True)
class SecondResult(LoweredOp):
    """The other tensor that its operand, the step of `call`, writes."""

    call: CustomCall = field(repr=False)

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        second = self.call.second_type()
        require(len(operands) == 1 and second is not None, "its operand has no second result")
        assert second is not None
        return second


@dataclass(frozen=True, slots=True, eq=False)
class BlockCall(LoweredOp):
    """One use of a `body` that is lowered already, and that cannot fail. No pass enters it.

    The origins of its steps are places in `sources`, which has the user's steps for this call.
    """

    body: Graph = field(repr=False)
    sources: Sequence[Set[Path]] = field(repr=False)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """As for a loop or a branch."""
        return (self.body,)

    def user_steps(self, steps: Sequence[Path]) -> tuple[Path, ...]:
        """What these origins of the body stand for in this call."""
        return tuple(sorted({path for step in steps for path in self.sources[step[0]]}))

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        inputs = {x.op.index: x.type for x in self.body.steps if isinstance(x.op, Input)}
        require(inputs.items() <= set(enumerate(operands)), "its operands do not fit its body")
        return (), BOOL


@dataclass(frozen=True, slots=True)
class BlockResult(LoweredOp):
    """The `index`th output of its operand, a `BlockCall`."""

    index: int
    type: TensorType

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(len(operands) == 1, "it has one operand")
        return self.type
