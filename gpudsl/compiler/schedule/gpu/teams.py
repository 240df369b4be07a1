"""Teams: how the threads of a block divide a kernel's loops.

The grid is partitioned into tasks, and a *team* of threads runs the whole loop nest for each task.
On every path through the nest, one loop is *distributed* over the team's members. They all run the
loops around it in lockstep, and each runs the loops within it alone. So a team of one thread is a
plain elementwise kernel, and a team of a warp or a block reduces a row.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpudsl.base.integers import next_power_of_two
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES


class Teams(NamedTuple):
    """The mapping of one kernel to threads.

    Attributes:
        size: The threads in a team.
        by_columns: Whether neighbouring threads take neighbouring tasks, so that a team's members
            are strided through the block. That coalesces a reduction down columns.
        distributed: The axes whose positions are divided among the members.
        lanes: For an axis, how many positions a thread takes at once, and how far apart they are.
            Adjacent ones are one 16-byte access. Where that is not aligned, they are `size` apart.
        blocks: A task's length along each axis of the grid.
    """

    size: int
    by_columns: bool
    distributed: frozenset[int]
    lanes: Mapping[int | None, tuple[int, int]]
    blocks: Mapping[int, int]

    def __str__(self) -> str:
        words = [f"teams of {self.size}{' down columns' if self.by_columns else ''}"]
        for lanes, step in dict.fromkeys(self.lanes.values()):
            words.append(f"{lanes} {'adjacent' if step == 1 else 'interleaved'} lanes")
        return ", ".join(words)

    def loop_step(self, axis: int) -> int:
        """How many positions of `axis` the team covers in one iteration."""
        return self.lanes.get(axis, (1, 1))[0] * (self.size if axis in self.distributed else 1)


def table_length(size: int) -> int:
    """A table's length in shared memory. It is compiled in, so it is rounded to a power of two."""
    return max(ACCESS_BYTES, next_power_of_two(size))
