"""Chooses a kernel's teams: enumerates the valid mappings to threads, and takes the cheapest."""

import itertools
import math
from collections.abc import Iterator

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES, is_aligned
from gpudsl.compiler.schedule.gpu.costs import WAVE, CostModel
from gpudsl.compiler.schedule.gpu.teams import Teams
from gpudsl.compiler.schedule.tasks import choose_blocks

_TEAM_SIZES, _COLUMN_TEAM_SIZES = (1, 4, 8, 32, 64, 128), (8, 32)  # The sizes to try.
_MOST_COLUMN_LANES = 4  # Each lane needs its own reduction across the team.
_MOST_VECTOR_COST = 1600  # Lanes are copies of the code, and take registers.


def choose_teams(kernel: k.Kernel, root: Loop, target: CodegenTarget) -> Teams:
    """The cheapest choice. It depends only on the shapes and the target."""
    choices = _Choices(kernel, root, target)
    return min(choices.candidates(), key=choices.time)


class _Choices(CostModel):
    def candidates(self) -> Iterator[Teams]:
        threads, grid = self.target.threads, self.kernel.grid
        distributions = dict.fromkeys(
            frozenset(self.distributable(self.root, columns, deep))
            for columns, deep in itertools.product((True, False), repeat=2)
        )
        sizes = [(size, False) for size in (*(x for x in _TEAM_SIZES if x < threads), threads)]
        sizes += [(size, True) for size in _COLUMN_TEAM_SIZES if size < threads]
        if len(self.loops) == len(grid) + 1:  # With no reduction, a team only interleaves lanes.
            sizes = [(1, False), (WAVE, False)] if grid else [(1, False)]
        table_budget = self.target.spec.shared_bytes // 2
        for (size, by_columns), distributed in itertools.product(sizes, distributions):
            if size < threads and threads // size * self.table_bytes[None] > table_budget:
                continue
            if by_columns and (not grid or grid[-1] in distributed):
                continue
            teams = Teams(size, by_columns, distributed, {}, {})
            axes = grid[-1:] if by_columns else distributed
            lanes = {axis: self.lanes(teams, axis) for axis in axes}
            yield self.with_blocks(teams)
            if wide := {axis: pair for axis, pair in lanes.items() if pair[0] > 1}:
                yield self.with_blocks(teams._replace(lanes=wide))

    def distributable(self, parent: Loop, columns: bool, deep: bool) -> Iterator[int]:
        """One axis on each path to distribute. A team shares a table, so none encloses a table.

        `columns` prefers the grid's last axis to the loops within it, and `deep` prefers the
        innermost loop of a nested reduction to the outermost.
        """
        ordered = self.kernel.ordered_axes()
        for loop in parent.inner():
            assert loop.axis is not None
            if loop.axis in self.kernel.grid:
                wanted = columns and loop.axis == self.kernel.grid[-1]
            else:
                wanted = not deep
            is_last = all(nested is loop or nested.axis in ordered for nested in loop.walk())
            is_chosen = is_last or (wanted and not self.table_bytes[loop.axis])
            if is_chosen and loop.axis not in ordered:
                yield loop.axis
            else:
                yield from self.distributable(loop, columns, deep)

    def lanes(self, teams: Teams, axis: int) -> tuple[int, int]:
        """How many positions of `axis` a thread should take at once, and how far apart."""
        within = [nested.axis for nested in self.loops[axis].walk() if nested.axis is not None]
        moving = [x for inner in within for x in self.accesses[inner] if x.offset.stride(axis)]
        sizes = [access.itemsize for access in moving if abs(access.offset.stride(axis)) == 1]
        limits = [self.kernel.axes[inner].limit for inner in within]
        if not sizes or self.table_bytes[axis] or any(x and x.stride(axis) for x in limits):
            return 1, 1
        values = (value_id for nested in self.loops[axis].walk() for value_id in nested.values())
        if not all(program.is_plain for program in self.kernel.programs(values)):
            return 1, 1  # Threads can diverge, and lanes would have to be masked.
        members = 1 if teams.by_columns else teams.size
        most = _MOST_COLUMN_LANES if teams.by_columns else ACCESS_BYTES
        lanes = min(ACCESS_BYTES // max(sizes), most)
        cost = sum(self.cost[inner] for inner in within)
        while lanes > 1 and (lanes * cost > _MOST_VECTOR_COST or lanes > self.extent(axis)):
            lanes //= 2
        unaligned = [access for access in moving if not is_aligned(access.offset, axis, lanes)]
        if len(unaligned) < len(moving) and not any(access.is_write for access in unaligned):
            return lanes, 1
        return (lanes, members) if members >= WAVE else (1, 1)

    def with_blocks(self, teams: Teams) -> Teams:
        """Makes each task one iteration, or longer if it would repeat too much outer work."""
        forced = {x: self.extent(x) for x in self.kernel.grid[-1:] if teams.by_columns}
        blocks = choose_blocks(self.kernel, self.root, math.inf, self.work, teams.loop_step, forced)
        return teams._replace(blocks=blocks)
