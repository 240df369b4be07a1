"""Schedules one round of a merge sort on a CPU: each task merges a few partitions of the output."""

from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.lower.sorts import MergeRuns
from gpudsl.compiler.schedule.cpu.context import TaskContext
from gpudsl.compiler.schedule.merge_sort import grid_of, merge_partition

_TASK_WORDS = 1 << 14  # The uint64 keys that one task writes.


def emit_merge(merge: MergeRuns, arithmetic: Arithmetic) -> ir.Routine:
    """The routine for `merge`."""
    grid, partition_length = grid_of(merge, _TASK_WORDS)
    context = TaskContext(grid, arithmetic)
    context.partition([max(1, _TASK_WORDS // merge.length), _TASK_WORDS // partition_length])
    with context.loops_over(grid.grid):
        row, partition = context.index[0], context.index[1]
        merge_partition(context, merge, partition_length, row, partition)
    return context.builder.finish(context.tasks, "merge")
