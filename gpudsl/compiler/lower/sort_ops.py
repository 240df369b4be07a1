"""Orders, and the kernels that a CPU's sorts are lowered to. Each works on a matrix's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudsl.base.dtypes import I64, DType
from gpudsl.base.errors import require
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.graph.graph import TensorType

SHORTEST_SELECTION = 64  # The least length of a chunk of a `Select`.


class Order(NamedTuple):
    """An order of the elements of `dtype`. The two zeros tie, as do all NaNs."""

    dtype: DType
    descending: bool = False
    nan_first: bool = False


@dataclass(frozen=True, slots=True)
class SortPass(CustomCall):
    """Turns sorted runs of `width` into sorted runs of `span`, stably. NaN comes last.

    The result is made `piece` elements at a time. If `width` is 1, a piece is a whole `span`.
    """

    rows: int
    length: int
    order: Order
    width: int
    span: int
    piece: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        matrix = (self.rows, self.length), self.order.dtype
        require(list(operands) == [matrix], "its operand does not fit")
        return matrix

    def summary(self) -> str:
        work = "sort" if self.width == 1 else f"merge runs of {self.width} into"
        return f"[{self.rows}, {self.length}] {work} runs of {self.span}"

    def footprint(self) -> int:
        return 2 * self.order.dtype.itemsize * self.rows * self.length


@dataclass(frozen=True, slots=True)
class Select(CustomCall):
    """The positions in its row of the first `count` elements of each chunk, in a stable sort.

    A row is cut into `chunks` of nearly equal length, each of which has at least `count` elements.
    """

    rows: int
    length: int
    order: Order
    count: int
    chunks: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        matrix = (self.rows, self.length), self.order.dtype
        require(list(operands) == [matrix], "its operand does not fit")
        shortest = max(self.count, SHORTEST_SELECTION)
        require(self.length // self.chunks >= shortest, "its chunks are too short")
        return (self.rows, self.chunks * self.count), I64

    def summary(self) -> str:
        return f"[{self.rows}, {self.chunks}] select {self.count} of {self.length // self.chunks}"

    def footprint(self) -> int:
        positions = I64.itemsize * self.chunks * self.count
        return self.rows * (self.order.dtype.itemsize * self.length + positions)
