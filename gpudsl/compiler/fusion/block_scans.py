"""Adds a GPU's scans to fusion groups.

Such a group has one scan, along an axis of its grid, and no other loop. The work that makes the
scan's operands fuses as a prologue, and that on its result as an epilogue.
"""

import math
from collections.abc import Sequence

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.group import Definition, Element, FusionGroup, Synthetic
from gpudsl.compiler.fusion.indices import BUFFER, ZERO, Index, is_flat, may_overrun, offset_of
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.lower.scan_ops import BlockScan, ChunkTotals
from gpudsl.graph.graph import Shape


def can_scan(group: FusionGroup, op: BlockScan, shape: Shape, index: Index) -> bool:
    """Whether a group takes one element at each point, and all of the scanned axis in order."""
    if not group.is_elementwise() or group.is_specialised or is_flat(index, shape):
        return False
    along = index[op.axis]
    moves = [axis for position in index for axis, _ in position.terms]
    is_whole = [(n, group.axes[axis].extent) for axis, n in along.terms] == [(1, shape[op.axis])]
    return is_whole and moves == list(group.grid) and not may_overrun(index, shape, group.axes)


def add_scan(group: FusionGroup, element: Element, op: BlockScan) -> Sequence[Element]:
    """Computes an element of a scan, and returns the elements that it needs."""
    step_id, index = element
    operands, iteration = group.steps[step_id].operands, Synthetic(step_id, "iteration")
    first, *others = needs = [Element(x, index) for x in operands[: -1 if op.chunk else None]]
    scan, words = k.BlockScan(op.monoid, len(needs), op.chunk), list[Definition]()
    if op.chunk:
        totals = Element(operands[-1], BUFFER)
        count, *shape = group.steps[totals.step_id].shape
        row, stride = (*index[: op.axis], ZERO, *index[op.axis + 1 :]), shape[op.axis + 1 :]
        for word in range(count):
            offset = offset_of((Affine(constant=word), *row), (count, *shape))
            read = k.Gather(0, offset, math.prod(stride), shape[op.axis])
            words.append(
                Definition(Synthetic(totals.step_id, "word", word), read, [iteration, totals])
            )
        needs.append(totals)
    group.definitions += [
        Definition(element, scan, [first, iteration, *others, *(x.value for x in words)]),
        *words,
        Definition(iteration, k.Position(index[op.axis])),
    ]
    group.specialise(step_id)
    return needs


def totals_grid(op: ChunkTotals, shape: Shape) -> Shape:
    """The grid that computes totals of this `shape`. The scanned axis is (chunk, iteration)."""
    return *shape[1 : op.axis + 2], op.chunk, *shape[op.axis + 2 :]


def add_totals(group: FusionGroup, slot: Slot, step_id: int, op: ChunkTotals) -> Sequence[Element]:
    """Writes the totals of a scan's chunks to `slot`, and returns the elements that they need."""
    _, operands, shape, _ = group.steps[step_id]
    before, (chunk, within, *after) = group.index[: op.axis], group.index[op.axis :]
    position = group.serial_position(step_id, op.axis, group.steps[operands[0]].shape[op.axis])
    first, *others = needs = [Element(x, (*before, position, *after)) for x in operands]
    iteration = Synthetic(step_id, "iteration")
    for word in range(shape[0]):
        index = Affine(constant=word), *before, chunk, *after
        result = group.write(slot, step_id, offset_of(index, shape), index)
        scan = k.BlockScan(op.monoid, len(needs), word=word)
        group.definitions.append(Definition(result, scan, [first, iteration, *others]))
    group.definitions.append(Definition(iteration, k.Position(within)))
    group.specialise(step_id)
    return needs
