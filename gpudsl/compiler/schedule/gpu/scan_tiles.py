"""Chooses how a team of threads divides the tiles of a scan."""

import math
from typing import NamedTuple

from gpudsl.base.dtypes import U32
from gpudsl.base.integers import ceil_div, next_power_of_two, previous_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, is_aligned
from gpudsl.compiler.schedule.gpu.costs import RESIDENT, WAVE

_STATE_WORDS = 24  # The most that a thread holds of a tile: two to four 16-byte loads in flight.
_MOST_ACCESSES = 8  # Of a thread, to one operand in one tile.
_EXCHANGED_WORDS = 8  # The most that a thread scans across its team at once. Twice that spilled.
_MOST_TILE_COST = 1600  # Each element that a thread holds is a copy of the code.
_MOST_COLUMN_LANES = 4  # Each lane needs its own scan across the team.
_RUNS_WITHOUT_SHUFFLES = 2  # Each run then has its own trips through shared memory.


class Tile(NamedTuple):
    """The positions of the scanned axis that a team takes at once.

    Each member has `runs` of consecutive positions, and loads each in `accesses` vectors. The
    members of a `group` have adjacent runs, and the groups have adjacent parts of the tile.

    Attributes:
        team: The threads in a team.
        columns: The axis along which neighbouring threads and `lanes` lie, if not the scanned one.
    """

    team: int
    group: int
    runs: int = 1
    accesses: int = 1
    lanes: int = 1
    columns: int | None = None

    @property
    def step(self) -> int:
        """The positions in one access."""
        return self.lanes if self.columns is None else 1

    @property
    def length(self) -> int:
        """The positions in the tile."""
        return self.team * self.runs * self.accesses * self.step

    def __str__(self) -> str:
        down = "" if self.columns is None else " down columns"
        return f"teams of {self.team}{down}, {self.lanes} adjacent lanes, tiles of {self.length}"


def choose_tile(kernel: k.Kernel, axis: int, span: int, words: int, target: CodegenTarget) -> Tile:
    """For tasks of `span` positions of `axis`, at each of which the states have so many `words`."""
    cost = sum(value.cost for value in kernel.values)
    held = previous_power_of_two(min(_STATE_WORDS // words, _MOST_TILE_COST // cost))
    exchanged = previous_power_of_two(_EXCHANGED_WORDS // words)
    points = math.prod(kernel.axes[x].extent for x in kernel.grid if x != axis)
    tasks, last = points * ceil_div(kernel.axes[axis].extent, span), kernel.grid[-1]
    enough, warp = target.spec.units * RESIDENT // 2, target.spec.warp  # Threads to fill a device.
    lanes = min(held, vector_lanes(kernel, last))
    if last != axis:
        room = previous_power_of_two(target.spec.shared_bytes // (U32.itemsize * target.threads))
        lanes = min(lanes, exchanged, room, _MOST_COLUMN_LANES)
        accesses = min(held // lanes, _MOST_ACCESSES)
        across = next_power_of_two(ceil_div(min(kernel.axes[last].extent, WAVE), lanes))
        wanted = min(ceil_div(enough * lanes, tasks), ceil_div(span, accesses))
        team = min(next_power_of_two(wanted), target.threads // across)
        return Tile(team, team, 1, accesses, lanes, last)
    vectors = next_power_of_two(ceil_div(span, lanes))
    most_runs = min(exchanged, _MOST_ACCESSES if warp > 1 else _RUNS_WITHOUT_SHUFFLES)
    runs = min(held // lanes, most_runs, ceil_div(vectors, WAVE))
    team = min(vectors // runs, WAVE if tasks * WAVE >= enough else target.threads)
    return Tile(team, min(team, warp) if warp > 1 else team, runs, 1, lanes)


def vector_lanes(kernel: k.Kernel, axis: int) -> int:
    """How many adjacent positions of `axis` a thread should take: 1 unless they are aligned."""
    reads = [
        (op.offset, dtype)
        for op, _, dtype in kernel.values
        if isinstance(op, k.Read | k.Gather | k.Scatter) and op.offset.stride(axis) == 1
    ]
    writes = [(x.offset, kernel.values[x.value].dtype) for x in kernel.writes]
    writes = [(offset, dtype) for offset, dtype in writes if offset.stride(axis)]
    lanes = ACCESS_BYTES // max((x.itemsize for _, x in reads + writes), default=ACCESS_BYTES)
    aligned = [is_aligned(offset, axis, lanes) for offset, _ in writes or reads]
    return lanes if (all(aligned) if writes else any(aligned)) else 1
