"""Attention for a few queries, which is bound by the speed at which keys and values are read.

A team of adjacent threads reads a key and its value straight into registers, in 16-byte vectors,
and uses them for all the block's queries. Each team has a softmax of its own, over its share of the
keys. The teams are merged in order at the end.
"""

from gpudsl.base.integers import ceil_div, next_power_of_two, previous_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.builder import Term, stack
from gpudsl.compiler.schedule.attention import Attention, softmax_weight
from gpudsl.compiler.schedule.gpu.attention.lowering import SHORTEST_CHUNK
from gpudsl.compiler.schedule.gpu.attention.online_softmax import (
    Merge,
    OnlineSoftmax,
    Softmax,
    reciprocal,
)
from gpudsl.compiler.schedule.gpu.attention.thread_tiles import SIDE
from gpudsl.compiler.schedule.gpu.combine import combine

_THREADS = 128
_LINE = 8  # Threads whose vectors fill a cache line. A larger team repeats more exponentials.
_MOST_ELEMENTS = 16  # Of a head, for each thread.
_LOADS = 8  # That a thread has in flight.
_MOST_WORDS = 128  # Of a thread's registers, for its queries and their means.
_MOST_ROWS = 8


class Decoding(OnlineSoftmax):
    """A thread has every `team`th vector of a head, from the vector `member` on."""

    name = "decode attention"

    @classmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        return kernel.axes[attn.row].extent < SIDE

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, attn, _THREADS)
        self.lanes = {attn.column: self.lanes_for(attn.value)}
        if attn.depth is not None and attn.right is not None:
            self.lanes[attn.depth] = self.lanes_for(attn.right)
        lengths = {axis: kernel.axes[axis].extent for axis in self.lanes}
        vectors = max(ceil_div(lengths[axis], lanes) for axis, lanes in self.lanes.items())
        team = max(min(vectors, _LINE), ceil_div(max(lengths.values()), _MOST_ELEMENTS))
        self.team_size = next_power_of_two(team)
        self.teams = _THREADS // self.team_size
        self.team, self.member = self.divmod(self.thread, self.team_size)
        counts = {x: ceil_div(lengths[x], self.team_size * n) for x, n in self.lanes.items()}
        self.sizes = {x: counts[x] * self.team_size * n for x, n in self.lanes.items()}

        words = sum(self.sizes.values()) // self.team_size * self.dtype.itemsize // 4
        rows = min(next_power_of_two(kernel.axes[attn.row].extent), _MOST_ROWS)
        self.height = min(rows, previous_power_of_two(_MOST_WORDS // words))
        turns = previous_power_of_two(_LOADS // sum(counts.values()))
        keys = min(turns * self.teams, SHORTEST_CHUNK)
        self.sizes |= {attn.row: self.height, attn.key: keys}
        self.vectors = counts[attn.column], self.lanes[attn.column]

    def starts(self, axis: int) -> list[Term]:
        """Where this thread's vectors start in a head."""
        lanes = self.lanes[axis]
        return [self.member * lanes + x for x in range(0, self.sizes[axis], self.team_size * lanes)]

    def head(self, value_id: int, line: tuple[int, Term], axis: int) -> list[Term]:
        """This thread's vectors along `axis`, at a position on another axis."""
        points = (dict([line, (axis, start)]) for start in self.starts(axis))
        return [self.widened(value_id, at, axis, self.lanes[axis]) for at in points]

    def load_queries(self) -> None:
        row, left, depth = self.attn.row, self.attn.left, self.attn.depth
        if left is not None and depth is not None:
            rows = (self.origin[row] + lane for lane in range(self.height))
            self.queries = [self.head(left, (row, x), depth) for x in rows]

    def all_reduce(self, merge: Merge, own: Term) -> Term:
        return own  # All of a team have the same scores.

    def products(self, keys: list[Term]) -> list[Term | None]:
        """For each key, its dot products with the queries."""
        attn = self.attn
        if attn.right is None or attn.depth is None:
            return [None] * len(keys)

        def dot(query: list[Term], key: list[Term]) -> Term:
            total = self.builder.literal(0, self.dtype)
            for x, y in zip(query, key, strict=True):
                for lane in range(x.lanes):
                    total = x.extract(lane, 1).mad(y.extract(lane, 1), total)
            return total

        heads = [self.head(attn.right, (attn.key, key), attn.depth) for key in keys]
        sums = [stack([dot(query, key) for query in self.queries]) for key in heads]
        bits = self.team_size.bit_length() - 1
        return [total for (total,) in combine(self, [("sum", (x,)) for x in sums], 0, bits)]

    def add_tile(self, state: Softmax, first: Term, following: Term, stop: Term) -> None:
        attn = self.attn
        keys = [first + self.team + x for x in range(0, self.sizes[attn.key], self.teams)]
        values = [self.head(attn.value, (attn.key, key), attn.column) for key in keys]
        scores = [
            self.score(x, {attn.row: self.origin[attn.row], attn.key: key}, attn.row, self.height)
            for key, x in zip(keys, self.products(keys), strict=True)
        ]
        weights, old_share = self.weigh(state, scores)
        for row, means in enumerate(state.means):
            for vector, mean in enumerate(means):
                total = mean.get() * old_share.extract(row, 1)
                for weight, value in zip(weights, values, strict=True):
                    total = weight.extract(row, 1).mad(value[vector], total)
                mean.set(total)

    def finish_rows(self, state: Softmax) -> None:
        b, width = self.builder, self.sizes[self.attn.column]
        bits = self.team_size.bit_length() - 1, self.teams.bit_length() - 1
        ((top,),) = combine(self, [("max", (state.maximum.get(),))], *bits)
        weight = state.total.get() * softmax_weight(state.maximum.get(), top)
        ((total,),) = combine(self, [("sum", (weight,))], *bits)
        share = weight * reciprocal(total)
        memory = self.shared("means", self.dtype, self.teams * width)
        for row, means in enumerate(state.means):
            self.barrier()
            for start, mean in zip(self.starts(self.attn.column), means, strict=True):
                access = self.shared_access(memory, self.team * width + start)
                b.store(access, mean.get() * share.extract(row, 1))
            self.barrier()
            with b.loop(self.thread, width, _THREADS) as column:
                merged = self.filled(0.0, 1)
                with b.loop(0, self.teams) as team:
                    part = b.load(self.shared_access(memory, team * width + column), self.dtype, 1)
                    merged.set(merged.get() + part)
                statistics = top.extract(row, 1), total.extract(row, 1)
                self.write_means(b.literal(row), [(column, merged.get())], *statistics)
