"""Partitions a kernel's grid into blocks, each of which is one task, on any device."""

from collections.abc import Callable, Mapping

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.nest import Loop

_RECOMPUTE_RATIO = 4  # The least ratio of a task's own work to the outer work that it repeats.


def choose_blocks(
    kernel: Kernel,
    root: Loop,
    tasks: float,
    work: Mapping[int | None, float],
    step: Callable[[int], int],
    forced: Mapping[int, int],
) -> dict[int, int]:
    """A block's length on each axis of the grid, for up to `tasks` tasks. Outer axes are cut first.

    By axis, `work` is the cost of a whole loop, `step` the positions in one of its iterations, and
    `forced` a number of partitions that is not open to choice.
    """
    blocks, loop = {}, root
    for axis in kernel.grid:
        if repeated := sum(work[other.axis] for other in loop.inner() if other.axis != axis):
            tasks = min(tasks, work[axis] / (_RECOMPUTE_RATIO * repeated))
        iterations = ceil_div(kernel.axes[axis].extent, step(axis))
        partitions = max(1, int(min(iterations, forced.get(axis, tasks))))
        blocks[axis] = ceil_div(iterations, partitions) * step(axis)
        tasks /= partitions
        loop = next(inner for inner in loop.inner() if inner.axis == axis)
    return blocks
