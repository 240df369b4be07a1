"""The kernels that a GPU's sorts are lowered to. Each works along the rows of a matrix."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudsl.base.dtypes import I64, U32, U64, DType
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div, previous_power_of_two
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.compiler.lower.sort_ops import Order
from gpudsl.graph.graph import TensorType
from gpudsl.graph.primitives import LoweredOp

DIGIT_BITS = 8
RADIX = 1 << DIGIT_BITS
LONGEST_RADIX_TILE = 4096  # Of the keys that a block ranks at once. Any shorter tile divides it.


def word_dtypes(dtype: DType) -> tuple[DType, ...]:
    """The parts of the word in which a `TileSort` keeps an element's key above its position."""
    return {8: (U64, U32), 4: (U64,)}.get(dtype.itemsize, (U32,))


def longest_tile(dtype: DType, shared_bytes: int) -> int:
    """The most elements that a `TileSort` can take at once: a power of two, of at most 16 bits."""
    words = shared_bytes // sum(part.itemsize for part in word_dtypes(dtype))
    return min(previous_power_of_two(words), 1 << 16)


class Results(NamedTuple):
    """What a sort writes: the elements if `values`, and then their `positions` in any dtype."""

    values: bool
    positions: DType | None


@dataclass(frozen=True, slots=True)
class SortedRows(LoweredOp):
    """The first `count` elements in a stable sort of each row, or else their `positions`.

    It stands for the kernels below, until it is known what else is wanted of the same sort.
    """

    order: Order
    count: int
    positions: bool

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        (((rows, length), dtype),) = operands
        require(dtype == self.order.dtype and self.count <= length, "its operand does not fit")
        return (rows, self.count), I64 if self.positions else dtype


class _Pass(CustomCall):
    """A kernel that reads all of each operand, and writes all of each result."""

    __slots__ = ()

    @abstractmethod
    def operand_types(self) -> list[TensorType]:
        """What it reads."""

    @abstractmethod
    def result_types(self) -> list[TensorType]:
        """What it writes."""

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(list(operands) == self.operand_types(), "its operands do not fit")
        return self.result_types()[0]

    def second_type(self) -> TensorType | None:
        return next(iter(self.result_types()[1:]), None)

    def footprint(self) -> int:
        return _nbytes([*self.operand_types(), *self.result_types()])


def _nbytes(types: Sequence[TensorType]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)


def _matrices(shape: tuple[int, int], order: Order, which: Results) -> list[TensorType]:
    dtypes = order.dtype if which.values else None, which.positions
    return [(shape, dtype) for dtype in dtypes if dtype is not None]


@dataclass(frozen=True, slots=True)
class TileSort(_Pass):
    """The first `count` elements in a stable sort of each `chunk` of each row, or all it has.

    With `carried`, a second operand of that dtype gives the position of each element.
    """

    rows: int
    length: int
    order: Order
    chunk: int
    count: int
    carried: DType | None
    results: Results

    @property
    def kept(self) -> int:
        """The length of a row of the result."""
        whole, rest = divmod(self.length, self.chunk)
        return whole * self.count + min(rest, self.count)

    def operand_types(self) -> list[TensorType]:
        return _matrices((self.rows, self.length), self.order, Results(True, self.carried))

    def result_types(self) -> list[TensorType]:
        return _matrices((self.rows, self.kept), self.order, self.results)

    def footprint(self) -> int:
        elements = self.operand_types()[:1]  # Only the positions of those that it keeps are read.
        carried = _matrices((self.rows, self.kept), self.order, Results(False, self.carried))
        return _nbytes([*elements, *carried, *self.result_types()])

    def summary(self) -> str:
        work = "sort" if self.count == self.chunk else f"select {self.count} of"
        return f"[{self.rows}, {ceil_div(self.length, self.chunk)}] {work} {self.chunk}"


class Partitions(NamedTuple):
    """A matrix whose rows are cut into parts of length `span`, each for one block to work on."""

    rows: int
    length: int
    span: int

    @property
    def per_row(self) -> int:
        """How many parts a row has."""
        return ceil_div(self.length, self.span)

    @property
    def counter(self) -> DType:
        """The dtype of a count of a row's elements, and of a position in it."""
        return U32 if self.length < 1 << 32 else U64

    def table(self, extra: int = 0) -> TensorType:
        """The type of a counter for each digit in each part, and in `extra` more for each row."""
        return (self.rows, self.per_row + extra, RADIX), self.counter


@dataclass(frozen=True, slots=True)
class RadixCount(_Pass):
    """In each partition, how many keys have each value of the digit from the bit `shift` on."""

    partitions: Partitions
    order: Order
    shift: int

    def operand_types(self) -> list[TensorType]:
        return [(self.partitions[:2], self.order.dtype)]

    def result_types(self) -> list[TensorType]:
        return [self.partitions.table()]

    def summary(self) -> str:
        return f"{list(self.partitions[:2])} count digit {self.shift // DIGIT_BITS}"


@dataclass(frozen=True, slots=True)
class RadixScan(_Pass):
    """For each digit, its count in all of a row's earlier partitions, and lastly in the row."""

    partitions: Partitions

    def operand_types(self) -> list[TensorType]:
        return [self.partitions.table()]

    def result_types(self) -> list[TensorType]:
        return [self.partitions.table(extra=1)]

    def summary(self) -> str:
        return f"[{self.partitions.rows}, {RADIX}] scan {self.partitions.per_row} counts"


@dataclass(frozen=True, slots=True)
class RadixScatter(_Pass):
    """Sorts each row stably by one digit. Its last operand is the result of a `RadixScan`.

    `carried` is as for `TileSort`.
    """

    partitions: Partitions
    order: Order
    shift: int
    carried: DType | None
    results: Results

    def operand_types(self) -> list[TensorType]:
        matrices = _matrices(self.partitions[:2], self.order, Results(True, self.carried))
        return [*matrices, self.partitions.table(extra=1)]

    def result_types(self) -> list[TensorType]:
        return _matrices(self.partitions[:2], self.order, self.results)

    def summary(self) -> str:
        return f"{list(self.partitions[:2])} scatter by digit {self.shift // DIGIT_BITS}"
