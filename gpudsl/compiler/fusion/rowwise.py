"""Fuses a `Rowwise` step with the elementwise work before and after it.

Its user's group becomes the epilogue, if each point of that grid reads from one row and no row is
read from two places in the grid. The operands are then computed in loops of their own within it.
"""

import math
from collections.abc import Sequence

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.group import Definition, Element, FusionGroup, Synthetic
from gpudsl.compiler.fusion.indices import ZERO, Index, axes_in, is_flat, may_overrun
from gpudsl.compiler.lower.ops import Rowwise
from gpudsl.graph.graph import Shape


def can_be_epilogue(group: FusionGroup, shape: Shape, indices: Sequence[Index]) -> bool:
    """Whether a group that reads a `Rowwise` step of this `shape` at `indices` can compute it."""
    if not group.is_elementwise() or group.takes_costly or group.is_closed:
        return False
    rows = {index[:-1] for index in indices}
    if len(rows) > 1 or any(is_flat(index, shape) for index in indices):
        return False
    (row,) = rows
    batch, within = axes_in(row), axes_in(tuple(index[-1] for index in indices))
    repeats = any(not group.axes[x].unrolled for x in set(group.grid) - batch - within)
    count = math.prod(group.axes[axis].extent for axis in batch)
    return not (
        (repeats or batch & within or count > math.prod(shape[:-1]))
        or may_overrun(row, shape[:-1], group.axes)
    )


def add_rowwise(group: FusionGroup, step_id: int, indices: Sequence[Index]) -> list[Element]:
    """Computes the elements of a `Rowwise` step at `indices`, and returns those that it needs."""
    op, operands, shape, _ = group.steps[step_id]
    assert isinstance(op, Rowwise)
    row, table = indices[0][:-1], Synthetic(step_id, "table")
    group.specialise(step_id)
    group.roll(axes_in(row))
    loops: dict[tuple[bool, Shape], tuple[int, ...]] = {}
    needs, operand_axes = [], []
    for number, operand in enumerate(operands):
        own = row if number < op.batched else ()
        core = group.steps[operand].shape[len(own) :]
        if (key := (number < op.batched, core)) not in loops:
            loops[key] = group.add_row_loops(core, axes_in(row))
        axes = loops[key]
        positions = (Affine.of(x) if n > 1 else ZERO for x, n in zip(axes, core, strict=True))
        needs.append(Element(operand, (*own, *positions)))
        operand_axes.append(axes)
    every = tuple(axis for axes in loops.values() for axis in axes)
    anywhere = Affine.weighted((Affine.of(axis), 1) for axis in every)
    routine = k.RowTable(every, anywhere, shape[-1], op.routine, tuple(operand_axes), op.batched)
    group.loops[step_id] = every
    group.definitions += [
        *(Definition(Element(step_id, index), k.Lookup(index[-1]), [table]) for index in indices),
        Definition(table, routine, needs),
    ]
    return needs
