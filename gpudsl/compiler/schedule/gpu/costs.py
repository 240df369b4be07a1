"""The GPU cost model: estimates a kernel's time with given teams, from instructions and accesses.

The constants are ratios from the data sheets of current GPUs, and have not been fitted to timings.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, path
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.schedule.gpu.combine import BITS_PER_EXCHANGE
from gpudsl.compiler.schedule.gpu.context import is_aligned
from gpudsl.compiler.schedule.gpu.teams import Teams, table_length

RESIDENT = 2048  # Threads that one multiprocessor keeps in flight.
WAVE = 32  # Threads whose instructions and accesses are issued together.
_CACHE_BYTES = 128 << 10  # Of one multiprocessor.
_LONGEST_SERIAL = 256  # The longest serial loop to give a thread, where a team could divide it.

# Costs, in the instructions of a wave. A multiprocessor issues four in a cycle.
_ISSUED_TOGETHER = 4
_PER_ITERATION, _PER_TASK, _PER_SHUFFLE, _PER_EXCHANGE = 4, 12, 4, 30
_LINE, _PER_LINE = 128, 4  # The cache serves one line in a cycle.
_SECTOR, _PER_SECTOR = 32, 8  # Memory delivers one sector in about two cycles.
_MEMORY_WAIT, _CACHE_WAIT, _BARRIER_WAIT = 400, 40, 60  # In cycles, which other waves can fill.


def cache_share(threads: int) -> int:
    """The bytes of the L1 cache that so many threads can count on."""
    return _CACHE_BYTES * threads // RESIDENT


class _Access(NamedTuple):
    """A load or store. `buffer` is None for a table. A reread follows an earlier loop's read."""

    buffer: int | None
    offset: Affine
    itemsize: int
    is_write: bool
    is_reread: bool = False


class CostModel:
    """The costs of a kernel's loops. Each table is keyed by axis, with None for the root.

    Attributes:
        cost: The instructions of one iteration, without inner loops.
        work: The instructions of the whole loop, for a single thread.
        table_bytes: The shared memory for the tables within the loop.
    """

    def __init__(self, kernel: k.Kernel, root: Loop, target: CodegenTarget) -> None:
        self.kernel, self.root, self.target = kernel, root, target
        self.loops = {loop.axis: loop for loop in root.walk()}
        self._apparent = kernel.apparent_offsets()
        self._read: dict[tuple[int, ...], int | None] = {}
        self.accesses = {axis: list(self._accesses(loop)) for axis, loop in self.loops.items()}
        self.cost: dict[int | None, int] = {}
        self.work: dict[int | None, int] = {}
        self.table_bytes: dict[int | None, int] = {}
        for axis, loop in reversed(self.loops.items()):
            values, inner = [kernel.values[value_id] for value_id in loop.values()], loop.inner()
            self.cost[axis] = 1 + 2 * len(loop.folds) + sum(value.cost for value in values)
            within = sum(self.work[child.axis] for child in inner)
            self.work[axis] = self.extent(axis) * (self.cost[axis] + within)
            self.table_bytes[axis] = sum(self.table_bytes[child.axis] for child in inner) + sum(
                table_length(op.size) * dtype.itemsize
                for op, _, dtype in values
                if isinstance(op, k.Table)
            )

    def extent(self, axis: int | None) -> int:
        """How many positions a loop has."""
        return 1 if axis is None else self.kernel.axes[axis].extent

    def _accesses(self, loop: Loop) -> Iterator[_Access]:
        values = self.kernel.values
        for value_id in loop.values():
            op, _, dtype = values[value_id]
            if isinstance(op, k.Gather):
                yield _Access(op.buffer, self._apparent[value_id], dtype.itemsize, False)
            elif isinstance(op, k.Scatter):
                yield _Access(op.buffer, op.offset, dtype.itemsize, True)
            elif isinstance(op, k.Lookup):
                yield _Access(None, op.offset, dtype.itemsize, False)
            elif isinstance(op, k.Read):
                pattern = (op.buffer, *(stride for _, stride in op.offset.terms))
                is_reread = self._read.setdefault(pattern, loop.axis) != loop.axis
                yield _Access(op.buffer, op.offset, dtype.itemsize, False, is_reread)
        if loop.fills is not None:
            table, _, dtype = values[loop.fills]
            assert isinstance(table, k.Table)
            yield _Access(None, table.offset, dtype.itemsize, True)
        for buffer, offset, value_id in loop.writes:
            yield _Access(buffer, offset, values[value_id].dtype.itemsize, True)

    def time(self, teams: Teams) -> tuple[bool, float]:
        """A sort key: whether some thread would loop serially over a long axis, then the cycles."""
        counts = {axis: ceil_div(self.extent(axis), block) for axis, block in teams.blocks.items()}
        next_task = next((axis for axis in reversed(counts) if counts[axis] > 1), None)
        is_serial = False

        def cost(loop: Loop, team_axis: int | None, vector: int | None) -> tuple[float, float]:
            """One thread's latency in cycles, and the issue slots that its wave uses."""
            nonlocal is_serial
            axis = loop.axis
            team_axis = axis if axis in teams.distributed else team_axis
            vector = axis if axis in teams.lanes else vector
            issued = _PER_ITERATION + self.cost[axis] * teams.lanes.get(vector, (1, 1))[0]
            wait = traffic = 0
            for access in self.accesses[axis]:
                lines, sectors = _footprint(access, teams, team_axis, vector, next_task)
                is_cached = access.buffer is None or self._is_cached(access, axis, teams)
                traffic += _PER_LINE * lines + (0 if is_cached else _PER_SECTOR * sectors)
                if not access.is_write:
                    wait = max(wait, _CACHE_WAIT if is_cached else _MEMORY_WAIT)
            body: list[tuple[float, float]] = [(issued + wait, issued + traffic)]
            body += [cost(child, team_axis, vector) for child in loop.inner()]
            iterations = 1
            if axis is not None:
                length = teams.blocks.get(axis, self.extent(axis))
                iterations = ceil_div(length, teams.loop_step(axis))
                is_long = iterations * teams.lanes.get(axis, (1, 1))[0] > _LONGEST_SERIAL
                is_serial |= is_long and (teams.size == 1 or team_axis not in (None, axis))
            latency, slots = (iterations * sum(column) for column in zip(*body, strict=True))
            if axis in teams.distributed and loop.folds:
                shuffles, exchanges = self._merges(teams)
                issued = len(loop.folds) * (_PER_SHUFFLE * shuffles + _PER_EXCHANGE * exchanges)
                return latency + issued + _BARRIER_WAIT * exchanges, slots + issued
            return latency, slots

        latency, slots = (_PER_TASK + cycles for cycles in cost(self.root, None, None))
        threads = math.prod(counts.values()) * teams.size / self.target.spec.units
        cycles = latency * max(1, threads / RESIDENT) + slots * threads / WAVE / _ISSUED_TOGETHER
        return is_serial, cycles

    def _is_cached(self, access: _Access, scope: int | None, teams: Teams) -> bool:
        """Whether a read repeats others, and all that is read in between fits the L1 cache."""
        loops = path(self.kernel.axes, scope)
        moving = [axis for axis in loops if access.offset.stride(axis)]
        if access.is_write or not (access.is_reread or moving != loops):
            return False
        is_common = moving == loops[len(loops) - len(moving) :]  # To all tasks.
        if is_common and not access.is_reread:
            return access.itemsize * math.prod(map(self.extent, moving)) <= _CACHE_BYTES
        per_task = math.prod(teams.blocks.get(axis, self.extent(axis)) for axis in moving)
        return access.itemsize * per_task <= cache_share(teams.size)

    def _merges(self, teams: Teams) -> tuple[int, int]:
        """How many shuffles and exchanges through shared memory finish a team's reduction."""
        bits, warp = teams.size.bit_length() - 1, self.target.spec.warp
        shuffles = 0 if teams.by_columns else min(bits, warp.bit_length() - 1)
        return shuffles, ceil_div(bits - shuffles, BITS_PER_EXCHANGE)


def _footprint(
    access: _Access, teams: Teams, team_axis: int | None, vector: int | None, next_task: int | None
) -> tuple[int, int]:
    """The lines and sectors that a wave touches, for all the lanes of an access."""
    offset, (lanes, step) = access.offset, teams.lanes.get(vector, (1, 1))
    member = offset.stride(team_axis) * (lanes if team_axis == vector and step == 1 else 1)
    task = 0 if next_task is None else offset.stride(next_task) * teams.blocks[next_task]
    members = 1 if teams.by_columns else min(teams.size, WAVE)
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
