"""A forward analysis of a lowered graph: what each value costs, and how its data is laid out."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import BOOL, F32, I64, is_float, is_half
from gpudsl.compiler.hardware import LARGE_BYTES
from gpudsl.compiler.lower.ops import (
    AnyScatter,
    Contraction,
    DigitIota,
    DigitView,
    ProgramResult,
    Reduction,
    Rowwise,
    WindowedContraction,
)
from gpudsl.graph.graph import Graph, Path, Shape, Step
from gpudsl.graph.primitives import (
    Assemble,
    Broadcast,
    Gather,
    Iota,
    Map,
    Reshape,
    Slice,
    Transpose,
    View,
    Window,
)
from gpudsl.graph.scalar_ops import COSTS

GATHER_COST = 6  # Of a read at a position that depends on data, in additions.
_MOST_WORK = 1 << 20  # Estimates saturate: a graph with shared parts would double them each step.
_MOST_INDEX_WORK = 6
_MOST_PACKED = 8  # A view that repeats each stored element more often counts as a broadcast.
_LEAST_EXPANSION = 1.5  # An operand this much larger than its data is left to a fused kernel.
_EXPANDING = Map | Reshape | Broadcast | Transpose | Slice | Assemble | DigitView | DigitIota
_EXPANSION = 4  # An oversized value has over this many elements for each that it is computed from.

# Attributes of an isolated `Contraction`: it reads halves, and it can round its result to them.
WIDENS, ROUNDS = ("widens", True), ("rounds", True)


class Facts(NamedTuple):
    """What is known of a step from the steps before it.

    Attributes:
        work: To compute one element from stored and broadcast values, in additions.
        level: The most reductions on a path from the inputs. Equal levels are independent.
        reads_flat: Whether an element can be found from its row-major position alone.
        contiguous_axis: The axis along which the memory behind it is contiguous. None if it is
            broadcast, or oversized by more than packing explains: its data then stays in cache.
        footprint: The elements of the largest stored value that it is computed from.
        is_oversized: Whether it is large, and far larger than its footprint, as the distances
            between all pairs of points are. Such a value is better recomputed than stored.
        is_index: Whether it is a mask or an index that a few operations make from positions and
            scalars. An emitter that sees those operations can narrow a loop, or avoid a gather.
    """

    work: int
    level: int
    reads_flat: bool
    contiguous_axis: int | None
    footprint: int = 0
    is_oversized: bool = False
    is_index: bool = False


class Analysis:
    """A lowered graph, or one body of it, as fusion reads it.

    Attributes:
        facts: For each step.
        stored: The steps that must go to a buffer, whatever their cost.
        isolated: Those of them that a library writes, in a launch that does nothing else.
        convolutions: The first `WindowedContraction` with each squeezed shape.
        epilogue_grids: For each step that is elementwise work on a `Rowwise` result, the extents
            of a grid on which it reads that at affine positions.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.steps = graph, graph.steps
        self.facts = extend_facts([], graph.steps)
        self.stored: set[int] = set()
        self.isolated: set[int] = set()
        self.convolutions: dict[Shape, int] = {}
        self.epilogue_grids = _epilogue_grids(graph.steps) if Rowwise in graph.op_types else {}
        for step_id, (op, _, shape, _) in enumerate(graph.steps):
            if isinstance(op, WindowedContraction):
                self.convolutions.setdefault(squeezed(shape), step_id)
            elif isinstance(op, Contraction) and op.isolated:
                self.stored.update(buffers := _buffers_around(graph, step_id, op))
                self.isolated.add(buffers[-1])
            elif isinstance(op, ProgramResult) and op.together:
                self.stored.add(step_id)

    def origins(self, step_ids: Iterable[int]) -> set[Path]:
        """The steps of the user's graph that these stand for."""
        origins = self.graph.origins
        assert origins is not None
        return {path for step_id in step_ids for path in origins[step_id]}


def _epilogue_grids(steps: Sequence[Step]) -> dict[int, Shape]:
    grids: dict[int, Shape] = {}
    for step_id, (op, operands, shape, _) in enumerate(steps):
        known = [grids[x] for x in operands if x in grids]
        if isinstance(op, Rowwise) or (known and isinstance(op, Slice | Transpose | Assemble)):
            grids[step_id] = squeezed(shape)
        elif known and isinstance(op, Map | Reshape):  # Axes that a reshape merges stay apart.
            finest, ends = max(known, key=len), set(itertools.accumulate(shape, operator.mul))
            is_finer = ends <= {1, *itertools.accumulate(finest, operator.mul)}
            grids[step_id] = finest if is_finer and math.prod(finest) in ends else squeezed(shape)
    return grids


def _buffers_around(graph: Graph, step_id: int, op: Contraction) -> list[int]:
    """The operands and the result of an isolated product, past the casts that it does itself."""
    steps = graph.steps
    sources = half_operands(steps, steps[step_id]) if WIDENS in op.attributes else []
    if not sources:
        return [*(behind_views(steps, x) for x in steps[step_id].operands), step_id]
    halves, result = [behind_views(steps, x) for x in sources], step_id
    for later in range(step_id + 1, len(steps)) if ROUNDS in op.attributes else ():
        if result in steps[later].operands and graph.use_counts[result] == 1:
            if steps[later].op == Map("cast") and steps[later].dtype == steps[halves[0]].dtype:
                return [*halves, later]
            if not isinstance(steps[later].op, Reshape):
                break
            result = later
    return [*halves, step_id]


def behind_views(steps: Sequence[Step], step_id: int) -> int:
    """The step whose elements `step_id` only rearranges."""
    while isinstance(steps[step_id].op, Reshape | Broadcast | Transpose | Slice):
        (step_id,) = steps[step_id].operands
    return step_id


def is_expanded(steps: Sequence[Step], step_id: int) -> bool:
    """Whether a value is elementwise work on much less data, as a dequantised matrix is."""
    step_id = behind_views(steps, step_id)
    seen, pending, stored = {step_id}, [step_id], 0
    while pending:
        step = steps[pending.pop()]
        if isinstance(step.op, _EXPANDING):
            pending += set(step.operands) - seen
            seen.update(step.operands)
        else:
            stored += step.nbytes
    return stored * _LEAST_EXPANSION <= steps[step_id].nbytes


def widened_halves(steps: Sequence[Step], step_id: int) -> int | None:
    """If a step is a cast of halves to float32, or a view of one, the step that has those."""
    op, operands, _, dtype = steps[behind_views(steps, step_id)]
    is_widened = op == Map("cast") and dtype == F32 and is_half(steps[operands[0]].dtype)
    return operands[0] if is_widened else None


def half_operands(steps: Sequence[Step], step: Step) -> list[int]:
    """The `widened_halves` of both operands of a product, if they have one type. Else none."""
    left, right = (widened_halves(steps, operand) for operand in step.operands)
    if left is None or right is None or steps[left].dtype != steps[right].dtype:
        return []
    return [left, right]


def behind_reshapes(steps: Sequence[Step], step_id: int) -> int:
    """The step that holds the same bytes as `step_id`, and is no `Reshape`."""
    while isinstance(steps[step_id].op, Reshape):
        (step_id,) = steps[step_id].operands
    return step_id


def is_update(steps: Sequence[Step], step: Step) -> bool:
    """Whether a step is its first operand, with some elements replaced."""
    if not isinstance(step.op, Assemble):
        return isinstance(step.op, AnyScatter)
    is_whole = steps[step.operands[0]].shape == step.shape
    return is_whole and set(step.op.places[0].steps) <= {1}


def before_widening(steps: Sequence[Step], step_id: int) -> int:
    """The step that a lossless cast within one kind of number made `step_id` from, or `step_id`.

    Reshapes after the cast are ignored, so the two shapes may differ.
    """
    op, operands, _, wide = steps[behind_reshapes(steps, step_id)]
    if op != Map("cast"):
        return step_id
    narrow = steps[operands[0]].dtype
    is_lossless = is_float(narrow) == is_float(wide) and np.can_cast(narrow, wide)
    return operands[0] if is_lossless else step_id


def squeezed(shape: Shape) -> Shape:
    """`shape` without its axes of length 1."""
    return tuple(size for size in shape if size != 1)


def last_long_axis(shape: Shape) -> int | None:
    """The last axis with more than one position."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)


def extend_facts(facts: list[Facts], steps: Sequence[Step]) -> list[Facts]:
    """Appends to `facts`, which are those of the first of `steps`, those of the rest."""
    for step in steps[len(facts) :]:
        known, footprint = _facts_of(step, steps, facts), _footprint(step, steps, facts)
        size = math.prod(step.shape)
        # A mask counts as the floats that it is for, or it would be stored in their place.
        is_large = size * (4 if step.dtype == BOOL else step.dtype.itemsize) > LARGE_BYTES
        is_oversized = is_large and size > _EXPANSION * footprint
        axis = None if is_oversized and size > _MOST_PACKED * footprint else known.contiguous_axis
        is_index = known.work <= _MOST_INDEX_WORK and _is_index(step, steps, facts)
        facts.append(Facts(*known[:3], axis, footprint, is_oversized, is_index))
    return facts


def _is_index(step: Step, steps: Sequence[Step], facts: Sequence[Facts]) -> bool:
    if not (isinstance(step.op, Map | View) and step.dtype in (BOOL, I64)):
        return isinstance(step.op, Iota)
    tensors = [facts[x] for x in step.operands if steps[x].shape]
    return bool(tensors) and all(x.is_index for x in tensors)


def _footprint(step: Step, steps: Sequence[Step], facts: Sequence[Facts]) -> int:
    op, operands, size = step.op, step.operands, math.prod(step.shape)
    if isinstance(op, DigitIota | DigitView):
        return op.layout.elements
    if isinstance(op, Gather) and size:
        _, positions = operands
        return facts[positions].footprint * size // math.prod(steps[positions].shape)
    if (
        isinstance(op, Map | View)
        or (isinstance(op, Reduction) and not op.chunk)
        or (isinstance(op, ProgramResult) and op.divergence.is_plain and not op.together)
    ):
        return min(size, max([facts[x].footprint for x in operands], default=1))
    return size


def _facts_of(step: Step, steps: Sequence[Step], facts: Sequence[Facts]) -> Facts:
    op, operands, shape, _ = step
    level = max([facts[x].level for x in operands], default=0)
    if isinstance(op, Map | ProgramResult):
        if isinstance(op, Map):
            own = COSTS[op.name]
        else:
            own, operands = op.divergence.cost, operands[: len(op.flat.parameters)]
        every = [facts[x] for x in dict.fromkeys(operands)]
        tensors = [facts[x] for x in dict.fromkeys(operands) if steps[x].shape]
        work = min(own + sum(x.work for x in tensors or every), _MOST_WORK)
        axis = next((x.contiguous_axis for x in tensors if x.contiguous_axis is not None), None)
        return Facts(work, level, all(x.reads_flat for x in tensors), axis)
    if isinstance(op, DigitIota | DigitView):
        is_data = bool(operands) and math.prod(shape) <= _MOST_PACKED * op.layout.elements
        dense = (n for n, digits in enumerate(op.layout.digits) if digits and digits[0].weight == 1)
        return Facts(0, level, False, next(dense, None) if is_data else None)
    stored = Facts(0, level, True, last_long_axis(shape))
    if not operands:
        return stored
    known, source = facts[operands[0]], steps[operands[0]].shape
    axis = known.contiguous_axis
    match op:
        case Contraction(chunk=chunk):
            work = 0 if chunk else 2 * source[-1]
            return Facts(min(work, _MOST_WORK), level + 1, False, stored.contiguous_axis)
        case Reduction(_, axes, chunk):
            work = 0 if chunk else math.prod(source[k] for k in axes) * (known.work + 1)
            return Facts(min(work, _MOST_WORK), level + 1, False, stored.contiguous_axis)
        case Gather():
            work = min(GATHER_COST + facts[operands[1]].work, _MOST_WORK)
            return stored._replace(work=work, reads_flat=False)
        case Broadcast() | Window():
            return Facts(0, level, math.prod(source) == 1, None)
        case Transpose(order):
            return Facts(known.work, level, False, None if axis is None else order.index(axis))
        case Slice(_, by):
            slid, behind, _, _ = steps[operands[0]]
            if isinstance(slid, Window) and abs(by[slid.axis]) >= source[-1]:
                axis = facts[behind[0]].contiguous_axis  # Disjoint windows repeat nothing.
                axis = len(shape) - 1 if axis == slid.axis else axis
            is_kept = axis is not None and shape[axis] > 1
            is_part = len(shape) == 1 and by == (2,) and known.reads_flat  # Of complex numbers.
            return Facts(known.work, level, is_part, axis if is_kept else None)
        case Reshape() if axis is not None and squeezed(source) == squeezed(shape):
            long_axes = [k for k, size in enumerate(shape) if size != 1]
            return known._replace(contiguous_axis=long_axes[len(squeezed(source[:axis]))])
        case Reshape():
            in_order = axis is not None and axis == last_long_axis(source)
            return known._replace(contiguous_axis=stored.contiguous_axis if in_order else None)
    return stored
