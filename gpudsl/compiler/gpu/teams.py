"""Chooses how threads share out a kernel's loops.

The grid is cut into tasks, and a *team* of threads runs the whole nest for each one. On every path
through the nest, one loop is *spread* over the team: the loops around it are run by all members in
step, and those within it by each alone. So a team of one is a plain elementwise kernel, and a team
of a warp or a block reduces a row. The cheapest choice under a simple count of instructions, memory
sectors and waits wins.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.gpu.frame import ACCESS_BYTES, Target, is_aligned

RESIDENT = 2048  # Threads that one unit keeps in flight.
LONG = 256  # No thread loops alone over more terms than this where a team could.

_WAVE, _SECTOR = 32, 32  # Threads whose accesses are served together, and in how many bytes.
_SMALL_TEAMS, _TEAMS_APART = (1, 4, 32), (8, 32)
_MOST_LANES_APART = 4  # Each lane is combined across the team on its own.
_MOST_VECTOR_COST = 1600  # Lanes are copies of the code, and take registers.
_RECOMPUTE_RATIO = 4  # A task does this much more than it repeats of the loops around it.

# Costs, in instructions. They come from the ratios of current GPUs: a unit issues four instructions
# in a cycle and is sent about a sector, and a load that compilers overlap with a few others waits
# for a hundred or two.
_ISSUED_TOGETHER, _PER_SECTOR, _PER_WAIT = 4, 4, 150
_PER_PASS, _PER_TASK, _PER_SHUFFLE, _PER_EXCHANGE = 4, 12, 8, 60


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

    def pass_length(self, axis: int) -> int:
        """How many positions of `axis` the team covers in one pass."""
        return self.lanes.get(axis, (1, 1))[0] * (self.size if axis in self.spread else 1)


def table_length(size: int) -> int:
    """The room for a table: whole vectors, and one of few sizes, since it is part of the code."""
    return max(ACCESS_BYTES, 1 << (size - 1).bit_length())


def choose_teams(kernel: k.Kernel, top: Loop, target: Target) -> Teams:
    """The cheapest choice. It depends only on the shapes and the target."""
    model = _Model(kernel, top, target)
    return min(model.candidates(), key=model.time)


class _Access(NamedTuple):
    offset: Affine
    itemsize: int
    is_write: bool
    in_buffer: bool


class _Model:
    def __init__(self, kernel: k.Kernel, top: Loop, target: Target) -> None:
        self.kernel, self.top, self.target = kernel, top, target
        self.loops = {loop.axis: loop for loop in top.walk()}
        self.accesses = {axis: list(self.accesses_of(loop)) for axis, loop in self.loops.items()}
        self.cost = {
            axis: 1 + 2 * len(loop.folds) + sum(kernel.values[at].cost for at in loop.values())
            for axis, loop in self.loops.items()
        }
        self.work: dict[int | None, int] = {}  # Of running each loop once, in one thread.
        self.table_bytes: dict[int | None, int] = {}
        for axis, loop in reversed(self.loops.items()):
            inner = [each.axis for each in loop.inner()]
            self.work[axis] = self.extent(axis) * (
                self.cost[axis] + sum(map(self.work.__getitem__, inner))
            )
            self.table_bytes[axis] = sum(map(self.table_bytes.__getitem__, inner)) + sum(
                table_length(op.size) * dtype.itemsize
                for op, _, dtype in (kernel.values[at] for at in loop.values())
                if isinstance(op, k.Table)
            )

    def extent(self, axis: int | None) -> int:
        return 1 if axis is None else self.kernel.axes[axis].extent

    def accesses_of(self, loop: Loop) -> Iterator[_Access]:
        values = self.kernel.values
        for op, _, dtype in (values[at] for at in loop.values()):
            if isinstance(op, k.Read | k.Lookup):
                yield _Access(op.offset, dtype.itemsize, False, isinstance(op, k.Read))
        if loop.fills is not None:
            table, _, dtype = values[loop.fills]
            assert isinstance(table, k.Table)
            yield _Access(table.offset, dtype.itemsize, True, False)
        for write in loop.writes:
            yield _Access(write.offset, values[write.value].dtype.itemsize, True, True)

    def candidates(self) -> Iterator[Teams]:
        threads, grid = self.target.threads, self.kernel.grid
        spreads = dict.fromkeys(
            frozenset(self.spreadable(self.top, columns, deep))
            for columns, deep in itertools.product((True, False), repeat=2)
        )
        sizes = [(size, False) for size in dict.fromkeys((*_SMALL_TEAMS, threads))]
        sizes += [(size, True) for size in _TEAMS_APART if size < threads]
        room = self.target.profile.shared_bytes // 2
        for (size, apart), spread in itertools.product(sizes, spreads):
            if size < threads and threads // size * self.table_bytes[None] > room:
                continue
            if apart and (not grid or grid[-1] in spread):
                continue
            teams = Teams(size, apart, spread, {}, {})
            wide = {axis: self.lanes(teams, axis) for axis in (grid[-1:] if apart else spread)}
            yield self.cut(teams)
            if any(lanes > 1 for lanes, _ in wide.values()):
                yield self.cut(teams._replace(lanes={a: x for a, x in wide.items() if x[0] > 1}))

    def spreadable(self, around: Loop, columns: bool, deep: bool) -> Iterator[int]:
        """One loop on each path. A table is the whole team's, so no loop around one is spread."""
        for loop in around.inner():
            assert loop.axis is not None
            if loop.axis in self.kernel.grid:
                wanted = columns and loop.axis == self.kernel.grid[-1]
            else:
                wanted = not deep
            if not loop.inner() or (wanted and not self.table_bytes[loop.axis]):
                yield loop.axis
            else:
                yield from self.spreadable(loop, columns, deep)

    def lanes(self, teams: Teams, axis: int) -> tuple[int, int]:
        within = [each.axis for each in self.loops[axis].walk() if each.axis is not None]
        moving = [x for each in within for x in self.accesses[each] if x.offset.stride(axis)]
        sizes = [each.itemsize for each in moving if abs(each.offset.stride(axis)) == 1]
        limits = [self.kernel.axes[each].limit for each in within]
        if not sizes or self.table_bytes[axis] or any(x and x.stride(axis) for x in limits):
            return 1, 1
        members = 1 if teams.apart else teams.size
        lanes = min(ACCESS_BYTES // max(sizes), _MOST_LANES_APART if teams.apart else ACCESS_BYTES)
        cost = sum(self.cost[each] for each in within)
        while lanes > 1 and (lanes * cost > _MOST_VECTOR_COST or lanes > self.extent(axis)):
            lanes //= 2
        aligned = [is_aligned(each.offset, axis, lanes) for each in moving]
        if any(aligned) and all(
            x for x, each in zip(aligned, moving, strict=True) if each.is_write
        ):
            return lanes, 1
        return (lanes, members) if members >= _WAVE else (1, 1)

    def cut(self, teams: Teams) -> Teams:
        """Tasks as small as a pass, unless they would then repeat too much of what is around."""
        blocks: dict[int | None, int] = {}
        wanted, loop = math.inf, self.top
        for axis in self.kernel.grid:
            around = sum(self.work[each.axis] for each in loop.inner() if each.axis != axis)
            if around:
                wanted = min(wanted, self.work[axis] / (_RECOMPUTE_RATIO * around))
            length = teams.pass_length(axis)
            passes = -(-self.extent(axis) // length)
            pieces = max(1, int(min(passes, wanted)))
            if teams.apart and axis == self.kernel.grid[-1]:
                pieces = passes
            blocks[axis] = -(-passes // pieces) * length
            wanted, loop = wanted / pieces, self.loops[axis]
        return teams._replace(blocks=blocks)

    def time(self, teams: Teams) -> tuple[bool, float]:
        """Whether some thread would loop alone over a long axis, and then the cost."""
        counts = {axis: -(-self.extent(axis) // block) for axis, block in teams.blocks.items()}
        next_task = next((axis for axis in reversed(counts) if counts[axis] > 1), None)
        alone = False

        def cost(loop: Loop, spread: int | None, vector: int | None) -> tuple[float, float]:
            """The time that one thread takes, and the share of a unit that its warp does."""
            nonlocal alone
            axis = loop.axis
            spread = axis if axis in teams.spread else spread
            vector = axis if axis in teams.lanes else vector
            issued: float = _PER_PASS + self.cost[axis] * teams.lanes.get(vector, (1, 1))[0]
            sectors = 0
            for access in self.accesses[axis]:
                instructions, each = _traffic(access, teams, spread, vector, next_task)
                issued += instructions
                sectors += instructions * each * access.in_buffer
            waits = any(each.in_buffer and not each.is_write for each in self.accesses[axis])
            own = (issued + _PER_WAIT * waits, issued + _PER_SECTOR * sectors)
            body = [own, *(cost(each, spread, vector) for each in loop.inner())]
            passes, after = 1, 0
            if axis is not None:
                length = teams.blocks.get(axis, self.extent(axis))
                passes = -(-length // teams.pass_length(axis))
                is_solo = teams.size == 1 or spread not in (None, axis)
                alone |= is_solo and passes > LONG and self.extent(spread) * LONG < passes**2
            if axis in teams.spread:
                after = len(loop.folds) * self.combining(teams)
            latency, share = (after + passes * sum(each) for each in zip(*body, strict=True))
            return latency, share

        latency, share = (_PER_TASK + each for each in cost(self.top, None, None))
        threads = math.prod(counts.values()) * teams.size / self.target.profile.units
        time = latency * max(1, threads / RESIDENT) + share * threads / _WAVE / _ISSUED_TOGETHER
        return alone, time

    def combining(self, teams: Teams) -> int:
        """The cost of merging one fold's parts."""
        bits, warp = teams.size.bit_length() - 1, self.target.profile.warp
        shuffled = 0 if teams.apart else min(bits, warp.bit_length() - 1)
        return _PER_SHUFFLE * shuffled + _PER_EXCHANGE * -(-(bits - shuffled) // 3)


def _traffic(
    access: _Access, teams: Teams, spread: int | None, vector: int | None, next_task: int | None
) -> tuple[int, int]:
    """How many instructions an access takes, and how many sectors each of them touches."""
    offset, itemsize, _, _ = access
    lanes, step = teams.lanes.get(vector, (1, 1))
    member = offset.stride(spread) * (lanes if spread == vector and step == 1 else 1)
    task = offset.stride(next_task) * teams.blocks.get(next_task, 0)
    members = 1 if teams.apart else min(teams.size, _WAVE)
    sectors = _sectors(member * itemsize, members, task * itemsize)
    is_whole = vector is None or (step == 1 and is_aligned(offset, vector, lanes))
    return 1 if is_whole or not offset.stride(vector) else lanes, sectors


@lru_cache(maxsize=1024)
def _sectors(member_bytes: int, members: int, task_bytes: int) -> int:
    places = (divmod(thread, members) for thread in range(_WAVE))
    return len({(task * task_bytes + member * member_bytes) // _SECTOR for task, member in places})
