"""Partitions a kernel's grid into blocks, each of which is one task for one thread."""

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.schedule.cpu.lanes import Lanes

LEAST_TASK_COST = 16_000  # In vector instructions: about what it costs to wake a thread.
_MOST_TASK_COST = 1 << 27  # Ctrl-C is noticed between tasks.
_TASKS_PER_THREAD = 16  # Enough to balance the load, and few enough for long contiguous reads.
_RECOMPUTE_RATIO = 4  # The least ratio of a task's own work to the outer work that it repeats.


def choose_blocks(kernel: k.Kernel, root: Loop, lanes: Lanes, processor: Processor) -> list[int]:
    """The length of a block along each axis of the grid. Outer axes are partitioned first."""
    most = _TASKS_PER_THREAD * processor.threads if processor.threads > 1 else 1
    wanted = max(min(lanes.cost[None] / LEAST_TASK_COST, most), lanes.cost[None] / _MOST_TASK_COST)
    blocks, loop = {}, root
    serial = kernel.serial_axes(k.Scatter) | kernel.serial_axes(k.Scan)
    for axis in kernel.grid:
        repeated = sum(lanes.cost[other.axis] for other in loop.inner() if other.axis != axis)
        if repeated:
            wanted = min(wanted, lanes.cost[axis] / (_RECOMPUTE_RATIO * repeated))
        unit = lanes.of.get(axis, 1)
        units = ceil_div(kernel.axes[axis].extent, unit)
        partitions = 1 if axis in serial else max(1, min(units, int(wanted)))
        blocks[axis] = ceil_div(units, partitions) * unit
        wanted /= partitions
        loop = loop.inner()[-1]
    return list(blocks.values())
