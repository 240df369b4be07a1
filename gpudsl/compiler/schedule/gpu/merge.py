"""Gives each thread a short piece of a round of a merge sort."""

from gpudsl.compiler.fusion.kernel import MergeRuns
from gpudsl.compiler.loops import ir
from gpudsl.compiler.schedule.gpu.context import BlockContext, CodegenTarget
from gpudsl.compiler.schedule.merge_sort import grid_of, merge_piece

_WORDS_EACH = 8


def emit_merge(merge: MergeRuns, target: CodegenTarget) -> ir.Routine:
    """The routine for `merge`."""
    grid, piece = grid_of(merge, _WORDS_EACH)
    frame = BlockContext(grid, target, target.threads)
    frame.layout = f"up to {_WORDS_EACH} words for each thread"
    counts = {axis: grid.axes[axis].extent for axis in grid.grid}
    with (
        frame.tasks(counts[0] * counts[1], target.threads) as (first, total),
        frame.builder.when(first + frame.thread < total),
    ):
        numbers = frame.locate(first + frame.thread, counts)
        merge_piece(frame, merge, piece, numbers[0], numbers[1])
    return frame.finish("merge")
