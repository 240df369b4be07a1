"""What attention on all matrix units shares: FlashAttention-2's division of the work.

Each of a block's four warps has its own queries, and all share the tiles of keys and values. The
values are fetched during the first product, and the next keys during the second. Four adjacent
threads share each query, so its softmax takes two shuffles.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from gpudsl.base.dtypes import F32, U32
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.attention import Attention
from gpudsl.compiler.schedule.gpu.attention.online_softmax import Merge, OnlineSoftmax, Softmax
from gpudsl.compiler.schedule.gpu.context import WARP

WARPS = 4
_WIDEST = 128  # Wider heads leave too few registers.
STEP = 16  # Heads are padded with zeros to a multiple of this.


class WarpTiles(OnlineSoftmax):
    """Thread `4g + t` of a warp has its query `g`, and if it has 16 queries `g + 8` too.

    Attributes:
        fewest_rows: Fewer queries are better off with no matrix unit.
        heads: The padded depth and width, added up.
        lift: The weights, and so the means, are held multiplied by this power of two.
    """

    fewest_rows: ClassVar[int]
    lift = 1.0

    @classmethod
    def accepts(cls, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> bool:
        heads = (kernel.axes[x].extent for x in (attn.column, attn.depth) if x is not None)
        is_usual = max(heads) <= _WIDEST and kernel.values[attn.result].dtype == F32
        return is_usual and kernel.axes[attn.row].extent >= cls.fewest_rows

    def __init__(self, kernel: k.Kernel, target: CodegenTarget, attn: Attention) -> None:
        super().__init__(kernel, target, attn, WARPS * WARP)
        heads = (axis for axis in (attn.column, attn.depth) if axis is not None)
        self.sizes = {x: ceil_div(kernel.axes[x].extent, STEP) * STEP for x in heads}
        self.heads = sum(self.sizes.values())
        self.sizes[attn.row] = WARPS * 8 * self.height
        self.warp, self.lane = self.divmod(self.thread, WARP)
        self.group, self.member = self.divmod(self.lane, 4)
        self.rows = [self.warp * (8 * self.height) + self.group + 8 * x for x in range(self.height)]

    @abstractmethod
    def fetch_keys(self, first: Term) -> None:
        """Starts to fill the tile of keys."""

    @abstractmethod
    def fetch_values(self, first: Term) -> None:
        """Starts to fill the tile of values."""

    @abstractmethod
    def scores(self, first: Term) -> list[Term]:
        """The scores of each of this thread's keys, with a lane for each of its queries."""

    @abstractmethod
    def weighted_values(self, weights: list[Term]) -> Iterator[tuple[int, int, Term]]:
        """Each vector of this thread's weighted sums, after its query's number and its own."""

    def wait(self) -> None:
        """Waits until all that has been fetched can be read, and all reads so far are over."""
        self.barrier()

    def begin_run(self, first: Term) -> None:
        self.fetch_keys(first)

    def add_tile(self, state: Softmax, first: Term, following: Term, stop: Term) -> None:
        self.wait()
        self.fetch_values(first)
        scores = self.scores(first)
        self.wait()
        with self.builder.when(following < stop):
            self.fetch_keys(self.builder.pin(following))
        weights, old_share = self.weigh(state, scores, self.lift)
        for row, vector, new in self.weighted_values(weights):
            self.add_to_mean(state, row, vector, old_share, new)

    def all_reduce(self, merge: Merge, own: Term) -> Term:
        for partner in (1, 2):
            own = merge(own, own.bitcast(U32).apply("shuffle", partner).bitcast(F32))
        return own

    @abstractmethod
    def placed(self, means: list[Term]) -> list[tuple[Term, Term]]:
        """A query's vectors as they are best stored, each after its first column."""

    def finish_rows(self, state: Softmax) -> None:
        top, total = state.maximum.get(), state.total.get()
        for number, (row, vectors) in enumerate(zip(self.rows, state.means, strict=True)):
            means = [x.get() if self.lift == 1 else x.get() * (1 / self.lift) for x in vectors]
            self.write_means(
                row, self.placed(means), top.extract(number, 1), total.extract(number, 1)
            )
