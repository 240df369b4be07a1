"""Lowers `Scatter` so that threads can share it, deterministically.

On a CPU each thread may get a private copy of the result. `gpu_scatters.py` has a GPU's algorithms.

A few updates of a large matrix are merged among themselves and then applied in place, so that no
step passes over the whole matrix.
"""

from collections.abc import Sequence
from functools import partial

from gpudsl.base.dtypes import BOOL, F32, F64, I64, U64
from gpudsl.base.integers import ceil_div, previous_power_of_two
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower import gpu_scatters
from gpudsl.compiler.lower.facts import before_widening, behind_reshapes
from gpudsl.compiler.lower.ops import DynamicUpdate, PrivatisedScatter, Undefined, UniqueScatter
from gpudsl.compiler.lower.scan_ops import BlockScan
from gpudsl.compiler.lower.scans import GROUP, identity, totals
from gpudsl.compiler.lower.segments import by_position, is_boundary, is_sparse
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import OPERATION_OF, Map, Scatter
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.tree_reduction import Values, scan

_MOST_COPIES = 16
_UPDATES_PER_ROW = 8  # For each private copy, or it would cost more than it saves.
_SHORT_SCATTER = 64  # A float32 sum of no more terms than this is accurate enough when serial.


def lower_scatters(graph: Graph, limits: Limits) -> Graph:
    """`graph` with only such scatters as one thread does in order, or as commute."""

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Scatter)
        if not (rewriter.steps[step.operands[1]].nbytes and step.nbytes):
            return step.operands[0]
        if step.op.combine == "set" and (flags := _flags(rewriter.steps, step.operands[1])):
            return rewriter.expand(gpu_scatters.compact, *step.operands, *flags)[0]
        algorithm = gpu_scatters.scatter if limits.gpu else _scatter
        return rewriter.expand(partial(algorithm, step.op, limits), *step.operands)[0]

    def keep_narrow(rewriter: Rewriter, step: Step) -> Replacement:
        """Turns `narrow(scatter(widen(x)))` into a scatter of wide updates into `x` itself."""
        old = rewriter.source.steps
        if step.op != Map("cast") or not step.nbytes:
            return None
        op, operands, shape, _ = old[behind_reshapes(old, old[rewriter.position].operands[0])]
        if (
            not isinstance(op, Scatter | UniqueScatter | DynamicUpdate)
            or not old[operands[1]].nbytes
        ):
            return None
        narrow = before_widening(old, operands[0])
        if narrow == operands[0] or old[narrow].dtype != step.dtype:
            return None
        x, *rest = map(rewriter.replacement, (narrow, *operands[1:]))
        if not isinstance(op, Scatter):
            result = rewriter.add(op, [rewriter.reshape(x, shape), *rest], shape, step.dtype)
        elif limits.gpu or is_sparse(shape[0], old[operands[1]].shape[0]):
            algorithm = partial(gpu_scatters.scatter if limits.gpu else _sparse, op, limits)
            (result,) = rewriter.expand(algorithm, rewriter.reshape(x, shape), *rest)
        else:
            return None
        return rewriter.reshape(result, step.shape)

    if graph.op_types.isdisjoint((Scatter, UniqueScatter, DynamicUpdate)):
        return graph
    return rewrite(graph, [Rule(Scatter, lower), Rule(Map, keep_narrow)])


def _flags(steps: Sequence[Step], positions: int) -> list[int]:
    """The flags of which `positions` are the exclusive prefix sum on a GPU, or else nothing."""
    if steps[positions].op != Map("subtract"):
        return []
    sums, flags = steps[positions].operands
    op, operands, _, _ = steps[sums]
    if not (
        isinstance(op, BlockScan) and op.monoid == "sum" and steps[operands[0]] == steps[flags]
    ):
        return []
    is_flags = steps[flags].op == Map("cast") and steps[steps[flags].operands[0]].dtype == BOOL
    return [flags] if is_flags and len(operands) == 1 + bool(op.chunk) else []


def _scatter(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    (rows, _), (count,) = x.shape, positions.shape
    if x.dtype != F32 or op.combine != "sum" or count <= _SHORT_SCATTER:
        return _privatised(op, limits, x, positions, updates)
    if is_sparse(rows, count):
        return _sparse(op, limits, x, positions, node.cast(updates, F64))
    (wide,) = _privatised(op, limits, node.cast(x, F64), positions, node.cast(updates, F64))
    return [node.cast(wide, F32)]


def _sparse(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    """Merges the updates of each row into its last one. The others get the position -1."""
    (rows, _), (count,) = x.shape, positions.shape
    if count > 1:
        merge = _merged_by_table if limits.row_tables else _merged_by_sorting
        positions, updates, is_last = merge(op, limits, rows, positions, updates)
        positions = apply("where", is_last, positions, -1)
    return [Node(UniqueScatter(op.combine), (x, positions, updates), x.shape, x.dtype)]


def _merged_by_table(
    op: Scatter, limits: Limits, rows: int, positions: Node, updates: Node
) -> tuple[Node, Node, Node]:
    """A table with a place for each row, of which only those in use are written, finds the last."""
    numbers, blank = node.iota(positions.shape[0]), Undefined((rows, 1))
    table = Node(blank, (), blank.shape, I64)
    table = node.scatter("set", table, positions, node.reshape(numbers, (*numbers.shape, 1)))
    last = node.gather(node.reshape(table, (rows,)), positions, 0)
    last = apply("where", apply("less", node.cast(positions, U64), rows), last, -1)
    if op.combine != "set":
        start = node.broadcast(identity(op.combine, updates.dtype), updates.shape)
        (updates,) = _scatter(Scatter(op.combine), limits, start, last, updates)
    return positions, updates, apply("equal", last, numbers)


def _merged_by_sorting(
    op: Scatter, limits: Limits, rows: int, positions: Node, updates: Node
) -> tuple[Node, Node, Node]:
    if not op.ascending:
        positions, updates = by_position(positions, updates, rows, limits)
    if op.combine != "set":
        updates = _segmented_scan(OPERATION_OF[op.combine], positions, updates)
    return positions, updates, is_boundary(positions, 1)


def _privatised(op: Scatter, limits: Limits, x: Node, positions: Node, updates: Node) -> list[Node]:
    count, width = updates.shape
    most = min(
        _MOST_COPIES, count * width // limits.serial_work, count // (_UPDATES_PER_ROW * x.shape[0])
    )
    if op.combine == "set" or most < 2:
        return [Node(op, (x, positions, updates), x.shape, x.dtype)]
    chunk = ceil_div(count, previous_power_of_two(most))
    blank = node.broadcast(identity(op.combine, x.dtype), (ceil_div(count, chunk), *x.shape))
    operands = blank, positions, updates
    copies = Node(PrivatisedScatter(op.combine, chunk), operands, blank.shape, x.dtype)
    return [
        apply(OPERATION_OF[op.combine], x, node.reshape(totals(op.combine, copies, 0), x.shape))
    ]


def _segmented_scan(name: str, positions: Node, updates: Node) -> Node:
    """Each update, combined with those before it that have its position."""
    count, width = updates.shape

    def within_segment(a: Values, b: Values) -> Values:
        return b[0], apply("where", apply("equal", a[0], b[0]), apply(name, a[1], b[1]), b[1])

    pair = node.reshape(positions, (1, count, 1)), node.reshape(updates, (1, count, width))
    return node.reshape(scan(within_segment, pair, GROUP)[1], updates.shape)
