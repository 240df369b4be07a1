"""One round of a merge sort by merge path, for a GPU.

A row of the result is cut into partitions of equal length. Each finds by binary search how many of
the words before it come from the left run, and then merges independently of the others.
"""

from gpudsl.base.dtypes import U64
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.kernel import Kernel, Write
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.lower.sort_ops import MergeRuns
from gpudsl.compiler.schedule.context import EmitterContext


def grid_of(merge: MergeRuns, longest: int) -> tuple[Kernel, int]:
    """A kernel that is only a grid of rows and partitions, and the length of a partition."""
    partition_length = min(longest, 2 * merge.width)
    axes = Axis(merge.rows, None), Axis(ceil_div(merge.length, partition_length), 0)
    # The write is never emitted. It makes the index type wide enough for the last offset.
    reach = Write(1, Affine(constant=merge.rows * merge.length + 2 * merge.width), 0)
    return Kernel(axes, (0, 1), (), (reach,)), partition_length


def merge_partition(
    context: EmitterContext, merge: MergeRuns, partition_length: int, row: Term, number: Term
) -> None:
    """Writes the `number`th partition of a row."""
    b = context.builder
    source, target = context.buffer_pointer(0), context.buffer_pointer(1)
    length, width = b.size("length", merge.length), b.size("width", merge.width)
    size, last = b.size("partition", partition_length), length - 1

    def word(position: Term) -> Term:
        return b.load(b.access(source, row * length + position.apply("min", last)), U64, 1)

    start = number * size
    left = start & -(width + width)
    right = (left + width).apply("min", length)
    end = (right + width).apply("min", length)
    before = start - left
    low = Accumulator(before - before.apply("min", end - right))
    high = Accumulator(before.apply("min", right - left))
    probes = merge.width.bit_length() if partition_length <= merge.width else 0
    with b.loop(0, b.size("probes", probes)):
        least, most = low.get(), high.get()
        middle = (least + most) >> 1
        is_early = word(left + middle) < word(right + before - middle - 1)
        low.set((is_early & (least < most)).select(middle + 1, least))
        high.set(is_early.select(most, middle))
    taken = low.get()
    cursors = Accumulator(left + taken), Accumulator(right + before - taken)
    with b.loop(start, (start + size).apply("min", end)) as position:
        i, j = (cursor.get() for cursor in cursors)
        x, y = (i < right).select(word(i), -1), (j < end).select(word(j), -1)
        from_left = (x < y).convert(b.index)
        b.store(b.access(target, row * length + position), x.apply("min", y))
        cursors[0].set(i + from_left)
        cursors[1].set(j + 1 - from_left)
