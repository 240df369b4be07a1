"""Estimates how long a kernel takes with given teams, by counting instructions and accesses.

The constants are ratios from the data sheets of current GPUs, and have not been fitted to timings.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, path
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.schedule.gpu.context import CodegenTarget, is_aligned
from gpudsl.compiler.schedule.gpu.teams import Teams, table_length

RESIDENT = 2048  # Threads that one unit keeps in flight.
WAVE = 32  # Threads whose instructions and accesses are issued together.
_CACHE_BYTES = 128 << 10  # Of one unit.
_LONG = 256  # No thread takes more positions than this alone, where a team could share them.

# Costs, in the instructions of a wave. A unit issues four in a cycle.
_ISSUED_TOGETHER = 4
_PER_PASS, _PER_TASK, _PER_SHUFFLE, _PER_EXCHANGE = 4, 12, 4, 30
_LINE, _PER_LINE = 128, 4  # The cache serves one line in a cycle.
_SECTOR, _PER_SECTOR = 32, 8  # Memory sends a unit a sector in about two.
_MEMORY_WAIT, _CACHE_WAIT, _BARRIER_WAIT = 400, 40, 60  # In cycles, which other waves can use.


class _Access(NamedTuple):
    """`buffer` is None for a table. `again` marks a read of what an earlier loop has read."""

    buffer: int | None
    offset: Affine
    itemsize: int
    is_write: bool
    again: bool = False


class Survey:
    """What each loop of a kernel does, by its axis.

    Attributes:
        cost: Of one pass, without the loops within.
        work: Of the whole loop, for a single thread.
        table_bytes: The room for the tables within.
    """

    def __init__(self, kernel: k.Kernel, top: Loop, target: CodegenTarget) -> None:
        self.kernel, self.top, self.target = kernel, top, target
        self.loops = {loop.axis: loop for loop in top.walk()}
        self._apparent = kernel.apparent_offsets()
        self._read: dict[tuple[int, ...], int | None] = {}
        self.accesses = {axis: list(self._accesses(loop)) for axis, loop in self.loops.items()}
        self.cost: dict[int | None, int] = {}
        self.work: dict[int | None, int] = {}
        self.table_bytes: dict[int | None, int] = {}
        for axis, loop in reversed(self.loops.items()):
            values, inner = [kernel.values[at] for at in loop.values()], loop.inner()
            self.cost[axis] = 1 + 2 * len(loop.folds) + sum(each.cost for each in values)
            within = sum(self.work[each.axis] for each in inner)
            self.work[axis] = self.extent(axis) * (self.cost[axis] + within)
            self.table_bytes[axis] = sum(self.table_bytes[each.axis] for each in inner) + sum(
                table_length(op.size) * dtype.itemsize
                for op, _, dtype in values
                if isinstance(op, k.Table)
            )

    def extent(self, axis: int | None) -> int:
        """How many positions a loop has."""
        return 1 if axis is None else self.kernel.axes[axis].extent

    def _accesses(self, loop: Loop) -> Iterator[_Access]:
        values = self.kernel.values
        for at in loop.values():
            op, _, dtype = values[at]
            if isinstance(op, k.Gather):
                yield _Access(op.buffer, self._apparent[at], dtype.itemsize, False)
            elif isinstance(op, k.Scatter):
                yield _Access(op.buffer, op.offset, dtype.itemsize, True)
            elif isinstance(op, k.Lookup):
                yield _Access(None, op.offset, dtype.itemsize, False)
            elif isinstance(op, k.Read):
                walk = (op.buffer, *(stride for _, stride in op.offset.terms))
                again = self._read.setdefault(walk, loop.axis) != loop.axis
                yield _Access(op.buffer, op.offset, dtype.itemsize, False, again)
        if loop.fills is not None:
            table, _, dtype = values[loop.fills]
            assert isinstance(table, k.Table)
            yield _Access(None, table.offset, dtype.itemsize, True)
        for buffer, offset, at in loop.writes:
            yield _Access(buffer, offset, values[at].dtype.itemsize, True)

    def time(self, teams: Teams) -> tuple[bool, float]:
        """Whether some thread would loop alone over a long axis, and then the cycles."""
        counts = {axis: -(-self.extent(axis) // block) for axis, block in teams.blocks.items()}
        next_task = next((axis for axis in reversed(counts) if counts[axis] > 1), None)
        alone = False

        def cost(loop: Loop, spread: int | None, vector: int | None) -> tuple[float, float]:
            """The cycles that one thread takes, and the instructions' worth that its wave uses."""
            nonlocal alone
            axis = loop.axis
            spread = axis if axis in teams.spread else spread
            vector = axis if axis in teams.lanes else vector
            issued = _PER_PASS + self.cost[axis] * teams.lanes.get(vector, (1, 1))[0]
            wait = traffic = 0
            for access in self.accesses[axis]:
                lines, sectors = _footprint(access, teams, spread, vector, next_task)
                is_near = access.buffer is None or self._is_cached(access, axis, teams)
                traffic += _PER_LINE * lines + (0 if is_near else _PER_SECTOR * sectors)
                if not access.is_write:
                    wait = max(wait, _CACHE_WAIT if is_near else _MEMORY_WAIT)
            body: list[tuple[float, float]] = [(issued + wait, issued + traffic)]
            body += [cost(each, spread, vector) for each in loop.inner()]
            passes = 1
            if axis is not None:
                passes = -(-teams.blocks.get(axis, self.extent(axis)) // teams.pass_length(axis))
                is_long = passes * teams.lanes.get(axis, (1, 1))[0] > _LONG
                alone |= is_long and (teams.size == 1 or spread not in (None, axis))
            latency, share = (passes * sum(each) for each in zip(*body, strict=True))
            if axis in teams.spread and loop.folds:
                shuffles, exchanges = self._merges(teams)
                issued = len(loop.folds) * (_PER_SHUFFLE * shuffles + _PER_EXCHANGE * exchanges)
                return latency + issued + _BARRIER_WAIT * exchanges, share + issued
            return latency, share

        latency, share = (_PER_TASK + each for each in cost(self.top, None, None))
        threads = math.prod(counts.values()) * teams.size / self.target.profile.units
        cycles = latency * max(1, threads / RESIDENT) + share * threads / WAVE / _ISSUED_TOGETHER
        return alone, cycles

    def _is_cached(self, access: _Access, scope: int | None, teams: Teams) -> bool:
        """Whether a read repeats others, and all that is read in between fits a unit's cache."""
        loops = path(self.kernel.axes, scope)
        moving = [axis for axis in loops if access.offset.stride(axis)]
        if access.is_write or not (access.again or moving != loops):
            return False
        if moving == loops[len(loops) - len(moving) :] and not access.again:  # The same for all.
            return access.itemsize * math.prod(map(self.extent, moving)) <= _CACHE_BYTES
        own = math.prod(teams.blocks.get(axis, self.extent(axis)) for axis in moving)
        return access.itemsize * own * RESIDENT <= _CACHE_BYTES * teams.size

    def _merges(self, teams: Teams) -> tuple[int, int]:
        """The shuffles and the exchanges through memory that finish a fold."""
        bits, warp = teams.size.bit_length() - 1, self.target.profile.warp
        shuffles = 0 if teams.apart else min(bits, warp.bit_length() - 1)
        return shuffles, -(-(bits - shuffles) // 3)


def _footprint(
    access: _Access, teams: Teams, spread: int | None, vector: int | None, next_task: int | None
) -> tuple[int, int]:
    """The lines and sectors that a wave touches, for all the lanes of an access."""
    offset, (lanes, step) = access.offset, teams.lanes.get(vector, (1, 1))
    member = offset.stride(spread) * (lanes if spread == vector and step == 1 else 1)
    task = offset.stride(next_task) * teams.blocks.get(next_task, 0)
    members = 1 if teams.apart else min(teams.size, WAVE)
    lines, sectors = _touched(member * access.itemsize, members, task * access.itemsize)
    if vector is None or not offset.stride(vector):
        return lines, sectors
    if step == 1 and abs(offset.stride(vector)) == 1:
        return lines * (1 if is_aligned(offset, vector, lanes) else lanes), sectors
    return lines * lanes, sectors * lanes


@lru_cache(maxsize=1024)
def _touched(member_bytes: int, members: int, task_bytes: int) -> tuple[int, int]:
    places = (divmod(thread, members) for thread in range(WAVE))
    starts = [task * task_bytes + member * member_bytes for task, member in places]
    return len({x // _LINE for x in starts}), len({x // _SECTOR for x in starts})
