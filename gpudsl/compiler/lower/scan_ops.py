"""The lowered operations with which a GPU's teams of threads scan an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpudsl.base.dtypes import BOOL, I64, U32, DType, is_float
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.graph.graph import TensorType
from gpudsl.graph.primitives import LoweredOp, Monoid


def state_dtypes(monoid: Monoid, dtype: DType, inputs: int) -> tuple[DType, ...]:
    """What a scan keeps of a run of elements: their total, which comes first.

    A float product keeps its exponent apart. A segmented scan ends with whether the run has a head.
    """
    return dtype, *[I64] * (monoid == "prod" and is_float(dtype)), *[BOOL] * (inputs > 1)


def state_words(monoid: Monoid, dtype: DType, inputs: int) -> int:
    """How many uint32 hold that state."""
    return sum(ceil_div(x.itemsize, U32.itemsize) for x in state_dtypes(monoid, dtype, inputs))


@dataclass(frozen=True, slots=True)
class ChunkTotals(LoweredOp):
    """The state of a `BlockScan` with these operands, for each `chunk` of `axis` by itself.

    The words of a state lie along a new first axis.
    """

    monoid: Monoid
    axis: int
    chunk: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        shape, dtype = _elements(operands)
        chunks = ceil_div(shape[self.axis], self.chunk)
        words = state_words(self.monoid, dtype, len(operands))
        return (words, *shape[: self.axis], chunks, *shape[self.axis + 1 :]), U32


@dataclass(frozen=True, slots=True)
class BlockScan(LoweredOp):
    """An inclusive scan along `axis`, which fuses with the elementwise work before and after it.

    A second operand makes it segmented: the scan starts afresh where that is true, and from the
    element of a third operand if there is one. A float product cannot leave the range on its way.
    With `chunk`, each run of that many positions is a task, and the last operand is `ChunkTotals`.
    """

    monoid: Monoid
    axis: int
    chunk: int | None = None

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        if self.chunk is None:
            return _elements(operands)
        totals = ChunkTotals(self.monoid, self.axis, self.chunk).result_type(operands[:-1])
        require(operands[-1] == totals, "its totals do not fit")
        return operands[0]


def _elements(operands: Sequence[TensorType]) -> TensorType:
    x = operands[0]
    require(list(operands) == [x, (x[0], BOOL), x][: len(operands)], "its segments do not fit")
    return x
