"""How the threads of a block share out a kernel's loops.

The grid is cut into tasks, and a *team* of threads runs the whole nest for each one. On every path
through the nest, one loop is *spread* over the team: the loops around it are run by all members in
step, and those within it by each alone. So a team of one is a plain elementwise kernel, and a team
of a warp or a block reduces a row.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES


class Teams(NamedTuple):
    """The choice for a kernel.

    Attributes:
        size: The threads in a team.
        apart: Whether neighbouring threads take neighbouring tasks, and a team's members lie far
            apart in the block. That keeps accesses coalesced for a reduction down columns.
        spread: The axes whose positions are dealt out among the members.
        lanes: For an axis, how many positions a thread takes at once, and how far apart they are.
            Adjacent ones are a 16-byte access. Where that is not aligned, they are a team apart.
        blocks: A task's length along each axis of the grid.
    """

    size: int
    apart: bool
    spread: frozenset[int]
    lanes: Mapping[int | None, tuple[int, int]]
    blocks: Mapping[int | None, int]

    def __str__(self) -> str:
        words = [f"teams of {self.size}{' down columns' if self.apart else ''}"]
        for lanes, step in dict.fromkeys(self.lanes.values()):
            words.append(f"{lanes} {'adjacent' if step == 1 else 'interleaved'} lanes")
        return ", ".join(words)

    def pass_length(self, axis: int) -> int:
        """How many positions of `axis` the team covers in one pass."""
        return self.lanes.get(axis, (1, 1))[0] * (self.size if axis in self.spread else 1)


def table_length(size: int) -> int:
    """The room for a table: whole vectors, and one of few sizes, since it is part of the code."""
    return max(ACCESS_BYTES, 1 << (size - 1).bit_length())
