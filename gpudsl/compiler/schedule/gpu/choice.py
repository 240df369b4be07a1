"""Chooses how threads share out a kernel's loops: the cheapest of all the ways that are valid."""

import itertools
import math
from collections.abc import Iterator

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, CodegenTarget, is_aligned
from gpudsl.compiler.schedule.gpu.costs import WAVE, Survey
from gpudsl.compiler.schedule.gpu.teams import Teams

_TEAMS, _TEAMS_APART = (1, 4, 8, 32, 64, 128), (8, 32)
_MOST_LANES_APART = 4  # Each lane is combined across the team on its own.
_MOST_VECTOR_COST = 1600  # Lanes are copies of the code, and take registers.
_RECOMPUTE_RATIO = 4  # A task does this much more than it repeats of the loops around it.


def choose_teams(kernel: k.Kernel, top: Loop, target: CodegenTarget) -> Teams:
    """The cheapest choice. It depends only on the shapes and the target."""
    choices = _Choices(kernel, top, target)
    return min(choices.candidates(), key=choices.time)


class _Choices(Survey):
    def candidates(self) -> Iterator[Teams]:
        threads, grid = self.target.threads, self.kernel.grid
        spreads = dict.fromkeys(
            frozenset(self.spreadable(self.top, columns, deep))
            for columns, deep in itertools.product((True, False), repeat=2)
        )
        sizes = [(size, False) for size in (*(x for x in _TEAMS if x < threads), threads)]
        sizes += [(size, True) for size in _TEAMS_APART if size < threads]
        if len(self.loops) == len(grid) + 1:  # With nothing to merge, a team only interleaves.
            sizes = [(1, False), (WAVE, False)]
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
        values = (at for each in self.loops[axis].walk() for at in each.values())
        if not all(each.is_plain for each in self.kernel.programs(values)):
            return 1, 1  # Threads can go their own ways, and lanes cannot.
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
        return (lanes, members) if members >= WAVE else (1, 1)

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
