"""Schedules one round of a merge sort on a GPU: each thread merges one short partition."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.lower.sort_ops import MergeRuns
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.merge_sort import grid_of, merge_partition

_WORDS_PER_THREAD = 8


def emit_merge(merge: MergeRuns, target: CodegenTarget) -> ir.Routine:
    """The routine for `merge`."""
    grid, partition_length = grid_of(merge, _WORDS_PER_THREAD)
    context = BlockContext(grid, target, target.threads)
    context.layout = f"up to {_WORDS_PER_THREAD} words for each thread"
    counts = {axis: grid.axes[axis].extent for axis in grid.grid}
    with (
        context.grid_stride_loop(counts[0] * counts[1], target.threads) as (first, total),
        context.builder.when(first + context.thread < total),
    ):
        coordinates = context.unflatten(first + context.thread, counts)
        merge_partition(context, merge, partition_length, coordinates[0], coordinates[1])
    return context.finish("merge")


def emitters(target: CodegenTarget) -> dict[type[CustomKernel], Callable[[Any], ir.Routine]]:
    """The emitter for each kernel that a sort is lowered to."""
    return {MergeRuns: partial(emit_merge, target=target)}
