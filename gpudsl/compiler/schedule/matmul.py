"""How a matmul specialist claims its work in a graph, and finds it again in a fused kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.lower.contractions import contract
from gpudsl.compiler.lower.ops import Contraction
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.rewrite import Rewriter

# A specialist adds its K-tiles one after another, so its error would grow past this many terms.
LONGEST_PRODUCT = 1 << 16

# From the number of results and of terms in each, to the most terms in one split-K chunk.
SplitK: TypeAlias = Callable[[int, int], int]


NO_ROW = -1


class Product(NamedTuple):
    """Value `result` is the sum of `left * right` over `inner`. The last three are axes.

    A vector times a matrix has `NO_ROW`.
    """

    result: int
    left: int
    right: int
    row: int
    column: int
    inner: int


def claims_matmul(graph: Graph, step: Step) -> bool:
    """Whether this is a product with enough rows, columns and terms to be worth tiling."""
    if not is_call(step, "matmul"):
        return False
    inner = graph.steps[step.operands[0]].shape[-1]
    return step.shape[-2] > 1 and min(step.shape[-1], inner) > TINY


def terms_up_to(most: int, steps: Sequence[Step], step: Step) -> int:
    """The number of terms in each sum of a call of `matmul`, or `most` if that is fewer."""
    return min(steps[step.operands[0]].shape[-1], most)


def lower_matmul(split_k: SplitK, rewriter: Rewriter, step: Step, column_blocks: int = 1) -> int:
    """The rule for a claimed product that fuses with the work before and after it."""
    inner = rewriter.steps[step.operands[0]].shape[-1]
    chunk = min(split_k(math.prod(step.shape), inner), LONGEST_PRODUCT)
    op = Contraction(
        chunk=chunk if chunk < inner else None,
        has_rows=step.shape[-2] > 1,
        column_blocks=column_blocks,
    )
    return contract(rewriter, step, op)


def find_product(kernel: k.Kernel) -> Product | None:
    """The contraction that the kernel is built around, if it has no other loop."""
    loops = [n for n, value in enumerate(kernel.values) if isinstance(value.op, k.Fold | k.Table)]
    if len(loops) != 1:
        return None
    op, (term,), _ = kernel.values[loops[0]]
    if not (isinstance(op, k.Fold) and op.contraction):
        return None
    if len(kernel.grid) <= op.contraction.has_rows:
        return None
    left, right = kernel.values[term].operands
    row, column = kernel.grid[-2] if op.contraction.has_rows else NO_ROW, kernel.grid[-1]
    limit = kernel.axes[op.axes[0]].limit
    if limit and (limit.stride(row) or limit.stride(column)):
        return None
    if strides(kernel, left, column) or strides(kernel, right, row):
        return None
    return Product(loops[0], left, right, row, column, op.axes[0])


def strides(kernel: k.Kernel, value_id: int, axis: int) -> int:
    """How far, in all, the reads behind a value move for one step along `axis`."""
    ops = (kernel.values[source].op for source in backward_slice(kernel, [value_id]))
    moves = (
        x.slope() if isinstance(x, k.Digits) else x.offset
        for x in ops
        if isinstance(x, k.ADDRESSED)
    )
    return sum(abs(offset.stride(axis)) for offset in moves)
