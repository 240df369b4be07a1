"""Shares a round of a merge sort among threads."""

from gpudsl.compiler.fusion.kernel import MergeRuns
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.schedule.cpu.context import TaskContext
from gpudsl.compiler.schedule.merge_sort import grid_of, merge_piece

_TASK_WORDS = 1 << 14


def emit_merge(merge: MergeRuns, arithmetic: Arithmetic) -> ir.Routine:
    """The routine for `merge`."""
    grid, piece = grid_of(merge, _TASK_WORDS)
    frame = TaskContext(grid, arithmetic)
    tasks, ranges = frame.tile([max(1, _TASK_WORDS // merge.length), _TASK_WORDS // piece])
    with frame.builder.loop(*ranges[0]) as row, frame.builder.loop(*ranges[1]) as number:
        merge_piece(frame, merge, piece, row, number)
    return frame.builder.finish(tasks, "merge")
