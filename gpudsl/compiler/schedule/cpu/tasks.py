"""Cuts a kernel's grid into blocks, each of which is one task for one thread."""

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import Processor
from gpudsl.compiler.schedule.cpu.lanes import Lanes

LEAST_TASK_COST = 16_000  # In vector instructions: about what it costs to wake a thread.
_MOST_TASK_COST = 1 << 27  # Ctrl-C is noticed between tasks.
_TASKS_PER_THREAD = 16  # Enough to even out the finish, and few enough for long runs of memory.
_RECOMPUTE_RATIO = 4  # A task does this much more than it repeats of the loops around it.


def choose_blocks(kernel: k.Kernel, top: Loop, lanes: Lanes, processor: Processor) -> list[int]:
    """The length of a block along each axis of the grid. Outer axes are cut first."""
    most = _TASKS_PER_THREAD * processor.threads if processor.threads > 1 else 1
    wanted = max(min(lanes.cost[None] / LEAST_TASK_COST, most), lanes.cost[None] / _MOST_TASK_COST)
    blocks, loop = {}, top
    serial = kernel.serial_axes(k.Scatter) | kernel.serial_axes(k.Scan)
    for axis in kernel.grid:
        around = sum(lanes.cost[each.axis] for each in loop.inner() if each.axis != axis)
        if around:
            wanted = min(wanted, lanes.cost[axis] / (_RECOMPUTE_RATIO * around))
        unit = lanes.of.get(axis, 1)
        units = -(-kernel.axes[axis].extent // unit)
        pieces = 1 if axis in serial else max(1, min(units, int(wanted)))
        blocks[axis] = -(-units // pieces) * unit
        wanted /= pieces
        loop = loop.inner()[-1]
    return list(blocks.values())
