"""Emits a kernel that is built around a scan: reduce-then-scan, with no wait for another block.

A team of threads takes a row, or a chunk of one, a tile at a time. Each thread scans its own short
runs, the team scans their totals, and a carry goes on to the next tile. Where rows are cut into
chunks, an earlier launch has stored the total of each, and a team starts by reducing those before
its own.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import TypeAlias

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term, stack
from gpudsl.compiler.loops.monoids import State
from gpudsl.compiler.lower.scan_ops import state_words
from gpudsl.compiler.schedule.gpu.block_scan import choose, team_scan
from gpudsl.compiler.schedule.gpu.combine import from_words, to_words
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.gpu.scan_states import Carry, States
from gpudsl.compiler.schedule.gpu.scan_tiles import Tile, choose_tile

# Where states have several parts, so few threads share a unit's registers. Left to itself, ptxas
# spills a few of them to fit one more block.
_RESIDENT_THREADS = 512

# Unrolling leaves several scans side by side. Each is known by its operands.
_Operands: TypeAlias = tuple[int, ...]
# Gives the states of one scan's elements, in the access at a position of the scanned axis.
_Load: TypeAlias = Callable[[_Operands, Term], list[State]]


def emit_scan(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for `kernel`, or None if it has no scan."""
    scans = {n: op for n, (op, _, _) in enumerate(kernel.values) if isinstance(op, k.BlockScan)}
    if not scans:
        return None
    emitter = _Emitter(kernel, scans, target)
    is_simple = len(emitter.states.identity) == 1
    resident = 0 if is_simple else ceil_div(_RESIDENT_THREADS, target.threads)
    return emitter.finish("scan")._replace(resident=resident)


class _Emitter(BlockContext):
    """All threads must reach each barrier, so one that is past the end repeats the last access."""

    def __init__(
        self, kernel: k.Kernel, scans: dict[int, k.BlockScan], target: CodegenTarget
    ) -> None:
        super().__init__(kernel, target, target.threads)
        self.scans, self.op = scans, next(iter(scans.values()))
        self.operands = list(dict.fromkeys(kernel.values[x].operands for x in scans))
        (_, _, dtype), (iteration, _, _) = (kernel.values[x] for x in self.operands[0][:2])
        assert isinstance(iteration, k.Position)
        ((self.axis, _),) = iteration.offset.terms
        self.span = self.op.chunk or kernel.axes[self.axis].extent
        words = len(self.operands) * state_words(self.op.monoid, dtype, self.op.inputs)
        self.tile = tile = choose_tile(kernel, self.axis, self.span, words, target)
        self.layout = str(tile)
        self.states = States(self.builder, self.op, dtype, tile.lanes // tile.step)
        # The prologue's `terms` and `results` at each position, which the epilogue may need too.
        self.loaded: dict[ir.Operand, tuple[dict[int, Term], dict[int, list[Term]]]] = {}

        per_block, self.first_bit = self.threads // tile.team, 0
        if tile.columns is not None:
            self.member, team = self.divmod(self.thread, per_block)
            self.first_bit = per_block.bit_length() - 1
        elif per_block > 1:
            team, self.member = self.divmod(self.thread, tile.team)
        else:  # The compiler then sees that the loops' bounds are uniform.
            team, self.member = self.thread.like(0), self.thread
        self.shares_barriers = 1 < tile.team < self.threads  # With teams that have other tasks.
        sizes = {self.axis: self.span, tile.columns: tile.lanes}
        self.counts = {x: ceil_div(kernel.axes[x].extent, sizes.get(x, 1)) for x in kernel.grid}
        with (
            self.grid_stride_loop(math.prod(self.counts.values()), per_block) as (first, total),
            ExitStack() as columns,
        ):
            self.has_task = first + team < total
            self.index |= self.unflatten((first + team).apply("min", total - 1), self.counts)
            if (axis := tile.columns) is not None:
                column = self.index[axis] * tile.lanes
                columns.enter_context(self.vectorised(axis, column, self.extent(axis), tile.lanes))
            self.task(self.index[self.axis])

    def task(self, chunk: Term) -> None:
        b, span = self.builder, self.builder.size("span", self.span)
        self.start, self.stop = b.literal(0), self.extent(self.axis)
        initial = dict.fromkeys(self.operands, self.states.identity)
        if self.op.chunk:
            self.start = chunk * span
            self.stop = self.stop.apply("min", self.start + span)
            initial = self.earlier_chunks(chunk)
        bound = span if self.shares_barriers else self.stop - self.start
        if self.op.word is None:
            self.scan(initial, bound)
        else:
            self.store_totals(self.total(self.tile, self.elements, self.stop, bound))

    def earlier_chunks(self, chunk: Term) -> dict[_Operands, State]:
        """The total of the chunks before `chunk`."""

        def load(operands: _Operands, position: Term) -> list[State]:
            words, self.index[self.axis] = operands[1 + self.op.inputs :], position
            self.compute(words)
            lanes = self.states.identity[0].lanes
            return [from_words(self.states.identity, (self.terms[x].splat(lanes) for x in words))]

        count = self.builder.size("chunks", self.counts[self.axis])
        bound = count if self.shares_barriers else chunk.apply("max", 1)
        return self.total(Tile(self.tile.team, self.tile.team), load, chunk, bound)

    def positions(self, tile: Tile, origin: Term) -> list[list[Term]]:
        """For each of this thread's runs in the tile from `origin`, where its accesses start."""
        group, place = self.divmod(self.member, tile.group)
        first = origin + (group * (tile.runs * tile.group) + place) * (tile.accesses * tile.step)
        return [
            [
                first + (run * tile.group * tile.accesses + n) * tile.step
                for n in range(tile.accesses)
            ]
            for run in range(tile.runs)
        ]

    @contextmanager
    def at(self, position: Term) -> Iterator[None]:
        """Goes to the access at `position`, or to the task's last if it is past that."""
        step = self.tile.step
        first = position.apply("min", self.stop - 1 & -step)
        if self.tile.columns is None:
            with self.vectorised(self.axis, first, self.stop, step):
                yield
        else:
            self.index[self.axis] = first
            yield

    def elements(self, operands: _Operands, position: Term) -> list[State]:
        """Runs the prologue at `position`."""
        inputs, lanes = [operands[0], *operands[2 : 1 + self.op.inputs]], self.tile.lanes
        self.terms, self.results = self.loaded.setdefault(position.operand, ({}, {}))
        with self.at(position):
            self.complete(inputs)
        state = self.states.of(*(self.terms[x].splat(lanes) for x in inputs))
        if self.tile.step == 1:
            return [state]
        return [tuple(x.extract(lane, 1) for x in state) for lane in range(lanes)]

    def total(self, tile: Tile, load: _Load, stop: Term, bound: Term) -> dict[_Operands, State]:
        """The team's totals of the positions below `stop`. It loops as far as `bound`."""
        states = self.states
        carries = {x: Carry(states, states.identity) for x in self.operands}
        with self.builder.loop(0, bound, tile.length, entered=True) as origin:
            for operands, carry in carries.items():
                totals = []
                for run in self.positions(tile, origin):
                    terms = (
                        choose(position + lane < stop, state, states.identity)
                        for position in run
                        for lane, state in enumerate(load(operands, position))
                    )
                    totals.append(reduce(states.extend, terms))
                if states.operator.commutes:  # The members then need to meet only at the end.
                    carry.add(reduce(states.merge, totals))
                else:
                    carry.add(self.scan_runs(tile, totals)[1])
        totals = [carry.get() for carry in carries.values()]
        if states.operator.commutes:
            bits = tile.team.bit_length() - 1
            _, totals = team_scan(self, states.operator, totals, self.first_bit, bits)
        return dict(zip(carries, totals, strict=True))

    def scan_runs(self, tile: Tile, totals: list[State]) -> tuple[list[State], State]:
        """From the totals of a thread's runs: the tile's total before each, and its whole total."""
        op, low = self.states.operator, tile.group.bit_length() - 1
        within, totals = team_scan(self, op, totals, self.first_bit, low)
        *between, total = itertools.accumulate(totals, op.merge)
        high = tile.team.bit_length() - 1 - low
        (earlier,), (total,) = team_scan(self, op, [total], self.first_bit + low, high)
        starts = [earlier, *(op.merge(earlier, x) for x in between)]
        return list(map(op.merge, starts, within)), total

    def scan(self, initial: dict[_Operands, State], bound: Term) -> None:
        """What lies past the end changes only results that are dropped, so it is not masked."""
        states, tile = self.states, self.tile
        carries = {x: Carry(states, state) for x, state in initial.items()}
        with self.builder.loop(0, bound, tile.length, entered=True) as offset:
            runs, results = self.positions(tile, self.start + offset), {}
            for operands, carry in carries.items():
                loaded = [[x for at in run for x in self.elements(operands, at)] for run in runs]
                running = [list(itertools.accumulate(run, states.extend)) for run in loaded]
                before, total = self.scan_runs(tile, [run[-1] for run in running])
                carried = carry.get()
                results[operands] = [
                    states.result(states.extend(states.merge(carried, start), state))
                    for start, run in zip(before, running, strict=True)
                    for state in run
                ]
                carry.add(total)
            for number, position in enumerate(itertools.chain(*runs)):
                self.terms, self.results = self.loaded[position.operand]
                for value_id in self.scans:
                    own = results[self.kernel.values[value_id].operands]
                    self.terms[value_id] = stack(own[number * tile.step :][: tile.step])
                with self.builder.when(self.has_task & (position < self.stop)), self.at(position):
                    self.store()

    def store_totals(self, totals: dict[_Operands, State]) -> None:
        self.index[self.axis] = self.start
        for value_id, op in self.scans.items():
            assert op.word is not None
            self.terms[value_id] = to_words(totals[self.kernel.values[value_id].operands])[op.word]
        with self.builder.when(self.has_task & (self.member == 0)):
            self.write(self.kernel.writes)

    def store(self) -> None:
        """Runs the epilogue."""
        self.complete([write.value for write in self.kernel.writes])
        for value_id, (op, operands, _) in enumerate(self.kernel.values):
            if isinstance(op, k.Scatter):
                self.complete(operands)
                self.scatter(value_id, op)
        self.write(self.kernel.writes)
