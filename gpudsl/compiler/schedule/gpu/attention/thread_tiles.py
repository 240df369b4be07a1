"""Attention on any GPU and in any dtype: each thread multiplies a small tile of its own.

A block's 16 x 16 threads each score a few queries against a few keys, all-reduce each query's
maximum and total weight, and pass the weights through shared memory to the product with the values.
"""

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.attention import RUN, Attention
from gpudsl.compiler.schedule.gpu.attention.online_softmax import Merge, OnlineSoftmax, Softmax
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.compiler.schedule.gpu.k_tiles import KTile

SIDE = 16  # A block is a square of threads.
SHARED_BYTES = 31 << 10  # The most that it takes.


class ThreadTiles(OnlineSoftmax):
    """A thread has `height` queries, from `row` on, as the lanes of its scores."""

    name, depth = "attention", SIDE

    @classmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        return True

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, attn, SIDE**2)
        self.height = ACCESS_BYTES // self.dtype.itemsize
        self.side = SIDE * self.height
        self.width = self.height * (1 if kernel.axes[attn.column].extent <= self.side else 2)
        self.sizes = {attn.row: self.side, attn.key: self.side, attn.column: SIDE * self.width}
        self.vectors = 1, self.width
        self.resident = 1 if self.runs or self.dtype.itemsize > 4 else 2
        down, self.member = self.divmod(self.thread, SIDE)
        self.row = down * self.height

        axes = attn.column, attn.key
        self.values = self.k_tile("b", attn.value, axes, SIDE * self.width, k_inner=False)
        pitch = self.side + self.height
        memory = self.shared("weights", self.dtype, self.side * pitch)
        self.weights = KTile(attn.result, attn.row, attn.key, self.side, False, memory, 1, pitch)
        self.partials = self.weights._replace(memory=self.shared("a", self.dtype, SIDE * pitch))

    def add_tile(self, state: Softmax, first: Term, following: Term, stop: Term) -> None:
        attn, self.origin[self.attn.key] = self.attn, first
        row, key = self.origin[attn.row] + self.row, first + self.member * self.height
        scores = [
            self.score(x.get(), {attn.row: row, attn.key: key + lane}, attn.row, self.height)
            for lane, x in enumerate(self.products())
        ]
        weights, old_share = self.weigh(state, scores)
        for lane, weight in enumerate(weights):
            self.put(self.weights, self.member * self.height + lane, weight)
        for lane, new in enumerate(self.weighted_values()):
            self.add_to_mean(state, lane, 0, old_share, new.get())

    def put(self, tile: KTile, term: Term, rows: Term) -> None:
        access = self.shared_access(tile.memory, tile.offset(self.row, term))
        self.builder.store(access, rows)

    def add_outer(self, sums: list[Accumulator], factors: Term, vector: Term) -> None:
        for lane, total in enumerate(sums):
            total.set(factors.extract(lane, 1).mad(vector, total.get()))

    def products(self) -> list[Accumulator]:
        """For each of this thread's keys, its dot products with this thread's queries."""
        depth = self.attn.depth
        if depth is not None and self.kernel.axes[depth].extent <= RUN:
            return self.partial_products(0, self.extent(depth))
        sums = [self.filled(0.0, self.height) for _ in range(self.height)]
        if depth is not None:
            with self.builder.loop(0, self.extent(depth), RUN, entered=True) as first:
                run = self.partial_products(first, (first + RUN).apply("min", self.extent(depth)))
                for total, part in zip(sums, run, strict=True):
                    total.set(total.get() + part.get())
        return sums

    def partial_products(self, start: Term | int, stop: Term) -> list[Accumulator]:
        b, attn = self.builder, self.attn
        row, key, left, right, depth = attn.row, attn.key, attn.left, attn.right, attn.depth
        assert left is not None
        assert right is not None
        assert depth is not None
        sums = [self.filled(0.0, self.height) for _ in range(self.height)]
        queries = self.k_tile("a", left, (row, depth), self.side, k_inner=False)
        keys = self.k_tile("b", right, (key, depth), self.side, k_inner=False)
        with b.loop(start, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(queries, first, stop) + self.fetch(keys, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.load_row(keys, self.member * self.height, term, self.height)
                vector = self.load_row(queries, self.row, term, self.height)
                self.add_outer(sums, factors, vector)
        return sums

    def all_reduce(self, merge: Merge, own: Term) -> Term:
        self.barrier()
        self.put(self.partials, self.member, own)
        self.barrier()
        b = self.builder
        merged = Accumulator(self.load_row(self.partials, self.row, b.literal(0), self.height))
        with b.loop(1, b.size("members", SIDE)) as member:  # Unrolled, it spills registers.
            so_far = merged.get()
            merged.set(merge(so_far, self.load_row(self.partials, self.row, member, self.height)))
        return merged.get()

    def weighted_values(self) -> list[Accumulator]:
        """For each of this thread's queries, the weighted sum of this tile's values."""
        b, start = self.builder, self.origin[self.attn.key]
        stop = (start + self.side).apply("min", self.extent(self.attn.key))
        sums = [self.filled(0.0, self.width) for _ in range(self.height)]
        with b.loop(start, stop, self.depth, entered=True) as first:
            self.publish(self.fetch(self.values, first, stop))
            with b.loop(0, self.depth) as term:
                factors = self.load_row(self.weights, self.row, first - start + term, self.height)
                vector = self.load_row(self.values, self.member * self.width, term, self.width)
                self.add_outer(sums, factors, vector)
        return sums

    def finish_rows(self, state: Softmax) -> None:
        top, total = state.maximum.get(), state.total.get()
        for lane, (mean,) in enumerate(state.means):
            means = [(self.member * self.width, mean.get())]
            self.write_means(self.row + lane, means, top.extract(lane, 1), total.extract(lane, 1))
