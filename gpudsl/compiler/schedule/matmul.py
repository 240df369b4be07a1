"""How a matmul specialist recognises its work, in a graph and then in a kernel."""

from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Call

# A specialist adds its runs of terms one after another, so its error would grow past this length.
LONGEST_PRODUCT = 1 << 16


class Product(NamedTuple):
    """Value `at` is the sum of `left * right` over `inner`. The last three are axes."""

    at: int
    left: int
    right: int
    row: int
    column: int
    inner: int


def claims_matmul(graph: Graph, step: Step) -> bool:
    """Whether this is a product with enough rows, columns and terms to fill a tile's worth."""
    if not (isinstance(step.op, Call) and step.op.name == "matmul"):
        return False
    inner = graph.steps[step.operands[0]].shape[-1]
    return step.shape[-2] > 1 and min(step.shape[-1], inner) > TINY


def find_product(kernel: k.Kernel) -> Product | None:
    """The claimed product that the kernel is built around, if it has no other loop."""
    loops = [at for at, value in enumerate(kernel.values) if isinstance(value.op, k.Fold | k.Table)]
    if len(loops) != 1 or len(kernel.grid) < 2:
        return None
    op, (term,), _ = kernel.values[loops[0]]
    if not (
        isinstance(op, k.Fold) and op.claimed and kernel.values[term].op == k.Apply("multiply")
    ):
        return None
    left, right = kernel.values[term].operands
    row, column = kernel.grid[-2:]
    limit = kernel.axes[op.axes[0]].limit
    if limit and (limit.stride(row) or limit.stride(column)):
        return None
    if strides(kernel, left, column) or strides(kernel, right, row):
        return None
    return Product(loops[0], left, right, row, column, op.axes[0])


def strides(kernel: k.Kernel, at: int, axis: int) -> int:
    """How far the reads behind a value move for a step of `axis`."""
    ops = (kernel.values[each].op for each in backward_slice(kernel, [at]))
    return sum(abs(op.offset.stride(axis)) for op in ops if isinstance(op, k.ADDRESSED))
